"""Pipes made from Python objects: containers, datasets and iterables."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set, Sized
from operator import length_hint
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from datapipes._core.copying import copy_item, copy_items
from datapipes._core.cursor import Cursor, Fetch, Index, Position
from datapipes._core.digest import digest
from datapipes._core.draws import NO_DRAWS
from datapipes._core.errors import add_note, blame
from datapipes._core.graph import Kind, label
from datapipes._core.head import Level
from datapipes._core.opaque import replay
from datapipes._core.permutation import Positions
from datapipes._core.pipe import IterDataPipe, unknown_length
from datapipes._core.run import Run
from datapipes._core.torch_shim import TorchIterDataPipe
from datapipes.iter._self_managed import open_stateful, own_copy, split_by_itself, with_own_lists

T_co = TypeVar("T_co", covariant=True)

_CONTAINERS = (list, tuple, range, str, bytes, np.ndarray, torch.Tensor)
# These look like a table of rows, and iterate over something else: (module, class, what comes, the fix).
_NOT_ROWS = (
    ("pandas", "DataFrame", "its column names", 'frame.to_dict("records")'),
    ("pyarrow", "Table", "its columns", "table.to_pylist()"),
    ("pyarrow", "RecordBatch", "its columns", "batch.to_pylist()"),
    ("datasets", "DatasetDict", "the names of its splits", 'one split, such as dataset["train"]'),
    ("datasets", "IterableDatasetDict", "the names of its splits", 'one split, such as dataset["train"]'),
)
# How many items ranks and workers compare, to notice that their lists differ.
_SAMPLED = 64


def _has_index(source: Any) -> bool:
    if isinstance(source, IterableDataset | Mapping) or not isinstance(source, Sized):
        return False
    kind = type(source)
    if isinstance(source, (*_CONTAINERS, Sequence, Dataset)) or hasattr(kind, "__getitems__"):
        return True
    return hasattr(kind, "__getitem__") and not hasattr(kind, "__iter__")


def _check_gives_rows(source: Any) -> None:
    for module, name, gives, fix in _NOT_ROWS:
        if isinstance(source, getattr(sys.modules.get(module), name, ())):
            raise TypeError(f"As a source, this {name} would give {gives}, not its rows. Pass {fix}.")


def _is_node(source: Any) -> bool:
    nodes = sys.modules.get("torchdata.nodes")
    return nodes is not None and isinstance(source, nodes.BaseNode)


def _sample(source: Any) -> int:
    if isinstance(source, Subset):
        return _sample(source.indices)
    if not isinstance(source, _CONTAINERS):
        return getattr(source, "_sample_digest", 0)
    length, count = len(source), min(len(source), _SAMPLED)
    places = [(length - 1) * step // max(count - 1, 1) for step in range(count)]
    return digest(str([digest(source[place], numbers=True) for place in places]))


class IterableWrapper(IterDataPipe[T_co]):
    """A pipe over a container, a map-style dataset or any iterable.

    Containers and map-style datasets are read by index, so shuffling, sharding and resuming them is
    arithmetic. Other iterables are replayed on a resume, and a one-shot iterator can be read only once.

    Args:
        deepcopy: copy each mutable item of a container as it is fetched, so later stages cannot change it.
            Under a loader, an iterable object that holds lists also runs on a fresh copy in each pass.
        sharded: the source splits itself by `get_worker_info()`, and is the pipeline's sharding point.
        stateful: resume through the source's own `state_dict` and `load_state_dict`.

    >>> list(IterableWrapper(range(3)))
    [0, 1, 2]
    """

    _stage_kind = Kind.SOURCE
    _stage_name = "IterableWrapper"

    def __init__(
        self, iterable: Any, deepcopy: bool = True, *, sharded: bool = False, stateful: bool = False
    ) -> None:
        if not isinstance(iterable, Iterable) and not hasattr(type(iterable), "__getitem__"):
            hint = " Call it, or wrap it in a class with __iter__." if callable(iterable) else ""
            raise TypeError(f"A source must be iterable or a map-style dataset, got {iterable!r:.100}.{hint}")
        _check_gives_rows(iterable)
        if stateful and not (_is_node(iterable) or hasattr(iterable, "load_state_dict")):
            raise TypeError(f"stateful=True needs load_state_dict(), which {type(iterable).__name__} lacks.")
        self.iterable = iterable
        self.deepcopy = deepcopy
        self._sharding_level = Level.BOTH if sharded else None
        self._stateful = stateful or _is_node(iterable)
        self._spent = [False]  # shared with the copies that loaders make

    @property
    def _by_index(self) -> bool:
        return not self._stateful and self._sharding_level is None and _has_index(self.iterable)

    @property
    def _wraps_pipe(self) -> bool:
        return isinstance(self.iterable, TorchIterDataPipe) and not (self._stateful or self._sharding_level)

    @property
    def _is_container(self) -> bool:
        return isinstance(self.iterable, (*_CONTAINERS, Set, Mapping, MappingView))

    @property
    def _user_code(self) -> bool:  # type: ignore[override]
        return not self._is_container

    @property
    def _replayed(self) -> bool:  # type: ignore[override]
        return not (self._by_index or self._stateful or self._wraps_pipe)

    @property
    def _read_once(self) -> bool:  # type: ignore[override]
        return isinstance(self.iterable, Iterator) and not self._wraps_pipe

    def _detail(self) -> str:
        return getattr(self.iterable, "_type_name", type(self.iterable).__name__)

    def _settings(self) -> list[Any]:
        return ["stateful"] * self._stateful + ["sharded"] * (self._sharding_level is not None)

    def _contents(self) -> tuple[int, int] | None:
        """The length and a digest of some items, if they can be had without running users' code."""
        return (len(self.iterable), _sample(self.iterable)) if self._by_index else None

    def __len__(self) -> int:
        if not isinstance(self.iterable, Sized):
            raise unknown_length(self.iterable)
        return len(self.iterable)

    def _indexed(self, run: Run) -> Index | None:
        if self._wraps_pipe:
            return run.index(self.iterable)
        if not self._by_index:
            return None
        name = label(self)

        load = self._load_together if hasattr(type(self.iterable), "__getitems__") else self._load
        copies = self.deepcopy and isinstance(self.iterable, _CONTAINERS)

        def select(positions: Positions) -> Fetch:
            fetch = functools.partial(load, positions.tolist())
            return (lambda start, stop: copy_items(fetch(start, stop))) if copies else fetch

        return Index(len(self.iterable), select, lambda position: (name, "index", position), self._user_code)

    def _load_together(self, selected: list[int], start: int, stop: int) -> list[Any]:
        keys = selected[start:stop]
        try:
            items = list(self.iterable.__getitems__(keys))
            if len(items) != len(keys):
                raise ValueError(f"__getitems__ must return a list of {len(keys)} samples, not {len(items)}.")
        except Exception as error:
            error = blame(error, label(self))
            add_note(error, f"__getitems__ was given the indices {keys}.")
            raise error
        return items

    def _load(self, selected: list[int], start: int, stop: int) -> list[Any]:
        keys = selected[start:stop]
        source, left = self.iterable, iter(keys)
        try:
            return [source[key] for key in left]
        except Exception as error:
            raise blame(error, label(self), (label(self), "index", keys[-1 - length_hint(left)]))  # noqa: B904

    def _cursor(self, run: Run, at: Position) -> Cursor:
        if self._wraps_pipe:
            return run.open(self.iterable, at, holes=True)
        if (index := self._indexed(run)) is not None:
            return run.scan(self, index, at)
        source = own_copy(self.iterable) if run.crowded and not self._read_once else self.iterable
        if _is_node(source) or (self._stateful and not run.plain):
            return open_stateful(run, self, at, _is_node(source))
        if self.deepcopy and not (run.plain or run.crowded or self._read_once or self._is_container):
            source = with_own_lists(source)
        draws = run.draws(self) if self._user_code else NO_DRAWS
        return replay(self, lambda: self._iterate(run, source), draws, at, check=True)

    def _iterate(self, run: Run, source: Any) -> Iterator[Any]:
        if self._read_once:
            if self._spent[0]:
                raise RuntimeError(
                    f"{label(self)} wraps a one-shot iterator that was already read. Pass a list, or an "
                    "object whose __iter__ starts again."
                )
            self._spent[0] = True
        if self._sharding_level is not None and not run.plain:
            return split_by_itself(run, self, source)
        return map(copy_item, source) if self.deepcopy and self._is_container else iter(source)


class _Keyed:
    """The items of a map-style pipe at chosen keys."""

    def __init__(self, datapipe: Any, keys: Sequence[Any]) -> None:
        self._datapipe, self._keys = datapipe, keys
        self._type_name = type(datapipe).__name__
        self._sample_digest = _sample(keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, position: int) -> Any:
        return self._datapipe[self._keys[position]]


class MapToIterConverter(IterableWrapper[T_co]):
    """Yield the items of a map-style pipe at `indices`, by default all of them in order.

    >>> list(MapToIterConverter({"a": 1, "b": 2}, indices=["b"]))
    [2]
    """

    _stage_name = "to_iter_datapipe"

    def __init__(self, datapipe: Any, indices: Iterable[Any] | None = None) -> None:
        if indices is None and not isinstance(datapipe, Sized):
            raise TypeError(f"{type(datapipe).__name__} has no length. Give it __len__, or pass indices=.")
        if indices is None and isinstance(datapipe, Mapping):
            indices = datapipe.keys()
        if indices is not None:
            super().__init__(_Keyed(datapipe, indices if isinstance(indices, range) else list(indices)))
            self.datapipe = datapipe  # so that graph functions find it
        else:
            super().__init__(datapipe)
