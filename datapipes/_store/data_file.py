"""One version of a file, on disk or behind a URL, and the reading of exactly that version."""

from __future__ import annotations

import errno
import io
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from datapipes._errors.errors import ChangedDataError
from datapipes._errors.masking import mask
from datapipes._store.chunk_cache import ChunkCache, entry_name
from datapipes._store.reading import chunks
from datapipes._store.storage import FileSystem, Options, Status, Storage, storage_of

_SECOND = 10**9


@dataclass(slots=True, eq=False)
class DataFile:
    path: str  # absolute, or a URL
    name: str  # as messages and samples show it
    status: Status
    storage: Storage | None  # None for a local file
    partner: DataFile | None = None  # a second file that describes this one, such as Megatron's .idx

    @property
    def size(self) -> int:
        return self.status.size

    @property
    def is_remote(self) -> bool:
        return self.storage is not None

    @property
    def key(self) -> list[Any]:
        """Tells this version of this file from all else in the machine's cache."""
        size, modified, etag, salt, _ = self.status
        return [self.path, size, etag or modified, salt, self.partner and self.partner.key]

    @property
    def versions(self) -> list[list[Any]]:
        """What an index that is stored beside the file remembers of it and of its partner."""
        return [list(self.status[:3]), *(self.partner.versions if self.partner else [])]

    def has_versions(self, stored: list[list[Any]]) -> bool:
        return len(stored) == len(self.versions) and all(map(_same_version, stored, self.versions))

    def check(self) -> None:
        """Raise unless the file is as it was when it was listed."""
        size, modified, etag = self.status[:3]
        try:
            if self.storage is None:
                found = os.stat(self.path)
                if found.st_size == size and found.st_mtime_ns == modified:
                    return
            else:
                now = self.storage.status(self.path)
                if now.size == size and (now.etag == etag if etag else now.modified == modified):
                    return
            what = "changed"
        except FileNotFoundError:
            what = "been removed"
        raise ChangedDataError(
            f"{self.name} has {what} since the source listed it, so its index no longer fits. Leave the "
            "files alone while they are read, and make a new source to read them as they are now."
        )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check the file after some reading, also where that failed: a change is then the likely cause."""
        try:
            yield
        except Exception as error:
            try:
                self.check()
            except ChangedDataError as changed:
                raise changed from error
            except Exception:
                pass
            raise
        self.check()

    def stream(self) -> IO[bytes]:
        return open(self.path, "rb") if self.storage is None else self.storage.stream(self.path)

    def pieces(self) -> Iterator[bytes]:
        with self.unchanged():
            yield from chunks(self.stream())

    def read(self, start: int, stop: int, cache: ChunkCache) -> bytes:
        """Some of the bytes. Where the server sends only whole files, the file is kept in `cache`."""

        def read_local(path: str) -> bytes:
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(stop - start)

        if start >= (stop := min(stop, self.size)):
            return b""
        if self.storage is None:
            data = read_local(self.path)
        elif self.status.has_ranges:
            data = self.storage.read(self.path, start, stop)
        else:
            data = cache.open(entry_name("whole", self.key), self.pieces, read_local)
        if len(data) != stop - start:
            raise OSError(errno.EIO, f"Asked for {stop - start:,} bytes of {self.name}, got {len(data):,}.")
        return data

    def seekable(self, cache: ChunkCache, spans: Iterable[Sequence[int]] = ()) -> io.RawIOBase:
        """A stream that fetches only what is read. Each start and stop in `spans` is fetched at once."""
        return _Ranges(self, cache, {start: self.read(start, stop, cache) for start, stop in spans})


class _Ranges(io.RawIOBase):
    def __init__(self, file: DataFile, cache: ChunkCache, fetched: dict[int, bytes]) -> None:
        self._file, self._cache, self._fetched, self._offset = file, cache, fetched, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        start, stop = self._offset, self._offset + len(buffer)
        for first, part in self._fetched.items():
            if first <= start and stop <= first + len(part):
                data = part[start - first : stop - first]
                break
        else:
            data = self._file.read(start, stop, self._cache)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _same_version(one: list[Any], other: list[Any]) -> bool:
    (size, modified, etag), (other_size, other_modified, other_etag) = one, other
    if size != other_size or (etag and other_etag):
        return bool(size == other_size and etag == other_etag)
    if modified is None or other_modified is None:
        return False
    # HTTP and most archives keep whole seconds.
    unit = 1 if modified % _SECOND and other_modified % _SECOND else _SECOND
    return bool(modified // unit == other_modified // unit)


def remote_file(url: str, status: Status, storage: Storage) -> DataFile:
    if status.modified is None and not status.etag:  # nothing can show that a later run sees the same file
        status = status._replace(salt=secrets.token_hex(8))
    return DataFile(url, mask(url), status, storage)


def data_file(path: str, options: Options) -> DataFile:
    """The file at a local path or URL, as it is now. Raises `FileNotFoundError`."""
    if (storage := storage_of(path, options)) is not None:
        return remote_file(path, storage.status(path), storage)
    found = os.stat(path)
    # The time of the last change cannot be set back, as that of the last modification can.
    status = Status(found.st_size, found.st_mtime_ns, salt=str(found.st_ctime_ns))
    return DataFile(os.path.abspath(path), path, status, None)


def files_below(url: str, options: Options) -> tuple[str, dict[str, DataFile]]:
    """The files below a remote folder or pattern, by their paths, and the path of `url` in that spelling."""
    storage = storage_of(url, options)
    assert isinstance(storage, FileSystem)
    root, statuses = storage.below(url)
    # A file system leaves the protocol, and some the host, out of its paths.
    before, _, after = url.rpartition(root.strip("/"))
    return root, {
        name: remote_file(before + name.lstrip("/") + after.lstrip("/"), status, storage)
        for name, status in statuses.items()
    }


def sibling_path(path: str, name: str) -> str:
    """The path of `name` in the folder of `path`. `{name}` and `{stem}` stand for those of that file."""
    query = ""
    if path.startswith(("http://", "https://")):
        path, mark, query = path.partition("?")
        query = mark + query
    own = os.path.basename(path)
    return path.removesuffix(own) + name.format(name=own, stem=os.path.splitext(own)[0]) + query
