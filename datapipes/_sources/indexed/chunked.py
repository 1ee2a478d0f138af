"""The machinery under `Source`: the catalog of its files, and the fetching and opening of their chunks."""

from __future__ import annotations

import dataclasses
import functools
import os
import socket
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar
from zlib import crc32

import numpy as np

from datapipes._core.base import holes_of, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE
from datapipes._core.index import Fetch, Index, Location, Trace
from datapipes._core.partial_reads import partly_read
from datapipes._core.pipe import IterDataPipe
from datapipes._core.skips import OnError, check_on_error
from datapipes._core.traits import Traits
from datapipes._errors.errors import Failure, Origin
from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import Catalog
from datapipes._sources.indexed.finding import Found
from datapipes._sources.indexed.indexing import Indexer
from datapipes._sources.indexed.open_chunks import Asked, OpenChunks, close_all, decoded_at_once
from datapipes._sources.indexed.remote_spans import RemoteFiles, RemoteSpans, Spans
from datapipes._state.identity import Identity, files_identity
from datapipes._store.chunk_cache import ChunkCache, Pieces, entry_name
from datapipes._store.codecs import plain_name
from datapipes._store.data_file import DataFile, read_ranges
from datapipes._store.read_ahead import announce, follow, never_loaded
from datapipes._store.side_by_side import on_threads
from datapipes._torch_shim import derives

T_co = TypeVar("T_co", covariant=True)


class _Known:
    """What a source has found out about its data. The copies that loaders make of the source share it."""

    def __init__(self) -> None:
        self.cache = ChunkCache()
        self.found: Found | None = None
        self.arrays: Arrays | None = None  # only where no cache has them
        self.catalog: Catalog | None = None
        self.cached_sizes = np.zeros(0, np.int64)
        self.remote: RemoteFiles | None = None
        self.remote_bytes: int | None = None
        self.layout: Identity = {}  # what the names, sizes and indexes show
        self.identity: Identity | None = None

    def __getstate__(self) -> Any:
        return socket.gethostname(), self.cache, self.found, self.arrays

    def __setstate__(self, state: Any) -> None:
        """A worker maps the index again. On another machine it also looks at that one's files and cache."""
        _Known.__init__(self)
        if state[0] == socket.gethostname():
            self.cache, self.found, self.arrays = state[1:]


