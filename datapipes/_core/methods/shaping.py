"""Method forms of the stages that reshape, group, branch and mix items."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from datapipes._core.methods.late import lookup_stages, stages

if TYPE_CHECKING:
    import torch

    from datapipes.iter import BucketBatcher, InBatchShuffler, IterDataPipe, ShuffledFlatMapper
    from datapipes.map import MapDataPipe

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class ShapingMethods(Generic[T_co]):
    """Mixed into `IterDataPipe`."""

    def drop(self, indices: Any) -> IterDataPipe[Any]:
        """Remove columns from each item. See `Dropper`."""
        return stages.Dropper(self, indices)

    def slice(self, index: Any, stop: int | None = None, step: int | None = None) -> IterDataPipe[Any]:
        """Keep a range or a list of each item's columns. See `Slicer`."""
        return stages.Slicer(self, index, stop, step)

    def flatten(self, indices: Any = None) -> IterDataPipe[Any]:
        """Lift one level of nesting inside each item. See `Flattener`."""
        return stages.Flattener(self, indices)

    def rows2columnar(self, column_names: list[str] | None = None) -> IterDataPipe[dict[Any, list[Any]]]:
        """Turn each batch of rows into a dict of columns. See `Rows2Columnar`."""
        return stages.Rows2Columnar(self, column_names)

    def add_index(self, index_name: str = "index") -> IterDataPipe[dict[Any, Any]]:
        """Number the dicts of a stream. See `IndexAdder`."""
        return stages.IndexAdder(self, index_name)

    def repeat(self, times: int) -> IterDataPipe[T_co]:
        """Give each item `times` times in a row. See `Repeater`."""
        return stages.Repeater(self, times)

    def map_batches(
        self, fn: Callable[..., Iterable[U]], batch_size: int, input_col: Any = None
    ) -> IterDataPipe[U]:
        """Call `fn` on lists of items, and yield its results one by one. See `BatchMapper`."""
        return stages.BatchMapper(self, fn, batch_size, input_col)

    def shuffled_flatmap(
        self, fn: Callable[..., Any] | None = None, input_col: Any = None, buffer_size: int = 100
    ) -> ShuffledFlatMapper[Any]:
        """Interleave the outputs of several items at random. See `ShuffledFlatMapper`."""
        return stages.ShuffledFlatMapper(self, fn, input_col, buffer_size)

    def threadpool_map(
        self,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        scheduled_tasks: int = 128,
        max_workers: int | None = None,
        **threadpool_kwargs: Any,
    ) -> IterDataPipe[Any]:
        """Apply `fn` on a pool of threads, keeping the order. See `ThreadPoolMapper`."""
        return stages.ThreadPoolMapper(
            self, fn, input_col, output_col, scheduled_tasks, max_workers, **threadpool_kwargs
        )

    def async_map_batches(
        self,
        async_fn: Callable[..., Awaitable[Any]],
        batch_size: int,
        input_col: Any = None,
        output_col: Any = None,
        max_concurrency: int = 32,
        flatten: bool = True,
    ) -> IterDataPipe[Any]:
        """Apply a coroutine function to many items at once, keeping the order. See `BatchAsyncMapper`."""
        return stages.BatchAsyncMapper(
            self, async_fn, batch_size, input_col, output_col, max_concurrency, flatten
        )

    def in_batch_shuffle(self) -> InBatchShuffler:
        """Shuffle the items inside each batch. See `InBatchShuffler`."""
        return stages.InBatchShuffler(self)

    def bucketbatch(
        self,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[list[Any]], Iterable[Any]] | None = None,
        use_in_batch_shuffle: bool = True,
    ) -> BucketBatcher:
        """Make batches of items that sort next to each other. See `BucketBatcher`."""
        return stages.BucketBatcher(
            self, batch_size, drop_last, batch_num, bucket_num, sort_key, use_in_batch_shuffle
        )

    def max_token_bucketize(
        self,
        max_token_count: int,
        len_fn: Callable[[Any], float] = len,
        min_len: int = 0,
        max_len: int | None = None,
        buffer_size: int = 1000,
        include_padding: bool = False,
        *,
        shuffle: bool = False,
    ) -> IterDataPipe[list[T_co]]:
        """Make batches within a budget of tokens. See `MaxTokenBucketizer`."""
        return stages.MaxTokenBucketizer(
            self, max_token_count, len_fn, min_len, max_len, buffer_size, include_padding, shuffle=shuffle
        )

    def groupby(
        self,
        group_key_fn: Callable[[Any], Any],
        *,
        keep_key: bool = False,
        buffer_size: int = 10000,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> IterDataPipe[Any]:
        """Collect the items with one key into lists. See `Grouper`."""
        return stages.Grouper(
            self,
            group_key_fn,
            keep_key=keep_key,
            buffer_size=buffer_size,
            group_size=group_size,
            guaranteed_group_size=guaranteed_group_size,
            drop_remaining=drop_remaining,
        )

    def pack(
        self,
        length: int,
        *,
        eos_id: int | None = None,
        pad_id: int | None = None,
        split: bool = True,
        too_long: Literal["raise", "truncate", "drop"] = "raise",
        pad_values: Mapping[str, float] | None = None,
        buffer_size: int = 4000,
    ) -> IterDataPipe[dict[str, torch.Tensor]]:
        """Join token sequences and cut them into rows of `length`. See `Packer`."""
        return stages.Packer(
            self,
            length,
            eos_id=eos_id,
            pad_id=pad_id,
            split=split,
            too_long=too_long,
            pad_values=pad_values,
            buffer_size=buffer_size,
        )

    def pack_indexed(
        self,
        length: int,
        eos_id: int | None = None,
        pad_id: int | None = None,
        split: bool = True,
        lengths: Any = None,
        *,
        too_long: Literal["raise", "truncate", "drop"] = "raise",
        pad_values: Mapping[str, float] | None = None,
    ) -> IterDataPipe[dict[str, torch.Tensor]]:
        """The rows of `pack`, read by index. See `IndexedPacker`."""
        return stages.IndexedPacker(
            self, length, eos_id, pad_id, split, lengths, too_long=too_long, pad_values=pad_values
        )

    def mux(self, *datapipes_: Any) -> IterDataPipe[Any]:
        """Yield one item from each pipe in turn, until the shortest ends. See `Multiplexer`."""
        return stages.Multiplexer(self, *datapipes_)

    def mux_longest(self, *datapipes_: Any) -> IterDataPipe[Any]:
        """Yield one item from each pipe in turn, until all have ended. See `MultiplexerLongest`."""
        return stages.MultiplexerLongest(self, *datapipes_)

    def zip_longest(self, *datapipes_: Any, fill_value: Any = None) -> IterDataPipe[tuple[Any, ...]]:
        """Yield tuples of one item from each pipe, until all have ended. See `ZipperLongest`."""
        return stages.ZipperLongest(self, *datapipes_, fill_value=fill_value)

    def zip_with_iter(
        self,
        ref_datapipe: Any,
        key_fn: Callable[[Any], Any],
        ref_key_fn: Callable[[Any], Any] | None = None,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        merge_fn: Callable[[Any, Any], Any] | None = None,
    ) -> IterDataPipe[Any]:
        """Pair each item with the item of another pipe that has its key. See `IterKeyZipper`."""
        return stages.IterKeyZipper(self, ref_datapipe, key_fn, ref_key_fn, keep_key, buffer_size, merge_fn)

    def zip_with_map(
        self,
        map_datapipe: Any,
        key_fn: Callable[[Any], Any],
        merge_fn: Callable[[Any, Any], Any] | None = None,
        keep_key: bool = False,
    ) -> IterDataPipe[Any]:
        """Pair each item with what its key looks up. See `MapKeyZipper`."""
        return stages.MapKeyZipper(self, map_datapipe, key_fn, merge_fn, keep_key)

    def fork(
        self, num_instances: int, buffer_size: int = 1000, copy: Literal["shallow", "deep"] | None = None
    ) -> list[IterDataPipe[T_co]]:
        """Return pipes that each give every item. See `Forker`."""
        return cast("list[IterDataPipe[T_co]]", stages.Forker(self, num_instances, buffer_size, copy))

    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[Any], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> list[IterDataPipe[T_co]]:
        """Return pipes, and send each item to the one that a function picks. See `Demultiplexer`."""
        return cast(
            "list[IterDataPipe[T_co]]",
            stages.Demultiplexer(self, num_instances, classifier_fn, drop_none, buffer_size),
        )

    def round_robin_demux(self, num_instances: int, buffer_size: int = 1000) -> list[IterDataPipe[T_co]]:
        """Return pipes, and deal the items to them in turn. See `RoundRobinDemultiplexer`."""
        return cast(
            "list[IterDataPipe[T_co]]",
            stages.RoundRobinDemultiplexer(self, num_instances, buffer_size),
        )

    def unzip(
        self, sequence_length: int, buffer_size: int = 1000, columns_to_skip: Sequence[int] | None = None
    ) -> list[IterDataPipe[Any]]:
        """Return one pipe for each column. See `UnZipper`."""
        return cast(
            "list[IterDataPipe[Any]]",
            stages.UnZipper(self, sequence_length, buffer_size, columns_to_skip),
        )

    def random_split(
        self, weights: Mapping[Any, float], seed: int, total_length: int | None = None, target: Any = None
    ) -> Any:
        """Divide the rows into fixed parts: a list of pipes, or only `target`. See `RandomSplitter`."""
        return stages.RandomSplitter(self, weights, seed, total_length, target)

    def in_memory_cache(self, size: float | None = None) -> IterDataPipe[T_co]:
        """Keep the items in memory for later passes. See `InMemoryCacheHolder`."""
        return stages.InMemoryCacheHolder(self, size)

    def to_map_datapipe(self, key_value_fn: Callable[[Any], Any] | None = None) -> MapDataPipe[Any]:
        """Look up this pipe's pairs by key. See `map.IterToMapConverter`."""
        return lookup_stages.IterToMapConverter(self, key_value_fn)
