"""Map-style pipes made from containers and from iterable pipes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

from torch.utils.data import Dataset, IterableDataset

from datapipes._core.context import ReadContext, Seeds
from datapipes._core.datasets import View
from datapipes._core.graph import clone
from datapipes._core.map_stage import MapStage
from datapipes._core.pipe import MapDataPipe, as_pipe
from datapipes._errors.checks import check_callable
from datapipes._errors.errors import warn
from datapipes._plan.stage_plans import plan_stages
from datapipes._samples.copying import copy_item
from datapipes._samples.gathering import Gatherer
from datapipes._sources.indexed.source import Source
from datapipes._sources.tables import TableRows, as_rows

T_co = TypeVar("T_co", covariant=True)


class SourceRows(View, Dataset[Any]):
    """An indexed source, which torch would take for an `IterableDataset`. It has the source's attributes."""

    def __init__(self, source: Source[Any]) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: Any) -> Any:
        return self.source[index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return self.source.__getitems__(indices)

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def _parts(self) -> Sequence[object]:
        return [[self.source._contents()]]


def check_lookup(source: Any) -> Any:
    """Return `source`, a table or an indexed source as its rows, or raise if it cannot be looked up."""
    if isinstance(source, Source):
        return SourceRows(source)
    if isinstance(source, IterableDataset) or not hasattr(type(source), "__getitem__"):
        raise TypeError(
            f"A map-style stage needs an input with __getitem__, got {type(source).__name__}. "
            "Use the stages of datapipes.iter, or to_map_datapipe()."
        )
    return as_rows(source)


class SequenceWrapper(MapStage[T_co]):
    """A map-style pipe over a sequence, a dict, a dataset, an indexed source, or the rows of a table.

    With `deepcopy`, its items are copied as they are fetched.

    >>> SequenceWrapper({"a": 1})["a"], list(SequenceWrapper("xy"))
    (1, ['x', 'y'])
    """

    @overload
    def __init__(self, sequence: Sequence[T_co] | Mapping[Any, T_co], deepcopy: bool = ...) -> None: ...

    @overload
    def __init__(self: SequenceWrapper[Any], sequence: object, deepcopy: bool = ...) -> None: ...

    def __init__(self, sequence: Any, deepcopy: bool = True) -> None:
        self.datapipe = check_lookup(sequence)
        self.deepcopy = deepcopy

    @property
    def sequence(self) -> Any:
        if isinstance(self.datapipe, SourceRows):
            return self.datapipe.source
        return self.datapipe.table if isinstance(self.datapipe, TableRows) else self.datapipe

    def _gatherer(self, of: Callable[[Any], Gatherer | None]) -> Gatherer | None:
        return of(self.sequence if isinstance(self.datapipe, SourceRows) else self.datapipe)

    def _items(self, indices: Sequence[Any]) -> Iterable[T_co]:
        return self._look_up(self.datapipe, indices)


class _Table:
    """A dict that is loaded once in each process that needs it, even when threads ask together."""

    def __init__(self, rows: dict[Any, Any] | None = None) -> None:
        self.rows = rows
        self._locks: dict[int, Any] = {}  # by process, since a fork may copy a lock that is held

    def __reduce__(self) -> Any:
        return _Table, (self.rows,)

    def get(self, load: Callable[[], dict[Any, Any]]) -> dict[Any, Any]:
        if self.rows is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self.rows is None:
                    self.rows = load()
        return self.rows


class IterToMapConverter(MapDataPipe[Any]):
    """Look up the `(key, value)` pairs of an iterable pipe, or those that `key_value_fn` makes of its items.

    The whole pipe is read into memory at the first use, unsharded. Of two equal keys the later one wins,
    with a warning.

    >>> IterToMapConverter(["a", "bb"], lambda text: (text, len(text)))["bb"]
    2
    """

    def __init__(self, datapipe: Any, key_value_fn: Callable[[Any], Any] | None = None) -> None:
        self.datapipe = as_pipe(datapipe)
        self.key_value_fn = None if key_value_fn is None else check_callable("key_value_fn", key_value_fn)
        self._table = _Table()

    def _load(self) -> dict[Any, Any]:
        # A fixed seed gives all workers one table, and leaves the generators of the calling stage alone.
        pipe, ctx = clone(self.datapipe), ReadContext(Seeds(0))
        plan_stages(pipe)
        rows: dict[Any, Any] = {}
        repeated = []
        try:
            for item in ctx.open(pipe):
                pair = item if self.key_value_fn is None else self.key_value_fn(item)
                if isinstance(pair, Mapping | str) or not hasattr(pair, "__len__") or len(pair) != 2:
                    raise TypeError(
                        f"to_map_datapipe() needs (key, value) pairs, got {pair!r:.80}. "
                        "Pass a key_value_fn that returns them."
                    )
                key, value = pair
                if key in rows:
                    repeated.append(key)
                rows[key] = value
        finally:
            ctx.close()
        if repeated:
            warn(f"to_map_datapipe() keeps the last value of repeated keys, such as {repeated[0]!r:.80}.")
        return rows

    def __getitem__(self, index: Any) -> Any:
        rows = self._table.get(self._load)
        if index not in rows:
            raise IndexError(
                f"to_map_datapipe() has no key {index!r:.80}. "
                "To iterate over keys other than 0, 1, ..., use to_iter_datapipe(indices=keys)."
            )
        return copy_item(rows[index])

    def __len__(self) -> int:
        return len(self._table.get(self._load))
