"""What `shuffle` needs to know of the chunks of the sources before it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from datapipes._core.base import kind_of, label, stage_name
from datapipes._core.graph import inputs
from datapipes._core.traits import Kind
from datapipes._errors.errors import warn
from datapipes._random.chunk_order import ChunkOrder
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import bounds_of
from datapipes._sources.indexed.source import Source
from datapipes._store.chunk_cache import SIZE_VARIABLE
from datapipes._torch_shim import IterPipe, derives

# Beside the open chunks, the cache holds those that the slowest worker still reads and those being fetched.
_HEADROOM = 2

Move = Callable[[Places], Places]


class _Chunks(NamedTuple):
    """How a pipe's items lie in the chunks of its sources."""

    sizes: Places  # the number of its items in each chunk
    items: Places | None = None  # their numbers, chunk after chunk. None if they come in that order


def _keeps_chunks(pipe: IterPipe) -> bool:
    return kind_of(pipe) in (Kind.ITEM, Kind.TRANSPARENT) or stage_name(pipe) in (
        "cache",
        "concat",
        "random_split",
    )


def origins_of(pipe: IterPipe) -> list[IterPipe]:
    """The pipes whose items `pipe` gives, or a part of them, one pipe after another."""
    return [found for each in inputs(pipe) for found in origins_of(each)] if _keeps_chunks(pipe) else [pipe]


def chunked_sources(pipe: IterPipe) -> list[Source[object]]:
    sources = []
    for origin in origins_of(pipe):
        if not isinstance(origin, Source):
            raise TypeError(
                f"shuffle(chunks=) needs the chunks of a source such as JsonlSource, and {label(origin)} has "
                "none. Put it right after the source, or use shuffle() without chunks=."
            )
        sources.append(origin)
    return sources


def chunk_order(pipe: IterPipe, streams: int, key: int) -> Move:
    """The order of `pipe.shuffle(chunks=streams)`."""

    @functools.cache  # plans make many of these, and call few
    def made() -> tuple[ChunkOrder, Places | None]:
        sizes, items = _chunks_of(pipe)
        return ChunkOrder(sizes, streams, key), items

    def move(positions: Places) -> Places:
        order, items = made()
        return order(positions) if items is None else items[order(positions)]

    return move


def chunk_sizes(pipe: IterPipe) -> Places:
    return _chunks_of(pipe).sizes


def _chunks_of(pipe: Any) -> _Chunks:
    if isinstance(pipe, Source):
        whole, chosen = _Chunks(pipe._catalog().counts), pipe._chosen
        if chosen is None:
            return whole
        if chosen.by_chunk is None:
            chosen.by_chunk = _among(whole, len(chosen.places), pipe._in_whole, chosen.ascending)
        return _Chunks(*chosen.by_chunk)
    parts = list(map(_chunks_of, inputs(pipe)))
    if stage_name(pipe) == "random_split":
        return _among(parts[0], len(pipe), pipe._rows(), ascending=True)
    if len(parts) == 1:
        return parts[0]
    sizes = np.concatenate([part.sizes for part in parts])
    if all(part.items is None for part in parts):
        return _Chunks(sizes)
    starts = bounds_of([part.sizes.sum() for part in parts])
    items = [np.arange(part.sizes.sum()) if part.items is None else part.items for part in parts]
    return _Chunks(sizes, np.concatenate([start + each for start, each in zip(starts, items)]))


def _among(whole: _Chunks, count: int, place_of: Move, ascending: bool) -> _Chunks:
    """The chunks of `count` items, given the place of each among those of `whole`."""
    bounds = bounds_of(whole.sizes)
    if ascending and whole.items is None:  # bisect for all bounds at once, and so list no item
        low, high = np.zeros(len(bounds), np.int64), np.full(len(bounds), count)
        while len(left := np.flatnonzero(low < high)):
            middle = (low[left] + high[left]) // 2
            before = place_of(middle) < bounds[left]
            low[left[before]], high[left[~before]] = middle[before] + 1, middle[~before]
        return _Chunks(np.diff(low))
    places = place_of(np.arange(count))
    numbers = bounds.searchsorted(places if whole.items is None else np.argsort(whole.items)[places], "right")
    return _Chunks(np.bincount(numbers - 1, minlength=len(whole.sizes)), np.argsort(numbers, kind="stable"))


def warn_if_cache_thrashes(pipe: IterPipe, chunks: int | None) -> None:
    """`chunks` is how many the shuffle of `pipe` reads at a time; None for all."""
    sources: list[Source[Any]] = [origin for origin in origins_of(pipe) if derives(origin, Source)]
    if not sources:
        return
    sizes = np.concatenate([[], *(source._sizes_in_cache() for source in sources)])
    if any(source._chosen for source in sources):  # a chunk with no chosen item is never read
        sizes = sizes[np.concatenate([_chunks_of(source).sizes for source in sources]) > 0]
    if not sizes.any() or sizes.sum() <= (limit := sources[0]._catalog().cache.limit):
        return
    if chunks is None or chunks * sizes.mean() > limit:
        fitting = 1 << max(0, int(limit / (_HEADROOM * sizes.mean())).bit_length() - 1)
        needed = sizes.sum() if chunks is None else min(sizes.sum(), chunks * sizes.mean())
        warn(
            f"shuffle({'' if chunks is None else f'chunks={chunks}'}) reads from {needed / 1e6:,.1f} MB of "
            f"fetched or decoded chunks at a time, and the cache holds {limit / 1e6:,.1f} MB, so they will "
            f"be made again and again. Use shuffle(chunks={fitting}), or raise {SIZE_VARIABLE}."
        )
