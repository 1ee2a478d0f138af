"""Method forms of the stages that most pipelines use."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from torch.utils.data import default_collate

from datapipes._core.methods.late import stages
from datapipes._torch_shim import DataChunk

if TYPE_CHECKING:
    import numpy as np

    from datapipes._core.skips import OnError
    from datapipes.iter import IterDataPipe, ShardingFilter, Shuffler

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")


class CommonMethods(Generic[T_co]):
    """Mixed into `IterDataPipe`."""

    @overload
    def map(
        self, fn: Callable[[T_co], U], *, on_error: OnError = ..., retries: int = ...
    ) -> IterDataPipe[U]: ...

    @overload
    def map(
        self,
        fn: Callable[..., Any],
        input_col: Any,
        output_col: Any = ...,
        *,
        on_error: OnError = ...,
        retries: int = ...,
    ) -> IterDataPipe[Any]: ...

    def map(
        self,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        *,
        on_error: OnError = "raise",
        retries: int = 0,
    ) -> IterDataPipe[Any]:
        """Apply `fn` to each item, or to some of its columns. See `Mapper`."""
        return stages.Mapper(self, fn, input_col, output_col, on_error=on_error, retries=retries)

    def random_map(
        self, fn: Callable[[T_co, np.random.Generator], U], *, on_error: OnError = "raise", retries: int = 0
    ) -> IterDataPipe[U]:
        """Apply `fn(item, rng)` with a generator of each sample's own. See `RandomMapper`."""
        return stages.RandomMapper(self, fn, on_error=on_error, retries=retries)

    def filter(self, filter_fn: Callable[..., Any], input_col: Any = None) -> IterDataPipe[T_co]:
        """Keep the items for which `filter_fn` is true. See `Filter`."""
        return stages.Filter(self, filter_fn, input_col)

    @overload
    def flatmap(self, fn: Callable[[T_co], Iterable[U]], *, on_error: OnError = ...) -> IterDataPipe[U]: ...

    @overload
    def flatmap(
        self, fn: Callable[..., Any] | None = ..., input_col: Any = ..., *, on_error: OnError = ...
    ) -> IterDataPipe[Any]: ...

    def flatmap(
        self, fn: Callable[..., Any] | None = None, input_col: Any = None, *, on_error: OnError = "raise"
    ) -> IterDataPipe[Any]:
        """Yield everything in `fn(item)`, for each item. See `FlatMapper`."""
        return stages.FlatMapper(self, fn, input_col, on_error=on_error)

    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> IterDataPipe[list[T_co]]:
        """Put items into lists of `batch_size`. See `Batcher`."""
        return stages.Batcher(self, batch_size, drop_last, wrapper_class)

    def unbatch(self, unbatch_level: int = 1) -> IterDataPipe[Any]:
        """Undo `unbatch_level` levels of batching. See `UnBatcher`."""
        return stages.UnBatcher(self, unbatch_level)

    def collate(
        self,
        conversion: Callable[..., Any] | None = default_collate,
        collate_fn: Callable[..., Any] | None = None,
    ) -> IterDataPipe[Any]:
        """Turn each batch into tensors. See `Collator`."""
        return stages.Collator(self, conversion, collate_fn)

    def shuffle(
        self, *, buffer_size: int | None = None, unbatch_level: int = 0, chunks: int | None = None
    ) -> Shuffler[T_co]:
        """Give the items in a new order in each epoch. See `Shuffler`."""
        return stages.Shuffler(self, buffer_size=buffer_size, unbatch_level=unbatch_level, chunks=chunks)

    def sharding_filter(
        self, sharding_group_filter: Any = None, *, lanes: int | None = None
    ) -> ShardingFilter[T_co]:
        """Divide the stream here among ranks and workers. See `ShardingFilter`."""
        return stages.ShardingFilter(self, sharding_group_filter, lanes=lanes)

    def sharding_round_robin_dispatch(self, sharding_group_filter: Any = None) -> IterDataPipe[T_co]:
        """Read the stream up to here once, and deal it to the workers. See `ShardingRoundRobinDispatcher`."""
        return stages.ShardingRoundRobinDispatcher(self, sharding_group_filter)

    @overload
    def zip(self, second: Iterable[U], /) -> IterDataPipe[tuple[T_co, U]]: ...

    @overload
    def zip(self, second: Iterable[U], third: Iterable[V], /) -> IterDataPipe[tuple[T_co, U, V]]: ...

    @overload
    def zip(self, *datapipes_: Any) -> IterDataPipe[tuple[Any, ...]]: ...

    def zip(self, *datapipes_: Any) -> IterDataPipe[tuple[Any, ...]]:
        """Yield tuples of one item from each pipe, until the shortest ends. See `Zipper`."""
        return stages.Zipper(self, *datapipes_)

    def concat(self, *datapipes_: Any) -> IterDataPipe[Any]:
        """Yield this pipe's items, then those of the others. See `Concater`."""
        return stages.Concater(self, *datapipes_)

    def cycle(self, count: int | None = None) -> IterDataPipe[T_co]:
        """Read the pipe `count` times, or for ever. See `Cycler`."""
        return stages.Cycler(self, count)

    def header(self, limit: int | None = 10) -> IterDataPipe[T_co]:
        """Stop after `limit` items. See `Header`."""
        return stages.Header(self, limit)

    def enumerate(self, starting_index: int = 0) -> IterDataPipe[tuple[int, T_co]]:
        """Yield `(index, item)`. See `Enumerator`."""
        return stages.Enumerator(self, starting_index)

    def set_length(self, length: int) -> IterDataPipe[T_co]:
        """State what `len()` returns. See `LengthSetter`."""
        return stages.LengthSetter(self, length)

    def prefetch(self, buffer_size: int = 10) -> IterDataPipe[T_co]:
        """Read ahead on a background thread. See `Prefetcher`."""
        return stages.Prefetcher(self, buffer_size)
