"""Stages for the file systems that fsspec knows, S3 among them."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from typing import Any

from datapipes._core.base import unknown_length
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.item_stage import ItemStage
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, check_callable, require
from datapipes._errors.masking import mask, masked, revealed, url_to_open
from datapipes._sources.listing import Masks, as_path, check_masks, matching, named_file
from datapipes._stages.files.http import RemoteOpener
from datapipes._stages.files.saving import pieces_for
from datapipes._store.filesystems import RemoteFile, first_link, locate, url_maker, write
from datapipes._store.http_store import Http
from datapipes._store.items import pair
from datapipes._store.object_stores import S3, Hub
from datapipes._store.outages import persistently
from datapipes._store.portable import Portable
from datapipes._store.storage import storage_of
from datapipes._store.store import Head, Store
from datapipes._store.streams import StreamWrapper

# With just these options, our own client reads HTTP in place of fsspec's.
_HTTP_OPTIONS = {"headers", "params", "cookies", "allow_redirects"}


def _checked(retries: int | None) -> int | None:
    """They are never the engine's, which would repeat a 404, and write a stream that is spent."""
    return None if retries is None else at_least(0, "retries", retries)


def _open_options(mode: str, given: dict[str, Any] | None) -> dict[str, Any]:
    return {**({} if "b" in mode else {"encoding": "utf-8"}), **(given or {})}


