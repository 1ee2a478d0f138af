"""`Source`, the base of all that is read from files by index."""

from __future__ import annotations

import dataclasses
import functools
import os
import socket
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar
from zlib import crc32

import numpy as np

from datapipes._core.base import holes_of, label, unknown_length
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE, Cursor
from datapipes._core.index import Fetch, Index, Location, Trace
from datapipes._core.pipe import IterDataPipe
from datapipes._core.position import Position
from datapipes._core.skips import OnError, check_on_error
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import ChangedDataError, Failure, Origin, blame, warn
from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import COUNTS, Catalog, groups
from datapipes._sources.indexed.finding import Found, check_paths, find_files
from datapipes._sources.indexed.indexing import Indexer
from datapipes._sources.indexed.open_chunks import OpenChunks, close_all
from datapipes._state.identity import Identity
from datapipes._store.chunk_cache import ChunkCache, Pieces, entry_name
from datapipes._store.codecs import plain_name
from datapipes._store.data_file import DataFile
from datapipes._store.progress import Report
from datapipes._store.reading import closing

T_co = TypeVar("T_co", covariant=True)


class _Known:
    """What a source has found out about its data. The copies that loaders make of the source share it."""

    def __init__(self) -> None:
        self.cache = ChunkCache()
        self.found: Found | None = None
        self.arrays: Arrays | None = None  # only where no cache has them
        self.catalog: Catalog | None = None
        self.cached_sizes = np.zeros(0, np.int64)
        self.in_place: list[bool] = []
        self.identity: Identity = {}

    def __getstate__(self) -> Any:
        return socket.gethostname(), self.cache, self.found, self.arrays

    def __setstate__(self, state: Any) -> None:
        """A worker maps the index again. On another machine it also looks at that one's files and cache."""
        _Known.__init__(self)
        if state[0] == socket.gethostname():
            self.cache, self.found, self.arrays = state[1:]


