"""What the map-style stages share: looking up one item is looking up a list of one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from datapipes._core.datasets import View
from datapipes._core.depth import Chained
from datapipes._core.pipe import MapDataPipe
from datapipes._util.gathering import Gatherer

T_co = TypeVar("T_co", covariant=True)


def look_up(source: Any, indices: Sequence[Any]) -> list[Any]:
    """The items at `indices`, in one call if the source has `__getitems__`."""
    if getattr(type(source), "__getitems__", None) is None:
        return [source[index] for index in indices]
    items = list(source.__getitems__(list(indices)))
    if len(items) != len(indices):
        raise ValueError(
            f"{type(source).__name__}.__getitems__ must return {len(indices)} samples, not {len(items)}."
        )
    return items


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
