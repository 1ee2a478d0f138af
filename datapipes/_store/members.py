"""Archive members: safe names, a size limit, and contents that outlive the archive's stream."""

from __future__ import annotations

import io
import os
import posixpath
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import IO, Any, TypeVar

from datapipes._store.errors import unreadable
from datapipes._store.portable import Portable
from datapipes._store.reading import CHUNK
from datapipes._store.streams import StreamWrapper
from datapipes._store.whole import temporary_space

E = TypeVar("E", bound=Exception)
ReadRange = Callable[[int, int], bytes]

# A member of this size stays in its archive, if that is a plain local file: a video is then read in part.
IN_PLACE_FROM = 2**20
# Each such archive takes a descriptor for as long as one of its members waits in a buffer.
_MOST_OPEN_ARCHIVES = 64 if hasattr(os, "pread") else 0
# A larger member of another archive waits in a temporary file, so that memory does not grow with its size.
IN_MEMORY_UP_TO = 16 * 2**20
# Large members share a temporary file up to this size: few descriptors, and the disk is freed in steps.
_SPOOL_BYTES = 2**30


class _Shared:
    """An open file that members are read from. It is closed when the last of them goes."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        weakref.finalize(self, file.close)

    def read(self, offset: int, start: int, stop: int) -> bytes:
        """It moves no position, so threads and forked processes do not disturb each other."""
        return os.pread(self.file.fileno(), stop - start, offset + start)


_OPEN_ARCHIVES: weakref.WeakSet[_Shared] = weakref.WeakSet()


class ExactStream(io.RawIOBase):
    """`size` bytes that are fetched with `read(start, stop)`, and none before it is asked for."""

    def __init__(self, name: str, size: int, read: ReadRange) -> None:
        self.name, self._size, self._at = name, size, 0
        self._read: ReadRange | None = read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def _take(self, count: int) -> bytes:
        assert self._read is not None
        if (stop := min(self._at + count, self._size)) <= self._at:
            return b""
        if not (data := self._read(self._at, stop)):
            raise unreadable(self.name, "its archive has been cut short")
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self._size), b""))

    def close(self) -> None:
        super().close()
        self._read = None


def ranged(name: str, size: int, read: ReadRange) -> StreamWrapper:
    """A stream that fetches only what is read, with `read(start, stop)`."""
    # With a stated buffer, since Python 3.14 would give each member 128 KiB.
    return Portable(io.BufferedReader(ExactStream(name, size, read), 8192), None, name)


def prefix_of(archive: str) -> str:
    """What the paths of an archive's members start with."""
    return (archive if "://" in archive else os.path.normpath(archive)) + "/"


def losing(path: str, error: E) -> E:
    """Note which member an error costs, or with a prefix the rest of an archive. Its sample goes too."""
    vars(error).setdefault("member", path)
    return error


def _refusal(archive: str, name: str, reason: str) -> ValueError:
    return losing(prefix_of(archive) + name, ValueError(f"The member {name!r} of {archive!r} {reason}."))


def inner_name(archive: str, name: str) -> str:
    """A member's name as a path below its archive. Raises ValueError for one that climbs out."""
    if not (name[:1] in "./" or "/." in name or "//" in name or "\\" in name):
        return name
    clean = posixpath.normpath(name.lstrip("/"))
    if clean == "." or ".." in clean.replace("\\", "/").split("/"):
        fix = 'Pack the archive again, or leave the member out with on_error="skip"'
        raise _refusal(archive, name, f"names no place inside the archive. {fix}")
    return clean


class Members:
    """Takes the members out of one archive."""

    def __init__(self, archive: str, limit: int) -> None:
        self.archive, self.prefix, self._limit = archive, prefix_of(archive), limit
        self._spool: _Shared | None = None
        self._whole: _Shared | None = None

    def refusal(self, name: str, reason: str) -> ValueError:
        return _refusal(self.archive, inner_name(self.archive, name), reason)

    def path(self, name: str, size: int) -> str:
        """The member's path, which is always below the archive's. Raises ValueError for a refused member."""
        if size > self._limit:
            fix = "If that size is right, raise max_member_bytes="
            raise self.refusal(name, f"has {size:,} bytes, and the limit is {self._limit:,}. {fix}")
        return self.prefix + inner_name(self.archive, name)

    def taken(
        self, name: str, size: int, read: Callable[[int], bytes], local: IO[bytes] | None = None
    ) -> tuple[str, StreamWrapper]:
        """The member's path, and a stream of its own with the next `size` bytes of a buffered `read`.

        If that reads the plain file `local`, a large member is only passed over.
        """
        path = self.path(name, size)
        if size >= IN_PLACE_FROM and local and (self._whole or len(_OPEN_ARCHIVES) < _MOST_OPEN_ARCHIVES):
            self._whole = self._whole or _Shared(open(os.dup(local.fileno()), "rb", 0))  # noqa: SIM115
            _OPEN_ARCHIVES.add(self._whole)
            if (end := local.seek(size, os.SEEK_CUR)) > os.fstat(local.fileno()).st_size:
                raise self.cut_short(name)
            return path, ranged(path, size, partial(self._whole.read, end - size))
        if size <= IN_MEMORY_UP_TO or not hasattr(os, "pread"):
            if len(data := read(size)) < size:
                raise self.cut_short(name)
            return path, StreamWrapper(io.BytesIO(data), None, path)
        if self._spool is None or self._spool.file.tell() >= _SPOOL_BYTES:
            self._spool = _Shared(tempfile.TemporaryFile())  # noqa: SIM115
        file = self._spool.file
        start = file.tell()
        with temporary_space(path):
            self.copy(name, size, read, file.write)
            file.flush()
        return path, ranged(path, size, partial(self._spool.read, start))

    def copy(self, name: str, size: int, read: Callable[[int], bytes], write: Callable[[bytes], Any]) -> None:
        while size:
            data = read(min(size, CHUNK))
            if not data:
                raise self.cut_short(name)
            write(data)
            size -= len(data)

    def cut_short(self, name: str) -> OSError:
        error = unreadable(self.archive, f"it is cut short in the member {name!r}")
        return losing(self.prefix + posixpath.normpath(name.lstrip("/")), error)
