"""`batch_by_size`: batches of samples of about one size, which can be read at any place."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from datapipes._core.base import label
from datapipes._core.context import ReadContext, Seeds
from datapipes._core.cursor import Cursor
from datapipes._core.index import Fetch, Index, Trace
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import blame
from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Places
from datapipes._sources.selection.selectable import Selectable
from datapipes._stages.sized.inputs import PlannedInput, offered
from datapipes._stages.sized.size_classes import SizeClasses, size_classes
from datapipes._stages.sized.tables import by_segment, runs, shared_table, sorted_places
from datapipes._torch_shim import DataChunk, IterPipe

T_co = TypeVar("T_co", covariant=True)


@dataclass
class _Known:
    """What holds for every order of the samples. The copies that loaders make of the stage share it."""

    contents: Any = None  # of the sources, when the classes were made
    classes: SizeClasses | None = None


class SizeBatcher(Stage[list[T_co]]):
    """Make batches of samples of about one size, whose count times their largest size fits `budget`.

    The batches are planned from `sizes`, without loading a sample. So the pipe stays indexed: it has an exact
    `len()`, resumes on any number of ranks, and each rank loads only its own batches. Put `shuffle()` before
    it, which gives the batches other members and another order in each epoch, and `sharding_filter()` after
    it. Each sample comes once, and one that is over the budget is an error.

    Args:
        budget: in the unit of the sizes, such as seconds or tokens, with the padding counted.
        sizes: the name of a column of the source, or one number for each sample in the order before any
            `shuffle()`.
        max_items: the most samples in a batch.
        groups: a column's name, or one value for each sample. A batch has samples of one group only.

    >>> batches = SizeBatcher(["a", "bbbb", "c", "dddd", "e"], 4, sizes=[1, 4, 1, 4, 1])
    >>> len(batches), sorted(batches)
    (3, [['a', 'c', 'e'], ['bbbb'], ['dddd']])
    """

    _stage_name = "batch_by_size"
    _traits = Traits(Kind.GROUP, resumes_in_place=True)

    def __init__(
        self, datapipe: Any, budget: float, sizes: Any, max_items: int | None = None, groups: Any = None
    ) -> None:
        super().__init__(datapipe)
        self._budget = _positive(budget)
        self._max_items = None if max_items is None else at_least(1, "max_items", max_items)
        self._sizes = _name_or_array("sizes", sizes)
        self._groups = None if groups is None else _name_or_array("groups", groups)
        self._known = _Known()

    def _detail(self) -> str:
        return f"{self._budget:.12g}"

    def state_settings(self) -> Mapping[str, Any]:
        """What decides each batch's samples. It may change between epochs."""
        return {"budget": self._budget, "max_items": self._max_items, "sizes": self._planned()[1].digest}

    def __len__(self) -> int:
        return int(self._planned()[1].batches.sum())

    def _prepare(self, consumers: list[IterPipe]) -> None:
        self._planned()

    def _planned(self, ctx: ReadContext | None = None) -> tuple[PlannedInput, SizeClasses]:
        source = PlannedInput(ctx or ReadContext(Seeds(0)), self, "max_token_bucketize()")
        known, now = self._known, source.contents()
        if known.classes is None or known.contents != now:
            groups = None if self._groups is None else _numbered(_values(source, "groups", self._groups))
            most = self._max_items or source.count
            known.classes = size_classes(self._checked_sizes(source), groups, self._budget, most)
            known.contents = now
        return source, known.classes

    def _checked_sizes(self, source: PlannedInput) -> NDArray[np.float64]:
        given = _values(source, "sizes", self._sizes)
        numbers = given.dtype.kind in "iuf" or all(each is None or isinstance(each, Real) for each in given)
        if given.ndim != 1 or not numbers:
            raise TypeError(f"sizes must be one number for each sample, got {given!r:.100}.")
        sizes = given.astype(np.float64, copy=False)
        if len(bad := np.flatnonzero(~((sizes >= 0) & (sizes <= self._budget)))):
            size, others = sizes[bad[0]], f" So are {len(bad) - 1:,} more." * (len(bad) > 1)
            problem = "over the budget" if size > self._budget else "missing or negative"
            error = ValueError(
                f"A sample's size, {size:.12g}, is {problem} for {label(self)}.{others} Leave such samples "
                f"out with where() or select(), or {'raise the budget' if size > 0 else 'mend their sizes'}."
            )
            raise blame(error, label(self), source.origin_in_base(int(bad[0])))
        return sizes

    def _indexed(self, ctx: ReadContext) -> Index:
        source, classes = self._planned(ctx)
        samples = source.index

        def make_table() -> Arrays:
            found = by_segment(source.count, lambda places: classes.of_samples[source.in_base(places)])
            firsts, counts = classes.dealt(source.order_key)
            return {"by class": sorted_places(found), "firsts": firsts, "counts": counts}

        @functools.cache
        def table() -> Arrays:
            key = "batches", classes.digest, self._budget, source.order_key
            return shared_table(source.count, key, make_table)

        def members(batches: Places) -> tuple[Places, list[int]]:
            """The places of these batches' samples, and where each batch starts among them."""
            counts = table()["counts"][batches]
            places = table()["by class"][runs(table()["firsts"][batches], counts)]
            return places.astype(np.int64), [0, *counts.cumsum().tolist()]

        def select(batches: Places) -> Fetch:
            places, bounds = members(batches)
            fetch = samples.select(places)
            return lambda start, stop: [
                DataChunk(fetch(bounds[turn], bounds[turn + 1]))
                for turn in range(start, min(stop, len(batches)))
            ]

        def places_in(batch: int) -> list[int]:
            return members(np.array([batch], np.int64))[0].tolist()

        def trace(batch: int) -> Trace:
            return [sample for place in places_in(batch) for sample in samples.traced(place)]

        return Index(
            int(classes.batches.sum()),
            select,
            lambda batch: samples.origin(places_in(batch)[0]),
            samples.user_code,
            trace=trace,
        )

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)


def _positive(budget: Any) -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < math.inf:
        raise ValueError(f"budget must be a positive number, got {budget!r:.100}.")
    return float(budget)


def _name_or_array(argument: str, given: Any) -> str | NDArray[Any]:
    if isinstance(given, str):
        return given
    if not (array := np.asarray(given)).ndim:
        raise TypeError(
            f"{argument} must be a column's name, or have one value for each sample, got {given!r:.100}. "
            "To measure the samples with a function, use max_token_bucketize()."
        )
    return array


def _values(source: PlannedInput, argument: str, given: str | NDArray[Any]) -> NDArray[Any]:
    """One value for each sample of the base."""
    base = label(source.base)
    if not isinstance(given, str):
        if len(given) != source.count:
            raise ValueError(
                f"{argument} has {len(given):,} entries, and {base} has {source.count:,} samples."
            )
        return given
    if (lookup := offered(source.base, functools.partial(_column, given))) is None:
        raise TypeError(
            f"{argument}={given!r} names a column, and {base} has none that can be read without loading "
            f"its samples. Pass {argument}= an array, with one value for each sample."
        )
    return lookup(np.arange(source.count, dtype=np.int64))


def _column(name: str, pipe: IterPipe) -> NDArray[Any] | None:
    return pipe.column(name) if isinstance(pipe, Selectable) else None


def _numbered(groups: NDArray[Any]) -> NDArray[Any]:
    """For each sample, the number of its group."""
    values = groups.astype(str) if groups.dtype.hasobject else groups
    distinct, numbers = np.unique(values, return_inverse=True, axis=0 if values.ndim > 1 else None)
    return numbers.ravel().astype(np.min_scalar_type(len(distinct)))
