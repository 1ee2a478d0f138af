"""The base of formats whose items are spans of a file's plain bytes: lines, tar members and tokens.

Spans are read with `pread`, not through a memory map: a mapped file that shrinks kills the process.
"""

from __future__ import annotations

import os
from typing import Any, TypeVar

from datapipes._io.errors import unreadable
from datapipes._sources.indexed.built_in import BuiltInSource
from datapipes._sources.indexed.catalog import Catalog
from datapipes._sources.indexed.open_chunks import OpenChunks

T_co = TypeVar("T_co", covariant=True)


class _Descriptor(int):
    def close(self) -> None:
        os.close(self)


class SpanSource(BuiltInSource[T_co]):
    def _open_chunk(self, catalog: Catalog, chunk: int, path: str) -> Any:
        return _Descriptor(os.open(path, os.O_RDONLY))


def read_spans(chunks: OpenChunks, numbers: list[int], starts: list[int], sizes: list[int]) -> list[bytes]:
    """The bytes of each span, which is given by its chunk, its offset there and its size."""
    chunks.prepare(distinct := set(numbers))
    if len(distinct) == 1:
        handle = chunks[numbers[0]]
        descriptor = handle.value
        data = [os.pread(descriptor, size, start) for start, size in zip(starts, sizes)]
    else:
        data = []
        for number, start, size in zip(numbers, starts, sizes):
            handle = chunks[number]
            data.append(os.pread(handle.value, size, start))
    if sum(map(len, data)) != sum(sizes):
        data = [_completed(chunks, *span) for span in zip(data, numbers, starts, sizes)]
    chunks.check(distinct)
    return data


def _completed(chunks: OpenChunks, data: bytes, number: int, start: int, size: int) -> bytes:
    """One call reads at most 2 GiB."""
    handle = chunks[number]
    while len(data) < size:
        if not (more := os.pread(handle.value, size - len(data), start + len(data))):
            chunks.check([number])
            raise unreadable(handle.entry or chunks.catalog.file_of(number).name, "it is cut short")
        data += more
    return data
