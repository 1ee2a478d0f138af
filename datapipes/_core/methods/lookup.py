"""Method forms of the map-style stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

from datapipes._core.methods.late import lookup_stages, stages
from datapipes._torch_shim import DataChunk

if TYPE_CHECKING:
    from datapipes.iter import IterDataPipe
    from datapipes.map import MapDataPipe, Shuffler

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


def unchanged(item: Any) -> Any:
    return item


class MapMethods(Generic[T_co]):
    """Mixed into `MapDataPipe`."""

    def to_iter_datapipe(self, indices: Iterable[Any] | None = None) -> IterDataPipe[T_co]:
        """Yield the items at `indices`, by default all. See `MapToIterConverter`."""
        return stages.MapToIterConverter(self, indices)

    @overload
    def map(self) -> MapDataPipe[T_co]: ...

    @overload
    def map(self, fn: Callable[[T_co], U]) -> MapDataPipe[U]: ...

    def map(self, fn: Callable[[Any], Any] = unchanged) -> MapDataPipe[Any]:
        """Apply `fn` to each item that is looked up. See `map.Mapper`."""
        return lookup_stages.Mapper(self, fn)

    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> MapDataPipe[list[T_co]]:
        """Look up lists of `batch_size` items. See `map.Batcher`."""
        return lookup_stages.Batcher(self, batch_size, drop_last, wrapper_class)

    def concat(self, *datapipes_: Any) -> MapDataPipe[Any]:
        """Put other pipes after this one. See `map.Concater`."""
        return lookup_stages.Concater(self, *datapipes_)

    def zip(self, *datapipes_: Any) -> MapDataPipe[tuple[Any, ...]]:
        """Look up tuples of one item from each pipe. See `map.Zipper`."""
        return lookup_stages.Zipper(self, *datapipes_)

    def unzip(
        self, sequence_length: int, columns_to_skip: Sequence[int] | None = None
    ) -> list[MapDataPipe[Any]]:
        """Return one pipe for each column. See `map.UnZipper`."""
        return cast("list[MapDataPipe[Any]]", lookup_stages.UnZipper(self, sequence_length, columns_to_skip))

    def in_memory_cache(self) -> MapDataPipe[T_co]:
        """Remember each item that is looked up. See `map.InMemoryCacheHolder`."""
        return lookup_stages.InMemoryCacheHolder(self)

    def shuffle(self, *, indices: Iterable[Any] | None = None) -> Shuffler[T_co]:
        """Yield the items in a new order in each epoch. See `map.Shuffler`."""
        return lookup_stages.Shuffler(self, indices=indices)
