"""Archive members: safe names, a size limit, and contents that outlive the archive's stream."""

from __future__ import annotations

import io
import os
import posixpath
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

from datapipes._store.errors import unreadable
from datapipes._store.portable import Portable
from datapipes._store.reading import CHUNK
from datapipes._store.streams import StreamWrapper
from datapipes._store.whole import temporary_space

# A larger member waits in a temporary file, so that memory does not grow with the size of a member.
IN_MEMORY_UP_TO = 16 * 2**20
# Large members share a temporary file up to this size: few descriptors, and the disk is freed in steps.
_SPOOL_BYTES = 2**30


class _Spool:
    """A nameless temporary file, which goes when the last member in it does."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class _Slice(io.RawIOBase):
    """A part of a spool. It has its own offset, so threads and forked processes do not disturb it."""

    def __init__(self, spool: _Spool, start: int, size: int) -> None:
        self._spool: _Spool | None = spool
        self._start, self._size, self._at = start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def _take(self, count: int) -> bytes:
        assert self._spool is not None
        count = max(0, min(count, self._size - self._at))
        data = os.pread(self._spool.file.fileno(), count, self._start + self._at)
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
        self._spool = None


class Members:
    """Takes the members out of one archive."""

    def __init__(self, archive: str, limit: int) -> None:
        self.archive, self._limit = archive, limit
        self._prefix = (archive if "://" in archive else os.path.normpath(archive)) + "/"
        self._spool: _Spool | None = None

    def path(self, name: str, size: int) -> str:
        """The member's path, which is always below the archive's. Raises ValueError for a refused member."""
        if size > self._limit:
            raise ValueError(
                f"The member {name!r} of {self.archive!r} has {size:,} bytes, and the limit is "
                f"{self._limit:,}. If that size is right, raise max_member_bytes=."
            )
        if name[:1] in "./" or "/." in name or "//" in name or "\\" in name:
            clean = posixpath.normpath(name.lstrip("/"))
            if clean == "." or ".." in clean.replace("\\", "/").split("/"):
                raise ValueError(
                    f"The member {name!r} of {self.archive!r} names no place inside the archive. "
                    'Pack the archive again, or leave the member out with on_error="skip".'
                )
            name = clean
        return self._prefix + name

    def contents(self, path: str, name: str, size: int, read: Callable[[int], bytes]) -> StreamWrapper:
        """A stream of its own with the next `size` bytes of a buffered stream."""
        if size <= IN_MEMORY_UP_TO or not hasattr(os, "pread"):
            data = read(size)
            if len(data) < size:
                raise self.cut_short(name)
            return StreamWrapper(io.BytesIO(data), None, path)
        if self._spool is None or self._spool.file.tell() >= _SPOOL_BYTES:
            self._spool = _Spool()
        file = self._spool.file
        start = file.tell()
        with temporary_space(path):
            self.copy(name, size, read, file.write)
            file.flush()
        # With a stated buffer, since Python 3.14 would give each member 128 KiB.
        return Portable(io.BufferedReader(_Slice(self._spool, start, size), 8192), None, path)

    def copy(self, name: str, size: int, read: Callable[[int], bytes], write: Callable[[bytes], Any]) -> None:
        while size:
            data = read(min(size, CHUNK))
            if not data:
                raise self.cut_short(name)
            write(data)
            size -= len(data)

    def cut_short(self, name: str) -> OSError:
        return unreadable(self.archive, f"it is cut short in the member {name!r}")
