"""What the map-style stages share: looking up one item is looking up a list of one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeGuard, TypeVar

from datapipes._core.dataset_reader import load_singly, load_together, loads_together
from datapipes._core.datasets import View
from datapipes._core.depth import Chained
from datapipes._core.pipe import MapDataPipe
from datapipes._samples.copying import copy_item
from datapipes._samples.gathering import Gatherer
from datapipes._torch_shim import derives

T_co = TypeVar("T_co", covariant=True)


def in_range(index: Any, length: int) -> int:
    """`index` counted from the start."""
    if not -length <= operator.index(index) < length:
        raise IndexError(f"Index {index} is out of range for {length} items.")
    return operator.index(index) % length


class MapStage(Chained, View, MapDataPipe[T_co]):
    """A built-in map-style stage: it defines `_items(indices)`."""

    _input_names: ClassVar[tuple[str, ...]] = ("datapipe", "datapipes")
    datapipe: Any = None
    datapipes: tuple[Any, ...] = ()  # in its place, in a stage with several inputs
    deepcopy = True  # False takes the samples of a dataset as they come

    def _look_up(self, source: Any, indices: Sequence[Any]) -> Iterator[Any]:
        """An input's items at `indices`, as this stage's own, and each made when it is asked for."""
        if reads_lazily(source):
            return iter(source._items(indices))
        items = load_together(source, indices) if loads_together(source) else load_singly(source, indices)
        return map(copy_item, items) if self.deepcopy else iter(items)

    def _items(self, indices: Sequence[Any]) -> Iterable[T_co]:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> T_co:
        (item,) = self._items([index])
        return item

    def __getitems__(self, indices: Sequence[Any]) -> list[T_co]:
        return (
            list(self._items(indices)) if reads_lazily(self) else [copy_item(self[each]) for each in indices]
        )

    def __len__(self) -> int:
        return len(self.datapipe)

    def _gatherer(self, of: Callable[[Any], Gatherer | None]) -> Gatherer | None:
        """How to take whole batches, given how to take them `of` an input. None for most stages."""
        return None

    def _parts(self) -> Sequence[object]:
        return self.datapipes or [self.datapipe]


def reads_lazily(source: object) -> TypeGuard[MapStage[Any]]:
    """Whether this is one of our map-style stages, and no user's subclass with a `__getitem__` of its own."""
    return derives(source, MapStage) and type(source).__getitem__ is MapStage.__getitem__
