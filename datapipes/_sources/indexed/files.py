"""Loose files, each of which is one item and one chunk."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np

from datapipes._core.base import label
from datapipes._core.index import Fetch
from datapipes._errors.checks import require
from datapipes._errors.errors import Origin
from datapipes._errors.masking import mask
from datapipes._formats.index_file import Arrays, index_pieces, parse_index
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import COUNTS, Catalog, bounds_name
from datapipes._sources.indexed.finding import Found, Listed, find_files, is_http, list_paths
from datapipes._sources.indexed.indexing import Indexer
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.remote_spans import Spans
from datapipes._sources.indexed.spans import SpanSource, read_spans
from datapipes._sources.selection.conditions import Condition
from datapipes._sources.selection.fields import check_known
from datapipes._sources.selection.selectable import Block
from datapipes._store.atomic import FOLDER, atomic
from datapipes._store.data_file import DataFile, data_file, remote_file
from datapipes._store.members import ranged
from datapipes._store.storage import storage_of
from datapipes._store.store import Status

T_co = TypeVar("T_co", covariant=True)

_LISTING = f"{FOLDER}/files.index"
_SECOND = 10**9


def _store_listing(listed: Listed, options: dict[str, Any]) -> None:
    """The index has the folder as its stamp, and each file's path, size, date and ETag as deflated JSON."""
    rows = [[path, *listed.file(path).status[:3]] for path in listed.visible()]
    arrays = {"files": np.frombuffer(zlib.compress(json.dumps(rows).encode()), np.uint8)}
    folder = listed.path.rstrip("/")
    data = b"".join(index_pieces(mask(folder), arrays))
    if (storage := storage_of(folder, options)) is not None:
        storage.write(f"{folder}/{_LISTING}", data)
    else:
        with atomic(os.path.join(folder, _LISTING)) as file:
            file.write(data)


def _stored_listing(url: str, options: dict[str, Any]) -> Listed | None:
    """One that was copied from another folder has its files' dates there, and so serves only over HTTP."""
    folder, storage = url.rstrip("/"), storage_of(url, options)
    if storage is None or any(mark in url for mark in "*?{"):
        return None
    try:
        stored = parse_index(b"".join(data_file(f"{folder}/{_LISTING}", options).pieces()))
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # S3 may say the last of a missing key
        return None
    if stored is None or not (is_http(url) or stored.stamp == mask(folder)):
        return None
    files: dict[str, Any] = {}
    for path, size, modified, etag in json.loads(zlib.decompress(stored.arrays["files"].tobytes())):
        if is_http(url):  # which keeps whole seconds
            modified = modified and modified // _SECOND * _SECOND
        address = f"{folder}/{quote(path) if is_http(url) else path}"
        files[path] = remote_file(address, Status(size, modified, etag), storage)
    return Listed(url, files, (), folder)


def listings(paths: list[str], options: dict[str, Any]) -> list[Listed]:
    """As `list_paths`, but a remote folder's stored listing stands in for the server's."""
    stored = _stored_listing(paths[0], options) if len(paths) == 1 else None
    return list_paths(paths, options) if stored is None else [stored]


class _OneEach(Indexer):
    """The listing is all the index that there is."""

    def joined(self, files: list[DataFile]) -> Arrays:
        return {COUNTS: np.ones(len(files), np.int64), bounds_name(COUNTS): np.arange(len(files) + 1)}


