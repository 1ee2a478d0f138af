"""Method forms of the map-style stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import datapipes
from datapipes._core.torch_shim import DataChunk

if TYPE_CHECKING:
    from datapipes.iter import IterDataPipe
    from datapipes.map import MapDataPipe, Shuffler

T_co = TypeVar("T_co", covariant=True)


def unchanged(item: Any) -> Any:
    return item


class MapMethods(Generic[T_co]):
    """Mixed into `MapDataPipe`."""

    def to_iter_datapipe(self, indices: Iterable[Any] | None = None) -> IterDataPipe[T_co]:
        """Yield the items at `indices`, by default all. See `MapToIterConverter`."""
        return datapipes.iter.MapToIterConverter(self, indices)

    def map(self, fn: Callable[[Any], Any] = unchanged) -> MapDataPipe[Any]:
        """Apply `fn` to each item that is looked up. See `map.Mapper`."""
        return datapipes.map.Mapper(self, fn)

    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> MapDataPipe[list[T_co]]:
        """Look up lists of `batch_size` items. See `map.Batcher`."""
        return datapipes.map.Batcher(self, batch_size, drop_last, wrapper_class)

    def concat(self, *datapipes_: Any) -> MapDataPipe[Any]:
        """Put other pipes after this one. See `map.Concater`."""
        return datapipes.map.Concater(self, *datapipes_)

    def zip(self, *datapipes_: Any) -> MapDataPipe[tuple[Any, ...]]:
        """Look up tuples of one item from each pipe. See `map.Zipper`."""
        return datapipes.map.Zipper(self, *datapipes_)

    def unzip(
        self, sequence_length: int, columns_to_skip: Sequence[int] | None = None
    ) -> list[MapDataPipe[Any]]:
        """Return one pipe for each column. See `map.UnZipper`."""
        return cast("list[MapDataPipe[Any]]", datapipes.map.UnZipper(self, sequence_length, columns_to_skip))

    def in_memory_cache(self) -> MapDataPipe[T_co]:
        """Remember each item that is looked up. See `map.InMemoryCacheHolder`."""
        return datapipes.map.InMemoryCacheHolder(self)

    def shuffle(self, *, indices: Iterable[Any] | None = None) -> Shuffler[T_co]:
        """Yield the items in a new order in each epoch. See `map.Shuffler`."""
        return datapipes.map.Shuffler(self, indices=indices)
