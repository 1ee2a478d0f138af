"""Loose files, each of which is one item and one chunk."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from datapipes._core.base import label
from datapipes._core.index import Fetch
from datapipes._errors.checks import require
from datapipes._errors.errors import Origin
from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import COUNTS, Catalog, bounds_name
from datapipes._sources.indexed.finding import Found, Listed, find_files, list_paths
from datapipes._sources.indexed.indexing import Indexer
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.remote_spans import Spans
from datapipes._sources.indexed.spans import SpanSource, read_spans
from datapipes._sources.indexed.stored_listing import store_listing, stored_listing
from datapipes._sources.selection.conditions import Condition
from datapipes._sources.selection.fields import check_known
from datapipes._sources.selection.selectable import Block
from datapipes._store.data_file import DataFile
from datapipes._store.members import ranged

T_co = TypeVar("T_co", covariant=True)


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
                store_listing(listed, self._options)

    def _listings(self, paths: list[str]) -> list[Listed]:
        stored = stored_listing(paths[0], self._options) if len(paths) == 1 else None
        return list_paths(paths, self._options) if stored is None else [stored]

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


def _read_part(file: DataFile, start: int, stop: int) -> bytes:
    with file.unchanged():
        return file.read(start, stop)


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
        return find_files(
            self._listings(self._paths), self._endings or self.extensions, self._split, loose=True
        )

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        files = chunks.catalog.files

        def fetch(start: int, stop: int) -> list[Any]:
            wanted = places[start:stop].tolist()
            if "bytes" in chunks.partly_read:
                contents: list[Any] = [
                    ranged(files[n].name, files[n].size, functools.partial(_read_part, files[n]))
                    for n in wanted
                ]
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
