"""The stages as methods. Do not edit: tools/method_forms.py writes this file."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

import torch
from torch.utils.data import default_collate

from datapipes._core.late import given, map_stages, stages
from datapipes._torch_shim import DataChunk

if TYPE_CHECKING:
    import numpy as np

    from datapipes._core.pipe import IterDataPipe, MapDataPipe, ShardingPipe, ShufflingPipe
    from datapipes._core.skips import OnError

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")


class IterMethods(Generic[T_co]):
    """Mixed into `IterDataPipe`."""

    def add_index(self, index_name: str = "index") -> IterDataPipe[dict[Any, Any]]:
        """Number the dicts of a stream under the key `index_name`. See `IndexAdder`."""
        return stages.IndexAdder(self, index_name)

    def async_map_batches(
        self,
        async_fn: Callable[..., Awaitable[Any]],
        batch_size: int,
        input_col: Any = None,
        output_col: Any = None,
        max_concurrency: int = 32,
        flatten: bool = True,
    ) -> IterDataPipe[Any]:
        """As `map` for a coroutine function: `batch_size` items in flight, at most `max_concurrency` running.
        See `BatchAsyncMapper`.
        """
        return stages.BatchAsyncMapper(
            self, async_fn, batch_size, input_col, output_col, max_concurrency, flatten
        )

    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> IterDataPipe[list[T_co]]:
        """Put items into lists of `batch_size`. See `Batcher`."""
        return stages.Batcher(self, batch_size, drop_last, wrapper_class)

    def batch_by_size(
        self, budget: float, sizes: Any, max_items: int | None = None, groups: Any = None
    ) -> IterDataPipe[list[Any]]:
        """Make batches of samples of about one size, whose count times their largest size fits `budget`. See
        `SizeBatcher`.
        """
        return stages.SizeBatcher(self, budget, sizes, max_items, groups)

    def bucketbatch(
        self,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[list[Any]], Iterable[Any]] | None = None,
        use_in_batch_shuffle: bool = True,
    ) -> ShufflingPipe[Any]:
        """Make batches of similar items, such as texts of about one length. See `BucketBatcher`."""
        return stages.BucketBatcher(
            self, batch_size, drop_last, batch_num, bucket_num, sort_key, use_in_batch_shuffle
        )

    def cache(self, key: str | int | None = None) -> IterDataPipe[T_co]:
        """Keep the items of an indexed pipe in the machine's cache, where all workers and ranks share them.
        See `CacheHolder`.
        """
        return stages.CacheHolder(self, key)

    def check_hash(
        self,
        hash_dict: Mapping[str, str],
        hash_type: str = "sha256",
        rewind: bool = True,
        *,
        on_error: OnError = "raise",
    ) -> IterDataPipe[tuple[str, Any]]:
        """Pass each `(name, stream or contents)` on if its hash is `hash_dict[name]`, and raise otherwise.
        See `HashChecker`.
        """
        return stages.HashChecker(self, hash_dict, hash_type, rewind, on_error=on_error)

    def collate(
        self,
        conversion: Callable[..., Any] | None = default_collate,
        collate_fn: Callable[..., Any] | None = None,
    ) -> IterDataPipe[Any]:
        """Turn each batch into tensors as torch's `default_collate` does, or with your own `collate_fn`. See
        `Collator`.
        """
        return stages.Collator(self, conversion, collate_fn)

    def concat(self, *datapipes: Any) -> IterDataPipe[Any]:
        """Yield the items of each pipe in turn. See `Concater`."""
        return stages.Concater(self, *datapipes)

    def crop_image(
        self,
        size: int | Sequence[int] | None,
        crop: Literal["random_resized", "center"] | None = None,
        flip: bool = False,
        input_col: Any = None,
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        resize: int | None = None,
        max_side: int | None = None,
        multiple_of: int = 1,
        boxes: Any = None,
        masks: Any = None,
        labels: Any = None,
        on_error: OnError = "raise",
    ) -> IterDataPipe[Any]:
        """Crop, resize and flip an image that is decoded already, as `decode_image` does with a file. See
        `ImageCropper`.
        """
        return stages.ImageCropper(
            self,
            size,
            crop,
            flip,
            input_col,
            scale=scale,
            ratio=ratio,
            resize=resize,
            max_side=max_side,
            multiple_of=multiple_of,
            boxes=boxes,
            masks=masks,
            labels=labels,
            on_error=on_error,
        )

    def cycle(self, count: int | None = None) -> IterDataPipe[T_co]:
        """Read the pipe `count` times, or for ever. See `Cycler`."""
        return stages.Cycler(self, count)

    def decode(
        self,
        image: Literal["tensor", "array", "pil"] = "tensor",
        *,
        audio: bool = False,
        video: bool = False,
        mode: str | None = "RGB",
        apply_exif_orientation: bool = True,
        decoders: Mapping[str, Callable[[bytes], Any]] | None = None,
        encoding: str | None = None,
        max_size: int = 1 << 30,
        max_member_bytes: int = 1 << 32,
        on_error: OnError = "raise",
    ) -> IterDataPipe[dict[str, Any]]:
        """Decode the files of each WebDataset sample by their extension, in any case. See `SampleDecoder`."""
        return stages.SampleDecoder(
            self,
            image,
            audio=audio,
            video=video,
            mode=mode,
            apply_exif_orientation=apply_exif_orientation,
            decoders=decoders,
            encoding=encoding,
            max_size=max_size,
            max_member_bytes=max_member_bytes,
            on_error=on_error,
        )

    def decode_audio(
        self,
        sample_rate: int,
        mono: bool = True,
        seconds: float | None = None,
        crop: Literal["random", "center"] | None = None,
        input_col: Any = None,
        *,
        max_seconds: float = 3600,
        on_error: OnError = "raise",
    ) -> IterDataPipe[Any]:
        """Turn a path, bytes or a stream into a float32 tensor of samples at `sample_rate`, from -1 to 1. See
        `AudioDecoder`.
        """
        return stages.AudioDecoder(
            self, sample_rate, mono, seconds, crop, input_col, max_seconds=max_seconds, on_error=on_error
        )

    def decode_image(
        self,
        size: int | Sequence[int] | None,
        crop: Literal["random_resized", "center"] | None = None,
        flip: bool = False,
        input_col: Any = None,
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        resize: int | None = None,
        max_side: int | None = None,
        multiple_of: int = 1,
        boxes: Any = None,
        masks: Any = None,
        labels: Any = None,
        apply_exif_orientation: bool = True,
        max_pixels: int = 178956970,
        on_error: OnError = "raise",
    ) -> IterDataPipe[Any]:
        """Turn a path, bytes or a stream into an upright uint8 RGB tensor of `size`, with the channels first.
        See `ImageDecoder`.
        """
        return stages.ImageDecoder(
            self,
            size,
            crop,
            flip,
            input_col,
            scale=scale,
            ratio=ratio,
            resize=resize,
            max_side=max_side,
            multiple_of=multiple_of,
            boxes=boxes,
            masks=masks,
            labels=labels,
            apply_exif_orientation=apply_exif_orientation,
            max_pixels=max_pixels,
            on_error=on_error,
        )

    def decode_video(
        self,
        frames: int,
        size: int | Sequence[int] | None,
        fps: float | None = None,
        start: Literal["random", "center"] | float = "random",
        crop: Literal["random_resized", "center"] | None = None,
        flip: bool = False,
        input_col: Any = None,
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        resize: int | None = None,
        max_side: int | None = None,
        multiple_of: int = 1,
        max_pixels: int = 8192 * 4320,
        on_error: OnError = "raise",
    ) -> IterDataPipe[Any]:
        """Turn a path, bytes or a stream into an upright uint8 RGB tensor `[frames, 3, height, width]`. See
        `VideoDecoder`.
        """
        return stages.VideoDecoder(
            self,
            frames,
            size,
            fps,
            start,
            crop,
            flip,
            input_col,
            scale=scale,
            ratio=ratio,
            resize=resize,
            max_side=max_side,
            multiple_of=multiple_of,
            max_pixels=max_pixels,
            on_error=on_error,
        )

    def decompress(
        self, file_type: str | Any | None = None, *, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, Any]]:
        """Turn `(path, stream)` into `(path, decompressed stream)`, by the extension or by `file_type`. See
        `Decompressor`.
        """
        return stages.Decompressor(self, file_type, on_error=on_error)

    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[Any], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> list[IterDataPipe[T_co]]:
        """Return `num_instances` pipes, and send each item to number `classifier_fn(item)`. See
        `Demultiplexer`.
        """
        return stages.Demultiplexer(self, num_instances, classifier_fn, drop_none, buffer_size)

    def drop(self, indices: Hashable | list[Any], *, missing_ok: bool = False) -> IterDataPipe[Any]:
        """Remove one column, or a list of them, from each item. See `Dropper`."""
        return stages.Dropper(self, indices, missing_ok=missing_ok)

    def end_caching(
        self,
        mode: str = "wb",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        same_filepath_fn: bool = False,
        skip_read: bool = False,
        timeout: float = 300,
        on_error: OnError = "raise",
    ) -> IterDataPipe[str]:
        """End a cached section: save each `(name, data)` at `filepath_fn(name)`, and yield the paths in
        order. See `EndOnDiskCacheHolder`.
        """
        return stages.EndOnDiskCacheHolder(
            self,
            mode,
            filepath_fn,
            same_filepath_fn=same_filepath_fn,
            skip_read=skip_read,
            timeout=timeout,
            on_error=on_error,
        )

    def enumerate(self, starting_index: int = 0) -> IterDataPipe[tuple[int, T_co]]:
        """Yield `(index, item)`. See `Enumerator`."""
        return stages.Enumerator(self, starting_index)

    def extract(
        self, file_type: str | Any | None = None, *, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, Any]]:
        """Another name for `Decompressor`. See `Extractor`."""
        return stages.Extractor(self, file_type, on_error=on_error)

    def filter(self, filter_fn: Callable[..., Any], input_col: Any = None) -> IterDataPipe[T_co]:
        """Keep the items for which `filter_fn` is true. See `Filter`."""
        return stages.Filter(self, filter_fn, input_col)

    @overload
    def flatmap(
        self, fn: Callable[[T_co], Iterable[U]], *, on_error: OnError = "raise", deepcopy: bool = True
    ) -> IterDataPipe[U]: ...

    @overload
    def flatmap(
        self,
        fn: Callable[..., Any] | None = ...,
        input_col: Any = ...,
        *,
        on_error: OnError = "raise",
        deepcopy: bool = True,
    ) -> IterDataPipe[Any]: ...

    def flatmap(
        self,
        fn: Callable[..., Any] | None = None,
        input_col: Any = None,
        *,
        on_error: OnError = "raise",
        deepcopy: bool = True,
    ) -> IterDataPipe[Any]:
        """Yield everything in `fn(item)` for each item; without `fn`, everything in each item. See
        `FlatMapper`.
        """
        return stages.FlatMapper(self, fn, input_col, on_error=on_error, deepcopy=deepcopy)

    def flatten(
        self, indices: Hashable | list[Any] | None = None, *, missing_ok: bool = False
    ) -> IterDataPipe[Any]:
        """Lift one level of nesting in the columns `indices`, by default all. See `Flattener`."""
        return stages.Flattener(self, indices, missing_ok=missing_ok)

    def fork(
        self, num_instances: int, buffer_size: int = 1000, copy: Literal["shallow", "deep"] | None = None
    ) -> list[IterDataPipe[T_co]]:
        """Return `num_instances` pipes that each give every item; for 1, the pipe itself. See `Forker`."""
        return stages.Forker(self, num_instances, buffer_size, copy)

    def fullsync(self, timeout: float = 1800) -> IterDataPipe[T_co]:
        """Stop on all ranks when the first of them runs out. See `FullSync`."""
        return stages.FullSync(self, timeout)

    def groupby(
        self,
        group_key_fn: Callable[[Any], Any],
        *,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> IterDataPipe[Any]:
        """Collect the items with one `group_key_fn(item)` into lists; with `keep_key`, into `(key, list)`.
        See `Grouper`.
        """
        return stages.Grouper(
            self,
            group_key_fn,
            keep_key=keep_key,
            buffer_size=buffer_size,
            group_size=group_size,
            guaranteed_group_size=guaranteed_group_size,
            drop_remaining=drop_remaining,
        )

    def header(self, limit: int | None = 10) -> IterDataPipe[T_co]:
        """Stop after `limit` items; None means no limit. See `Header`."""
        return stages.Header(self, limit)

    def in_batch_shuffle(self) -> ShufflingPipe[Any]:
        """Shuffle the items inside each batch. See `InBatchShuffler`."""
        return stages.InBatchShuffler(self)

    def in_memory_cache(self, size: float | None = None) -> IterDataPipe[T_co]:
        """Keep the items in memory, up to `size` MiB in each process, and give copies of them in later
        passes. See `InMemoryCacheHolder`.
        """
        return stages.InMemoryCacheHolder(self, size)

    def lines_to_paragraphs(
        self, joiner: Callable[[list[Any]], Any] | None = None, *, max_size: int = 1 << 26
    ) -> IterDataPipe[tuple[str, Any]]:
        """Join `(name, line)` items into `(name, paragraph)`. See `ParagraphAggregator`."""
        return stages.ParagraphAggregator(self, **given(joiner=joiner), max_size=max_size)

    def list_files(
        self,
        masks: str | Sequence[str] | None = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
        include_hidden: bool | None = None,
        follow_symlinks: bool | None = None,
        allow_empty: bool = False,
    ) -> IterDataPipe[str]:
        """Yield, in sorted order, the files whose names fit `masks` in `root`: a path, or a list or pipe of
        them. See `FileLister`.
        """
        return stages.FileLister(
            self,
            masks,
            recursive=recursive,
            abspath=abspath,
            non_deterministic=non_deterministic,
            length=length,
            include_hidden=include_hidden,
            follow_symlinks=follow_symlinks,
            allow_empty=allow_empty,
        )

    def list_files_by_fsspec(
        self,
        masks: str | Sequence[str] | None = "",
        *,
        include_hidden: bool | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> IterDataPipe[str]:
        """Yield, in sorted order, the URLs that fit `masks` in `root`: a URL, or a list or pipe of them. See
        `FSSpecFileLister`.
        """
        return stages.FSSpecFileLister(
            self, masks, include_hidden=include_hidden, on_error=on_error, retries=retries, **kwargs
        )

    def list_files_by_s3(
        self,
        length: int = -1,
        request_timeout_ms: int = -1,
        region: str = "",
        masks: str | Sequence[str] | None = "",
        *,
        include_hidden: bool | None = None,
        storage_options: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
    ) -> IterDataPipe[str]:
        """Yield, in sorted order, the URLs of all objects whose key starts with each prefix, at any depth.
        See `S3FileLister`.
        """
        return stages.S3FileLister(
            self,
            length,
            request_timeout_ms,
            region,
            masks,
            include_hidden=include_hidden,
            storage_options=storage_options,
            on_error=on_error,
            retries=retries,
        )

    def list_row_groups(self, *, on_error: OnError = "raise") -> IterDataPipe[Any]:
        """Turn each Parquet path or `(name, stream)` into its row groups, to shuffle them before
        `read_parquet`. See `RowGroupLister`.
        """
        return stages.RowGroupLister(self, on_error=on_error)

    def load_files_by_s3(
        self,
        request_timeout_ms: int = -1,
        region: str = "",
        buffer_size: int | None = None,
        multi_part_download: bool | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
    ) -> IterDataPipe[tuple[str, Any]]:
        """Turn each S3 URL into `(url, binary stream)`, which fetches `buffer_size` bytes at a time. See
        `S3FileLoader`.
        """
        return stages.S3FileLoader(
            self,
            request_timeout_ms,
            region,
            buffer_size,
            multi_part_download,
            storage_options=storage_options,
            on_error=on_error,
            retries=retries,
        )

    def load_from_bz2(
        self, length: int = -1, *, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, Any]]:
        """Decompress each bzip2 stream. See `Bz2FileLoader`."""
        return stages.Bz2FileLoader(self, length, on_error=on_error)

    def load_from_rar(
        self, *, length: int = -1, max_member_bytes: int = 1 << 32, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, Any]]:
        """Yield `(path/member, stream)` for each file in each rar archive, as `TarArchiveLoader` does. See
        `RarArchiveLoader`.
        """
        return stages.RarArchiveLoader(
            self, length=length, max_member_bytes=max_member_bytes, on_error=on_error
        )

    def load_from_tar(
        self,
        mode: str = "r:*",
        length: int = -1,
        *,
        max_member_bytes: int = 1 << 32,
        on_error: OnError = "raise",
    ) -> IterDataPipe[tuple[str, Any]]:
        """Yield `(path/member, stream)` for each file in each tar archive, plain or in gzip, bzip2, xz or
        zstd. See `TarArchiveLoader`.
        """
        return stages.TarArchiveLoader(
            self, mode, length, max_member_bytes=max_member_bytes, on_error=on_error
        )

    def load_from_tfrecord(
        self,
        spec: Mapping[str, tuple[Sequence[int] | None, torch.dtype | None] | None] | None = None,
        length: int = -1,
        *,
        max_size: int = 1 << 28,
        on_error: OnError = "raise",
    ) -> IterDataPipe[dict[str, Any]]:
        """Yield a dict for each `Example` or `SequenceExample` in each `(name, stream)`, checksums verified.
        See `TFRecordLoader`.
        """
        return stages.TFRecordLoader(self, spec, length, max_size=max_size, on_error=on_error)

    def load_from_xz(self, length: int = -1, *, on_error: OnError = "raise") -> IterDataPipe[tuple[str, Any]]:
        """Decompress each xz stream. See `XzFileLoader`."""
        return stages.XzFileLoader(self, length, on_error=on_error)

    def load_from_zip(
        self, length: int = -1, *, max_member_bytes: int = 1 << 32, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, Any]]:
        """Yield `(path/member, stream)` for each file in each zip archive, as `TarArchiveLoader` does. See
        `ZipArchiveLoader`.
        """
        return stages.ZipArchiveLoader(self, length, max_member_bytes=max_member_bytes, on_error=on_error)

    @overload
    def map(
        self,
        fn: Callable[[T_co], U],
        *,
        on_error: OnError = "raise",
        retries: int = 0,
        each: bool = False,
        deepcopy: bool = True,
    ) -> IterDataPipe[U]: ...

    @overload
    def map(
        self,
        fn: Callable[..., Any],
        input_col: Any,
        output_col: Any = ...,
        *,
        on_error: OnError = "raise",
        retries: int = 0,
        each: bool = False,
        deepcopy: bool = True,
    ) -> IterDataPipe[Any]: ...

    def map(
        self,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        *,
        on_error: OnError = "raise",
        retries: int = 0,
        each: bool = False,
        deepcopy: bool = True,
    ) -> IterDataPipe[Any]:
        """Apply `fn` to each item, or to its `input_col` (one index or key, or a list of them). See
        `Mapper`.
        """
        return stages.Mapper(
            self, fn, input_col, output_col, on_error=on_error, retries=retries, each=each, deepcopy=deepcopy
        )

    def map_batches(
        self, fn: Callable[..., Iterable[Any]], batch_size: int, input_col: Any = None
    ) -> IterDataPipe[Any]:
        """Call `fn` on lists of `batch_size` items, or of their `input_col`, and yield its results one by
        one. See `BatchMapper`.
        """
        return stages.BatchMapper(self, fn, batch_size, input_col)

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
        """Make batches of at most `max_token_count` tokens, taking the shortest of `buffer_size` items first.
        See `MaxTokenBucketizer`.
        """
        return stages.MaxTokenBucketizer(
            self, max_token_count, len_fn, min_len, max_len, buffer_size, include_padding, shuffle=shuffle
        )

    def mux(self, *datapipes: Any) -> IterDataPipe[Any]:
        """Yield one item from each pipe in turn, in whole rounds, until the shortest ends. See
        `Multiplexer`.
        """
        return stages.Multiplexer(self, *datapipes)

    def mux_longest(self, *datapipes: Any) -> IterDataPipe[Any]:
        """Yield one item from each pipe in turn, passing over those that have ended. See
        `MultiplexerLongest`.
        """
        return stages.MultiplexerLongest(self, *datapipes)

    def normalize_image(
        self,
        mean: float | Sequence[float] = (0.485, 0.456, 0.406),
        std: float | Sequence[float] = (0.229, 0.224, 0.225),
        input_col: Any = None,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> IterDataPipe[Any]:
        """Turn uint8 images into `(images / 255 - mean) / std`, in `dtype`. See `ImageNormalizer`."""
        return stages.ImageNormalizer(self, mean, std, input_col, dtype=dtype)

    def on_disk_cache(
        self,
        filepath_fn: Callable[[Any], Any] | None = None,
        hash_dict: Mapping[Any, str] | None = None,
        hash_type: str = "sha256",
        extra_check_fn: Callable[[str], bool] | None = None,
    ) -> IterDataPipe[Any]:
        """Start a cached section, which `end_caching` ends. See `OnDiskCacheHolder`."""
        return stages.OnDiskCacheHolder(self, filepath_fn, hash_dict, hash_type, extra_check_fn)

    def open_files(
        self,
        mode: str = "r",
        encoding: str | None = None,
        length: int = -1,
        *,
        on_error: OnError = "raise",
        retries: int = 0,
    ) -> IterDataPipe[tuple[str, Any]]:
        """Turn each path into `(path, stream)`: text with mode "r" or "t", bytes with "b". See
        `FileOpener`.
        """
        return stages.FileOpener(self, mode, encoding, length, on_error=on_error, retries=retries)

    def open_files_by_fsspec(
        self,
        mode: str = "r",
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, Any]]:
        """Turn each URL into `(url, stream)`. See `FSSpecFileOpener`."""
        return stages.FSSpecFileOpener(
            self, mode, kwargs_for_open=kwargs_for_open, on_error=on_error, retries=retries, **kwargs
        )

    def pack(
        self,
        length: int,
        *,
        eos_id: int | None = None,
        pad_id: int | None = None,
        split: bool | None = None,
        too_long: Literal["raise", "truncate", "drop"] = "raise",
        pad_values: Mapping[str, float] | None = None,
        buffer_size: int = 4000,
    ) -> IterDataPipe[dict[str, Any]]:
        """Join token sequences end to end and cut them into rows of exactly `length` tokens. See `Packer`."""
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
        split: bool | None = None,
        lengths: Any = None,
        *,
        too_long: Literal["raise", "truncate", "drop"] = "raise",
        pad_values: Mapping[str, float] | None = None,
    ) -> IterDataPipe[dict[str, Any]]:
        """The rows of `pack`, read by index: they can be blended, and are the same on any number of ranks.
        See `IndexedPacker`.
        """
        return stages.IndexedPacker(
            self, length, eos_id, pad_id, split, lengths, too_long=too_long, pad_values=pad_values
        )

    def parse_csv(
        self,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        ragged: bool = False,
        skip_empty: bool = True,
        max_size: int = 1 << 26,
        on_error: OnError = "raise",
        **fmtparams: Any,
    ) -> IterDataPipe[Any]:
        """Yield the rows of each `(name, stream)` as lists. See `CSVParser`."""
        return stages.CSVParser(
            self,
            skip_lines=skip_lines,
            decode=decode,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            as_tuple=as_tuple,
            ragged=ragged,
            skip_empty=skip_empty,
            max_size=max_size,
            on_error=on_error,
            **fmtparams,
        )

    def parse_csv_as_dict(
        self,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        ragged: bool = False,
        skip_empty: bool = True,
        max_size: int = 1 << 26,
        on_error: OnError = "raise",
        **fmtparams: Any,
    ) -> IterDataPipe[Any]:
        """Yield the rows of each `(name, stream)` as dicts, keyed by its first row or by `fieldnames`. See
        `CSVDictParser`.
        """
        return stages.CSVDictParser(
            self,
            skip_lines=skip_lines,
            decode=decode,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            ragged=ragged,
            skip_empty=skip_empty,
            max_size=max_size,
            on_error=on_error,
            **fmtparams,
        )

    def parse_json_files(
        self,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_size: int = 1 << 30,
        on_error: OnError = "raise",
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, Any]]:
        """Turn each `(name, stream)` into `(name, value)`. See `JsonParser`."""
        return stages.JsonParser(
            self, encoding=encoding, errors=errors, max_size=max_size, on_error=on_error, **kwargs
        )

    def parse_jsonl(
        self,
        *,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        max_size: int = 1 << 26,
        on_error: OnError = "raise",
        **kwargs: Any,
    ) -> IterDataPipe[Any]:
        """Yield the JSON value on each line of each `(name, stream)`. See `JsonLinesParser`."""
        return stages.JsonLinesParser(
            self,
            skip_lines=skip_lines,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            max_size=max_size,
            on_error=on_error,
            **kwargs,
        )

    def pin_memory(
        self,
        device: torch.device | str | int | None = None,
        pin_memory_fn: Callable[[Any, Any], Any] | None = None,
    ) -> IterDataPipe[T_co]:
        """Pin each batch with `pin_memory_fn(batch, device)`. See `PinMemory`."""
        return stages.PinMemory(self, device, **given(pin_memory_fn=pin_memory_fn))

    def prefetch(self, buffer_size: int = 10) -> IterDataPipe[T_co]:
        """Read up to `buffer_size` items ahead on a background thread. See `Prefetcher`."""
        return stages.Prefetcher(self, buffer_size)

    def random_map(
        self,
        fn: Callable[[Any, np.random.Generator], Any],
        *,
        on_error: OnError = "raise",
        retries: int = 0,
        each: bool = False,
        deepcopy: bool = True,
    ) -> IterDataPipe[Any]:
        """Apply `fn(item, rng)`, where `rng` is a NumPy generator of that sample's own. See
        `RandomMapper`.
        """
        return stages.RandomMapper(self, fn, on_error=on_error, retries=retries, each=each, deepcopy=deepcopy)

    def random_split(
        self, weights: Mapping[Any, float], seed: int, total_length: int | None = None, target: Any = None
    ) -> Any:
        """Divide a pipe at random into parts of fixed size: a list in the order of `weights`, or only
        `target`. See `RandomSplitter`.
        """
        return stages.RandomSplitter(self, weights, seed, total_length, target)

    def read_from_gdrive(
        self, *, timeout: float | None = None, skip_on_error: bool = False, **kwargs: Any
    ) -> IterDataPipe[Any]:
        """Retired. See `GDriveReader`."""
        return stages.GDriveReader(self, timeout=timeout, skip_on_error=skip_on_error, **kwargs)

    def read_from_http(
        self,
        timeout: float | None = None,
        skip_on_error: bool = False,
        *,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, Any]]:
        """Turn each URL into `(url, stream)`. See `HttpReader`."""
        return stages.HttpReader(self, timeout, skip_on_error, on_error=on_error, retries=retries, **kwargs)

    def read_from_remote(
        self,
        *,
        timeout: float | None = None,
        skip_on_error: bool = False,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, Any]]:
        """`HttpReader`, but it refuses Google Drive links, which give a web page in place of a large file.
        See `OnlineReader`.
        """
        return stages.OnlineReader(
            self, timeout=timeout, skip_on_error=skip_on_error, on_error=on_error, retries=retries, **kwargs
        )

    def read_from_stream(
        self, chunk: int | None = None, *, max_size: int = 1 << 30, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, Any]]:
        """Turn each `(name, stream)` into `(name, contents)`, or into pieces of at most `chunk`. See
        `StreamReader`.
        """
        return stages.StreamReader(self, chunk, max_size=max_size, on_error=on_error)

    def read_parquet(
        self,
        columns: Sequence[str] | None = None,
        *,
        batch_size: int | None = None,
        partitions: bool | Mapping[str, Any] = True,
        max_size: int = 1 << 30,
        on_error: OnError = "raise",
    ) -> IterDataPipe[Any]:
        """Yield the rows of Parquet paths, `(name, stream)` items or row groups as dicts of the chosen
        `columns`. See `ParquetReader`.
        """
        return stages.ParquetReader(
            self, columns, batch_size=batch_size, partitions=partitions, max_size=max_size, on_error=on_error
        )

    def readlines(
        self,
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = True,
        max_size: int = 1 << 26,
        on_error: OnError = "raise",
    ) -> IterDataPipe[Any]:
        """Yield `(name, line)` for each line of each `(name, stream)`. See `LineReader`."""
        return stages.LineReader(
            self,
            skip_lines=skip_lines,
            strip_newline=strip_newline,
            decode=decode,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            max_size=max_size,
            on_error=on_error,
        )

    def repeat(self, times: int) -> IterDataPipe[T_co]:
        """Give each item `times` times in a row. See `Repeater`."""
        return stages.Repeater(self, times)

    def round_robin_demux(self, num_instances: int, buffer_size: int = 1000) -> list[IterDataPipe[T_co]]:
        """Return `num_instances` pipes, and deal the items to them in turn. See `RoundRobinDemultiplexer`."""
        return stages.RoundRobinDemultiplexer(self, num_instances, buffer_size)

    def routed_decode(
        self,
        *handlers: Callable[[Any, Any], Any],
        key_fn: Callable[[str], Any] | None = None,
        max_size: int = 1 << 30,
        on_error: OnError = "raise",
    ) -> IterDataPipe[tuple[str, Any]]:
        """Turn `(path, stream)` into `(path, value)` with the first `handler(key_fn(path), data)` not None.
        See `RoutedDecoder`.
        """
        return stages.RoutedDecoder(
            self, *handlers, **given(key_fn=key_fn), max_size=max_size, on_error=on_error
        )

    def rows2columnar(self, column_names: list[str] | None = None) -> IterDataPipe[dict[Any, list[Any]]]:
        """Turn each batch of rows into a dict of columns. See `Rows2Columnar`."""
        return stages.Rows2Columnar(self, column_names)

    def save_by_fsspec(
        self,
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> IterDataPipe[str]:
        """Write each `(name, data)` to the URL `filepath_fn(name)`, and yield that URL. See `FSSpecSaver`."""
        return stages.FSSpecSaver(
            self,
            mode,
            filepath_fn,
            kwargs_for_open=kwargs_for_open,
            on_error=on_error,
            retries=retries,
            **kwargs,
        )

    def save_to_disk(
        self, mode: str = "w", filepath_fn: Callable[[Any], Any] | None = None, *, on_error: OnError = "raise"
    ) -> IterDataPipe[str]:
        """Write each `(name, data)` to `filepath_fn(name)`, and yield that path. See `Saver`."""
        return stages.Saver(self, mode, filepath_fn, on_error=on_error)

    def set_length(self, length: int) -> IterDataPipe[T_co]:
        """State what `len()` returns, without changing the items. See `LengthSetter`."""
        return stages.LengthSetter(self, length)

    def shard_expand(self) -> IterDataPipe[str]:
        """Expand each `{low..high}` in a name, both ends included. See `ShardExpander`."""
        return stages.ShardExpander(self)

    def sharding_filter(
        self, sharding_group_filter: Any = None, *, lanes: int | None = None
    ) -> ShardingPipe[T_co]:
        """Divide the stream here: each sample goes to one rank and one worker. See `ShardingFilter`."""
        return stages.ShardingFilter(self, sharding_group_filter, lanes=lanes)

    def sharding_round_robin_dispatch(self, sharding_group_filter: Any = None) -> ShardingPipe[T_co]:
        """Read the stream up to here once, in the training process, and deal its items to the workers. See
        `ShardingRoundRobinDispatcher`.
        """
        return stages.ShardingRoundRobinDispatcher(self, sharding_group_filter)

    def shuffle(
        self, *, buffer_size: int | None = None, unbatch_level: int = 0, chunks: int | None = None
    ) -> ShufflingPipe[T_co]:
        """Give the items in a new order in each epoch. See `Shuffler`."""
        return stages.Shuffler(self, buffer_size=buffer_size, unbatch_level=unbatch_level, chunks=chunks)

    def shuffled_flatmap(
        self, fn: Callable[..., Any] | None = None, input_col: Any = None, buffer_size: int = 100
    ) -> ShufflingPipe[Any]:
        """As `flatmap`, but take `buffer_size` items at a time and interleave their outputs at random. See
        `ShuffledFlatMapper`.
        """
        return stages.ShuffledFlatMapper(self, fn, input_col, buffer_size)

    def slice(
        self, index: Any, stop: int | None = None, step: int | None = None, *, missing_ok: bool = False
    ) -> IterDataPipe[Any]:
        """Keep `item[index:stop:step]` of each item, or the columns in a list, in the item's own order. See
        `Slicer`.
        """
        return stages.Slicer(self, index, stop, step, missing_ok=missing_ok)

    def threadpool_map(
        self,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        scheduled_tasks: int = 128,
        max_workers: int | None = None,
        **threadpool_kwargs: Any,
    ) -> IterDataPipe[Any]:
        """As `map`, on a pool of `max_workers` threads with up to `scheduled_tasks` items in flight. See
        `ThreadPoolMapper`.
        """
        return stages.ThreadPoolMapper(
            self, fn, input_col, output_col, scheduled_tasks, max_workers, **threadpool_kwargs
        )

    def to_device(self, device: torch.device | str | int) -> IterDataPipe[T_co]:
        """Move the tensors of each nested batch to `device`. See `DeviceMover`."""
        return stages.DeviceMover(self, device)

    def to_map_datapipe(self, key_value_fn: Callable[[Any], Any] | None = None) -> MapDataPipe[Any]:
        """Look up the `(key, value)` pairs of an iterable pipe, or those that `key_value_fn` makes of its
        items. See `map.IterToMapConverter`.
        """
        return map_stages.IterToMapConverter(self, key_value_fn)

    def tokenize(
        self, tokenizer: Any, input_col: Any = None, output_col: Any = None, *, on_error: OnError = "raise"
    ) -> IterDataPipe[Any]:
        """Turn each text, or the one in `input_col`, into its token ids, as an int64 array. See
        `TextTokenizer`.
        """
        return stages.TextTokenizer(self, tokenizer, input_col, output_col, on_error=on_error)

    def unbatch(self, unbatch_level: int = 1) -> IterDataPipe[Any]:
        """Undo `unbatch_level` levels of lists; -1 undoes all. See `UnBatcher`."""
        return stages.UnBatcher(self, unbatch_level)

    def unzip(
        self, sequence_length: int, buffer_size: int = 1000, columns_to_skip: Sequence[int] | None = None
    ) -> list[IterDataPipe[Any]]:
        """Return one pipe for each of the items' first `sequence_length` columns, except `columns_to_skip`.
        See `UnZipper`.
        """
        return stages.UnZipper(self, sequence_length, buffer_size, columns_to_skip)

    def webdataset(
        self, *, lowercase: bool = False, on_error: OnError = "raise"
    ) -> IterDataPipe[dict[str, Any]]:
        """Group consecutive `(path, data)` pairs whose names agree up to the first dot into one dict. See
        `WebDataset`.
        """
        return stages.WebDataset(self, lowercase=lowercase, on_error=on_error)

    @overload
    def zip(self, second: Iterable[U], /) -> IterDataPipe[tuple[T_co, U]]: ...

    @overload
    def zip(self, second: Iterable[U], third: Iterable[V], /) -> IterDataPipe[tuple[T_co, U, V]]: ...

    @overload
    def zip(self, *datapipes: Any) -> IterDataPipe[tuple[Any, ...]]: ...

    def zip(self, *datapipes: Any) -> IterDataPipe[Any]:
        """Yield tuples of one item from each pipe, until the shortest ends. See `Zipper`."""
        return stages.Zipper(self, *datapipes)

    def zip_longest(self, *datapipes: Any, fill_value: Any = None) -> IterDataPipe[tuple[Any, ...]]:
        """Yield tuples of one item from each pipe, with `fill_value` for those that have ended. See
        `ZipperLongest`.
        """
        return stages.ZipperLongest(self, *datapipes, fill_value=fill_value)

    def zip_with_iter(
        self,
        ref_datapipe: Any,
        key_fn: Callable[[Any], Any],
        ref_key_fn: Callable[[Any], Any] | None = None,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        merge_fn: Callable[[Any, Any], Any] | None = None,
    ) -> IterDataPipe[Any]:
        """Pair each item with the item of `ref_datapipe` that has the same key, or yield `merge_fn` of the
        two. See `IterKeyZipper`.
        """
        return stages.IterKeyZipper(self, ref_datapipe, key_fn, ref_key_fn, keep_key, buffer_size, merge_fn)

    def zip_with_map(
        self,
        map_datapipe: Any,
        key_fn: Callable[[Any], Any],
        merge_fn: Callable[[Any, Any], Any] | None = None,
        keep_key: bool = False,
    ) -> IterDataPipe[Any]:
        """Pair each item with `map_datapipe[key_fn(item)]`, or yield `merge_fn` of the two. See
        `MapKeyZipper`.
        """
        return stages.MapKeyZipper(self, map_datapipe, key_fn, merge_fn, keep_key)


class MapMethods(Generic[T_co]):
    """Mixed into `MapDataPipe`."""

    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> MapDataPipe[list[T_co]]:
        """Make item i the list of the i-th `batch_size` items. See `map.Batcher`."""
        return map_stages.Batcher(self, batch_size, drop_last, wrapper_class)

    def concat(self, *datapipes: Any) -> MapDataPipe[Any]:
        """Put pipes end to end. See `map.Concater`."""
        return map_stages.Concater(self, *datapipes)

    def in_memory_cache(self) -> MapDataPipe[T_co]:
        """Remember each item that is looked up, and give copies of it. See `map.InMemoryCacheHolder`."""
        return map_stages.InMemoryCacheHolder(self)

    @overload
    def map(self) -> MapDataPipe[T_co]: ...

    @overload
    def map(self, fn: Callable[[T_co], U]) -> MapDataPipe[U]: ...

    def map(self, fn: Callable[[Any], Any] | None = None) -> MapDataPipe[Any]:
        """Apply `fn` to each item when it is looked up. See `map.Mapper`."""
        return map_stages.Mapper(self, **given(fn=fn))

    def shuffle(self, *, indices: Iterable[Any] | None = None) -> IterDataPipe[T_co]:
        """An iterable pipe over the items at `indices`, by default all, in a new order in each epoch. See
        `map.Shuffler`.
        """
        return map_stages.Shuffler(self, indices=indices)

    def to_iter_datapipe(self, indices: Iterable[Any] | None = None) -> IterDataPipe[T_co]:
        """Yield the items of a map-style pipe at `indices`, by default all of them in order. See
        `MapToIterConverter`.
        """
        return stages.MapToIterConverter(self, indices)

    def unzip(
        self, sequence_length: int, columns_to_skip: Sequence[int] | None = None
    ) -> list[MapDataPipe[Any]]:
        """Return one pipe for each of the items' first `sequence_length` columns, except `columns_to_skip`.
        See `map.UnZipper`.
        """
        return map_stages.UnZipper(self, sequence_length, columns_to_skip)

    def zip(self, *datapipes: Any) -> MapDataPipe[tuple[Any, ...]]:
        """Make item i the tuple of every pipe's item i. See `map.Zipper`."""
        return map_stages.Zipper(self, *datapipes)
