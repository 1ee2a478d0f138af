"""The base of formats whose items are the rows of one table, and whose chunks are decoded into the cache."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from datapipes._core.index import Fetch, FetchBatch
from datapipes._formats.decoded_rows import DecodedRows, RowLayout, TakenRows
from datapipes._random.permutation import Places
from datapipes._samples.collate import Allocate
from datapipes._sources.indexed.built_in import BuiltInSource
from datapipes._sources.indexed.catalog import Catalog
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._store.chunk_cache import Pieces, entry_name
from datapipes._store.errors import unreadable

# Each chunk that rows come from has a fixed cost, so rows are taken ahead of their batches, up to these.
_AHEAD_ROWS, _AHEAD_BYTES = 1 << 15, 1 << 23


class Table:
    """What a source's files have turned out to be together."""

    def __init__(self, schema: Any, sizes: Places, rows: int) -> None:
        self.layout = RowLayout(schema)  # of the chosen columns
        self.sizes = sizes + 1  # about the decoded bytes of each chunk
        self.key = entry_name(schema.to_string(truncate_metadata=False, show_schema_metadata=False))
        self.most_ahead = min(_AHEAD_ROWS, int(_AHEAD_BYTES * rows / max(sizes.sum(), 1)))
        self.ahead = (
            0  # it grows as this process reads, so that the first batch waits for its own chunks alone
        )


_tables: weakref.WeakKeyDictionary[Catalog, Any] = weakref.WeakKeyDictionary()


class TableSource(BuiltInSource[dict[str, Any]]):
    _unit = "row"
    _gathers = True
    _holds_descriptors = False
    _columns: list[str] | None = None

    def _join(self, catalog: Catalog) -> Table:
        """Raises unless the files are one table."""
        raise NotImplementedError

    def _decoded(self, catalog: Catalog, chunk: int) -> tuple[Any, Callable[[], Iterator[Any]]]:
        """What decides a chunk's rows beside its file and the schema, and how to get them as tables."""
        raise NotImplementedError

    def _table(self, catalog: Catalog) -> Any:
        if (table := _tables.get(catalog)) is None:
            table = _tables[catalog] = self._join(catalog)
        return table

    def _field_types(self) -> dict[str, str]:
        return {field.name: str(field.type) for field in self._table(self._catalog()).layout.schema}

    def _cached_sizes(self, catalog: Catalog) -> Places:
        return self._table(catalog).sizes

    def _entry(self, catalog: Catalog, chunk: int) -> tuple[str, Pieces]:
        file, table = catalog.file_of(chunk), self._table(catalog)
        key, tables = self._decoded(catalog, chunk)

        def counted() -> Iterator[Any]:
            rows = 0
            with file.unchanged():
                for each in tables():
                    rows += each.num_rows
                    yield each
            if rows != catalog.counts[chunk]:
                raise unreadable(file.name, "a part of it has other rows than its index says")

        return entry_name("row records", file.key, key, table.key), lambda: table.layout.pieces(counted())

    def _open_chunk(self, catalog: Catalog, chunk: int, path: str) -> DecodedRows:
        return DecodedRows(path, self._table(catalog).layout)

    def _taking(self, chunks: OpenChunks, places: Places) -> Callable[[int, int], tuple[TakenRows, slice]]:
        """For a span of `places`, rows that include them."""
        catalog, table = chunks.catalog, self._table(chunks.catalog)
        held: tuple[int, int, Any] = 0, 0, None

        def take(start: int, stop: int) -> tuple[TakenRows, slice]:
            nonlocal held
            first, last, taken = held
            if taken is None or not first <= start <= (stop := min(stop, len(places))) <= last:
                wanted = places[start : max(stop, start + table.ahead * (start <= last))]
                table.ahead = min(max(4 * len(wanted), table.ahead), table.most_ahead)
                numbers = catalog.chunks_of(wanted)
                distinct, which = _distinct(numbers)
                chunks.prepare(distinct)
                opened = [chunks[chunk].value for chunk in distinct]
                taken = TakenRows(table.layout, opened, which, wanted - catalog.chunk_starts[numbers])
                chunks.check(distinct)
                held = first, last, _ = start, start + len(wanted), taken
            return taken, slice(start - first, stop - first)

        return take

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        take = self._taking(chunks, places)
        return lambda start, stop: (
            TakenRows.dicts(*take(start, stop)) if start < min(stop, len(places)) else []
        )

    def _gather(self, chunks: OpenChunks, places: Places) -> FetchBatch:
        return functools.partial(_batch, self._taking(chunks, places))


def _batch(take: Callable[[int, int], Any], start: int, stop: int, allocate: Allocate | None) -> Any:
    taken, span = take(start, stop)
    try:
        return taken.batch(span, allocate)
    except Exception:  # collating the rows raises it with the column's name
        return None


def _distinct(numbers: Places) -> tuple[list[int], Places]:
    """As `np.unique` with `return_inverse`, which would sort."""
    low = int(numbers.min())
    present = np.bincount(numbers - low) > 0
    return (np.flatnonzero(present) + low).tolist(), (present.cumsum() - 1)[numbers - low]


def by_chunk(catalog: Catalog, places: Places | None) -> Iterator[tuple[int, int, Places | None]]:
    """Each chunk that has some of the ascending `places`, the turn of its first, and their rows in it.

    None stands for all, as `places` and as rows.
    """
    bounds = (catalog.chunk_starts if places is None else places.searchsorted(catalog.chunk_starts)).tolist()
    for chunk in np.flatnonzero(np.diff(bounds)).tolist():
        first, last = bounds[chunk : chunk + 2]
        whole = places is None or last - first == catalog.counts[chunk]
        yield (
            chunk,
            first,
            None if places is None or whole else places[first:last] - catalog.chunk_starts[chunk],
        )
