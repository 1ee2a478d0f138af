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
from datapipes._store.members import ExactStream
from datapipes._store.range_stream import RangeStream
from datapipes._store.reading import CHUNK, chunks
from datapipes._store.side_by_side import MOST_REQUESTS, REQUESTS, in_order
from datapipes._store.storage import storage_of
from datapipes._store.store import SMALL_FILE, Options, Status, Store, changed

_SECOND = 10**9


@dataclass(slots=True, eq=False)
class DataFile:
    path: str  # absolute, or a URL
    name: str  # as messages and samples show it
    status: Status
    storage: Store | None  # None for a local file
    partner: DataFile | None = None  # a second file that describes this one, such as Megatron's .idx

    @property
    def size(self) -> int:
        return self.status.size

    @property
    def is_remote(self) -> bool:
        return self.storage is not None

    @property
    def has_ranges(self) -> bool:
        """Whether it is remote, and a part of it can be fetched alone."""
        return self.storage is not None and self.status.has_ranges

    @property
    def key(self) -> list[Any]:
        """Tells this version of this file from all else in the machine's cache."""
        size, modified, etag, salt, _ = self.status
        salt += self.storage.identity if self.storage else ""
        return [self.path, size, etag or modified, salt, self.partner and self.partner.key]

    @property
    def versions(self) -> list[list[Any]]:
        """What an index that is stored beside the file remembers of it and of its partner."""
        return [list(self.status[:3]), *(self.partner.versions if self.partner else [])]

    def has_versions(self, stored: list[list[Any]]) -> bool:
        return len(stored) == len(self.versions) and all(map(_same_version, stored, self.versions))

    def check(self) -> None:
        """Raise unless the file is as it was when it was listed."""
        try:
            if self.storage is None:
                found = os.stat(self.path)
                if found.st_size == self.status.size and found.st_mtime_ns == self.status.modified:
                    return
            elif self.status.is_still(self.storage.status(self.path)):
                return
        except FileNotFoundError:
            raise changed(self.name, "been removed") from None
        raise changed(self.name)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check the file after some reading, also where that failed: a change is then the likely cause."""
        if self.has_ranges:  # each answer has shown its version
            yield
            return
        try:
            yield
        except Exception as error:
            try:
                self.check()
            except ChangedDataError as change:
                raise change from error
            except Exception:
                pass
            raise
        self.check()

    def stream(self) -> IO[bytes]:
        """For reading on and on. Use it within `unchanged()`."""
        if self.storage is None:
            return open(self.path, "rb")
        if not self.has_ranges:
            return self.storage.open(self.path)
        return io.BufferedReader(RangeStream(self._request, self.size, eager=True), CHUNK)

    def pieces(self) -> Iterator[bytes]:
        with self.unchanged():
            yield from chunks(self.stream())

    def _request(self, start: int, stop: int) -> bytes:
        assert self.storage is not None
        return self.storage.read(self.path, start, stop, self.status)

    def read(self, start: int, stop: int) -> bytes:
        """Some of the bytes. Where the server sends only whole files, the file is kept in the cache."""
        if self.has_ranges:
            return read_ranges([(self, start, min(stop, self.size))])[0]

        def read_local(path: str) -> bytes:
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(stop - start)

        if start >= (stop := min(stop, self.size)):
            return b""
        if self.storage is None:
            data = read_local(self.path)
        else:
            data = ChunkCache().open(entry_name("whole", self.key), self.pieces, read_local)
        if len(data) != stop - start:
            raise OSError(errno.EIO, f"Asked for {stop - start:,} bytes of {self.name}, got {len(data):,}.")
        return data

    def seekable(self, spans: Iterable[Sequence[int]] = ()) -> io.RawIOBase:
        """A stream that fetches only what is read. Each start and stop in `spans` is fetched at once."""
        wanted = [(self, start, min(stop, self.size)) for start, stop in spans]
        at_hand = list(zip(wanted, read_ranges(wanted)))

        def read(start: int, stop: int) -> bytes:
            for (_, first, last), data in at_hand:
                if first <= start and stop <= last:
                    return data[start - first : stop - first]
            return self.read(start, stop)

        return ExactStream(self.name, self.size, read)


def read_ranges(ranges: Sequence[tuple[DataFile, int, int]]) -> list[bytes]:
    """The bytes between two offsets of each file. Remote ones come side by side, and long ones in parts."""
    parts = [
        (turn, file, first, min(first + SMALL_FILE, stop))
        for turn, (file, start, stop) in enumerate(ranges)
        if file.has_ranges
        for first in range(start, stop, SMALL_FILE)
    ]
    found = [[] if file.has_ranges else [file.read(start, stop)] for file, start, stop in ranges]

    def fetch(part: tuple[int, DataFile, int, int]) -> bytes:
        return part[1]._request(*part[2:])

    fetched = in_order(REQUESTS, fetch, parts, 4 * MOST_REQUESTS) if len(parts) > 1 else map(fetch, parts)
    for data, part in zip(fetched, parts):
        found[part[0]].append(data)
    return list(map(b"".join, found))


def _same_version(one: list[Any], other: list[Any]) -> bool:
    (size, modified, etag), (other_size, other_modified, other_etag) = one, other
    if size != other_size or (etag and other_etag):
        return bool(size == other_size and etag == other_etag)
    if modified is None or other_modified is None:
        return False
    # HTTP and most archives keep whole seconds.
    unit = 1 if modified % _SECOND and other_modified % _SECOND else _SECOND
    return bool(modified // unit == other_modified // unit)


def remote_file(url: str, status: Status, storage: Store) -> DataFile:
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
    assert storage is not None
    root, files = storage.below(url)
    return root, {path: remote_file(*found, storage) for path, found in files.items()}


def sibling_path(path: str, name: str) -> str:
    """The path of `name` in the folder of `path`. `{name}` and `{stem}` stand for those of that file."""
    query = ""
    if path.startswith(("http://", "https://")):
        path, mark, query = path.partition("?")
        query = mark + query
    own = os.path.basename(path)
    return path.removesuffix(own) + name.format(name=own, stem=os.path.splitext(own)[0]) + query
