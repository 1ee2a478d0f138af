"""Stages that count their stream. After the sharding point they count once per rank, not per worker."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import torch.distributed as dist

from datapipes._core.base import label, length_of, level_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE, Cursor
from datapipes._core.graph import never_ends, walk
from datapipes._core.index import Fetch, Index
from datapipes._core.lazy_fetch import combined, is_lent, preceded, samples_of
from datapipes._core.position import Position
from datapipes._core.stage import Stage, TransparentStage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import warn
from datapipes._random.permutation import Places
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)


class CountingStage(Stage[T_co]):
    """Gives `_numbered(number, item)` for the first `limit` items."""

    _traits = Traits(Kind.COUNT, after_workers=True)
    limit: int | None = None

    def _numbered(self, number: int, item: Any) -> Any:
        return item

    def __len__(self) -> int:
        return length_of(self.datapipe)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        inner, given = at or (None, 0)
        source = ctx.open(self.datapipe, inner)

        def items() -> Iterator[Any]:
            nonlocal given
            for item in islice(source.items, None if self.limit is None else max(0, self.limit - given)):
                given += 1
                yield self._numbered(given - 1, item)

        return Cursor(items(), lambda: (source.position(), given), source.origin)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if (source := ctx.index(self.datapipe)) is None:
            return None

        def select(positions: Places) -> Fetch:
            fetch, numbers = source.select(positions), positions.tolist()

            def samples(start: int, stop: int) -> Iterator[Any]:
                return map(self._numbered, numbers[start:stop], samples_of(fetch, start, stop))

            return combined([fetch], samples, is_lent(fetch))

        length = min((n for n in (source.length, self.limit) if n is not None), default=None)
        unchanged = type(self)._numbered is CountingStage._numbered
        return Index(
            length,
            select,
            source.origin,
            source.user_code,
            gather=source.gather if unchanged else None,
            trace=source.traced,
        )


class Header(CountingStage[T_co]):
    """Stop after `limit` items; None means no limit.

    Where the input's length is unknown, `len()` is `limit`, with a warning unless the input is endless.

    >>> list(Header(range(100), 3))
    [0, 1, 2]
    """

    _stage_name = "header"

    def __init__(self, source_datapipe: Any, limit: int | None = 10) -> None:
        super().__init__(source_datapipe)
        self.limit = None if limit is None else at_least(0, "limit", limit)

    def _detail(self) -> str:
        return str(self.limit)

    def _declare(self) -> Traits:
        return replace(self._traits, endless=None if self.limit is None else False)

    def _settings(self) -> list[Any]:
        return [self.limit]

    def __len__(self) -> int:
        try:
            length = length_of(self.datapipe)
        except TypeError:
            if self.limit is None:
                raise
            if self.limit and not never_ends(self.datapipe):
                warn(
                    f"The length of the input of header({self.limit}) is unknown, so len() gives the limit, "
                    "and there may be fewer items. If you know their number, add set_length(n)."
                )
            return self.limit
        return length if self.limit is None else min(length, self.limit)


class Enumerator(CountingStage[tuple[int, Any]]):
    """Yield `(index, item)`.

    >>> list(Enumerator("ab", 1))
    [(1, 'a'), (2, 'b')]
    """

    _stage_name = "enumerate"

    def __init__(self, source_datapipe: Any, starting_index: int = 0) -> None:
        super().__init__(source_datapipe)
        self.starting_index = starting_index

    def _numbered(self, number: int, item: Any) -> Any:
        return self.starting_index + number, item


class LengthSetter(TransparentStage[T_co]):
    """State what `len()` returns, without changing the items. After the sharding point it is per rank.

    A pass that ends with another number of items is an error, unless `on_error` may have skipped the rest.

    >>> len(LengthSetter(iter("abc"), 3))
    3
    """

    _stage_name = "set_length"
    _traits = Traits(Kind.TRANSPARENT, states_length=True)
    _known_input: tuple[bool, bool] | None = None

    def __init__(self, source_datapipe: Any, length: int) -> None:
        super().__init__(source_datapipe)
        self.length = at_least(0, "length", length)

    def _detail(self) -> str:
        return str(self.length)

    def __len__(self) -> int:
        return self.length

    def _prepare(self, consumers: list[IterPipe]) -> None:
        """In a loader's tail the stage no longer sees those before it."""
        self._known_input = self._input()

    def _input(self) -> tuple[bool, bool]:
        """Whether the input is sharded, and whether it may skip samples."""
        stages = walk(self.datapipe)
        return self._known_input or (
            any(map(level_of, stages)),
            any(traits_of(each).skips for each in stages),
        )

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """It adds nothing to the position, so it can count only a pass that it sees from the start."""
        source, (sharded, skips) = super()._cursor(ctx, at), self._input()
        if at is not None or (sharded and not _is_only_reader(ctx, self)):
            return source

        def items() -> Iterator[Any]:
            given = 0
            for item in source.items:
                given += item is not HOLE
                yield item
            if given > self.length or (given < self.length and not skips):
                raise wrong_length(self, f"{given:,} items")

        return Cursor(items(), source.position, source.origin, source.holes)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        index = super()._indexed(ctx)
        if index is None or index.length in (None, self.length) or any(self._input()):
            return index
        last, error = (index.length or 0) - 1, wrong_length(self, f"{index.length:,} items")

        def select(places: Places) -> Fetch:
            def check(start: int, stop: int) -> None:
                if last in places[start:stop]:
                    raise error

            return preceded(index.select(places), check)

        return replace(index, select=select, gather=None)


def _is_only_reader(ctx: ReadContext, stage: IterPipe) -> bool:
    """A stated length speaks for a whole rank, and ranks may get different numbers of items."""
    by_hand = any(traits_of(each).applied_shard[1] > 1 for each in walk(stage))
    return ctx.reader.lanes == 1 and not by_hand and not (dist.is_available() and dist.is_initialized())


def wrong_length(stage: IterPipe, found: str) -> ValueError:
    return ValueError(
        f"{label(stage)} is wrong: the pipe gives {found}. A schedule or a trainer that goes by len() would "
        "stop early or late. State the true number, or cut the pipe to length with header()."
    )
