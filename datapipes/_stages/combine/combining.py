"""Stages that join pipes side by side or end to end. They are indexed when their inputs are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from typing import Any, TypeVar

import numpy as np

from datapipes._core.base import label, length_of, level_of, traits_of
from datapipes._core.chains import Chained, Concatenation
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE, Cursor
from datapipes._core.graph import walk
from datapipes._core.index import Fetch, FetchBatch, Index, Trace, joined
from datapipes._core.lazy_fetch import combined, is_lent, samples_of
from datapipes._core.meters import Meter
from datapipes._core.pipe import IterDataPipe, as_pipe
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._random.permutation import Places
from datapipes._samples.copying import copy_item
from datapipes._samples.gathering import as_fields
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)

# Concats in a row. Up to here, released states have a position for each, and checksums of those.
_NESTED_POSITIONS_UP_TO = 500
_LEAF = "leaf"


class Combiner(Chained, IterDataPipe[T_co]):
    """A built-in stage with several inputs, `datapipes`."""

    _traits = Traits(Kind.GROUP)
    _input_names = ("datapipes",)

    def __init__(self, *datapipes: Any) -> None:
        if not datapipes:
            raise ValueError(f"{type(self).__name__} needs at least one pipe.")
        self.datapipes = tuple(map(as_pipe, datapipes))
        self._follow(*self.datapipes)

    def _open_all(self, ctx: ReadContext, at: Position, holes: bool = False) -> list[Cursor]:
        return [ctx.open(pipe, at[place] if at else None, holes) for place, pipe in enumerate(self.datapipes)]

    def _index_all(self, ctx: ReadContext, holes: bool = False) -> list[Index] | None:
        indexes = []
        for pipe in self._parts():
            if (index := ctx.index(pipe, holes)) is None:
                return None
            indexes.append(index)
        return indexes

    def _parts(self) -> Sequence[IterPipe]:
        """The pipes that it reads."""
        return self.datapipes


class Pairing(Combiner[tuple[Any, ...]]):
    """Pairs the items of its inputs by position. One that `on_error` skips takes its partners along."""

    _traits = Traits(Kind.GROUP, resumes_in_place=True)

    def _rows(self, *sources: Iterator[Any]) -> Iterator[tuple[Any, ...]]:
        return zip(*sources)

    def _prepare(self, consumers: list[IterPipe]) -> None:
        """Refuse inputs that are not divided at the same rows."""
        if not self._stage_plan.follows_regrouping:
            return
        groups = {
            frozenset(id(pipe) for pipe in walk(source) if traits_of(pipe).regroups_shards)
            for source in self.datapipes
        }
        if len(groups) > 1 and any(map(level_of, walk(self))):
            raise ValueError(
                f"An input of {label(self)} is sharded by Parquet row groups, which need not match those of "
                f"the others, so the wrong rows could be paired. Shard once after {label(self)}, or, if the "
                "row groups do match, write list_row_groups().sharding_filter().read_parquet()."
            )

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        sources = self._open_all(ctx, at, holes=True)
        if any(source.holes for source in sources) and all(map(_shows_its_skips, self.datapipes, sources)):
            rows = _whole(self._rows(*map(iter, sources)), ctx.meter(self))
        else:
            rows = self._rows(*(source.without_holes() for source in sources))
        return Cursor(rows, lambda: [source.position() for source in sources], sources[0].origin)


def _shows_its_skips(pipe: IterPipe, source: Cursor) -> bool:
    """Whether its holes are just the skipped samples. A batch hides those, and a filter adds others."""
    traits = list(map(traits_of, walk(pipe)))
    return not any(each.filters if source.holes else each.skips for each in traits)


def _whole(rows: Iterator[tuple[Any, ...]], meter: Meter) -> Iterator[tuple[Any, ...]]:
    for row in rows:
        if not (lost := sum(item is HOLE for item in row)):
            yield row
        elif lost < len(row):
            meter.drop(1)


class Zipper(Pairing):
    """Yield tuples of one item from each pipe, until the shortest ends.

    Where `on_error` skips a sample of one pipe, the whole tuple is left out, so that the others still match.

    >>> list(Zipper("ab", range(5)))
    [('a', 0), ('b', 1)]
    """

    _stage_name = "zip"

    def __len__(self) -> int:
        return min(map(length_of, self.datapipes))

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if (sources := self._index_all(ctx)) is None:
            return None

        def select(positions: Places) -> Fetch:
            fetches = [source.select(positions) for source in sources]

            def side(fetch: Fetch, start: int, stop: int) -> Iterator[Any]:
                samples = samples_of(fetch, start, stop)
                return map(copy_item, samples) if is_lent(fetch) else samples  # two sides may share a buffer

            return combined(fetches, lambda *span: zip(*(side(fetch, *span) for fetch in fetches)), False)

        gathers = [source.gather for source in sources if source.gather is not None]

        def gather(places: Places) -> FetchBatch:
            fetches = [each(places) for each in gathers]
            return lambda start, stop, allocate: as_fields(
                [fetch(start, stop, allocate) for fetch in fetches]
            )

        def trace(place: int) -> Trace:
            sides = zip_longest(*(source.traced(place) for source in sources), fillvalue=[])
            return [[found for side in sample for found in side] for sample in sides]

        length = min((source.length for source in sources if source.length is not None), default=None)
        index = Index(
            length, select, sources[0].origin, any(source.user_code for source in sources), trace=trace
        )
        return replace(index, gather=gather) if len(gathers) == len(sources) else index


def _in_turn(
    open_part: Callable[[int, Position], Cursor | None], at: Position, stop_if_empty: bool
) -> Cursor:
    """Read parts 0, 1, ... one after another, until `open_part` returns None."""
    number, inner = at or (0, None)
    part: Cursor | None = None

    def items() -> Iterator[Any]:
        nonlocal number, inner, part
        while (part := open_part(number, inner)) is not None:
            empty = inner is None
            for item in part.items:
                empty = False
                yield item
            part = None
            if empty and stop_if_empty:
                return
            number, inner = number + 1, None

    return Cursor(
        items(), lambda: (number, part.position() if part else inner), lambda: part.origin() if part else None
    )


class Concater(Concatenation, Combiner[T_co]):
    """Yield the items of each pipe in turn.

    >>> list(Concater("ab", "c"))
    ['a', 'b', 'c']
    """

    _stage_name = "concat"
    _traits = Traits(Kind.GROUP, resumes_in_place=True)

    def __init__(self, *datapipes: Any) -> None:
        super().__init__(*datapipes)
        self._count_nesting()

    def __len__(self) -> int:
        return sum(map(length_of, self._parts()))

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """The position is `(part, its position)`, or in a very long chain `{_LEAF: (leaf, ...)}`."""
        leaves = self._leaves(self.datapipes) if self._is_long or isinstance(at, dict) else []
        parts = [pipe for pipe, _ in leaves] or self.datapipes

        def open_part(number: int, inner: Position) -> Cursor | None:
            return ctx.open(parts[number], inner) if number < len(parts) else None

        if not leaves:
            return _in_turn(open_part, at, stop_if_empty=False)
        cursor = _in_turn(open_part, self._among_leaves(at), stop_if_empty=False)

        def position() -> Position:
            if self._nesting > _NESTED_POSITIONS_UP_TO:
                return {_LEAF: cursor.position()}
            number, inner = cursor.position()
            path = leaves[number][1] if number < len(leaves) else (len(self.datapipes), None)
            while path is not None:
                place, path = path
                if place or inner is not None or path is None:  # a part that has not begun has none
                    inner = place, inner
            return inner

        return Cursor(cursor.items, position, cursor.origin)

    def _among_leaves(self, at: Position) -> Position:
        if isinstance(at, dict):
            return at[_LEAF]
        pipes: tuple[Any, ...] = (self,)
        passed = 0
        while at is not None and pipes and self._joins(pipes[0]):
            (number, at), inner = at, pipes[0].datapipes
            passed += len(self._leaves(inner[:number]))
            pipes = inner[number:][:1]
        return passed, at

    def _indexed(self, ctx: ReadContext) -> Index | None:
        sources = self._index_all(ctx, holes=True) or []
        lengths = [source.length for source in sources if source.length is not None]
        if not sources or len(lengths) < len(sources):
            return None
        starts = np.array([0, *accumulate(lengths)], np.int64)

        def locate(positions: Places) -> tuple[Places, Places]:
            which = np.searchsorted(starts, positions, side="right") - 1
            return which, positions - starts[which]

        return joined(sum(lengths), locate, sources.__getitem__, sources)


class Cycler(Stage[T_co]):
    """Read the pipe `count` times, or for ever. Each lap has its own shuffles; an empty lap ends it.

    >>> list(Cycler("ab", 2))
    ['a', 'b', 'a', 'b']
    """

    _stage_name = "cycle"
    _traits = Traits(Kind.GROUP, after_workers=True, resumes_in_place=True)

    def __init__(self, source_datapipe: Any, count: int | None = None) -> None:
        super().__init__(source_datapipe)
        self.count = None if count is None else at_least(0, "count", count)

    def _declare(self) -> Traits:
        return replace(self._traits, endless=True) if self.count is None else self._traits

    def _detail(self) -> str:
        return "" if self.count is None else str(self.count)

    def _settings(self) -> list[Any]:
        return [self.count]

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("cycle() without a count is endless and has no length. Add header(n) to end it.")
        return self.count * length_of(self.datapipe)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        def open_lap(number: int, inner: Position) -> Cursor | None:
            over = self.count is not None and number >= self.count
            return None if over else ctx.lap(number, self.count is None).open(self.datapipe, inner)

        return _in_turn(open_lap, at, stop_if_empty=self.count is None)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        first = ctx.lap(0, self.count is None).index(self.datapipe, holes=True)
        if first is None or not first.length:
            return None if first is None or self.count == 0 else first
        size = first.length

        def lap(number: int) -> Index:
            index = ctx.lap(number, self.count is None).index(self.datapipe, holes=True) if number else first
            assert index is not None
            return index

        length = None if self.count is None else self.count * size
        return joined(length, lambda positions: np.divmod(positions, size), lap, [first])
