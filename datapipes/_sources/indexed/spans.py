"""The base of formats whose items are spans of a file's plain bytes: lines, tar members and tokens.

Spans are read with `pread`, which lets other threads run while the disk works, and reports a file that has
shrunk. A memory map does neither, so it serves only where the system calls would be most of the cost.
"""

from __future__ import annotations

import mmap
import os
from typing import Any, TypeVar

from datapipes._sources.indexed.built_in import BuiltInSource
from datapipes._sources.indexed.catalog import Catalog
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._store.errors import unreadable

T_co = TypeVar("T_co", covariant=True)

# A batch may come from more files than a process may have open.
_HELD_AT_ONCE = 32


class _Descriptor(int):
    _map: mmap.mmap | None = None

    def view(self) -> memoryview:
        """As much of the file as is still there: reading a map past that would kill the process."""
        if size := os.lseek(self, 0, os.SEEK_END):
            self._map = self._map or mmap.mmap(self, 0, access=mmap.ACCESS_READ)
        return memoryview(self._map or b"")[:size]

    def close(self) -> None:
        os.close(self)


class SpanSource(BuiltInSource[T_co]):
    def _open_chunk(self, catalog: Catalog, chunk: int, path: str) -> Any:
        return _Descriptor(os.open(path, os.O_RDONLY))


def read_spans(chunks: OpenChunks, numbers: list[int], starts: list[int], sizes: list[int]) -> list[bytes]:
    """The bytes of each span, which is given by its chunk, its offset there and its size."""
    chunks.prepare(distinct := set(numbers))
    if len(distinct) <= _HELD_AT_ONCE:
        handles = {number: chunks[number] for number in distinct}
        data = list(map(os.pread, [handles[number].value for number in numbers], sizes, starts))
    else:
        data = []
        for number, start, size in zip(numbers, starts, sizes):
            handle = chunks[number]
            data.append(os.pread(handle.value, size, start))
    if sum(map(len, data)) != sum(sizes):
        data = [_completed(chunks, *span) for span in zip(data, numbers, starts, sizes)]
    chunks.check(distinct)
    return data


def join_spans(chunks: OpenChunks, numbers: list[int], starts: list[int], sizes: list[int]) -> bytes:
    """The spans end to end. It is quicker than `read_spans` for many small ones."""
    if len(chunks.catalog.files) <= _HELD_AT_ONCE and all(sizes):  # a map must be used often to pay
        chunks.prepare(distinct := set(numbers))
        views = {}
        for number in distinct:
            handle = chunks[number]
            views[number] = handle.value.view()
        data = b"".join([views[n][start : start + size] for n, start, size in zip(numbers, starts, sizes)])
        if len(data) == sum(sizes):  # otherwise `read_spans` says what is wrong
            chunks.check(distinct)
            return data
    return b"".join(read_spans(chunks, numbers, starts, sizes))


def _completed(chunks: OpenChunks, data: bytes, number: int, start: int, size: int) -> bytes:
    """One call reads at most 2 GiB."""
    handle = chunks[number]
    while len(data) < size:
        if not (more := os.pread(handle.value, size - len(data), start + len(data))):
            chunks.check([number])
            raise unreadable(handle.entry or chunks.catalog.file_of(number).name, "it is cut short")
        data += more
    return data
