"""Stages that give several outputs for an item or for a run of items."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import SequentialSampler

from datapipes._core.base import kind_of, length_of, level_of, traits_of, unknown_length
from datapipes._core.context import ReadContext, Seeds, is_indexed
from datapipes._core.cursor import END
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.graph import inputs, walk
from datapipes._core.group_stage import Feed, GroupStage
from datapipes._core.seeded import Shuffling
from datapipes._core.traits import UNPLANNED, Kind, Traits
from datapipes._errors.checks import at_least, check_callable
from datapipes._samples.copying import copy_item
from datapipes._sources.wrappers import IterableWrapper
from datapipes._stages.order.shuffling import Shuffler
from datapipes._stages.order.stability import varies
from datapipes._stages.transform.mapping import FlatMapper, arguments
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)

# Random numbers drawn together: one call to NumPy costs as much as many outputs.
_DRAWN = 256


class Repeater(ExpandStage[T_co]):
    """Give each item `times` times in a row. Mutable items are copied, so the repeats are independent.

    >>> list(Repeater("ab", 2))
    ['a', 'a', 'b', 'b']
    """

    _stage_name = "repeat"
    _traits = Traits(Kind.EXPAND)

    def __init__(self, source_datapipe: Any, times: int) -> None:
        super().__init__(source_datapipe)
        self.times = at_least(1, "times", times)

    def _detail(self) -> str:
        return str(self.times)

    def _settings(self) -> list[Any]:
        return [self.times]

    def __len__(self) -> int:
        return self.times * length_of(self.datapipe)

    def expand(self, item: Any) -> Iterator[T_co]:
        for _ in range(self.times - 1):
            yield copy_item(item)
        yield item


class BatchMapper(GroupStage[T_co]):
    """Call `fn` on lists of `batch_size` items, or of their `input_col`, and yield its results one by one.

    `fn` may return more or fewer items than it was given, so the length is unknown.

    >>> list(BatchMapper(range(5), lambda batch: [sum(batch)], 2))
    [1, 5, 4]
    """

    _stage_name = "map_batches"
    _traits = Traits(Kind.GROUP, user_code=True, lends=True)

    def __init__(
        self, datapipe: Any, fn: Callable[..., Iterable[T_co]], batch_size: int, input_col: Any = None
    ) -> None:
        super().__init__(datapipe)
        self.fn = check_callable("fn", fn)
        self.batch_size = at_least(1, "batch_size", batch_size)
        self.input_col = input_col

    def _users_code(self) -> object:
        return self.fn

    def _settings(self) -> list[Any]:
        return [self.batch_size]

    def group(self, feed: Feed) -> Iterable[T_co]:
        batch = feed.take(self.batch_size)
        if isinstance(self.input_col, list | tuple):
            batch = [list(arguments(item, self.input_col)) for item in batch]
        elif self.input_col is not None:
            batch = [item[self.input_col] for item in batch]
        outputs = self.fn(batch)
        if outputs is None or isinstance(outputs, Mapping):  # iterating a dict of columns gives its keys
            raise TypeError(
                f"fn must return a list of items, got {type(outputs).__name__}. "
                "To get one output for each batch, use batch(n).map(fn)."
            )
        return outputs


class ShuffledFlatMapper(Shuffling, GroupStage[T_co]):
    """As `flatmap`, but take `buffer_size` items at a time and interleave their outputs at random.

    The outputs of one item keep their order. A resume expands the current items again. Without `fn`,
    `len(pipe)` counts the outputs, if that runs none of your code.

    >>> sorted(ShuffledFlatMapper([2, 3], range))
    [0, 0, 1, 1, 2]
    """

    _stage_name = "shuffled_flatmap"
    _traits = Traits(Kind.EXPAND, user_code=True)

    def __init__(
        self,
        datapipe: Any,
        fn: Callable[..., Any] | None = None,
        input_col: Any = None,
        buffer_size: int = 100,
    ) -> None:
        super().__init__(datapipe)
        self.fn = None if fn is None else check_callable("fn", fn)
        self.input_col = input_col
        self.buffer_size = at_least(1, "buffer_size", buffer_size)

    _users_code = FlatMapper._users_code
    _outputs: Callable[..., Iterable[Any]] = FlatMapper.expand

    def _expand(self, item: Any) -> Iterable[Any]:
        """Several items are open at once, so a list is copied before `fn` is called again."""
        outputs = self._outputs(item)
        if self.fn is None:
            return outputs
        return (
            copy_item(outputs)
            if isinstance(outputs, list | tuple | np.ndarray | torch.Tensor)
            else map(copy_item, outputs)
        )

    def _settings(self) -> list[Any]:
        return [self.buffer_size if self._enabled else 1]

    def __len__(self) -> int:
        countable = self.fn is None and self._stage_plan is UNPLANNED  # a loader's length reads no data
        items = _rereadable_items(self.datapipe) if countable else None
        if items is None or isinstance(self.input_col, list | tuple):
            raise unknown_length(self)
        return sum(len(item if self.input_col is None else item[self.input_col]) for item in items)

    def group(self, feed: Feed) -> Iterator[T_co]:
        if not self._enabled:
            yield from self._expand(next(feed))
            return
        live = [iter(self._expand(item)) for item in feed.take(self.buffer_size)]
        while True:
            for draw in feed.rng.random(_DRAWN).tolist():
                place = int(draw * len(live))
                output: Any = next(live[place], END)
                if output is not END:
                    yield output
                    continue
                del live[place]
                if not live:
                    return


def _rereadable_items(pipe: IterPipe) -> Iterator[Any] | None:
    """The items that every pass gives, in any order; None if reading has effects or passes may differ.

    `list(pipe)` asks for `len(pipe)`, so counting must leave no trace.
    """
    while _keeps_every_item(pipe):
        (pipe,) = inputs(pipe)
    if not all(map(_only_looks_up, walk(pipe))):
        return None
    length_of(pipe)  # raises for an endless one
    return ReadContext(Seeds(0)).open(pipe).items


def _keeps_every_item(stage: IterPipe) -> bool:
    if kind_of(stage) is Kind.SHARD:
        return traits_of(stage).applied_shard[1] == 1
    return type(stage) is Shuffler or kind_of(stage) is Kind.TRANSPARENT


def _only_looks_up(stage: IterPipe) -> bool:
    if traits_of(stage).user_code or kind_of(stage) is Kind.ITEM or varies(stage) or level_of(stage):
        return False
    return kind_of(stage) is Kind.BATCH or is_indexed(stage)


class Sampler(IterableWrapper[Any]):
    """Yield what a torch sampler gives for a pipe of known length: indices, not items.

    `sampler` is a sampler, or a class to call with the arguments. The pipe is its `data_source` or its
    `dataset`, if it takes one.

    >>> list(Sampler(["a", "b", "c"]))
    [0, 1, 2]
    """

    _stage_name = "Sampler"

    def __init__(
        self,
        datapipe: Any,
        sampler: Callable[..., Iterable[Any]] | Iterable[Any] = SequentialSampler,
        sampler_args: tuple[Any, ...] | None = None,
        sampler_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(datapipe, Sized):
            raise TypeError(
                f"Sampler needs a length, and {type(datapipe).__name__} has none. Add set_length(n)."
            )
        if callable(sampler) or sampler_args or sampler_kwargs:
            make = check_callable("sampler", sampler)
            args, kwargs = sampler_args or (), sampler_kwargs or {}
            sampler = make(
                *args, **{**kwargs, **dict.fromkeys(_data_parameter(make, args, kwargs), datapipe)}
            )
        super().__init__(sampler)


def _data_parameter(make: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """The name by which a sampler's class takes the data, if it does."""
    parameters = inspect.signature(make).parameters
    if "data_source" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return ["data_source"]
    return ["dataset"] if "dataset" in list(parameters)[len(args) :] and "dataset" not in kwargs else []
