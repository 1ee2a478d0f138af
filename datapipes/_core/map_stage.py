"""What the map-style stages share: looking up one item is looking up a list of one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from datapipes._core.dataset_reader import DatasetReader
from datapipes._core.datasets import CONTAINERS, View
from datapipes._core.depth import Chained
from datapipes._core.guard import Guard
from datapipes._core.pipe import MapDataPipe
from datapipes._samples.gathering import Gatherer
from datapipes._samples.lending import Lending

T_co = TypeVar("T_co", covariant=True)


def in_range(index: Any, length: int) -> int:
    """`index` counted from the start."""
    if not -length <= operator.index(index) < length:
        raise IndexError(f"Index {index} is out of range for {length} items.")
    return operator.index(index) % length


class _Learnt:
    """A stage's readers and guards, by the id of what each holds. A copy of the stage makes its own."""

    def __init__(self) -> None:
        self.readers: dict[int, DatasetReader] = {}
        self.guards: dict[int, Guard] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Learnt, ()


class MapStage(Chained, View, MapDataPipe[T_co]):
    """A built-in map-style stage: it defines `_items(indices)`."""

    _input_names: ClassVar[tuple[str, ...]] = ("datapipe", "datapipes")
    datapipe: Any = None
    datapipes: tuple[Any, ...] = ()  # in its place, in a stage with several inputs
    deepcopy = True  # False takes the samples of a dataset as they come
    _learnt: _Learnt

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        stage = super().__new__(cls)
        stage._learnt = _Learnt()  # here, since a user's subclass need not call `__init__`
        return stage

    def _guard(self, function: object) -> Guard:
        guards = self._learnt.guards
        return guards.get(id(function)) or guards.setdefault(id(function), Guard(Lending(), function, False))

    def _look_up(self, source: Any, indices: Sequence[Any], exposed: bool = False) -> list[Any]:
        """An input's items at `indices`. Pass `exposed` if users' code gets them next."""
        if (reader := self._learnt.readers.get(id(source))) is None:
            plain = isinstance(source, (*CONTAINERS, Mapping)) or not self.deepcopy
            reader = DatasetReader(source, None if plain else lambda _, part: Guard(Lending(), part, exposed))
            self._learnt.readers[id(source)] = reader
        return reader.all_at_once(indices) if reader.together else reader.one_by_one(iter(indices))

    def _items(self, indices: Sequence[Any]) -> list[T_co]:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> T_co:
        return self._items([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[T_co]:
        if type(self).__getitem__ is not MapStage.__getitem__:  # a user's subclass has its own
            return [self[index] for index in indices]
        return self._items(indices)

    def __len__(self) -> int:
        return len(self.datapipe)

    def _gatherer(self, of: Callable[[Any], Gatherer | None]) -> Gatherer | None:
        """How to take whole batches, given how to take them `of` an input. None for most stages."""
        return None

    def _parts(self) -> Sequence[object]:
        return self.datapipes or [self.datapipe]
