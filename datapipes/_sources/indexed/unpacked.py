"""The base of formats that are read a file at a time: where it is if it is plain, or else from a plain
copy in the cache."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import Catalog
from datapipes._sources.indexed.remote_spans import BLOCK, block_want, read_entry
from datapipes._sources.indexed.spans import SpanSource
from datapipes._store.chunk_cache import Pieces, entry_name
from datapipes._store.data_file import DataFile
from datapipes._store.members import ExactStream
from datapipes._store.progress import Report
from datapipes._store.read_ahead import USABLE
from datapipes._store.reading import CHUNK
from datapipes._store.side_by_side import on_threads

T_co = TypeVar("T_co", covariant=True)

_START = 512  # the bytes by which a format knows how a file is packed


def _open(path: str) -> IO[bytes]:
    return open(path, "rb")


class UnpackedSource(SpanSource[T_co]):
    """Each file is one chunk, and offsets in its index are those of its plain bytes."""

    _scans_whole = True

    def _is_plain(self, start: bytes) -> bool:
        raise NotImplementedError

    def _unpack(self, name: str, stream: IO[bytes]) -> Iterator[Any]:
        """The plain bytes of a file, in pieces."""
        raise NotImplementedError

    def _scan_plain(self, file: DataFile, stream: IO[bytes], report: Report) -> Arrays:
        raise NotImplementedError

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        packed = self._is_packed(file)
        with self._open_plain(file, packed) as stream:
            size = os.fstat(stream.fileno()).st_size if packed else file.size
            arrays = self._scan_plain(file, stream, lambda offset: report(offset / max(size, 1)))
        return arrays | {"plain sizes": np.array([size], np.int64), "packed": np.array([packed])}

    def _is_packed(self, file: DataFile) -> bool:
        """Whether its plain bytes are read from a copy."""
        return (file.is_remote and not file.has_ranges) or not self._is_plain(file.read(0, _START))

    def _open_plain(self, file: DataFile, packed: bool) -> IO[bytes]:
        return self._known.cache.open(*self._plain_copy(file), _open) if packed else self._whole(file)

    def _whole(self, file: DataFile) -> IO[bytes]:
        """If the cache can hold a source's remote files, what the scan fetches serves the epoch too."""
        cache = self._known.cache
        if not file.is_remote or self._remote_bytes() > USABLE * cache.limit:
            return file.stream()
        wants = [block_want(file, number) for number in range(-(-file.size // BLOCK))]
        list(on_threads(lambda want: cache.fill(want.name, want.pieces), wants, threads=4))

        def read(start: int, stop: int) -> bytes:
            number, offset = divmod(start, BLOCK)
            return read_entry(cache, wants[number], [(0, offset, min(stop - start, BLOCK - offset))])[0]

        return io.BufferedReader(ExactStream(file.name, file.size, read), CHUNK)

    def _remote_bytes(self) -> int:
        if self._known.remote_bytes is None:
            self._known.remote_bytes = sum(file.size for file in self._found().files if file.is_remote)
        return self._known.remote_bytes

    def _plain_copy(self, file: DataFile) -> tuple[str, Pieces]:
        def pieces() -> Iterator[Any]:
            with file.unchanged(), file.stream() as stream:
                yield from self._unpack(file.name, stream)

        return entry_name("plain", self._index_name(), file.key), pieces

    def _ranged(self, catalog: Catalog) -> NDArray[np.bool_]:
        return super()._ranged(catalog) & ~catalog["packed"].astype(bool)

    def _cached_sizes(self, catalog: Catalog) -> Places:
        copied = catalog["packed"].astype(bool) | catalog.are_remote[catalog.chunk_files]
        return np.maximum(catalog["plain sizes"], 1) * (copied & ~self._ranged(catalog))

    def _entry(self, catalog: Catalog, chunk: int) -> tuple[str, Pieces]:
        return self._plain_copy(catalog.file_of(chunk))
