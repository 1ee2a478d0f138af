"""The file in which all the processes of a machine keep the items of one `cache()`.

It has a header, a table with the offset of each item's record or 0, and the records. Invariants: a record is
appended by one call and never changes; it enters the table only once it is whole; and it is believed only
if its number and checksum hold. So no lock guards the data, and whatever happens to a writer, the disk or
the folder costs an item's making. A *claim* on a number only keeps others from making that item too.
"""

from __future__ import annotations

import errno
import json
import mmap
import os
import secrets
import shutil
import struct
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import google_crc32c
import numpy as np

from datapipes._stages.cache.item_codec import Bytes
from datapipes._store import held
from datapipes._store.atomic import atomic
from datapipes._store.chunk_cache import SIZE_VARIABLE, ChunkCache, touch

PART = "items"  # the folder in the machine's cache

_MAGIC, _HEADER_BYTES = b"datapipes items 1\n", 1024  # the rest of the header says whose items they are
_SLOT = struct.Struct("<Q")
_RECORD = struct.Struct("<IIQQ")  # the checksum of all after it, the JSON's size, the whole size, the number
_ALIGNMENT = 64
_PADDING = np.zeros(_ALIGNMENT, np.uint8)
_MOST_PIECES = 1000  # that one call can write
# Room is taken from the machine's cache in steps of this share of it, which is too little to matter.
_STEP, _LARGEST_STEP = 1 / 256, 32 * 2**20
# Of the disk, so much stays free for checkpoints and logs.
_SPARE, _MOST_SPARE = 0.05, 10 * 2**30
# A claim ends with its process, but that may be stopped. After so long the item is made here too.
_PATIENCE_SECONDS = 10


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def description_of(path: str) -> str:
    with open(path, "rb") as file:
        return file.read(_HEADER_BYTES).removeprefix(_MAGIC).rstrip(b"\0").decode(errors="replace")