class Source(IterDataPipe[T_co]):
    r"""Base of sources that read files by index: define `open(path)`, and `count` and `read` if need be.

    The source then has a length, a global shuffle, the same batches on any workers, and resumes by
    arithmetic. It lists its files once, at its first use. A remote file is fetched into the machine's cache.

    Args:
        paths: a file, a folder, a pattern, a URL, or a list of them. `{000..127}` stands for those numbers.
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

    #: Which files of a folder are read: those with the first of these that any has. Empty takes all.
    extensions: ClassVar[Sequence[str]] = ()

    _traits = Traits(Kind.SOURCE, user_code=True)
    _unit = "item"  # what error notes call one

    def __init__(
        self, paths: Any, *, on_error: OnError = "raise", storage_options: dict[str, Any] | None = None
    ) -> None:
        self._paths = check_paths(paths)
        self._options = dict(storage_options or {})
        self._known = _Known()
        self.on_error = check_on_error(on_error)

    def open(self, path: str) -> Any:
        """Open the local file at `path`. The result serves one thread, and is closed if it has `close`."""
        raise NotImplementedError(f"{type(self).__name__} must define open(path).")

    def count(self, opened: Any) -> int:
        """The number of items in what `open` returned."""
        return len(opened)

    def read(self, opened: Any, rows: list[int]) -> Sequence[T_co]:
        """The items at `rows`, which are distinct and ascending, of what `open` returned."""
        return [opened[row] for row in rows]

    def build_index(self) -> None:
        """Store each file's index beside it, in a folder `.datapipes`, so that no machine has to scan it."""
        if (indexer := self._indexer()).name is not None:
            indexer.store_beside(self._found().files)

    def __len__(self) -> int:
        if self.on_error != "raise":
            raise unknown_length(self)
        return self._catalog().length

    # What a format decides

    def _find(self) -> Found:
        extensions = [self.extensions] if isinstance(self.extensions, str) else self.extensions
        found = find_files(self._paths, extensions, self._options)
        if empty := [file.name for file in found.files if not file.size and not self._may_be_empty(file)]:
            warn(f"{len(empty):,} of the files have no bytes and so give no items, such as {empty[0]!r}.")
        return found

    def _may_be_empty(self, file: DataFile) -> bool:
        """Whether a file of no bytes is well-formed, and not the sign of a failed copy."""
        return False

    def _indexer(self) -> Indexer:
        """A user's `count` may change with its code, so it is asked again unless that takes a download."""
        plain = (str, int, float, type(None))
        arguments = {
            name: value
            for name, value in sorted(vars(self).items())
            if isinstance(value, plain) and name != "on_error"
        }
        name = f"{type(self).__name__}-{entry_name(arguments, dict(self.state_settings()))[:8]}"
        remote = any(file.is_remote for file in self._found().files)
        return Indexer(name, self._scan, self._known.cache, cached=remote, threads=False)

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        """The index of one file."""
        try:
            opened = (
                self._known.cache.open(*_copy_of(file), self.open) if file.is_remote else self.open(file.path)
            )
            with closing(opened):
                return {COUNTS: np.array([self.count(opened)], np.int64)}
        except Exception as error:
            raise blame(error, label(self), (file.name, "", 0))  # noqa: B904

    def _cached_sizes(self, catalog: Catalog) -> Places:
        """About how many bytes each chunk takes in the cache; 0 for one that is read where it is."""
        return np.array([file.size * file.is_remote for file in catalog.files], np.int64)[catalog.chunk_files]

    def _entry(self, catalog: Catalog, chunk: int) -> tuple[str, Pieces]:
        """The name and the contents of a chunk in the cache."""
        return _copy_of(catalog.file_of(chunk))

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

    def _origin(self, catalog: Catalog, place: int) -> Origin:
        file, number = catalog.in_file(place)
        return file.name, self._unit, number

    # What all formats share

    def _found(self) -> Found:
        if self._known.found is None:
            self._known.found = self._find()
        return self._known.found

    def _catalog(self) -> Catalog:
        known = self._known
        if known.catalog is not None:
            return known.catalog
        files, names = self._found()
        if (arrays := known.arrays) is None:
            indexer = self._indexer()
            arrays = indexer.joined(files)
            known.arrays = None if indexer.name is not None and indexer.cached else arrays
        catalog = Catalog(files, arrays, known.cache)
        if not catalog.length:
            warn(f"{label(self)} finds no item in its {len(files):,} files, such as {files[0].name!r}.")
        weakref.finalize(catalog, close_all, id(catalog))
        sizes = [file.size for file in files]
        known.cached_sizes = self._cached_sizes(catalog)
        known.in_place = (known.cached_sizes == 0).tolist()
        known.identity = {
            "length": catalog.length,
            "files": len(files),
            "names": crc32("\0".join(names).encode(errors="replace")),
            "bytes": sum(sizes),
            "sizes": crc32(repr(sizes).encode()),
            "items": crc32(catalog.counts.astype("<i8").tobytes()),
        }
        known.catalog = catalog
        return catalog

    def _sizes_in_cache(self) -> Places:
        self._catalog()
        return self._known.cached_sizes

    def _declare(self) -> Traits:
        return self._traits if self.on_error == "raise" else dataclasses.replace(self._traits, skips=True)

    def _pin(self) -> None:
        self._catalog()

    def _identity(self) -> Identity:
        self._catalog()
        return self._known.identity

    def _contents(self) -> tuple[int, int]:
        return self._identity()["length"], crc32(repr(self._identity()).encode())

    def _open_chunks(self, ctx: ReadContext) -> OpenChunks:
        catalog = self._catalog()
        in_place = self._known.in_place
        if ("chunks", id(catalog)) not in ctx.links.shared:
            ctx.links.shared["chunks", id(catalog)] = catalog
            # Our own handles on data files outlast a pass: mapping a file again costs a fault for every page.
            ctx.links.closers.add(functools.partial(close_all, id(catalog), not self._traits.user_code))
        return OpenChunks(
            catalog,
            lambda chunk: None if in_place[chunk] else self._entry(catalog, chunk),
            functools.partial(self._open_chunk, catalog),
            in_place,
            per_thread=self._traits.user_code,
        )

    def _indexed(self, ctx: ReadContext) -> Index:
        chunks, meter, on_error = self._open_chunks(ctx), ctx.meter(self), self.on_error
        origin = functools.partial(self._origin, chunks.catalog)

        def trace(place: int) -> Trace:
            file, number = chunks.catalog.in_file(place)
            return [[Location(label(self), file.name, number)]]

        def select(places: Places) -> Fetch:
            load = self._select(chunks, places)

            def fetch(start: int, stop: int) -> list[Any]:
                items = load(start, stop)
                if Failure in map(type, items):
                    for turn, item in enumerate(items):
                        if type(item) is Failure:
                            meter.failed(on_error, item.error, origin(int(places[start + turn])), None)
                            items[turn] = HOLE
                        else:
                            meter.passed()
                elif on_error != "raise":
                    meter.passed()
                return items

            return fetch

        return Index(
            chunks.catalog.length, select, origin, self._traits.user_code, holes_of(self), trace=trace
        )

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)


def _copy_of(file: DataFile) -> tuple[str, Pieces]:
    """The entry of a remote file as it is. It keeps the extension, by which libraries often go."""
    extension = os.path.splitext(plain_name(file.path))[1]
    return entry_name("whole", file.key) + (extension if extension[1:].isalnum() else ""), file.pieces
