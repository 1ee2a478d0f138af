"""Stages that make batches, turn them into tensors and take them apart."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import default_collate

from datapipes._core.collate import collate
from datapipes._core.cursor import Cursor, Fetch, Index, Position
from datapipes._core.errors import at_least, check_callable
from datapipes._core.graph import Kind, function_name
from datapipes._core.group_stages import ExpandStage
from datapipes._core.item_stage import ItemStage
from datapipes._core.permutation import Positions
from datapipes._core.pipe import Stage, length_of
from datapipes._core.run import BLOCK, Run
from datapipes._core.tally import Count
from datapipes._core.torch_shim import DataChunk

T_co = TypeVar("T_co", covariant=True)


class Batcher(Stage[Any]):
    """Put items into lists of `batch_size`. The last may be short, unless `drop_last` drops it.

    >>> list(Batcher(range(5), 2))
    [[0, 1], [2, 3], [4]]
    """

    _stage_kind = Kind.BATCH
    _stage_name = "batch"
    _peer = (
        0,
        1,
    )  # set by the plan: this rank's index among the ranks that split each batch, and their number

    def __init__(
        self, datapipe: Any, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> None:
        super().__init__(datapipe)
        self.batch_size = at_least(1, "batch_size", batch_size)
        self.drop_last = drop_last
        self.wrapper_class = wrapper_class

    def _detail(self) -> str:
        return f"{self.batch_size}{', drop_last' * bool(self.drop_last)}"

    def _batches(self, items: int) -> int:
        return items // self.batch_size + (items % self.batch_size >= self._smallest)

    @property
    def _smallest(self) -> int:
        """A shorter batch is dropped."""
        return self.batch_size if self.drop_last else self._peer[1]

    def _part(self, size: int) -> slice:
        """This rank's part of a batch of `size`, cut as `torch.tensor_split` does."""
        index, count = self._peer
        each, spare = divmod(size, count)
        return slice(index * each + min(index, spare), (index + 1) * each + min(index + 1, spare))

    def _wrap(self, items: list[Any], count: Count) -> list[Any]:
        """The batch that these items make, if any."""
        if len(items) < self._smallest:
            count.dropped += len(items)
            return []
        return [self.wrapper_class(items if self._peer[1] == 1 else items[self._part(len(items))])]

    def __len__(self) -> int:
        return self._batches(length_of(self.datapipe))

    def _planned(self, consumers: list[Any]) -> None:
        # A DataChunk is slow to make and to iterate, and the default collate would throw it away.
        if self.wrapper_class is DataChunk and consumers and all(map(collates_by_default, consumers)):
            self.wrapper_class = list

    def _cursor(self, run: Run, at: Position) -> Cursor:
        source, count = run.open(self.datapipe, at), run.count(self)

        def items() -> Iterator[Any]:
            size, take = self.batch_size, source.take
            while batch := take(size)[0] if take else list(islice(source.items, size)):
                yield from self._wrap(batch, count)

        return Cursor(items(), source.position)

    def _indexed(self, run: Run) -> Index | None:
        source, size = run.index(self.datapipe), self.batch_size
        if source is None or self._peer[1] > 1:
            return None
        together = max(1, BLOCK // size)  # batches whose items are selected in one call

        def select_items(numbers: Positions) -> tuple[Fetch, list[int]]:
            """The items of these batches, and where each batch starts among them."""
            places = numbers[:, None] * size + np.arange(min(size, source.length or size))
            inside = places < (places.max() + 1 if source.length is None else source.length)
            return source.select(places[inside]), [0, *inside.sum(1).cumsum().tolist()]

        def select(positions: Positions) -> Fetch:
            @functools.lru_cache(1)
            def part(number: int) -> tuple[Fetch, list[int]]:
                return select_items(positions[number * together :][:together])

            def load(place: int) -> Any:
                fetch, starts = part(place // together)
                if self.drop_last and source.length is not None:
                    left = source.length - (int(positions[place]) + 1) * size
                    run.count(self).dropped += left if 0 < left < size else 0
                return self.wrapper_class(fetch(starts[place % together], starts[place % together + 1]))

            return lambda start, stop: [load(place) for place in range(start, min(stop, len(positions)))]

        length = None if source.length is None else self._batches(source.length)
        return Index(length, select, lambda number: source.origin(number * size), source.user_code)


class UnBatcher(ExpandStage[T_co]):
    """Undo `unbatch_level` levels of lists; -1 undoes all.

    >>> list(UnBatcher([[[0, 1], [2]], [[3]]], -1))
    [0, 1, 2, 3]
    """

    _stage_name = "unbatch"
    _user_code = False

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

    As the last stage in a worker, the default stacks straight into shared memory.

    >>> list(Collator([[(0, "a"), (1, "b")]]))
    [[tensor([0, 1]), ('a', 'b')]]
    """

    _stage_name = "collate"
    _is_last = False  # set by the plan: no later stage could keep a buffer that is going to be reused

    def __init__(
        self,
        datapipe: Any,
        conversion: Callable[..., Any] | None = default_collate,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(datapipe)
        chosen = conversion if collate_fn is None else collate_fn
        self.fn = default_collate if chosen is None else check_callable("collate_fn", chosen)
        self._user_code = self.fn is not default_collate
        self._gathers = True

    def _detail(self) -> str:
        return function_name(self.fn) if self._user_code else ""

    def _function(self, run: Run) -> Callable[..., Any]:
        if self._user_code:
            return self.fn
        return functools.partial(collate, run.allocate if self._is_last else None)


def collates_by_default(pipe: Any) -> bool:
    return type(pipe) is Collator and not pipe._user_code
