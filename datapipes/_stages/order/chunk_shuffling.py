"""What `shuffle` needs to know of the chunks of the sources before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from datapipes._core.base import kind_of, label, stage_name
from datapipes._core.graph import inputs
from datapipes._core.traits import Kind
from datapipes._errors.errors import warn
from datapipes._random.permutation import Places
from datapipes._sources.indexed.source import Source
from datapipes._store.chunk_cache import SIZE_VARIABLE
from datapipes._torch_shim import IterPipe, derives

# Beside the open chunks, the cache holds those that the slowest worker still reads and those being fetched.
_HEADROOM = 2


def origins_of(pipe: IterPipe) -> list[IterPipe]:
    """The pipes whose items `pipe` gives one for one, and one pipe after another."""
    if kind_of(pipe) in (Kind.ITEM, Kind.TRANSPARENT) or stage_name(pipe) == "concat":
        return [found for each in inputs(pipe) for found in origins_of(each)]
    return [pipe]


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


def chunk_sizes(pipe: IterPipe) -> Places:
    return np.concatenate([source._catalog().counts for source in chunked_sources(pipe)])


def warn_if_cache_thrashes(pipe: IterPipe, chunks: int | None) -> None:
    """`chunks` is how many the shuffle of `pipe` reads at a time; None for all."""
    sources: list[Source[Any]] = [origin for origin in origins_of(pipe) if derives(origin, Source)]
    if not sources:
        return
    sizes = np.concatenate([[], *(source._sizes_in_cache() for source in sources)])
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
