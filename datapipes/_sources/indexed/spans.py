"""The base of formats whose items are spans of a file's plain bytes: lines, tar members and tokens.

Spans are read with `pread`, which lets other threads run while the disk works, and reports a file that has
shrunk. A memory map does neither, so it serves only where the system calls would be most of the cost.
"""

from __future__ import annotations

import mmap
import os
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from datapipes._random.permutation import Places
from datapipes._samples.gathering import groups
from datapipes._sources.indexed.built_in import BuiltInSource
from datapipes._sources.indexed.catalog import Catalog
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.remote_spans import RemoteFiles, Spans
from datapipes._store.errors import unreadable
from datapipes._store.reading import READ_ONLY, pread

T_co = TypeVar("T_co", covariant=True)

# A batch may come from more files than a process may have open.
_HELD_AT_ONCE = 32
_MAPPED_FROM = 8  # spans of one load


class _Descriptor(int):
    _maps: dict[bool, mmap.mmap]

    def view(self, scattered: bool) -> memoryview:
        """As much of the file as is still there: reading a map past that would kill the process.

        For each page that is missing, the system reads megabytes around it, unless the reads are `scattered`.
        """
        if not (size := os.lseek(self, 0, os.SEEK_END)):
            return memoryview(b"")
        if (mapped := vars(self).setdefault("_maps", {}).get(scattered)) is None:
            mapped = self._maps[scattered] = mmap.mmap(self, 0, access=mmap.ACCESS_READ)
            if scattered and hasattr(mmap, "MADV_RANDOM"):
                mapped.madvise(mmap.MADV_RANDOM)
        return memoryview(mapped)[:size]

    def close(self) -> None:
        os.close(self)


class SpanSource(BuiltInSource[T_co]):
    _decodes_at_once = False
    _padding = 0  # the most bytes between two spans that lie side by side

    def _extents(self, catalog: Catalog, places: Places) -> tuple[Places, Places]:
        """Where in its file each item starts and stops."""
        raise NotImplementedError

    def _spans_of(self, chunks: OpenChunks, places: Places, numbers: Places) -> Spans:
        return Spans(np.arange(len(places)), numbers, *self._extents(chunks.catalog, places))

    def _ranged(self, catalog: Catalog) -> NDArray[np.bool_]:
        """Which chunks are read from their servers by range."""
        return np.array([file.has_ranges for file in catalog.files], bool)[catalog.chunk_files]

    def _cached_sizes(self, catalog: Catalog) -> Places:
        return super()._cached_sizes(catalog) * ~self._ranged(catalog)

    def _remote_files(self, catalog: Catalog) -> RemoteFiles | None:
        return (
            RemoteFiles(catalog, ranged, self._padding) if (ranged := self._ranged(catalog)).any() else None
        )

    def _open_chunk(self, catalog: Catalog, chunk: int, path: str) -> Any:
        return _Descriptor(os.open(path, READ_ONLY))


def read_spans(chunks: OpenChunks, numbers: list[int], starts: list[int], sizes: list[int]) -> list[bytes]:
    """The bytes of each span, which is given by its chunk, its offset there and its size."""
    try:
        if chunks.remote is None:
            return _read_opened(chunks, numbers, starts, sizes)
        if (ranged := chunks.remote.ranged[numbers]).all():
            return chunks.remote.read(numbers, starts, sizes)
        spans = np.array([numbers, starts, sizes], np.int64)
        remote = iter(chunks.remote.read(*spans[:, ranged].tolist()))
        opened = iter(_read_opened(chunks, *spans[:, ~ranged].tolist()))
        return [next(remote if each else opened) for each in ranged.tolist()]
    except MemoryError:
        name = chunks.catalog.file_of(numbers[sizes.index(largest := max(sizes))]).name
        raise MemoryError(
            f"There is no memory for {largest:,} bytes of {name}, of {sum(sizes):,} at once."
        ) from None


def _read_opened(chunks: OpenChunks, numbers: list[int], starts: list[int], sizes: list[int]) -> list[bytes]:
    chunks.prepare(distinct := set(numbers))
    if len(distinct) <= _HELD_AT_ONCE:
        handles = {number: chunks[number] for number in distinct}
        data = list(map(pread, [handles[number].value for number in numbers], sizes, starts))
    else:
        data = []
        for number, start, size in zip(numbers, starts, sizes):
            handle = chunks[number]
            data.append(pread(handle.value, size, start))
    if sum(map(len, data)) != sum(sizes):
        data = [_completed(chunks, *span) for span in zip(data, numbers, starts, sizes)]
    chunks.check(distinct)
    return data


def are_mapped(chunks: OpenChunks) -> bool:
    """Whether all files are local, and so few that their maps are used often enough to pay."""
    return len(chunks.catalog.files) <= _HELD_AT_ONCE and not chunks.catalog.are_remote.any()


def take_spans(
    chunks: OpenChunks, numbers: Places, starts: Places, size: int, scattered: bool
) -> NDArray[Any]:
    """Spans of one size of files that `are_mapped`, as the elements of an array."""
    taken = np.empty(len(starts), f"V{size}")
    for number, turns in groups(numbers):
        handle = chunks[number]
        view = handle.value.view(scattered)
        try:
            own = np.ndarray(len(view) - size + 1, taken.dtype, view, strides=1)[starts[turns]]
        finally:
            chunks.check([number])
        if len(own) == len(taken):
            return own
        taken[turns] = own
    return taken


def join_spans(
    chunks: OpenChunks, numbers: list[int], starts: list[int], sizes: list[int], scattered: bool
) -> bytes:
    """The spans end to end. It is quicker than `read_spans` for many small ones."""
    if len(sizes) >= _MAPPED_FROM and all(sizes) and are_mapped(chunks):
        chunks.prepare(distinct := set(numbers))
        views = {}
        for number in distinct:
            handle = chunks[number]
            views[number] = handle.value.view(scattered)
        data = b"".join([views[n][start : start + size] for n, start, size in zip(numbers, starts, sizes)])
        if len(data) == sum(sizes):  # otherwise `read_spans` says what is wrong
            chunks.check(distinct)
            return data
    return b"".join(read_spans(chunks, numbers, starts, sizes))


def _completed(chunks: OpenChunks, data: bytes, number: int, start: int, size: int) -> bytes:
    """One call reads at most 2 GiB."""
    handle = chunks[number]
    while len(data) < size:
        if not (more := pread(handle.value, size - len(data), start + len(data))):
            chunks.check([number])
            raise unreadable(handle.entry or chunks.catalog.file_of(number).name, "it is cut short")
        data += more
    return data
