"""Method forms of the stages that deal with archives, remote stores, caches and writing."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from datapipes._core.methods.late import stages
from datapipes._core.methods.readers import MAX_CONTENTS

if TYPE_CHECKING:
    from datapipes._core.skips import OnError
    from datapipes._sources.listing import Masks
    from datapipes._stages.files.compression import CompressionType
    from datapipes._store.streams import StreamWrapper
    from datapipes.iter import IterDataPipe, RoutedDecoder

# Shared with the stages. It is here because this module loads first.
MAX_MEMBER_BYTES = 4 * 2**30


def extension_extract_fn(pathname: str) -> str:
    return os.path.splitext(pathname)[1][1:]


class StorageMethods:
    """Mixed into `IterDataPipe`."""

    def load_from_tar(
        self,
        mode: str = "r:*",
        length: int = -1,
        *,
        max_member_bytes: int = MAX_MEMBER_BYTES,
        on_error: OnError = "raise",
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Yield the files in each tar archive. See `TarArchiveLoader`."""
        return stages.TarArchiveLoader(
            self, mode, length, max_member_bytes=max_member_bytes, on_error=on_error
        )

    def load_from_zip(
        self, length: int = -1, *, max_member_bytes: int = MAX_MEMBER_BYTES, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Yield the files in each zip archive. See `ZipArchiveLoader`."""
        return stages.ZipArchiveLoader(self, length, max_member_bytes=max_member_bytes, on_error=on_error)

    def load_from_rar(
        self, *, length: int = -1, max_member_bytes: int = MAX_MEMBER_BYTES, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Yield the files in each rar archive. See `RarArchiveLoader`."""
        return stages.RarArchiveLoader(
            self, length=length, max_member_bytes=max_member_bytes, on_error=on_error
        )

    def load_from_bz2(
        self, length: int = -1, *, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Decompress each bzip2 stream. See `Bz2FileLoader`."""
        return stages.Bz2FileLoader(self, length, on_error=on_error)

    def load_from_xz(
        self, length: int = -1, *, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Decompress each xz stream. See `XzFileLoader`."""
        return stages.XzFileLoader(self, length, on_error=on_error)

    def decompress(
        self, file_type: str | CompressionType | None = None, *, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Decompress each stream by its extension. See `Decompressor`."""
        return stages.Decompressor(self, file_type, on_error=on_error)

    def extract(
        self, file_type: str | CompressionType | None = None, *, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Another name for `decompress`. See `Extractor`."""
        return stages.Extractor(self, file_type, on_error=on_error)

    def webdataset(
        self, *, lowercase: bool = False, on_error: OnError = "raise"
    ) -> IterDataPipe[dict[str, Any]]:
        """Group the files that share a name into samples. See `WebDataset`."""
        return stages.WebDataset(self, lowercase=lowercase, on_error=on_error)

    def decode(
        self,
        image: Literal["tensor", "array", "pil"] = "tensor",
        *,
        mode: str | None = "RGB",
        decoders: Mapping[str, Callable[[bytes], Any]] | None = None,
        encoding: str | None = None,
        max_size: int = MAX_CONTENTS,
        max_member_bytes: int = MAX_MEMBER_BYTES,
        on_error: OnError = "raise",
    ) -> IterDataPipe[dict[str, Any]]:
        """Decode each sample's files by their extension. See `SampleDecoder`."""
        return stages.SampleDecoder(
            self,
            image,
            mode=mode,
            decoders=decoders,
            encoding=encoding,
            max_size=max_size,
            max_member_bytes=max_member_bytes,
            on_error=on_error,
        )

    def routed_decode(
        self,
        *handlers: Callable[[Any, Any], Any],
        key_fn: Callable[[str], Any] | None = None,
        max_size: int = MAX_CONTENTS,
        on_error: OnError = "raise",
    ) -> RoutedDecoder:
        """Decode each file with the first handler that takes it. See `RoutedDecoder`."""
        return stages.RoutedDecoder(
            self,
            *handlers,
            key_fn=key_fn or extension_extract_fn,
            max_size=max_size,
            on_error=on_error,
        )

    def read_from_http(
        self,
        timeout: float | None = None,
        skip_on_error: bool = False,
        *,
        on_error: OnError = "raise",
        retries: int = 3,
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Open each URL as a stream. See `HttpReader`."""
        return stages.HttpReader(self, timeout, skip_on_error, on_error=on_error, retries=retries, **kwargs)

    def read_from_remote(
        self,
        *,
        timeout: float | None = None,
        skip_on_error: bool = False,
        on_error: OnError = "raise",
        retries: int = 3,
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Open each URL as a stream. See `OnlineReader`."""
        return stages.OnlineReader(
            self, timeout=timeout, skip_on_error=skip_on_error, on_error=on_error, retries=retries, **kwargs
        )

    def list_files_by_fsspec(
        self,
        masks: Masks = "",
        *,
        include_hidden: bool | None = None,
        on_error: OnError = "raise",
        retries: int = 0,
        **kwargs: Any,
    ) -> IterDataPipe[str]:
        """Yield the URLs in each remote folder. See `FSSpecFileLister`."""
        return stages.FSSpecFileLister(
            self, masks, include_hidden=include_hidden, on_error=on_error, retries=retries, **kwargs
        )

    def open_files_by_fsspec(
        self,
        mode: str = "r",
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int = 0,
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Open each URL through fsspec. See `FSSpecFileOpener`."""
        return stages.FSSpecFileOpener(
            self, mode, kwargs_for_open=kwargs_for_open, on_error=on_error, retries=retries, **kwargs
        )

    def save_by_fsspec(
        self,
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int = 0,
        **kwargs: Any,
    ) -> IterDataPipe[str]:
        """Write each `(name, data)` through fsspec. See `FSSpecSaver`."""
        return stages.FSSpecSaver(
            self,
            mode,
            filepath_fn,
            kwargs_for_open=kwargs_for_open,
            on_error=on_error,
            retries=retries,
            **kwargs,
        )

    def list_files_by_s3(
        self,
        length: int = -1,
        request_timeout_ms: int = -1,
        region: str = "",
        masks: Masks = "",
        *,
        include_hidden: bool | None = None,
        storage_options: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int = 0,
    ) -> IterDataPipe[str]:
        """Yield the URLs under each S3 prefix. See `S3FileLister`."""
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

    def load_files_by_s3(
        self,
        request_timeout_ms: int = -1,
        region: str = "",
        buffer_size: int | None = None,
        multi_part_download: bool | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int = 0,
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Open each S3 URL as a stream. See `S3FileLoader`."""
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

    def save_to_disk(
        self, mode: str = "w", filepath_fn: Callable[[Any], Any] | None = None, *, on_error: OnError = "raise"
    ) -> IterDataPipe[str]:
        """Write each `(name, data)` to a file. See `Saver`."""
        return stages.Saver(self, mode, filepath_fn, on_error=on_error)

    def on_disk_cache(
        self,
        filepath_fn: Callable[[Any], Any] | None = None,
        hash_dict: Mapping[Any, str] | None = None,
        hash_type: str = "sha256",
        extra_check_fn: Callable[[str], bool] | None = None,
    ) -> IterDataPipe[Any]:
        """Start a section that runs only for items not yet on disk. See `OnDiskCacheHolder`."""
        return stages.OnDiskCacheHolder(self, filepath_fn, hash_dict, hash_type, extra_check_fn)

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
        """Save a cached section's files and yield their paths. See `EndOnDiskCacheHolder`."""
        return stages.EndOnDiskCacheHolder(
            self,
            mode,
            filepath_fn,
            same_filepath_fn=same_filepath_fn,
            skip_read=skip_read,
            timeout=timeout,
            on_error=on_error,
        )
