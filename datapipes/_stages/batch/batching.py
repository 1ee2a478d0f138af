"""Stages that make batches, turn them into tensors and take them apart."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import default_collate

from datapipes._core.base import batching_of, function_name, length_of
from datapipes._core.batching import Batching
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.index import BLOCK, Fetch, Index, Trace
from datapipes._core.item_stage import ItemStage
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits, amended
from datapipes._errors.checks import at_least, check_callable
from datapipes._errors.errors import add_note
from datapipes._random.permutation import Places
from datapipes._samples.collate import Allocate, collate_exactly
from datapipes._stages.batch.padding import pad_collate_into, pad_options
from datapipes._torch_shim import DataChunk

T_co = TypeVar("T_co", covariant=True)


class Batcher(Stage[Any]):
    """Put items into lists of `batch_size`. The last may be short, unless `drop_last` drops it.

    >>> list(Batcher(range(5), 2))
    [[0, 1], [2, 3], [4]]
    """

    _stage_name = "batch"
    _traits = Traits(Kind.BATCH)

    def __init__(
        self, datapipe: Any, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> None:
        super().__init__(datapipe)
        self.batch_size = at_least(1, "batch_size", batch_size)
        self.drop_last = drop_last
        self.wrapper_class = wrapper_class

    def _detail(self) -> str:
        return f"{self.batch_size}{', drop_last' * bool(self.drop_last)}"

    def _declare(self) -> Traits:
        return Traits(
            Kind.BATCH, batching=Batching(self.batch_size, bool(self.drop_last), self.wrapper_class)
        )

    def _tunables(self) -> dict[str, Any]:
        return {"drop_last": True} if self.drop_last else {}  # most states are spared the entry

    def __len__(self) -> int:
        return batching_of(self).count(length_of(self.datapipe))

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        source, batching, meter = ctx.open(self.datapipe, at), batching_of(self), ctx.meter(self)

        def items() -> Iterator[Any]:
            size, take = self.batch_size, source.take
            while batch := take(size)[0] if take else list(islice(source.items, size)):
                yield from batching.batches(batch, meter)

        return Cursor(items(), source.position)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        source, size, batching = ctx.index(self.datapipe), self.batch_size, batching_of(self)
        if source is None or batching.parts > 1:
            return None

        def members(numbers: Places) -> tuple[Places, Places]:
            places = numbers[:, None] * size + np.arange(min(size, source.length or size))
            inside = places < (source.length or np.inf)
            return places[inside], inside.sum(1)

        def batch(number: int, items: list[Any]) -> Any:
            if self.drop_last and source.length is not None:
                left = source.length - (number + 1) * size
                ctx.meter(self).drop(left if 0 < left < size else 0)
            return batching.wrapper(items)

        length = None if source.length is None else batching.count(source.length)
        return index_of_batches(source, length, size, members, batch)


def index_of_batches(
    source: Index,
    length: int | None,
    usual_size: int,
    members: Callable[[Places], tuple[Places, Places]],
    batch: Callable[[int, list[Any]], Any],
) -> Index:
    """For the numbers of some batches, `members` gives their items' places and how many each batch has."""
    together = max(1, BLOCK // usual_size)  # batches whose items are selected in one call

    def select(numbers: Places) -> Fetch:
        @functools.lru_cache(1)
        def part(which: int) -> tuple[Fetch, list[int]]:
            places, counts = members(numbers[which * together :][:together])
            return source.select(places), [0, *counts.cumsum().tolist()]

        def load(turn: int) -> Any:
            (fetch, starts), own = part(turn // together), turn % together
            return batch(int(numbers[turn]), fetch(starts[own], starts[own + 1]))

        part(0)  # selecting is what tells a remote source to fetch ahead
        return lambda start, stop: [load(turn) for turn in range(start, min(stop, len(numbers)))]

    def places_in(number: int) -> list[int]:
        return members(np.array([number], np.int64))[0].tolist()

    def trace(number: int) -> Trace:
        return [sample for place in places_in(number) for sample in source.traced(place)]

    return Index(length, select, lambda _: None, source.user_code, trace=trace)  # a batch has no one origin


class UnBatcher(ExpandStage[T_co]):
    """Undo `unbatch_level` levels of lists; -1 undoes all.

    >>> list(UnBatcher([[[0, 1], [2]], [[3]]], -1))
    [0, 1, 2, 3]
    """

    _stage_name = "unbatch"
    _traits = Traits(Kind.EXPAND)

    def __init__(self, datapipe: Any, unbatch_level: int = 1) -> None:
        super().__init__(datapipe)
        self.unbatch_level = at_least(-1, "unbatch_level", unbatch_level)

    def _settings(self) -> list[Any]:
        return [self.unbatch_level]

    def expand(self, item: Any) -> Iterable[T_co]:
        return self._flatten(item, self.unbatch_level)

    def _flatten(self, item: Any, levels: int) -> Iterator[Any]:
        if levels != 0 and isinstance(item, list):
            for part in item:
                yield from self._flatten(part, levels - 1)
        elif levels > 0:
            raise IndexError(
                f"unbatch_level={self.unbatch_level} reaches a {type(item).__name__}, which is not a list. "
                "Use a lower level, or flatmap() for other iterables."
            )
        else:
            yield item


class Collator(ItemStage[Any]):
    """Turn each batch into tensors as torch's `default_collate` does, or with your own `collate_fn`.

    As the last stage in a worker, the default and `pad_collate` write straight into shared memory.

    >>> list(Collator([[(0, "a"), (1, "b")]]))
    [[tensor([0, 1]), ('a', 'b')]]
    """

    _stage_name = "collate"
    _traits = Traits(Kind.ITEM, user_code=True, collates=True)

    def __init__(
        self,
        datapipe: Any,
        conversion: Callable[..., Any] | None = default_collate,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(datapipe)
        chosen = conversion if collate_fn is None else collate_fn
        self.fn = default_collate if chosen is None else check_callable("collate_fn", chosen)

    def _declare(self) -> Traits:
        default = self.fn is default_collate
        stacks = default and type(self) is Collator
        lends = not default and pad_options(self.fn) is None
        return amended(super()._declare(), user_code=not default, lends=lends, stacks=stacks)

    def _detail(self) -> str:
        return "" if self.fn is default_collate else function_name(self.fn)

    def _users_code(self) -> object:
        return self.fn

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        allocate = ctx.links.allocate if self._stage_plan.is_last else None
        if (options := pad_options(self.fn)) is not None:
            return functools.partial(pad_collate_into, allocate, **options)
        return functools.partial(_unpadded, allocate) if self.fn is default_collate else self.fn


def _unpadded(allocate: Allocate | None, batch: Any) -> Any:
    try:
        return collate_exactly(allocate, batch)
    except RuntimeError as error:
        if "equal size" in str(error):  # torch's words, for tensors and for lists
            add_note(error, "For sequences of different lengths, use collate(pad_collate).")
        raise