class ChunkedSource(IterDataPipe[T_co]):
    """Reads all the items of some files by index."""

    _paths: list[str]
    _unit = "item"  # what error notes call one
    _holds_descriptors = True  # whether an open chunk keeps a file descriptor
    _decodes_at_once = False  # whether making an entry of the cache takes its size in memory

    def __init__(self, on_error: OnError) -> None:
        self._known = _Known()
        self.on_error = check_on_error(on_error)

    def build_index(self) -> None:
        """Store each file's index beside it, in a folder `.datapipes`, so that no machine has to scan it."""
        if (indexer := self._indexer()).name is not None:
            indexer.store_beside(self._found().files)

    # What a format decides

    def _find(self) -> Found:
        raise NotImplementedError

    def _indexer(self) -> Indexer:
        raise NotImplementedError

    def _open_chunk(self, catalog: Catalog, chunk: int, path: str) -> Any:
        raise NotImplementedError

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        """As `Index.select`, but with a `Failure` in place of each item that is damaged."""
        raise NotImplementedError

    def _cached_sizes(self, catalog: Catalog) -> Places:
        """About how many bytes each chunk takes in the cache; 0 for one that is read where it is."""
        return np.array([max(file.size, 1) * file.is_remote for file in catalog.files], np.int64)[
            catalog.chunk_files
        ]

    def _entry(self, catalog: Catalog, chunk: int) -> tuple[str, Pieces]:
        """The name and the contents of a chunk in the cache."""
        return copy_of(catalog.file_of(chunk))

    def _remote_files(self, catalog: Catalog) -> RemoteFiles | None:
        """If some chunks are read by range."""
        return None

    def _spans_of(self, chunks: OpenChunks, places: Places, numbers: Places) -> Spans:
        """The parts of their files that are read for these items, which lie in the chunks `numbers`."""
        raise NotImplementedError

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
        if not catalog.length and any(file.size for file in files):
            raise ValueError(
                f"{label(self)} finds no item in its {len(files):,} files, such as {files[0].name!r}. "
                "Check that they have this source's format."
            )
        weakref.finalize(catalog, close_all, id(catalog))
        sizes = [file.size for file in files]
        known.cached_sizes = self._cached_sizes(catalog)
        known.remote = self._remote_files(catalog)
        known.layout = {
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
        """Contents are not sampled where a server sends only whole files."""
        self._catalog()
        if (known := self._known).identity is None:
            files, names = self._found()

            def read(ranges: list[tuple[int, int, int]]) -> list[bytes]:
                return read_ranges([(files[number], start, stop) for number, start, stop in ranges])

            whole = any(file.is_remote and not file.has_ranges for file in files)
            identity = files_identity(names, [file.size for file in files], None if whole else read)
            identity.update(known.layout)
            known.identity = identity
        return known.identity

    def _contents(self) -> tuple[int, int]:
        length = self._catalog().length
        return length, crc32(repr(self._known.layout).encode())

    def _open_chunks(self, ctx: ReadContext) -> OpenChunks:
        catalog, known = self._catalog(), self._known
        if (chunks := ctx.links.shared.get(("chunks", id(catalog)))) is not None:
            return chunks

        def entry_of(chunk: int) -> tuple[str, Pieces]:
            name, pieces = self._entry(catalog, chunk)
            return name, functools.partial(
                decoded_at_once, pieces, largest
            ) if self._decodes_at_once else pieces

        in_parts, largest = partly_read(self, ctx), int(known.cached_sizes.max(initial=0))
        remote = None if known.remote is None else RemoteSpans(known.remote, whole_items=not in_parts)
        opener, per_thread = functools.partial(self._open_chunk, catalog), self._traits.user_code
        chunks = OpenChunks(
            catalog, entry_of, opener, known.cached_sizes, remote, per_thread, self._holds_descriptors
        )
        chunks.partly_read = in_parts
        ctx.links.shared["chunks", id(catalog)] = chunks
        # Our own handles on data files outlast a pass: mapping a file again costs a fault for every page.
        # So do the maps of decoded chunks, unless some would be evicted and yet keep their space.
        keep_maps = not self._holds_descriptors and known.cached_sizes.sum() <= known.cache.limit / 2
        ctx.links.closers.add(
            functools.partial(close_all, id(catalog), not self._traits.user_code, keep_maps)
        )
        if remote is not None or (chunks.has_entries and not chunks.are_all_open()):
            follow(ctx)
        return chunks

    def _is_probed(self, chunks: OpenChunks, places: Places, spans: Any = None) -> bool:
        """Whether these places are selected only to fetch ahead. `spans` may stand for `_spans_of`."""

        def asked() -> Asked:
            numbers = chunks.catalog.chunks_of(places)
            parts = (spans or self._spans_of)(chunks, places, numbers) if chunks.remote else None
            return Asked(numbers, parts)

        return announce(chunks if chunks.remote or chunks.has_entries else None, places, asked)

    def _whole_index(self, ctx: ReadContext) -> Index:
        chunks, meter, on_error = self._open_chunks(ctx), ctx.meter(self), self.on_error
        origin = functools.partial(self._origin, chunks.catalog)

        def trace(place: int) -> Trace:
            file, number = chunks.catalog.in_file(place)
            return [[Location(label(self), file.name, number)]]

        def select(places: Places) -> Fetch:
            if self._is_probed(chunks, places):
                return never_loaded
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


def copy_of(file: DataFile) -> tuple[str, Pieces]:
    """The entry of a remote file as it is. It keeps the extension, by which libraries often go."""
    extension = os.path.splitext(plain_name(file.path))[1]
    return entry_name("whole", file.key) + (extension if extension[1:].isalnum() else ""), file.pieces


def pin_side_by_side(pipes: Iterable[Any]) -> None:
    """List and index the remote ones among our own sources together: each mostly waits for its server."""
    ours: list[ChunkedSource[Any]] = [
        pipe for pipe in pipes if derives(pipe, ChunkedSource) and not pipe._traits.user_code
    ]
    remote = {
        id(each._known): each for each in ours if each._known.catalog is None and "://" in each._paths[0]
    }
    list(on_threads(lambda source: source._identity(), list(remote.values()), threads=16))