class FSSpecFileLister(ExpandStage[str]):
    """Yield, in sorted order, the URLs that fit `masks` in `root`: a URL, or a list or pipe of them.

    As in torchdata, the folders directly in `root` are listed too. `include_hidden` is as in `FileLister`.
    Other keyword arguments go to the file system.

    >>> list(FSSpecSaver([("memory://listed/a.txt", "hi")]))
    ['memory://listed/a.txt']
    >>> list(FSSpecFileLister("memory://listed", "*.txt"))
    ['memory:///listed/a.txt']
    """

    _stage_name = "list_files_by_fsspec"
    _traits = Traits(Kind.EXPAND, lists_files=True)
    _unit = "file"

    def __init__(
        self,
        root: Any,
        masks: Masks = "",
        *,
        include_hidden: bool | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> None:
        require("fsspec", "fsspec")
        super().__init__([root] if isinstance(root, str | os.PathLike) else root, on_error=on_error)
        self.masks = check_masks(masks)
        self.include_hidden = include_hidden
        self._retries = _checked(retries)
        self.kwargs_for_connection = kwargs

    def expand(self, item: Any) -> Iterator[str]:
        root = url_to_open(as_path(item))
        files = persistently(lambda: self._list(root), root, self._retries)
        if files is None:
            urls = named_file(root, os.path.basename(first_link(root)[0]), self.masks)
        else:
            urls = matching(root, sorted(files, key=lambda file: file[1]), self.masks, self.include_hidden)
        return iter(urls)

    def _list(self, root: str) -> list[tuple[str, str]] | None:
        """Each file's path below `root` and its URL, or None if `root` is a file."""
        filesystem, path = locate(root, self.kwargs_for_connection)
        filesystem.invalidate_cache(path)  # or each process would keep the listing that it saw first
        if filesystem.isfile(path):
            return None
        url = url_maker(root, path)
        return [(os.path.basename(name), url(name)) for name in filesystem.ls(path, detail=False)]


class FSSpecFileOpener(RemoteOpener):
    """Turn each URL into `(url, stream)`. Text is UTF-8, unless `kwargs_for_open` names an `encoding`.

    Other keyword arguments go to the file system.

    >>> urls = FSSpecSaver([("memory://opened/a.txt", "hi")])
    >>> [(url, stream.read()) for url, stream in FSSpecFileOpener(urls, "rb")]
    [('memory://opened/a.txt', b'hi')]
    """

    _stage_name = "open_files_by_fsspec"

    def __init__(
        self,
        source_datapipe: Any,
        mode: str = "r",
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> None:
        require("fsspec", "fsspec")
        super().__init__(source_datapipe, on_error=on_error)
        self._retries = _checked(retries)
        if mode not in ("r", "rt", "t", "rb", "b"):
            raise ValueError(f"mode must be 'r' for text or 'rb' for bytes, got {mode!r}.")
        self.mode = "rb" if "b" in mode else "r"
        self.kwargs_for_open = _open_options(mode, kwargs_for_open)
        self.kwargs_for_connection = kwargs

    def _url(self, item: Any) -> str:
        return url_to_open(as_path(item))

    def _store(self, url: str, retries: int | None) -> Store | None:
        """None where the file system's own stream serves: options ask for it, or it is no object store."""
        options = self.kwargs_for_connection
        if not set(self.kwargs_for_open) <= {"encoding", "errors", "newline"}:
            return None
        store = storage_of(url, options, retries)
        if isinstance(store, Http):
            return store if set(options) <= _HTTP_OPTIONS else None
        if store is None or "::" in url.partition("://")[0]:
            return None
        return store if isinstance(store, S3 | Hub) or locate(url, options)[0].async_impl else None

    def _head(self, item: Any) -> Head | None:
        store = self._store(url := self._url(item), 0)
        return None if store is None else store.head(url)

    def _open(self, item: Any, head: Head | None) -> tuple[str, StreamWrapper]:
        name, store = masked(url := self._url(item)), self._store(url, self._retries)
        if store is None:
            arguments = url, self.mode, self.kwargs_for_open, self.kwargs_for_connection
            return name, persistently(lambda: RemoteFile(*arguments), url, self._retries)
        stream, text = store.open(url, head), self.mode == "r"
        return name, Portable(io.TextIOWrapper(stream, **self.kwargs_for_open) if text else stream, name=name)


class FSSpecSaver(ItemStage[str]):
    """Write each `(name, data)` to the URL `filepath_fn(name)`, and yield that URL.

    A file appears whole or not at all, unless `mode` appends. Other keyword arguments go to the file system.

    >>> list(FSSpecSaver([("a", b"hi")], "wb", lambda name: f"memory://saved/{name}"))
    ['memory://saved/a']
    """

    _stage_name = "save_by_fsspec"

    def __init__(
        self,
        source_datapipe: Any,
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> None:
        require("fsspec", "fsspec")
        super().__init__(source_datapipe, on_error=on_error)
        if mode not in ("w", "wt", "wb", "a", "at", "ab"):
            raise ValueError(f"mode must be 'w' or 'a' for text, or 'wb' or 'ab' for bytes, got {mode!r}.")
        self._retries = _checked(retries)
        if retries and "a" in mode:
            raise ValueError(f"A retry with mode={mode!r} could append the data twice. Leave out retries=.")
        self.mode = mode.replace("t", "")
        self.filepath_fn = None if filepath_fn is None else check_callable("filepath_fn", filepath_fn)
        self.kwargs_for_open = _open_options(mode, kwargs_for_open)
        self.kwargs_for_connection = kwargs

    def process(self, item: Any) -> str:
        name, data = pair(item, "(name, data) pairs")
        url = as_path(name if self.filepath_fn is None else self.filepath_fn(revealed(name)))
        pieces = list(pieces_for(self.mode, data))  # kept for a retry
        persistently(
            lambda: write(url, self.mode, pieces, self.kwargs_for_open, self.kwargs_for_connection),
            url,
            0 if "a" in self.mode else self._retries,
        )
        return url


def _s3_options(timeout_ms: int, region: str, given: dict[str, Any] | None) -> dict[str, Any]:
    require("s3fs", "s3")
    options = dict(given or {})
    if endpoint := os.environ.get("S3_ENDPOINT_URL"):
        options.setdefault("endpoint_url", endpoint)
    if region:
        options["client_kwargs"] = {"region_name": region, **options.get("client_kwargs", {})}
    if at_least(-1, "request_timeout_ms", timeout_ms) > 0:
        limits = dict.fromkeys(["connect_timeout", "read_timeout"], timeout_ms / 1000)
        options["config_kwargs"] = {**limits, **options.get("config_kwargs", {})}
    return options


def _s3_url(item: Any) -> str:
    if not isinstance(item, str) or not item.startswith(("s3://", "s3a://")):
        raise ValueError(f"Expected a URL such as 's3://bucket/key', got {mask(repr(item)):.100}.")
    return item


class S3FileLister(FSSpecFileLister):
    """Yield, in sorted order, the URLs of all objects whose key starts with each prefix, at any depth.

    `storage_options` go to `s3fs.S3FileSystem`, which also reads the usual AWS settings. An access point's
    ARN may stand for the bucket. `include_hidden` is as in `FileLister`.

    >>> urls = S3FileLister(["s3://bucket/train-"], masks="*.tar")
    """

    _stage_name = "list_files_by_s3"

    def __init__(
        self,
        source_datapipe: Any,
        length: int = -1,
        request_timeout_ms: int = -1,
        region: str = "",
        masks: Masks = "",
        *,
        include_hidden: bool | None = None,
        storage_options: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
    ) -> None:
        super().__init__(
            source_datapipe, masks, include_hidden=include_hidden, on_error=on_error, retries=retries
        )
        self.kwargs_for_connection = _s3_options(request_timeout_ms, region, storage_options)
        self.length = at_least(-1, "length", length)

    def __len__(self) -> int:
        if self.length == -1:
            raise unknown_length(self)
        return self.length

    def _list(self, root: str) -> list[tuple[str, str]]:
        filesystem, _ = locate(_s3_url(root), self.kwargs_for_connection)
        # With a name at its end, since s3fs tidies the slashes at the end of a path.
        bucket, key, _ = filesystem.split_path(root + "/x")
        prefix = key[:-2]
        keys: list[str] = []
        more: dict[str, str] = {}
        while True:
            page = filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **more)
            keys += [entry["Key"] for entry in page.get("Contents", ())]
            if not page.get("IsTruncated"):
                below = prefix.rfind("/") + 1
                return [(key[below:], f"s3://{bucket}/{key}") for key in keys if not key.endswith("/")]
            more = {"ContinuationToken": page["NextContinuationToken"]}


class S3FileLoader(FSSpecFileOpener):
    """Turn each S3 URL into `(url, binary stream)`, which fetches `buffer_size` bytes at a time.

    `multi_part_download` has no effect. `storage_options` are as in `S3FileLister`.

    >>> members = S3FileLoader(["s3://bucket/train-0.tar"]).load_from_tar()
    """

    _stage_name = "load_files_by_s3"

    def __init__(
        self,
        source_datapipe: Any,
        request_timeout_ms: int = -1,
        region: str = "",
        buffer_size: int | None = None,
        multi_part_download: bool | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
        on_error: OnError = "raise",
        retries: int | None = None,
    ) -> None:
        blocks = {} if buffer_size is None else {"block_size": at_least(1, "buffer_size", buffer_size)}
        super().__init__(source_datapipe, "rb", kwargs_for_open=blocks, on_error=on_error, retries=retries)
        self.kwargs_for_connection = _s3_options(request_timeout_ms, region, storage_options)

    def _url(self, item: Any) -> str:
        return super()._url(_s3_url(item))
