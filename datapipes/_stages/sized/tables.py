"""Arrays that take a pass over all samples to make, so that one process of a machine makes them for all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from datapipes._errors.errors import warn
from datapipes._formats.index_file import Arrays, index_pieces, map_index
from datapipes._random.permutation import Places
from datapipes._store.chunk_cache import CANNOT_WRITE, ChunkCache, entry_name

T = TypeVar("T")

# So many samples are worked on at a time: few enough for the processor's cache, and a multiple of 16.
SEGMENT = 1 << 17
# One process works while the machine's others wait for it, so it may use more than its share of the cores.
_THREADS = 32
_FORMAT = 1


def by_segment(count: int, work: Callable[[Places], T]) -> Iterator[T]:
    """What `work` makes of each segment of `range(count)`, in order."""

    def one(start: int) -> T:
        return work(np.arange(start, min(start + SEGMENT, count), dtype=np.int64))

    yield one(0)  # also fills whatever `work` sets up at its first call
    if count > SEGMENT:
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
            yield from pool.map(one, range(SEGMENT, count, SEGMENT))


def sorted_places(segments: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """The places of all the segments' values, by value and then by place, in the smallest type."""
    places = np.argsort(np.concatenate(list(segments)), kind="stable")
    return places.astype(np.min_scalar_type(len(places)))


def runs(starts: Places, counts: Places) -> Places:
    """`range(start, start + count)` for each pair, one after another."""
    return np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)


def shared_table(count: int, key: object, make: Callable[[], Arrays]) -> Arrays:
    """`make()`, mapped from the machine's cache. `key` is all that decides it, for `count` samples."""
    if count <= SEGMENT:
        return make()
    cache, name = ChunkCache(), entry_name("table", _FORMAT, count, key)
    try:
        return cache.open(name, lambda: index_pieces(name, make()), _mapped)
    except OSError as error:
        if error.errno not in CANNOT_WRITE:
            raise
        warn(f"{error.strerror} Until then, each process makes its own plan of the epoch.")
        return make()


def _mapped(path: str) -> Arrays:
    if (stored := map_index(path)) is None:
        with suppress(FileNotFoundError):
            os.unlink(path)  # the cache then makes it again
        raise ValueError(f"{path} is damaged each time it is written. Check that disk.")
    return stored.arrays
