"""The `shuffle` stage: a permutation of all indices where possible, otherwise windows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from operator import length_hint
from typing import Any, TypeVar

from datapipes._core.base import (
    changed_data,
    confirmed,
    kind_of,
    label,
    length_of,
    plans_for_skips,
    traits_of,
)
from datapipes._core.context import ReadContext, Seeds
from datapipes._core.cursor import Cursor
from datapipes._core.graph import inputs
from datapipes._core.index import Index
from datapipes._core.position import Position, checksum, seen_in, split_check, with_check
from datapipes._core.seeded import Shuffling
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import Origin, warn
from datapipes._random.permutation import Permutation, shuffled
from datapipes._random.seeds import derive
from datapipes._stages.batch.batching import UnBatcher
from datapipes._stages.order.chunk_shuffling import chunk_order, chunked_sources, warn_if_cache_thrashes
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)

DEFAULT_WINDOW = 10_000
# The next window fills by so many items for so many outputs: no stall, and few swaps of the generators.
_BLOCK = 64


class Shuffler(Shuffling, Stage[T_co]):
    """Give the items in a new order in each epoch.

    With no `buffer_size`, an indexed input is permuted as a whole, in constant memory. Otherwise the
    items are shuffled within windows of `buffer_size`, by default 10,000.

    `chunks=S` is for a `Source` whose chunks, such as remote files or row groups, do not all fit in the
    machine's cache. It reads S of them at a time, across all ranks, and mixes their items.

    >>> sorted(Shuffler(range(5)))
    [0, 1, 2, 3, 4]
    """

    _stage_name = "shuffle"
    _traits = Traits(Kind.GROUP, after_workers=True, scans_index=True)

    chunks: int | None = None

    def __init__(
        self,
        datapipe: Any,
        *,
        buffer_size: int | None = None,
        unbatch_level: int = 0,
        chunks: int | None = None,
    ) -> None:
        super().__init__(UnBatcher(datapipe, unbatch_level) if unbatch_level else datapipe)
        self.buffer_size = None if buffer_size is None else at_least(1, "buffer_size", buffer_size)
        if chunks is not None:
            if buffer_size is not None:
                raise ValueError(
                    "shuffle() takes chunks= or buffer_size=, not both. For a source, keep chunks=."
                )
            self.chunks = at_least(1, "chunks", chunks)
            chunked_sources(self.datapipe)

    def _detail(self) -> str:
        if self._enabled and self.chunks is not None:
            return f"chunks={self.chunks}"
        return "off" if not self._enabled else "" if self.buffer_size is None else str(self.buffer_size)

    def _settings(self) -> list[Any]:
        return [self._detail()] if self._detail() else []

    def __len__(self) -> int:
        return length_of(self.datapipe)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if not self._enabled:
            return ctx.index(self.datapipe, holes=True)
        source = ctx.index(self.datapipe, holes=True) if self.buffer_size is None else None
        if self.chunks is not None:
            if source is None:
                raise ValueError(
                    f"{label(self)} needs every item of its source, and a stage before it may drop some. "
                    "Put shuffle() right after the source."
                )
            return source.through(source.length, chunk_order(self.datapipe, self.chunks, ctx.key(self)))
        if source is None or source.length is None:
            return None
        return source.through(source.length, Permutation(source.length, ctx.key(self)))

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        if not self._enabled:
            return ctx.open(self.datapipe, at, holes=True)
        if (index := self._indexed(ctx)) is not None:
            if ctx.plain:
                warn_if_cache_thrashes(self.datapipe, self.chunks)
            return ctx.scan(self, index, at)
        if ctx.plain:
            self._warn_if_index_is_lost(ctx)
        return self._windows(ctx, at)

    def _prepare(self, consumers: list[IterPipe]) -> None:
        self._warn_if_index_is_lost(ReadContext(Seeds(0)))
        if self._enabled and self.buffer_size is None:
            warn_if_cache_thrashes(self.datapipe, self.chunks)

    def _warn_if_index_is_lost(self, ctx: ReadContext) -> None:
        """The user may expect a permutation, and get windows because a stage just before drops items."""
        if not self._enabled or self.buffer_size is not None or self.chunks is not None:
            return
        earlier: IterPipe = self.datapipe
        dropping = None
        while kind_of(earlier) in (Kind.ITEM, Kind.TRANSPARENT):
            if traits_of(earlier).filters or plans_for_skips(earlier):
                dropping = earlier
            earlier = inputs(earlier)[0]
        index = None if dropping is None else ctx.index(earlier, holes=True)
        if dropping is not None and index and (index.length or 0) > DEFAULT_WINDOW:
            warn(
                f"shuffle() mixes only {DEFAULT_WINDOW:,} items at a time, because {label(dropping)} may "
                "drop items before it. To shuffle everything, put shuffle() before that stage; otherwise "
                "state buffer_size=."
            )

    def _windows(self, ctx: ReadContext, at: Position) -> Cursor:
        """The position: the input's before the window, a checksum of it after, the window and its outputs."""
        seen = seen_in(at)
        at, check = split_check(at)
        start, expected, number, given = at or (None, 0, 0, 0)
        source = ctx.open(self.datapipe, start, holes=True)
        size, key = self.buffer_size or DEFAULT_WINDOW, ctx.key(self)
        rest: Iterator[Any] = iter(())  # of the block that is being given; `given` counts all of that block
        order: list[int] = []  # of the window
        origins: list[Origin] = []  # of its items, as they were read

        def read(count: int, items: list[Any], places: list[Origin]) -> None:
            if source.take is not None:
                taken, taken_from = source.take(count)
                items += taken
                places += taken_from
                return
            where = source.origin
            for item in islice(source.items, count):
                items.append(item)
                places.append(where())

        def blocks() -> Iterator[Iterator[Any]]:
            nonlocal start, expected, check, seen, number, given, rest, order, origins
            coming: list[Any] = []
            coming_from: list[Origin] = []
            read(size, coming, coming_from)
            # A window with other contents would repeat some samples and lose others.
            if given:
                if given > len(coming) or checksum(source.position(), checks=False) != expected:
                    raise changed_data(self)
                confirmed(self, check, checksum(source.position()))
                confirmed(self, seen, checksum(source.position(), seen=True))
            while coming:
                end, more = source.position(), len(coming) == size
                expected, check, seen = checksum(end, checks=False), checksum(end), checksum(end, seen=True)
                order, origins = shuffled(len(coming), derive(key, number)).tolist(), coming_from
                window = [coming[place] for place in reversed(order[given:])]
                coming, coming_from = [], []
                while window:  # each item is let go as it is given, so two windows need the memory of one
                    count = min(_BLOCK, size // 4 + 1, len(window))
                    rest = reversed(window[-count:])
                    del window[-count:]
                    given += count
                    yield rest
                    if more:
                        read(min(count, size - len(coming)), coming, coming_from)
                if more:
                    read(size - len(coming), coming, coming_from)
                start, number, given = end, number + 1, 0

        def position() -> Position:
            place = start, expected if given else 0, number, given - length_hint(rest)
            if not given:
                return place
            return with_check(place, None if check == expected else check, None if seen == check else seen)

        def origin() -> Origin:
            return origins[order[given - length_hint(rest) - 1]] if order else None

        return Cursor.of_blocks(blocks(), position, origin, source.holes)
