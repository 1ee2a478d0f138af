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
import random
import re
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

from datapipes._store.atomic import atomic
from datapipes._store.held import remove_unless_held
from datapipes._store.locks import file_lock

T = TypeVar("T")
Pieces = Callable[[], Iterable[Any]]  # makes the bytes of an entry

FOLDER_VARIABLE, SIZE_VARIABLE = "DATAPIPES_CACHE_DIR", "DATAPIPES_CACHE_SIZE"
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)

_SHARE_OF_DISK = 0.2
# Eviction lists the whole folder, so it makes room for more than one entry.
_EVICT_TO = 0.9
# A partial file that has not grown for so long is a killed writer's, also where locks cannot tell.
_ABANDONED_SECONDS = 600
# So many entries are being fetched ahead at a time, by all the processes of a machine.
MOST_FETCHED_AHEAD = 64
_POLL_SECONDS = 0.005
_PARTS = ("chunks", "indexes", "items", "locks")
_UNUSED_INDEX_SECONDS = 30 * 24 * 3600
# Others can evict an entry between its writing and its opening, but hardly so many times in a row.
_ATTEMPTS = 20
_OURS = re.compile(r"\.?[0-9a-f]{32}")
_RANDOM = random.SystemRandom()
_swept: set[tuple[int, str]] = set()  # the processes and folders that have been cleared of partial files
_BOOT = None  # names this run of the system, where it can be told
with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as _file:
    _BOOT = _file.read().strip()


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
        self._user = os.getuid() if hasattr(os, "getuid") else None
        name = f"datapipes-{getpass.getuser() if self._user is None else self._user}"
        self.folder = os.path.abspath(os.path.expanduser(chosen or os.path.join(tempfile.gettempdir(), name)))
        self._is_chosen = bool(chosen)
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

    def path(self, part: str, name: str) -> str:
        """The place of an entry, in a folder that only this user can enter, since data may be private."""
        folder = os.path.join(self.folder, part)
        if not self._is_private(folder):
            os.makedirs(self.folder, 0o700, exist_ok=True)
            folders = [os.path.join(self.folder, each) for each in _PARTS]
            for each in folders if self._is_chosen else [self.folder, *folders]:
                os.makedirs(each, 0o700, exist_ok=True)
                # Anybody may have made a folder of this name, and would then decide what we read.
                if self._user is not None and os.lstat(each).st_uid != self._user:
                    raise PermissionError(errno.EACCES, "It belongs to another user", each)
                with suppress(PermissionError):  # some file systems have no modes
                    os.chmod(each, 0o700)
        if _BOOT and not os.path.exists(mark := os.path.join(self.folder, "locks", _BOOT)):
            # Nobody waits for a chunk to reach the disk, so a power cut could leave its name without it.
            with suppress(OSError), file_lock(os.path.join(self.folder, "locks", "boot.lock"), True):
                if not os.path.exists(mark):  # or we would remove what the first to come has fetched since
                    for each in filter(_OURS.match, os.listdir(os.path.join(self.folder, "chunks"))):
                        self.remove(each)
                    os.close(_privately(mark, os.O_WRONLY))
        return os.path.join(folder, name)

    def _is_private(self, folder: str) -> bool:
        try:
            status = os.stat(folder)
        except OSError:
            return False
        return self._user is None or (
            status.st_uid == self._user and not stat.S_IMODE(status.st_mode) & 0o077
        )

    def chunk_path(self, name: str) -> str:
        """For reading. It does not fail where the folder cannot be made, since `fill` then says why."""
        try:
            return self.path("chunks", name)
        except OSError:
            return os.path.join(os.devnull, name)

    def _lock(self, name: str, waits: bool = True) -> AbstractContextManager[bool]:
        return file_lock(self.path("locks", name), waits)

    @contextmanager
    def locked(self, name: str, waits: bool = True) -> Iterator[bool]:
        """Wait until no other thread or process is making the entry `name`, or else say whether one is."""
        with self._lock(name, waits) as is_ours:
            yield is_ours
            if is_ours:
                with suppress(OSError):  # those who wait for it will find the entry
                    os.unlink(os.path.join(self.folder, "locks", name))

    def index_path(self, name: str) -> str:
        """Indexes are small and slow to build, so they are apart from the chunks and from the limit."""
        return self.path("indexes", name)

    def remove_unused_indexes(self) -> None:
        self._entries("indexes", _UNUSED_INDEX_SECONDS)

    def has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.folder, "chunks", name))

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(os.path.join(self.folder, "chunks", name))

    def despite_deletion(self, work: Callable[[], T]) -> T:
        """`work()`, again if somebody deletes the folder meanwhile."""
        for _ in range(_ATTEMPTS):
            try:
                return work()
            except (FileNotFoundError, FileExistsError) as error:
                if not str(error.filename).startswith(self.folder):
                    raise
        return work()

    def fill(self, name: str, pieces: Pieces) -> str:
        """The path of a chunk, which is written if it is missing. It may be evicted at any moment."""
        try:
            return self.despite_deletion(lambda: self._fill(name, pieces))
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
        path = self.path("chunks", name)
        if not touch(path):
            with self.locked(name):
                if not touch(path):
                    self._write_or_make_room(path, pieces)
        return path

    def offer(self, name: str, pieces: Pieces, sleep: Callable[[float], None]) -> None:
        """Write a chunk that is not needed yet, unless another process is at it."""
        while not touch(path := self.path("chunks", name)):
            with self._lock(f"ahead-{_RANDOM.randrange(MOST_FETCHED_AHEAD)}", waits=False) as has_turn:
                if has_turn:
                    with self.locked(name, waits=False) as is_ours:
                        if is_ours and not touch(path):
                            self._write(path, pieces)
                    return
            sleep(_POLL_SECONDS)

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
        if (sweep := (os.getpid(), self.folder)) not in _swept:
            _swept.add(sweep)
            self._entries("chunks", only_partial=True)
        write_private(path, pieces, self._account, lasts=not _BOOT)
        touch(path)

    def reserve(self, size: int) -> bool:
        """Count bytes that are written into `items`, unless there is no room for them."""
        return self._account(size, must=False)

    def _account(self, size: int, must: bool = True) -> bool:
        """Add to the count of bytes in use. It errs upwards, and each eviction corrects it."""
        with self._lock("usage.lock"), open(self.path("locks", "usage"), "r+b", opener=_privately) as ledger:
            text = ledger.read()
            used = int(text) if text.isdigit() else self.limit
            most = self.limit if must else int(self.limit * _EVICT_TO)
            if used + size > most:
                used = self._evict(int(most * _EVICT_TO) - size)
            fits = must or used + size <= most
            ledger.seek(0)  # truncating it would wait for the disk
            ledger.write(b"%020d" % (used + size * fits))
        return fits

    def _evict(self, down_to: int) -> int:
        """Remove the entries that were used longest ago, and return the size of the rest."""
        entries = sorted([*self._entries("chunks"), *self._entries("items")])
        used, items = sum(size for _, size, _ in entries), self.path("items", "")
        for _, size, path in entries:
            if used <= down_to:
                break
            if path.startswith(items):
                used -= size * remove_unless_held(path)
                continue
            with suppress(OSError):
                os.unlink(path)
                used -= size
        return used

    def _entries(
        self, part: str, oldest: float = float("inf"), only_partial: bool = False
    ) -> list[tuple[int, int, str]]:
        """The time of use, size and path of each entry. Removes older ones, and what killed writers left."""
        found, now = [], time.time()
        for entry in os.scandir(self.path(part, "")):
            partial = entry.name.startswith(".")
            if (partial or not only_partial) and _OURS.match(entry.name):
                with suppress(OSError):
                    status = entry.stat()
                    if now - status.st_mtime > (_ABANDONED_SECONDS if partial else oldest):
                        os.unlink(entry.path)
                    elif not partial:
                        found.append((status.st_mtime_ns, status.st_size, entry.path))
                    elif part == "chunks" and self._has_lost_its_writer(entry.name[1:].partition("-")[0]):
                        os.unlink(entry.path)
        return found

    def _has_lost_its_writer(self, name: str) -> bool:
        """Only a second lock that fails shows that locks work here."""
        with self.locked(name, waits=False) as is_free, self._lock(name, waits=False) as again:
            return is_free and not again


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def write_private(
    path: str, pieces: Pieces, written: Callable[[int], object] = int, lasts: bool = True
) -> None:
    """Write an entry, which only this user can read. It is whole, after a power cut too if it `lasts`."""
    with atomic(path, f"{os.path.basename(path)}-{secrets.token_hex(4)}", 0o600) as file:
        file.writelines(pieces())
        file.flush()
        if lasts:
            os.fsync(file.fileno())
        written(file.tell())


def touch(path: str) -> bool:
    """Note that an entry is in use, and return whether it exists."""
    try:
        os.utime(path, ns=(time.time_ns(),) * 2)  # the system's own stamps are too coarse to order by
    except OSError:
        return os.path.exists(path)
    return True
