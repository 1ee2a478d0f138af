"""`batch_by_size`: batches of samples of about one size, which can be read at any place."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from datapipes._core.base import label
from datapipes._core.context import ReadContext, Seeds
from datapipes._core.cursor import Cursor
from datapipes._core.index import Index
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import blame
from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Places
from datapipes._stages.batch.batching import index_of_batches
from datapipes._stages.media.stage import positive
from datapipes._stages.sized.inputs import Known, PlannedInput, name_or_array
from datapipes._stages.sized.size_classes import SizeClasses, size_classes
from datapipes._stages.sized.tables import by_segment, runs, shared_table, sorted_places
from datapipes._torch_shim import DataChunk, IterPipe

T_co = TypeVar("T_co", covariant=True)

_FOR_STREAMS = "max_token_bucketize()"


class SizeBatcher(Stage[list[T_co]]):
    """Make batches of samples of about one size, whose count times their largest size fits `budget`.

    The batches are planned from `sizes`, without loading a sample. So the pipe stays indexed: it has an exact
    `len()`, resumes on any number of ranks, and each rank loads only its own batches. Put `shuffle()` before
    it, which gives the batches other members and another order in each epoch, and `sharding_filter()` after
    it. Each sample comes once, and one that is over the budget is an error.

    Args:
        budget: in the unit of the sizes, such as seconds or tokens, with the padding counted.
        sizes: the name of a column, whose values are the source's and not what a `map` makes of them. Or one
            number for each sample, in the order before any `shuffle()`.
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
        self._budget = positive("budget", budget)
        self._max_items = None if max_items is None else at_least(1, "max_items", max_items)
        self._sizes = name_or_array("sizes", sizes, _FOR_STREAMS)
        self._groups = None if groups is None else name_or_array("groups", groups, _FOR_STREAMS)
        self._known: Known[SizeClasses] = Known()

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
        source = PlannedInput(ctx or ReadContext(Seeds(0)), self, _FOR_STREAMS)
        return source, self._known.of(source, self._classes)

    def _classes(self, source: PlannedInput) -> SizeClasses:
        groups = None if self._groups is None else _numbered(source.values("groups", self._groups))
        return size_classes(
            self._checked_sizes(source), groups, self._budget, self._max_items or source.count
        )

    def _checked_sizes(self, source: PlannedInput) -> NDArray[np.float64]:
        given = source.values("sizes", self._sizes)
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

        def make_table() -> Arrays:
            found = by_segment(source.count, lambda places: classes.of_samples[source.in_base(places)])
            firsts, counts = classes.dealt(source.order_key)
            return {"by class": sorted_places(found), "firsts": firsts, "counts": counts}

        @functools.cache
        def table() -> Arrays:
            key = "batches", classes.digest, self._budget, source.order_key
            return shared_table(source.count, key, make_table)

        def members(numbers: Places) -> tuple[Places, Places]:
            counts = table()["counts"][numbers]
            return table()["by class"][runs(table()["firsts"][numbers], counts)].astype(np.int64), counts

        length = int(classes.batches.sum())
        usual = source.count // length if length else 1
        return index_of_batches(source.index, length, usual, members, lambda _, items: DataChunk(items))

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)


def _numbered(groups: NDArray[Any]) -> NDArray[Any]:
    """For each sample, the number of its group."""
    values = groups.astype(str) if groups.dtype.hasobject else groups
    distinct, numbers = np.unique(values, return_inverse=True, axis=0 if values.ndim > 1 else None)
    return numbers.ravel().astype(np.min_scalar_type(len(distinct)))
