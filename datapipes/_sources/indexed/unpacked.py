"""The base of formats that are read a file at a time: in place if it is local and plain, or else from a plain
copy in the cache."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import IO, Any, TypeVar

import numpy as np

from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import Catalog
from datapipes._sources.indexed.spans import SpanSource
from datapipes._store.chunk_cache import Pieces, entry_name
from datapipes._store.data_file import DataFile
from datapipes._store.progress import Report

T_co = TypeVar("T_co", covariant=True)

_START = 512  # the bytes by which a format knows how a file is packed


def _open(path: str) -> IO[bytes]:
    return open(path, "rb")


class UnpackedSource(SpanSource[T_co]):
    """Each file is one chunk, and offsets in its index are those of its plain bytes."""

    def _is_plain(self, start: bytes) -> bool:
        raise NotImplementedError

    def _unpack(self, name: str, stream: IO[bytes]) -> Iterator[Any]:
        """The plain bytes of a file, in pieces."""
        raise NotImplementedError

    def _scan_plain(self, file: DataFile, stream: IO[bytes], report: Report) -> Arrays:
        raise NotImplementedError

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        cache = self._known.cache
        in_place = not file.is_remote and self._is_plain(file.read(0, _START, cache))
        with _open(file.path) if in_place else cache.open(*self._plain_copy(file), _open) as stream:
            size = os.fstat(stream.fileno()).st_size
            arrays = self._scan_plain(file, stream, lambda offset: report(offset / max(size, 1)))
        return arrays | {"plain sizes": np.array([size], np.int64), "packed": np.array([not in_place])}

    def _plain_copy(self, file: DataFile) -> tuple[str, Pieces]:
        def pieces() -> Iterator[Any]:
            with file.unchanged(), file.stream() as stream:
                yield from self._unpack(file.name, stream)

        return entry_name("plain", self._index_name(), file.key), pieces

    def _cached_sizes(self, catalog: Catalog) -> Places:
        copied = catalog["packed"].astype(bool) | catalog.are_remote[catalog.chunk_files]
        return np.maximum(catalog["plain sizes"], 1) * copied

    def _entry(self, catalog: Catalog, chunk: int) -> tuple[str, Pieces]:
        return self._plain_copy(catalog.file_of(chunk))
