"""Stages that call a function on each item."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from datapipes._core.base import kind_of, label, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import DROP
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.graph import is_built_in
from datapipes._core.item_stage import ItemStage
from datapipes._core.seeded import Seeded
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits, amended
from datapipes._errors.checks import check_callable
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)


def arguments(item: Any, input_col: Any) -> tuple[Any, ...]:
    """What a function with `input_col` is called with."""
    if input_col is None:
        return (item,)
    if isinstance(input_col, list | tuple):
        return tuple(item[column] for column in input_col)
    return (item[input_col],)


def check_output_col(input_col: Any, output_col: Any) -> Any:
    """Return the one column that `output_col` names."""
    if input_col is None and output_col is not None:
        raise ValueError(f"output_col={output_col!r} needs an input_col.")
    if isinstance(output_col, list | tuple):
        if len(output_col) != 1:
            raise ValueError(f"output_col must name one column, got {output_col!r}.")
        return output_col[0]
    return output_col


def with_result(item: Any, result: Any, input_col: Any, output_col: Any) -> Any:
    """A copy of `item` with `result` in `output_col`, or else in place of the input columns."""
    if input_col is None:
        return result
    row = list(item) if isinstance(item, tuple) else copy.copy(item)
    if output_col is None:
        first, *others = input_col if isinstance(input_col, list | tuple) else [input_col]
        row[first] = result
        for column in sorted(others, reverse=True):
            del row[column]
    elif output_col == -1 and isinstance(row, list):
        row.append(result)
    else:
        row[output_col] = result
    return tuple(row) if isinstance(item, tuple) else row


def writes(stage: IterPipe, name: Any) -> bool:
    """Whether a stage declares that its result goes into that column, or into the field that holds it."""
    if not is_built_in(stage) or kind_of(stage) is not Kind.ITEM or traits_of(stage).filters:
        return False
    if (column := vars(stage).get("output_col")) is None:
        column = vars(stage).get("input_col")
    column = column[0] if isinstance(column, list | tuple) and column else column
    return column is not None and f"{name}.".startswith(f"{column}.")


class _FunctionStage(ItemStage[T_co]):
    """What `map` and `random_map` share."""

    _batch_note = "This stage got a whole batch. To apply its function to each sample, pass each=True."

    def _take(self, fn: Callable[..., Any], each: bool, deepcopy: bool) -> None:
        self.fn = check_callable("fn", fn)
        self._each, self._traits = bool(each), amended(self._traits, lends=bool(deepcopy))

    def _users_code(self) -> object:
        return self.fn

    def _is_batch(self, item: Any) -> bool:
        if not isinstance(item, list):
            raise TypeError(
                f"{label(self)} has each=True and needs lists of samples, got {item!r:.100}. Put it after "
                "batch() or batch_by_size(), and before collate()."
            )
        return True


class Mapper(_FunctionStage[T_co]):
    """Apply `fn` to each item, or to its `input_col` (one index or key, or a list of them).

    The result replaces the input columns, or goes to `output_col`; -1 appends it. A failing call is tried
    `retries` more times. Then `on_error` decides: "raise", "skip", or a function that is given the error
    and skips the sample by returning.

    With `each`, the items are batches, and `fn` is applied to each of their samples. A result is copied
    before it is put aside, so `fn` may reuse a buffer; `deepcopy=False` spares that copy.

    >>> list(Mapper([(1, 2)], lambda a, b: a + b, input_col=[0, 1], output_col=-1))
    [(1, 2, 3)]
    >>> list(Mapper(["1", "x", "3"], int, on_error="skip"))
    [1, 3]
    >>> list(Mapper([["a", "b"], ["c"]], str.upper, each=True))
    [['A', 'B'], ['C']]
    """

    _stage_name = "map"
    _traits = Traits(Kind.ITEM, user_code=True, lends=True)

    def __init__(
        self,
        datapipe: Any,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        *,
        on_error: OnError = "raise",
        retries: int = 0,
        each: bool = False,
        deepcopy: bool = True,
    ) -> None:
        super().__init__(datapipe, on_error=on_error, retries=retries)
        self._take(fn, each, deepcopy)
        self.input_col = input_col
        self.output_col = check_output_col(input_col, output_col)

    def process(self, item: Any) -> Any:
        return with_result(item, self.fn(*arguments(item, self.input_col)), self.input_col, self.output_col)

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        return self.fn if self.input_col is None and type(self).process is Mapper.process else self.process


class RandomMapper(Seeded, _FunctionStage[T_co]):
    """Apply `fn(item, rng)`, where `rng` is a NumPy generator of that sample's own.

    Its draws follow from the seed, the epoch and the sample's position, on threads and at any world size.
    `on_error`, `retries`, `each` and `deepcopy` are as in `Mapper`.

    >>> jitter = RandomMapper([10, 20], lambda item, rng: item + rng.random())
    >>> list(jitter.set_seed(0)) == list(jitter.set_seed(0))
    True
    """

    _stage_name = "random_map"
    _traits = Traits(Kind.ITEM, user_code=True, lends=True, takes_rng=True)

    def __init__(
        self,
        datapipe: Any,
        fn: Callable[[Any, np.random.Generator], T_co],
        *,
        on_error: OnError = "raise",
        retries: int = 0,
        each: bool = False,
        deepcopy: bool = True,
    ) -> None:
        super().__init__(datapipe, on_error=on_error, retries=retries)
        self._take(fn, each, deepcopy)

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        return self.fn


class Filter(ItemStage[T_co]):
    """Keep the items for which `filter_fn` is true. An answer of None is an error.

    >>> list(Filter(range(5), lambda n: n % 2 == 0))
    [0, 2, 4]
    """

    _stage_name = "filter"
    _traits = Traits(Kind.ITEM, user_code=True, filters=True)

    def __init__(self, datapipe: Any, filter_fn: Callable[..., Any], input_col: Any = None) -> None:
        super().__init__(datapipe)
        self.filter_fn = check_callable("filter_fn", filter_fn)
        self.input_col = input_col

    def _users_code(self) -> object:
        return self.filter_fn

    def process(self, item: Any) -> Any:
        column = self.input_col
        keep = self.filter_fn(item) if column is None else self.filter_fn(*arguments(item, column))
        if keep is None:  # a missing `return` would otherwise empty the epoch
            raise ValueError("filter_fn returned None. Return True or False, for instance with bool(...).")
        return item if keep else DROP


class FlatMapper(ExpandStage[T_co]):
    """Yield everything in `fn(item)` for each item; without `fn`, everything in each item.

    `on_error` and `deepcopy` are as in `Mapper`. A failure skips the rest of that item.

    >>> list(FlatMapper([2, 0, 3], range))
    [0, 1, 0, 1, 2]
    """

    _stage_name = "flatmap"
    _traits = Traits(Kind.EXPAND, user_code=True, lends=True)

    def __init__(
        self,
        datapipe: Any,
        fn: Callable[..., Any] | None = None,
        input_col: Any = None,
        *,
        on_error: OnError = "raise",
        deepcopy: bool = True,
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        self._traits = amended(self._traits, lends=bool(deepcopy) and fn is not None)
        self.fn = None if fn is None else check_callable("fn", fn)
        self.input_col = input_col

    def _users_code(self) -> object:
        return self.fn

    def expand(self, item: Any) -> Iterable[T_co]:
        values = arguments(item, self.input_col)
        if self.fn is not None:
            return self.fn(*values)
        return values if isinstance(self.input_col, list | tuple) and len(values) > 1 else values[0]
