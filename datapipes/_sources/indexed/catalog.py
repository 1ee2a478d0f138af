"""A source's files with their joined indexes, and the arithmetic from an item's place to its chunk."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Places
from datapipes._store.chunk_cache import ChunkCache
from datapipes._store.data_file import DataFile

# Of the arrays in a file's index, the one that every format has: the number of items in each chunk.
COUNTS = "counts"
_NOTHING = np.zeros(0, np.int64)


def bounds_name(name: str) -> str:
    """The array that says where each file's part of the joined array `name` begins."""
    return name + " by file"


def bounds_of(sizes: Iterable[int] | NDArray[Any]) -> Places:
    """Where each of some runs begins, and last where they end."""
    return np.concatenate([[0], np.cumsum(np.asarray(sizes), dtype=np.int64)])


class Catalog:
    """Chunks and items are numbered through all the files. It never changes, so threads can share it."""

    def __init__(self, files: list[DataFile], arrays: Arrays, cache: ChunkCache) -> None:
        self.files, self.arrays, self.cache = files, arrays, cache
        self.counts = self[COUNTS]
        self.chunk_starts = bounds_of(self.counts)  # the place of each chunk's first item
        self.first_chunks = self.file_bounds(COUNTS)  # of each file
        self.file_starts = self.chunk_starts[self.first_chunks]
        self.chunk_files = np.repeat(np.arange(len(files)), np.diff(self.first_chunks))
        self.are_remote = np.array([file.is_remote for file in files])
        self.length = int(self.chunk_starts[-1])

    def __getitem__(self, name: str) -> NDArray[Any]:
        """The arrays of this name in all the files' indexes, joined. An empty file has none."""
        return self.arrays.get(name, _NOTHING)

    def file_bounds(self, name: str) -> Places:
        found = self.arrays.get(bounds_name(name))
        return np.zeros(len(self.files) + 1, np.int64) if found is None else found

    def of_file(self, name: str, number: int) -> NDArray[Any]:
        start, stop = self.file_bounds(name)[number : number + 2]
        return self[name][start:stop]

    def file_of(self, chunk: int) -> DataFile:
        return self.files[self.chunk_files.item(chunk)]

    def chunks_of(self, places: Places) -> Places:
        return self.chunk_starts.searchsorted(places, "right") - 1

    def in_file(self, place: int) -> tuple[DataFile, int]:
        """An item's file, and its number there."""
        number = int(self.file_starts.searchsorted(place, "right")) - 1
        return self.files[number], place - int(self.file_starts[number])
