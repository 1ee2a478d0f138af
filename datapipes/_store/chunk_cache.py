"""The folder in which one machine keeps fetched and decoded chunks, and the indexes of sources.

Invariants: an entry appears whole, by a rename, and never changes; its name is a digest of all that decides
its contents; and removing it at any time is harmless, since a process that has it open reads on. So the
locks only save work, and the system frees those of a process that dies.
"""

from __future__ import annotations

import errno
import getpass
import hashlib
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from filelock import FileLock

from datapipes._store.atomic import atomic

T = TypeVar("T")
Pieces = Callable[[], Iterable[Any]]  # makes the bytes of an entry

FOLDER_VARIABLE, SIZE_VARIABLE = "DATAPIPES_CACHE_DIR", "DATAPIPES_CACHE_SIZE"
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)

_SHARE_OF_DISK = 0.2
# Eviction lists the whole folder, so it makes room for more than one entry.
_EVICT_TO = 0.9
# A partial file that has not grown for so long is a killed writer's.
_ABANDONED_SECONDS = 600
_UNUSED_INDEX_SECONDS = 30 * 24 * 3600
# Others can evict an entry between its writing and its opening, but hardly so many times in a row.
_ATTEMPTS = 20
_OURS = re.compile(r"\.?[0-9a-f]{32}")


def entry_name(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _bytes(text: str) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", text.upper())
    if found is None:
        raise ValueError(f"{SIZE_VARIABLE} must be a size such as 500MB or 2TB, got {text!r}.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


class ChunkCache:
    """The cache as the environment describes it now. Nothing is written until an entry is needed."""

    def __init__(self) -> None:
        chosen = os.environ.get(FOLDER_VARIABLE)
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        default = os.path.join(tempfile.gettempdir(), f"datapipes-{user}")
        self.folder = os.path.abspath(os.path.expanduser(chosen or default))
        self._owner = None if chosen or isinstance(user, str) else user
        self._limit = _bytes(size) if (size := os.environ.get(SIZE_VARIABLE)) else None

    @property
    def limit(self) -> int:
        """The most bytes of chunks."""
        if self._limit is None:
            folder = self.folder
            while not os.path.exists(folder):
                folder = os.path.dirname(folder)
            self._limit = int(shutil.disk_usage(folder).total * _SHARE_OF_DISK)
        return self._limit

    def _path(self, part: str, name: str) -> str:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        # Anybody can make a folder of this name in the temporary one, and would then decide what we read.
        if self._owner is not None and os.lstat(self.folder).st_uid != self._owner:
            raise PermissionError(errno.EACCES, "It belongs to another user", self.folder)
        os.makedirs(os.path.join(self.folder, part), exist_ok=True)
        return os.path.join(self.folder, part, name)

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Wait until no other thread or process is making the entry `name`."""
        path = self._path("locks", name)
        with FileLock(path):
            yield
            with suppress(OSError):  # those who wait for it will find the entry
                os.unlink(path)

    def index_path(self, name: str) -> str:
        """Indexes are small and slow to build, so they are apart from the chunks and from the limit."""
        return self._path("indexes", name)

    def remove_unused_indexes(self) -> None:
        _entries(self.index_path(""), _UNUSED_INDEX_SECONDS)

    def has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.folder, "chunks", name))

    def fill(self, name: str, pieces: Pieces) -> str:
        """The path of a chunk, which is written if it is missing. It may be evicted at any moment."""
        try:
            for _ in range(_ATTEMPTS):
                try:
                    return self._fill(name, pieces)
                except (FileNotFoundError, FileExistsError) as error:  # somebody is deleting the folder
                    if not str(error.filename).startswith(self.folder):
                        raise
            return self._fill(name, pieces)
        except OSError as error:
            is_ours = error.filename is None or self.folder.startswith(error.filename[: len(self.folder)])
            if error.errno not in CANNOT_WRITE or not is_ours:
                raise
            raise OSError(
                error.errno,
                f"Cannot write to the chunk cache in {self.folder}: {error.strerror}. Make room there, or "
                f"set {FOLDER_VARIABLE} to another folder on a local disk.",
            ) from error

    def _fill(self, name: str, pieces: Pieces) -> str:
        path = self._path("chunks", name)
        if not touch(path):
            with self.locked(name):
                if not touch(path):
                    self._write_or_make_room(path, pieces)
        return path

    def open(self, name: str, pieces: Pieces, opener: Callable[[str], T]) -> T:
        """What `opener` gives for the path of a chunk."""
        for _ in range(_ATTEMPTS):
            path = self.fill(name, pieces)
            try:
                return opener(path)
            except Exception:
                if os.path.exists(path):
                    raise
        return opener(self.fill(name, pieces))

    def _write_or_make_room(self, path: str, pieces: Pieces) -> None:
        try:
            self._write(path, pieces)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._evict(0)
            self._write(path, pieces)

    def _write(self, path: str, pieces: Pieces) -> None:
        with atomic(path, secrets.token_hex(16)) as file:
            file.writelines(pieces())
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name without the contents
            self._account(file.tell())
        touch(path)

    def _account(self, size: int) -> None:
        """Add to the count of bytes in use. It errs upwards, and each eviction corrects it."""
        path = self._path("locks", "usage")
        with FileLock(path + ".lock"), open(path, "a+b") as ledger:
            ledger.seek(0)
            text = ledger.read()
            used = int(text) if text.isdigit() else self.limit
            if used + size > self.limit:
                used = self._evict(int(self.limit * _EVICT_TO) - size)
            ledger.truncate(0)
            ledger.write(b"%d" % (used + size))

    def _evict(self, down_to: int) -> int:
        """Remove the chunks that were used longest ago, and return the size of the rest."""
        entries = sorted(_entries(self._path("chunks", ""), float("inf")))
        used = sum(size for _, size, _ in entries)
        for _, size, path in entries:
            if used <= down_to:
                break
            with suppress(OSError):
                os.unlink(path)
                used -= size
        return used


def touch(path: str) -> bool:
    """Note that an entry is in use, and return whether it exists."""
    try:
        os.utime(path, ns=(time.time_ns(),) * 2)  # the system's own stamps are too coarse to order by
    except OSError:
        return os.path.exists(path)
    return True


def _entries(folder: str, oldest: float) -> list[tuple[int, int, str]]:
    """The time of use, size and path of each entry. Removes older ones, and what killed writers left."""
    found, now = [], time.time()
    for entry in os.scandir(folder):
        if _OURS.match(entry.name):
            with suppress(OSError):
                status, partial = entry.stat(), entry.name.startswith(".")
                if now - status.st_mtime > (_ABANDONED_SECONDS if partial else oldest):
                    os.unlink(entry.path)
                elif not partial:
                    found.append((status.st_mtime_ns, status.st_size, entry.path))
    return found
