"""`Source`, the base of all that is read from files by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar
from zlib import crc32

import numpy as np

from datapipes._core.base import label, unknown_length
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.index import Fetch
from datapipes._core.position import Position
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import ChangedDataError, Failure, blame
from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Places
from datapipes._samples.gathering import groups
from datapipes._sources.indexed.catalog import COUNTS, Catalog
from datapipes._sources.indexed.chunked import ChunkedSource, copy_of
from datapipes._sources.indexed.finding import Found, check_paths, find_files, list_paths
from datapipes._sources.indexed.indexing import Indexer
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.splits import check_split
from datapipes._sources.selection.fields import keys_beside
from datapipes._sources.selection.selectable import Selectable
from datapipes._state.identity import Identity
from datapipes._store.chunk_cache import ChunkCache, entry_name
from datapipes._store.data_file import DataFile
from datapipes._store.progress import Report
from datapipes._store.reading import closing

T_co = TypeVar("T_co", covariant=True)


class Source(ChunkedSource[T_co], Selectable[T_co]):
    r"""Base of sources that read files by index: define `open(path)`, and `count` and `read` if need be.

    The source then has a length, a global shuffle, the same batches on any workers, and resumes by
    arithmetic. It lists its files once, at its first use. A remote file is fetched into the machine's cache.

    Args:
        paths: a file, a folder, a pattern, a URL, or a list of them. `{000..127}` stands for those numbers.
        split: one of the splits that the files' or folders' names state, such as `"train"`, or `"all"`.
            A folder that holds several is refused without it.
        on_error: what to do about an item that cannot be read, as for `map`.
        storage_options: for `requests.get` with an HTTP URL, and for fsspec's file system with any other.

    >>> import numpy, tempfile
    >>> class NumpySource(Source):
    ...     extensions = (".npy",)
    ...     def open(self, path):
    ...         return numpy.load(path, mmap_mode="r")
    ...     def read(self, opened, rows):
    ...         return opened[rows].tolist()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     numpy.save(f"{folder}/a.npy", [5, 6, 7])
    ...     sorted(NumpySource(folder).shuffle())
    [5, 6, 7]
    """

    #: Which files of a folder are read: those with one of these extensions. Empty takes all.
    extensions: ClassVar[Sequence[str]] = ()

    _traits = Traits(Kind.SOURCE, user_code=True)

    def __init__(
        self,
        paths: Any,
        *,
        split: str | None = None,
        on_error: OnError = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._paths = check_paths(paths)
        self._split = check_split(split)
        self._options = dict(storage_options or {})
        super().__init__(on_error)

    def open(self, path: str) -> Any:
        """Open the local file at `path`. The result serves one thread, and is closed if it has `close`."""
        raise NotImplementedError(f"{type(self).__name__} must define open(path).")

    def count(self, opened: Any) -> int:
        """The number of items in what `open` returned."""
        return len(opened)

    def read(self, opened: Any, rows: list[int]) -> Sequence[T_co]:
        """The items at `rows`, which are distinct and ascending, of what `open` returned."""
        return [opened[row] for row in rows]

    def __len__(self) -> int:
        if self.on_error != "raise":
            raise unknown_length(self)
        return self._chosen_length(self._catalog().length)

    def _find(self) -> Found:
        extensions = [self.extensions] if isinstance(self.extensions, str) else self.extensions
        found = find_files(list_paths(self._paths, self._options), extensions, self._split)
        if empty := [file.name for file in found.files if not file.size and not self._may_be_empty(file)]:
            raise ValueError(
                f"{len(empty):,} of the files have no bytes, as after a failed copy, such as {empty[0]}. "
                "Fetch them again or remove them, or pass a list of the other files."
            )
        return found

    def _may_be_empty(self, file: DataFile) -> bool:
        """Whether a file of no bytes is well-formed, and has no items."""
        return self._traits.user_code and not self._scan(file, lambda fraction: None)[COUNTS].any()

    def _indexer(self) -> Indexer:
        """A user's `count` may change with its code, so it is asked again unless that takes a download."""
        arguments = {
            name: value for name, value in self._arguments().items() if name not in ("on_error", "_split")
        }
        name = f"{type(self).__name__}-{entry_name(arguments, dict(self.state_settings()))[:8]}"
        remote = any(file.is_remote for file in self._found().files)
        return Indexer(name, self._scan, self._known.cache, cached=remote, threads=False)

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        """The index of one file."""
        try:
            opened = (
                self._known.cache.open(*copy_of(file), self.open) if file.is_remote else self.open(file.path)
            )
            with closing(opened):
                return {COUNTS: np.array([self.count(opened)], np.int64)}
        except Exception as error:
            raise blame(error, label(self), (file.name, "", 0))  # noqa: B904

    def _open_chunk(self, catalog: Catalog, chunk: int, path: str) -> Any:
        opened = self.open(path)
        if (count := self.count(opened)) != catalog.counts[chunk]:
            with closing(opened):
                raise ChangedDataError(
                    f"{catalog.file_of(chunk).name} has {count:,} items, and its index says "
                    f"{catalog.counts[chunk]:,}. If count() has changed, return a new value from "
                    f"{type(self).__name__}.state_settings(), which gives the source new indexes."
                )
        return opened

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        """As `Index.select`, but with a `Failure` in place of each item that is damaged."""
        numbers = chunks.catalog.chunks_of(places)
        rows = places - chunks.catalog.chunk_starts[numbers]

        def fetch(start: int, stop: int) -> list[Any]:
            items: list[Any] = [None] * len(wanted := rows[start:stop])
            by_chunk = dict(groups(numbers[start:stop]))
            chunks.prepare(by_chunk)
            for chunk, turns in by_chunk.items():
                handle, left = chunks[chunk], turns
                while len(left):  # a row that is wanted twice is read twice, so that each is its own object
                    distinct, first = np.unique(wanted[left], return_index=True)
                    for turn, item in zip(left[first].tolist(), self._read(handle.value, distinct.tolist())):
                        items[turn] = item
                    left = np.delete(left, first)
            chunks.check(by_chunk)
            return items

        return fetch

    def _read(self, opened: Any, rows: list[int]) -> Sequence[Any]:
        try:
            items = self.read(opened, rows)
        except Exception as error:
            if len(rows) == 1:
                return [Failure(error)]
            return [self._read(opened, [row])[0] for row in rows]
        if isinstance(items, dict | str) or not hasattr(items, "__len__") or len(items) != len(rows):
            raise TypeError(
                f"{type(self).__name__}.read() must return a list with one item for each of its "
                f"{len(rows)} rows, got {items!r:.100}."
            )
        return items

    def _identity(self) -> Identity:
        return self._chosen_identity(super()._identity())

    def _contents(self) -> tuple[int, int]:
        length, digest = super()._contents()
        return self._chosen_length(length), crc32(
            self._chosen.digest.encode() if self._chosen else b"", digest
        )

    def _stored_under(self) -> tuple[ChunkCache, Any] | None:
        if self._traits.user_code:
            return None
        files = [file.key for file in self._found().files]
        return self._known.cache, [type(self).__name__, self._arguments(), self._indexer().name, files]

    def _narrowed(self, names: list[str], ctx: ReadContext) -> Any:
        """Where a format can give a field as a stream, nothing of it is read."""
        if not self._traits.user_code and self._count():
            (first,) = self._own_index().select(np.zeros(1, np.int64))(0, 1)
            ctx.links.shared.update(
                {"plain root": self, "partly read": {id(self): keys_beside(first, names)}}
            )
        return self

    def _arguments(self) -> dict[str, Any]:
        plain = (str, int, float, type(None))
        return {name: value for name, value in sorted(vars(self).items()) if isinstance(value, plain)}

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)
