"""Stages that join pipes side by side or end to end. They are indexed when their inputs are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from datapipes._core.cursor import Cursor, Fetch, Index, Position, joined
from datapipes._core.errors import at_least
from datapipes._core.graph import Kind, label, walk
from datapipes._core.head import level_of
from datapipes._core.permutation import Positions
from datapipes._core.pipe import IterDataPipe, Stage, as_pipe, length_of
from datapipes._core.run import Run

T_co = TypeVar("T_co", covariant=True)


class Combiner(IterDataPipe[T_co]):
    """A built-in stage with several inputs, `datapipes`."""

    _stage_kind = Kind.GROUP

    def __init__(self, *datapipes: Any) -> None:
        if not datapipes:
            raise ValueError(f"{type(self).__name__} needs at least one pipe.")
        self.datapipes = tuple(map(as_pipe, datapipes))

    def _open_all(self, run: Run, at: Position) -> list[Cursor]:
        return [run.open(pipe, at[place] if at else None) for place, pipe in enumerate(self.datapipes)]

    def _index_all(self, run: Run) -> list[Index] | None:
        indexes = [index for pipe in self.datapipes if (index := run.index(pipe)) is not None]
        return indexes if len(indexes) == len(self.datapipes) else None


def check_paired(stage: Combiner[Any]) -> None:
    """Refuse to pair by position the rows of inputs that are not divided at the same rows."""
    groups = {
        frozenset(id(pipe) for pipe in walk(source) if vars(pipe).get("_regroups_shards"))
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

    def __len__(self) -> int:
        return min(map(length_of, self.datapipes))

    def _planned(self, consumers: list[Any]) -> None:
        check_paired(self)

    def _cursor(self, run: Run, at: Position) -> Cursor:
        sources = self._open_all(run, at)
        return Cursor(zip(*sources), lambda: [source.position() for source in sources], sources[0].origin)

    def _indexed(self, run: Run) -> Index | None:
        if (sources := self._index_all(run)) is None:
            return None

        def select(positions: Positions) -> Fetch:
            fetches = [source.select(positions) for source in sources]
            return lambda start, stop: list(zip(*(fetch(start, stop) for fetch in fetches)))

        length = min((source.length for source in sources if source.length is not None), default=None)
        return Index(length, select, sources[0].origin, any(source.user_code for source in sources))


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

    def __len__(self) -> int:
        return sum(map(length_of, self.datapipes))

    def _cursor(self, run: Run, at: Position) -> Cursor:
        def open_part(number: int, inner: Position) -> Cursor | None:
            return run.open(self.datapipes[number], inner) if number < len(self.datapipes) else None

        return _in_turn(open_part, at, stop_if_empty=False)

    def _indexed(self, run: Run) -> Index | None:
        sources = self._index_all(run) or []
        lengths = [source.length for source in sources if source.length is not None]
        if not sources or len(lengths) < len(sources):
            return None
        starts = np.array([0, *accumulate(lengths)], np.int64)

        def locate(positions: Positions) -> tuple[Positions, Positions]:
            which = np.searchsorted(starts, positions, side="right") - 1
            return which, positions - starts[which]

        return joined(sum(lengths), locate, sources.__getitem__, any(source.user_code for source in sources))


class Cycler(Stage[T_co]):
    """Read the pipe `count` times, or for ever. Each lap has its own shuffles; an empty lap ends it.

    >>> list(Cycler("ab", 2))
    ['a', 'b', 'a', 'b']
    """

    _stage_kind = Kind.GROUP
    _stage_name = "cycle"
    _after_workers = True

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

    def _cursor(self, run: Run, at: Position) -> Cursor:
        def open_lap(number: int, inner: Position) -> Cursor | None:
            over = self.count is not None and number >= self.count
            return None if over else run.lap(number).open(self.datapipe, inner)

        return _in_turn(open_lap, at, stop_if_empty=self.count is None)

    def _indexed(self, run: Run) -> Index | None:
        first = run.lap(0).index(self.datapipe)
        if first is None or not first.length:
            return None if first is None or self.count == 0 else first
        size = first.length

        def lap(number: int) -> Index:
            index = run.lap(number).index(self.datapipe)
            assert index is not None
            return index

        length = None if self.count is None else self.count * size
        return joined(length, lambda positions: np.divmod(positions, size), lap, first.user_code)
