"""What a stage can know of its samples without loading them: their order, and a number for each.

The *base* is the pipe before the shuffles and maps that lead to the stage. Its order never changes, so sizes
are given and stored in that order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from datapipes._core.base import kind_of, label, level_of, stage_name, traits_of
from datapipes._core.context import ReadContext, Seeds, is_indexed
from datapipes._core.graph import inputs, walk
from datapipes._core.traits import Kind
from datapipes._plan.sources import contents
from datapipes._random.permutation import Places
from datapipes._random.seeds import derive
from datapipes._sources.selection.selectable import Selectable
from datapipes._stages.combine.combining import Concater, Cycler
from datapipes._stages.order.counting import Header
from datapipes._stages.order.shuffling import Shuffler
from datapipes._stages.order.stability import varies
from datapipes._stages.transform.mapping import writes
from datapipes._torch_shim import IterPipe

T = TypeVar("T")
Lookup = Callable[[Places], NDArray[Any]]

# So many places of a shuffle tell it apart from every other.
_SAMPLED = 256


class PlannedInput:
    """The input of `stage` in one pass. `instead` names the stage that does the same job for a stream."""

    def __init__(self, ctx: ReadContext, stage: IterPipe, instead: str) -> None:
        self._who, self._instead, self._ctx = f"{stage_name(stage)}()", instead, ctx
        (pipe,) = inputs(stage)
        self._stages: list[IterPipe] = []  # after the base, last first
        self.base = pipe
        while isinstance(self.base, Shuffler) or kind_of(self.base) in (Kind.ITEM, Kind.TRANSPARENT):
            self._stages.append(self.base)
            (self.base,) = inputs(self.base)
        self._check_base()
        index = ctx.index(pipe)
        if index is None:
            self._refuse_stream(pipe)
        if index.length is None:
            raise ValueError(f"{self._who} needs an input that ends. Put cycle() or blend() after it.")
        self.index, self.count = index, index.length

    def _check_base(self) -> None:
        who, base = self._who, label(self.base)
        for stage in walk(self.base):
            if level_of(stage):
                raise ValueError(
                    f"{who} makes one plan for all ranks, and {label(stage)} before it divides the samples. "
                    f"Shard after {who}, or use {self._instead}."
                )
        for stage in walk(self.base):
            if varies(stage) and kind_of(stage) is not Kind.ITEM:
                raise ValueError(
                    f"{who} must know each sample's size, and {label(stage)} before {base} gives other "
                    f"samples in each epoch. Shuffle after {base}, and blend after {who}."
                )

    def _refuse_stream(self, pipe: IterPipe) -> NoReturn:
        ctx = ReadContext(Seeds(0))
        first = next(stage for stage in walk(pipe) if ctx.index(stage) is None)
        why = "cannot be read by index. Start from an indexed source"
        if is_indexed(first) or (traits_of(first).skips and kind_of(first) is Kind.ITEM):
            why = "may skip some, by its on_error. Leave on_error out"
        raise TypeError(
            f"{self._who} looks its samples up, and {label(first)} {why} and choose the source's "
            f"samples with where() or select(), or use {self._instead}."
        )

    @property
    def mapped(self) -> bool:
        """Whether a stage after the base may change the samples."""
        return any(kind_of(stage) is Kind.ITEM for stage in self._stages)

    def values(self, argument: str, given: str | NDArray[Any]) -> NDArray[Any]:
        """One for each sample of the base, from an array or from the name of a column."""
        base = label(self.base)
        if not isinstance(given, str):
            if len(given) != self.count:
                raise ValueError(
                    f"{argument} has {len(given):,} entries, and {base} has {self.count:,} samples."
                )
            return given
        for stage in self._stages:
            if writes(stage, given):
                raise ValueError(
                    f"{argument}={given!r} is read from {base}, and {label(stage)} changes that column. "
                    f"Pass {argument}= an array, which you can compute from the source's column({given!r})."
                )
        lookup = offered(self.base, lambda pipe: pipe.column(given) if isinstance(pipe, Selectable) else None)
        if lookup is None:
            raise TypeError(
                f"{argument}={given!r} names a column, and {base} has none that can be read without loading "
                f"its samples. Pass {argument}= an array with one value for each sample, such as a source's "
                f"column({given!r})."
            )
        return lookup(np.arange(self.count, dtype=np.int64))

    @functools.cached_property
    def _moves(self) -> list[Lookup]:
        shuffles = [stage for stage in self._stages if isinstance(stage, Shuffler) and stage._enabled]
        moves = [index and index.move for index in map(self._ctx.index, shuffles)]
        assert all(moves), "the index of a shuffle only moves its input's items"
        return cast(list[Lookup], moves)

    def in_base(self, places: Places) -> Places:
        """Where the samples at these places of the input are in the base."""
        for move in self._moves:
            places = move(places)
        return places

    @functools.cached_property
    def order_key(self) -> int:
        """Differs for every order of the input."""
        sample = np.arange(_SAMPLED, dtype=np.int64) * (self.count - 1) // (_SAMPLED - 1)
        return derive(*self.in_base(sample).tolist())

    def origin_in_base(self, place: int) -> Any:
        index = ReadContext(Seeds(0)).index(self.base)
        return index and index.origin(place)


class Known(Generic[T]):
    """What holds for every order of the samples. The copies that loaders make of a stage share it."""

    _found: tuple[Any, T] | None = None

    def of(self, source: PlannedInput, find: Callable[[PlannedInput], T]) -> T:
        """`find(source)`, called again only when the samples of the base have changed."""
        now = source.count, contents(source.base)
        if self._found is None or self._found[0] != now:
            self._found = now, find(source)
        return self._found[1]


def name_or_array(argument: str, given: Any, instead: str) -> str | NDArray[Any]:
    if isinstance(given, str):
        return given
    if not (array := np.asarray(given)).ndim:
        raise TypeError(
            f"{argument} must be a column's name, or have one value for each sample, got {given!r:.100}. "
            f"For values that come from loading the samples, use {instead}."
        )
    return array


def offered(pipe: IterPipe, ask: Callable[[IterPipe], NDArray[Any] | None]) -> Lookup | None:
    """A value for each sample of a base, if `ask` gets them from its sources and no stage changes them."""
    if (values := ask(pipe)) is not None:
        return values.__getitem__
    sources, ctx = inputs(pipe), ReadContext(Seeds(0))
    parts = [found for each in sources if (found := offered(each, ask)) is not None]
    if not parts or len(parts) < len(sources):
        return None
    if isinstance(pipe, Header | Shuffler) or kind_of(pipe) is Kind.TRANSPARENT:  # such a shuffle is off
        return parts[0]
    if not isinstance(pipe, Cycler | Concater):
        move = index.move if (index := ctx.index(pipe)) else None
        return move and (lambda places: parts[0](move(places)))
    starts = np.cumsum([0, *(getattr(ctx.index(each), "length", 0) or 0 for each in sources)])

    def end_to_end(places: Places) -> NDArray[Any]:
        places = places % max(starts[-1], 1)
        which = starts.searchsorted(places, "right") - 1
        mine = [np.flatnonzero(which == number) for number in range(len(parts))]
        found = np.concatenate([part(places[each] - start) for part, each, start in zip(parts, mine, starts)])
        values = np.empty_like(found)
        values[np.concatenate(mine)] = found
        return values

    return end_to_end
