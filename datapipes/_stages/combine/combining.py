"""Stages that join pipes side by side or end to end. They are indexed when their inputs are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from datapipes._core.base import label, length_of, level_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.graph import walk
from datapipes._core.index import Fetch, FetchBatch, Index, joined
from datapipes._core.pipe import IterDataPipe, as_pipe
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._util.checks import at_least
from datapipes._util.gathering import as_fields
from datapipes._util.permutation import Places
from datapipes._util.torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)


class Combiner(IterDataPipe[T_co]):
    """A built-in stage with several inputs, `datapipes`."""

    _traits = Traits(Kind.GROUP)
    _input_names = ("datapipes",)

    def __init__(self, *datapipes: Any) -> None:
        if not datapipes:
            raise ValueError(f"{type(self).__name__} needs at least one pipe.")
        self.datapipes = tuple(map(as_pipe, datapipes))

    def _open_all(self, ctx: ReadContext, at: Position) -> list[Cursor]:
        return [ctx.open(pipe, at[place] if at else None) for place, pipe in enumerate(self.datapipes)]

    def _index_all(self, ctx: ReadContext, holes: bool = False) -> list[Index] | None:
        indexes = [index for pipe in self.datapipes if (index := ctx.index(pipe, holes)) is not None]
        return indexes if len(indexes) == len(self.datapipes) else None


def check_paired(stage: Combiner[Any]) -> None:
    """Refuse to pair by position the rows of inputs that are not divided at the same rows."""
    groups = {
        frozenset(id(pipe) for pipe in walk(source) if traits_of(pipe).regroups_shards)
        for source in stage.datapipes
    }
    if len(groups) > 1 and any(map(level_of, walk(stage))):
        raise ValueError(
            f"An input of {label(stage)} is sharded by Parquet row groups, which need not match those of "
            f"the others, so the wrong rows could be paired. Shard once after {label(stage)}, or, if the row "
            "groups do match, write list_row_groups().sharding_filter().read_parquet()."
        )


class Zipper(Combiner[tuple[Any, ...]]):
    """Yield tuples of one item from each pipe, until the shortest ends.

    >>> list(Zipper("ab", range(5)))
    [('a', 0), ('b', 1)]
    """

    _stage_name = "zip"
    _traits = Traits(Kind.GROUP, resumes_in_place=True)

    def __len__(self) -> int:
        return min(map(length_of, self.datapipes))

    def _prepare(self, consumers: list[IterPipe]) -> None:
        check_paired(self)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        sources = self._open_all(ctx, at)
        return Cursor(zip(*sources), lambda: [source.position() for source in sources], sources[0].origin)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if (sources := self._index_all(ctx)) is None:
            return None

        def select(positions: Places) -> Fetch:
            fetches = [source.select(positions) for source in sources]
            return lambda start, stop: list(zip(*(fetch(start, stop) for fetch in fetches)))

        gathers = [source.gather for source in sources if source.gather is not None]

        def gather(places: Places) -> FetchBatch:
            fetches = [each(places) for each in gathers]
            return lambda start, stop, allocate: as_fields(
                [fetch(start, stop, allocate) for fetch in fetches]
            )

        length = min((source.length for source in sources if source.length is not None), default=None)
        index = Index(length, select, sources[0].origin, any(source.user_code for source in sources))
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


class Concater(Combiner[T_co]):
    """Yield the items of each pipe in turn.

    >>> list(Concater("ab", "c"))
    ['a', 'b', 'c']
    """

    _stage_name = "concat"
    _traits = Traits(Kind.GROUP, resumes_in_place=True)

    def __len__(self) -> int:
        return sum(map(length_of, self.datapipes))

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        def open_part(number: int, inner: Position) -> Cursor | None:
            return ctx.open(self.datapipes[number], inner) if number < len(self.datapipes) else None

        return _in_turn(open_part, at, stop_if_empty=False)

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
            return None if over else ctx.lap(number).open(self.datapipe, inner)

        return _in_turn(open_lap, at, stop_if_empty=self.count is None)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        first = ctx.lap(0).index(self.datapipe, holes=True)
        if first is None or not first.length:
            return None if first is None or self.count == 0 else first
        size = first.length

        def lap(number: int) -> Index:
            index = ctx.lap(number).index(self.datapipe, holes=True)
            assert index is not None
            return index

        length = None if self.count is None else self.count * size
        return joined(length, lambda positions: np.divmod(positions, size), lap, [first])
