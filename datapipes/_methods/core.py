"""Method forms of the stages that most pipelines use."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch.utils.data import default_collate

import datapipes
from datapipes._core.torch_shim import DataChunk

if TYPE_CHECKING:
    import numpy as np

    from datapipes._core.skips import OnError
    from datapipes.iter import IterDataPipe, ShardingFilter, Shuffler

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class CoreMethods(Generic[T_co]):
    """Mixed into `IterDataPipe`."""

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
        return datapipes.iter.Mapper(self, fn, input_col, output_col, on_error=on_error, retries=retries)

    def random_map(
        self, fn: Callable[[Any, np.random.Generator], U], *, on_error: OnError = "raise", retries: int = 0
    ) -> IterDataPipe[U]:
        """Apply `fn(item, rng)` with a generator of each sample's own. See `RandomMapper`."""
        return datapipes.iter.RandomMapper(self, fn, on_error=on_error, retries=retries)

    def filter(self, filter_fn: Callable[..., Any], input_col: Any = None) -> IterDataPipe[T_co]:
        """Keep the items for which `filter_fn` is true. See `Filter`."""
        return datapipes.iter.Filter(self, filter_fn, input_col)

    def flatmap(
        self, fn: Callable[..., Any] | None = None, input_col: Any = None, *, on_error: OnError = "raise"
    ) -> IterDataPipe[Any]:
        """Yield everything in `fn(item)`, for each item. See `FlatMapper`."""
        return datapipes.iter.FlatMapper(self, fn, input_col, on_error=on_error)

    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> IterDataPipe[list[T_co]]:
        """Put items into lists of `batch_size`. See `Batcher`."""
        return datapipes.iter.Batcher(self, batch_size, drop_last, wrapper_class)

    def unbatch(self, unbatch_level: int = 1) -> IterDataPipe[Any]:
        """Undo `unbatch_level` levels of batching. See `UnBatcher`."""
        return datapipes.iter.UnBatcher(self, unbatch_level)

    def collate(
        self,
        conversion: Callable[..., Any] | None = default_collate,
        collate_fn: Callable[..., Any] | None = None,
    ) -> IterDataPipe[Any]:
        """Turn each batch into tensors. See `Collator`."""
        return datapipes.iter.Collator(self, conversion, collate_fn)

    def shuffle(self, *, buffer_size: int | None = None, unbatch_level: int = 0) -> Shuffler[T_co]:
        """Give the items in a new order in each epoch. See `Shuffler`."""
        return datapipes.iter.Shuffler(self, buffer_size=buffer_size, unbatch_level=unbatch_level)

    def sharding_filter(
        self, sharding_group_filter: Any = None, *, lanes: int | None = None
    ) -> ShardingFilter[T_co]:
        """Divide the stream here among ranks and workers. See `ShardingFilter`."""
        return datapipes.iter.ShardingFilter(self, sharding_group_filter, lanes=lanes)

    def sharding_round_robin_dispatch(self, sharding_group_filter: Any = None) -> IterDataPipe[T_co]:
        """Read the stream up to here once, and deal it to the workers. See `ShardingRoundRobinDispatcher`."""
        return datapipes.iter.ShardingRoundRobinDispatcher(self, sharding_group_filter)

    def zip(self, *datapipes_: Any) -> IterDataPipe[tuple[Any, ...]]:
        """Yield tuples of one item from each pipe, until the shortest ends. See `Zipper`."""
        return datapipes.iter.Zipper(self, *datapipes_)

    def concat(self, *datapipes_: Any) -> IterDataPipe[Any]:
        """Yield this pipe's items, then those of the others. See `Concater`."""
        return datapipes.iter.Concater(self, *datapipes_)

    def cycle(self, count: int | None = None) -> IterDataPipe[T_co]:
        """Read the pipe `count` times, or for ever. See `Cycler`."""
        return datapipes.iter.Cycler(self, count)

    def header(self, limit: int | None = 10) -> IterDataPipe[T_co]:
        """Stop after `limit` items. See `Header`."""
        return datapipes.iter.Header(self, limit)

    def enumerate(self, starting_index: int = 0) -> IterDataPipe[tuple[int, T_co]]:
        """Yield `(index, item)`. See `Enumerator`."""
        return datapipes.iter.Enumerator(self, starting_index)

    def set_length(self, length: int) -> IterDataPipe[T_co]:
        """State what `len()` returns. See `LengthSetter`."""
        return datapipes.iter.LengthSetter(self, length)

    def prefetch(self, buffer_size: int = 10) -> IterDataPipe[T_co]:
        """Read ahead on a background thread. See `Prefetcher`."""
        return datapipes.iter.Prefetcher(self, buffer_size)