class LooseFiles(SpanSource[T_co]):
    """The base of `FileSource` and `ImageFolderSource`."""

    def build_index(self) -> None:
        """Store the listing in the folder, so that no machine has to list it on a server.

        The source is then the files that the folder has now, so call it again after adding some. Over HTTP,
        which cannot list, a folder can be read once this has been called with its path on the server.
        """
        for listed in list_paths(self._paths, self._options):
            if listed.folder is not None and not listed.pattern:
                _store_listing(listed, self._options)

    def _indexer(self) -> Indexer:
        return _OneEach(None, self._scan, self._known.cache)

    def _stored_under(self) -> None:
        """Nothing is read for a column, so nothing is worth storing."""

    def _origin(self, catalog: Catalog, place: int) -> Origin:
        return catalog.files[place].name, "", 0

    def _extents(self, catalog: Catalog, places: Places) -> tuple[Places, Places]:
        sizes = np.array([catalog.files[place].size for place in places.tolist()], np.int64)
        return np.zeros_like(sizes), sizes

    def _contents_of(self, chunks: OpenChunks, places: list[int]) -> list[bytes]:
        files = [chunks.catalog.files[place] for place in places]
        remote = [(place, file.size) for place, file in zip(places, files) if file.is_remote and file.size]
        numbers, sizes = [place for place, _ in remote], [size for _, size in remote]
        fetched = iter(read_spans(chunks, numbers, [0] * len(remote), sizes) if remote else ())
        return [(next(fetched) if file.size else b"") if file.is_remote else _read(file) for file in files]

    def _listed_columns(self, places: Sequence[int]) -> dict[str, Any]:
        """What the listing knows of these items."""
        raise NotImplementedError

    def _field_names(self) -> Iterator[str]:
        return iter(self._listed_columns([]))

    def _blocks(
        self, names: list[str], places: Places | None, condition: Condition | None
    ) -> Iterator[Block]:
        columns = self._listed_columns(range(self._count()) if places is None else places.tolist())
        check_known(label(self), names, columns)
        yield 0, require("pyarrow", "parquet").table({name: columns[name] for name in names})


def _read(file: DataFile) -> bytes:
    """A local file is read once an epoch, so it is not kept open."""
    with file.unchanged(), open(file.path, "rb", buffering=0) as stream:
        return stream.read()


def _stream(file: DataFile) -> Any:
    def read(start: int, stop: int) -> bytes:
        with file.unchanged():
            return file.read(start, stop)

    return ranged(file.name, file.size, read)


class FileSource(LooseFiles[dict[str, Any]]):
    """`{"path": ..., "bytes": ...}` for each of many loose files, local or remote, read by index.

    `column`, `where` and `split_by` know `"path"` and `"size"` from the listing, and read no file.

    Args:
        extensions: which files of a folder are read, in any case. By default all are, but for hidden ones and
            those that describe the folder, such as its README.

    The other arguments are as for `datapipes.Source`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.txt").write_text("hello")
    ...     FileSource(folder)[0]["bytes"]
    b'hello'
    """

    _stage_name = "FileSource"

    def __init__(
        self,
        paths: Any,
        *,
        extensions: Sequence[str] = (),
        split: str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, split=split, storage_options=storage_options)
        self._endings = [extensions] if isinstance(extensions, str) else list(extensions)

    def _find(self) -> Found:
        extensions = self._endings or self.extensions
        return find_files(listings(self._paths, self._options), extensions, self._split, loose=True)

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        files = chunks.catalog.files

        def fetch(start: int, stop: int) -> list[Any]:
            wanted = places[start:stop].tolist()
            if "bytes" in chunks.partly_read:
                contents: list[Any] = [_stream(files[place]) for place in wanted]
            else:
                contents = self._contents_of(chunks, wanted)
            return [{"path": files[place].name, "bytes": data} for place, data in zip(wanted, contents)]

        return fetch

    def _spans_of(self, chunks: OpenChunks, places: Places, numbers: Places) -> Spans:
        whole = slice(0 if "bytes" in chunks.partly_read else None)  # what a stream will read is unknown
        return super()._spans_of(chunks, places[whole], numbers[whole])

    def _listed_columns(self, places: Sequence[int]) -> dict[str, Any]:
        files = list(map(self._found().files.__getitem__, places))
        return {"path": [file.name for file in files], "size": [file.size for file in files]}
