"""The file in which all the processes of a machine keep the items of one `cache()`.

It has a header, a table with a slot for each item, and the items' records. Invariants: a record is appended
by one call and never changes; it enters its slot only once it is whole; and it is believed only if its
checksum holds. So no lock guards the data, and whatever happens to a writer, the disk or the folder costs an
item's making. A *claim* on a number only keeps others from making that item too.
"""

from __future__ import annotations

import errno
import mmap
import os
import secrets
import shutil
import struct
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import google_crc32c
import numpy as np

from datapipes._stages.cache.item_codec import Bytes
from datapipes._store import held
from datapipes._store.atomic import atomic
from datapipes._store.chunk_cache import SIZE_VARIABLE, ChunkCache, entry_name, touch

PART = "items"  # the folder in the machine's cache

_MAGIC, _HEADER_BYTES = b"datapipes items 1\n", 1024  # the rest of the header says whose items they are
_SLOT = struct.Struct("<QII")  # a record's offset, size and checksum; zeros if there is none
_LOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`
# Room is taken from the machine's cache in steps of this share of it, which is too little to matter.
_STEP, _LARGEST_STEP = 1 / 256, 32 * 2**20
# Of the disk, so much stays free for checkpoints and logs.
_SPARE, _MOST_SPARE = 0.05, 10 * 2**30
# A claim ends with its process, but that may be stopped. After so long the item is made here too.
_PATIENCE_SECONDS = 60


def description_of(path: str) -> str:
    with open(path, "rb") as file:
        return file.read(_HEADER_BYTES).removeprefix(_MAGIC).rstrip(b"\0").decode(errors="replace")


def _checksum(number: int, record: Bytes) -> int:
    return int(google_crc32c.extend(number % 2**32, record))


class ItemFile:
    """One thread's use of the file, which prevents its eviction. Raises `OSError` if none can be had."""

    def __init__(self, cache: ChunkCache, name: str, count: int, description: str) -> None:
        self._cache, self._room, self._first_claim = cache, 0, int(entry_name(name)[:15], 16)
        self._mapped: Bytes = np.empty(0, np.uint8)
        self.refusal: OSError | None = None  # why no more is written
        held.locks()
        self.path, least_size = cache.path(PART, name), _HEADER_BYTES + count * _SLOT.size
        with cache.locked(name):
            if not touch(self.path) or os.path.getsize(self.path) < least_size:
                self._take_room(least_size)
                with atomic(self.path, secrets.token_hex(16), 0o600) as file:
                    file.write((_MAGIC + description.encode(errors="replace"))[:_HEADER_BYTES])
                    file.truncate(least_size)
            self._file = self._open(self.path, os.O_RDWR)
            self._end = self._open(self.path, os.O_WRONLY | os.O_APPEND)
            held.hold(self._file)
        self._claims = self._open(cache.path("locks", "claims"), os.O_RDWR | os.O_CREAT)

    def _open(self, path: str, flags: int) -> int:
        weakref.finalize(self, os.close, descriptor := os.open(path, flags, 0o600))
        return descriptor

    def _slot(self, number: int) -> tuple[int, int, int]:
        slot = os.pread(self._file, _SLOT.size, _HEADER_BYTES + number * _SLOT.size)
        return _SLOT.unpack(slot.ljust(_SLOT.size, b"\0"))

    def has(self, number: int) -> bool:
        return self._slot(number)[1] > 0

    def read(self, number: int) -> Bytes | None:
        """A copy of the record, if it is there and whole."""
        start, size, checksum = self._slot(number)
        if len(self._mapped) < start + size <= os.fstat(self._file).st_size:
            self._mapped = np.frombuffer(mmap.mmap(self._file, 0, access=mmap.ACCESS_READ), np.uint8)
        if not size or start + size > len(self._mapped):
            return None
        record = self._mapped[start : start + size].copy()
        return record if _checksum(number, record) == checksum else None

    def write(self, number: int, record: Bytes) -> None:
        """If there is no room, `refusal` says why."""
        try:
            self._take_room(size := len(record))
            if os.writev(self._end, [record.data]) < size:
                raise OSError(errno.ENOSPC, "the disk is full, or an item has more than 2 GiB")
            slot = _SLOT.pack(os.lseek(self._end, 0, os.SEEK_CUR) - size, size, _checksum(number, record))
            os.pwrite(self._file, slot, _HEADER_BYTES + number * _SLOT.size)
        except OSError as error:
            self.refusal = error.with_traceback(None)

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
        while not self._set_claim(number, True) and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.05))
        try:
            yield
        finally:
            self._set_claim(number, False)

    def _set_claim(self, number: int, taken: bool) -> bool:
        """Lock or free one byte of the machine's file of claims. False if another has it."""
        locks, at = held.locks(), self._first_claim + number
        try:
            if hasattr(locks, "F_OFD_SETLK"):
                kind = locks.F_WRLCK if taken else locks.F_UNLCK
                locks.fcntl(self._claims, locks.F_OFD_SETLK, _LOCK.pack(kind, os.SEEK_SET, at, 1, 0))
            else:  # outside Linux a lock is the whole process's, so two threads may make one item
                locks.lockf(self._claims, locks.LOCK_EX | locks.LOCK_NB if taken else locks.LOCK_UN, 1, at)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True