class ItemFile:
    """One process's use of the file. Its threads share it. Raises `OSError` where none can be had."""

    def __init__(self, cache: ChunkCache, name: str, count: int, description: str) -> None:
        self._cache, self._pid = cache, os.getpid()
        self._lock, self._claimed = threading.Lock(), set[int]()
        self._mapped: Bytes = _PADDING[:0]
        self._room = 0
        self.refusal: OSError | None = None  # why no more is written in this pass
        self._least_size = _padded(_HEADER_BYTES + count * _SLOT.size)
        held.locks()
        self.path = cache.path(PART, name)
        with cache.locked(name):
            if not os.path.exists(self.path) or os.path.getsize(self.path) < self._least_size:
                self._take_room(self._least_size)
                with atomic(self.path, secrets.token_hex(16), 0o600) as file:
                    file.write((_MAGIC + description.encode(errors="replace"))[:_HEADER_BYTES])
                    file.truncate(self._least_size)
            self._file = self._open(self.path, os.O_RDWR)
            held.hold(self._file)
            self._end = self._open(self.path, os.O_WRONLY | os.O_APPEND)
        self._claims = self._open(self.path + held.CLAIMS, os.O_RDWR | os.O_CREAT)
        touch(self.path)

    def _open(self, path: str, flags: int) -> int:
        descriptor = os.open(path, flags, 0o600)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def is_current(self) -> bool:
        """False after a fork, and once the file has been removed or cut."""
        try:
            status = os.stat(self.path)
        except OSError:
            return False
        whole = status.st_size >= max(self._least_size, len(self._mapped))
        return self._pid == os.getpid() and whole and os.path.samestat(status, os.fstat(self._file))

    def offset_of(self, number: int) -> int:
        return int.from_bytes(os.pread(self._file, _SLOT.size, _HEADER_BYTES + number * _SLOT.size), "little")

    def _bytes(self, start: int, size: int) -> Bytes:
        mapped = self._mapped
        if len(mapped) < start + size <= os.fstat(self._file).st_size:
            mapped = self._mapped = np.frombuffer(mmap.mmap(self._file, 0, access=mmap.ACCESS_READ), np.uint8)
        return mapped[start : start + size]

    def read(self, number: int) -> tuple[Any, list[Bytes]] | None:
        """What `write` was given, with read-only views of the file as the buffers."""
        if (
            not (offset := self.offset_of(number))
            or len(start := self._bytes(offset, _RECORD.size)) < _RECORD.size
        ):
            return None
        checksum, text_size, size, own_number = _RECORD.unpack(start.data)
        if own_number != number or size < _RECORD.size:
            return None
        record = self._bytes(offset, size)
        if google_crc32c.extend(0, record[4:]) != checksum:
            return None
        at = _RECORD.size + text_size
        value, sizes = json.loads(str(record[_RECORD.size : at].data, "ascii"))
        buffers = []
        for size in sizes:
            buffers.append(record[(at := _padded(at)) : (at := at + size)])
        return value, buffers

    def write(self, number: int, value: Any, buffers: Sequence[Bytes]) -> None:
        """Keep a value that JSON takes, and some bytes. If there is no room, `refusal` says why."""
        if self.refusal is not None:
            return
        text = json.dumps([value, list(map(len, buffers))], separators=(",", ":")).encode()
        pieces: list[Any] = [text, _PADDING[: -(_RECORD.size + len(text)) % _ALIGNMENT]]
        for buffer in buffers:
            pieces += buffer, _PADDING[: -len(buffer) % _ALIGNMENT]
        size = _RECORD.size + sum(map(len, pieces))
        pieces.insert(0, _RECORD.pack(0, len(text), size, number)[4:])
        checksum = 0
        for piece in pieces:
            checksum = google_crc32c.extend(checksum, piece)
        pieces.insert(0, checksum.to_bytes(4, "little"))
        try:
            with self._lock:
                self._take_room(size)
                offset = self._append(pieces if len(pieces) <= _MOST_PIECES else [b"".join(pieces)], size)
            os.pwrite(self._file, _SLOT.pack(offset), _HEADER_BYTES + number * _SLOT.size)
        except OSError as error:
            self.refusal = error.with_traceback(None)

    def _append(self, pieces: list[Any], size: int) -> int:
        while True:
            if os.writev(self._end, pieces) < size:
                raise OSError(errno.ENOSPC, "the disk is full, or an item has more than 2 GiB")
            end = os.lseek(self._end, 0, os.SEEK_CUR)
            if not end % _ALIGNMENT:
                return end - size
            os.write(self._end, bytes(-end % _ALIGNMENT))  # another writer was cut off

    def _take_room(self, size: int) -> None:
        if size > self._room:
            step = max(size, min(int(self._cache.limit * _STEP), _LARGEST_STEP))
            disk = shutil.disk_usage(os.path.dirname(self.path))
            if disk.free - step < min(disk.total * _SPARE, _MOST_SPARE):
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            if not self._cache.reserve(step):
                limit = self._cache.limit / 1e6
                raise OSError(errno.ENOSPC, f"it is full, since {SIZE_VARIABLE} is {limit:,.1f} MB")
            self._room += step
        self._room -= size

    @contextmanager
    def claimed(self, number: int) -> Iterator[None]:
        """Wait until no other thread or process is making this item."""
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.0005
        while not (mine := self._claim(number)) and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.05))
        try:
            yield
        finally:
            if mine:
                with suppress(OSError):
                    held.locks().lockf(self._claims, held.locks().LOCK_UN, 1, number)
                self._claimed.discard(number)

    def _claim(self, number: int) -> bool:
        locks = held.locks()
        with self._lock:  # the system's locks are the whole process's
            if number in self._claimed:
                return False
            try:
                locks.lockf(self._claims, locks.LOCK_EX | locks.LOCK_NB, 1, number)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    return False
            self._claimed.add(number)
        return True
