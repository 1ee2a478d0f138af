"""The base of formats whose items are the rows of one table, and whose chunks are decoded into the cache."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from datapipes._core.base import label
from datapipes._core.index import Fetch, FetchBatch
from datapipes._formats.decoded_rows import DecodedRows, RowLayout, TakenRows
from datapipes._random.permutation import Places
from datapipes._sources.indexed.built_in import BuiltInSource
from datapipes._sources.indexed.catalog import Catalog
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.selection.conditions import Condition
from datapipes._sources.selection.fields import check_known
from datapipes._sources.selection.selectable import Block
from datapipes._store.chunk_cache import Pieces, entry_name
from datapipes._store.errors import unreadable
from datapipes._store.progress import progress_bar
from datapipes._store.side_by_side import on_threads

# Each chunk that rows come from has a fixed cost, so rows are taken ahead of their batches, up to these.
_AHEAD_ROWS, _AHEAD_BYTES = 1 << 15, 1 << 23
_ROWS_TOGETHER = 1 << 17  # of small chunks, when only some columns are read


class Table:
    """What a source's files have turned out to be together."""

    def __init__(self, schema: Any, sizes: Places, rows: int) -> None:
        self.layout = RowLayout(schema)  # of the chosen columns
        self.sizes = sizes + 1  # about the decoded bytes of each chunk
        self.key = entry_name(schema.to_string(truncate_metadata=False, show_schema_metadata=False))
        self.most_ahead = min(_AHEAD_ROWS, int(_AHEAD_BYTES * rows / max(sizes.sum(), 1)))
        self.ahead = 0  # it grows with use, so that the first batch waits for its own chunks alone


_tables: weakref.WeakKeyDictionary[Catalog, Any] = weakref.WeakKeyDictionary()


class TableSource(BuiltInSource[dict[str, Any]]):
    _unit = "row"
    _gathers = True
    _holds_descriptors = False
    _columns: list[str] | None = None

    def _join(self, catalog: Catalog) -> Table:
        """Raises unless the files are one table."""
        raise NotImplementedError

    def _chunk_key(self, catalog: Catalog, chunk: int) -> Any:
        """What decides a chunk's rows, beside its file and the schema."""
        raise NotImplementedError

    def _decode(self, catalog: Catalog, chunk: int) -> Iterator[Any]:
        """A chunk's rows, as Arrow tables."""
        raise NotImplementedError

    def _schema_of(self, catalog: Catalog, names: list[str]) -> Any:
        """The schema of these columns, which need not be among the chosen ones."""
        raise NotImplementedError

    def _read_columns(self, catalog: Catalog, chunks: list[int], schema: Any) -> Any:
        """The columns of `schema` in chunks that are next to each other in one file."""
        raise NotImplementedError

    def _may_pass(self, catalog: Catalog, chunks: list[int], condition: Condition, schema: Any) -> list[int]:
        """Those of some chunks of one file that have to be read to apply `condition`."""
        return chunks

    def _table(self, catalog: Catalog) -> Any:
        if (table := _tables.get(catalog)) is None:
            table = _tables[catalog] = self._join(catalog)
        return table

    def fields(self) -> dict[str, str]:
        return {field.name: str(field.type) for field in self._table(self._catalog()).layout.schema}

    def _cached_sizes(self, catalog: Catalog) -> Places:
        return self._table(catalog).sizes

    def _entry(self, catalog: Catalog, chunk: int) -> tuple[str, Pieces]:
        file, table = catalog.file_of(chunk), self._table(catalog)

        def counted() -> Iterator[Any]:
            rows = 0
            with file.unchanged():
                for each in self._decode(catalog, chunk):
                    rows += each.num_rows
                    yield each
            if rows != catalog.counts[chunk]:
                raise unreadable(file.name, "a part of it has other rows than its index says")

        name = entry_name("records", file.key, self._chunk_key(catalog, chunk), table.key)
        return name, lambda: table.layout.pieces(counted())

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
        take = self._taking(chunks, places)
        return lambda start, stop, allocate: TakenRows.batch(*take(start, stop), allocate)

    def _blocks(
        self, names: list[str], places: Places | None, condition: Condition | None
    ) -> Iterator[Block]:
        check_known(label(self), names, self._field_names())
        catalog = self._catalog()
        schema, remote = self._schema_of(catalog, names), bool(catalog.are_remote.any())
        yield 0, schema.empty_table()  # which tries the condition before anything is fetched
        starts = catalog.chunk_starts
        turns = starts if places is None else places.searchsorted(starts)  # of each chunk's first wanted row

        def runs_of(chunks: list[int]) -> list[list[int]]:
            kept = enumerate(
                chunks if condition is None else self._may_pass(catalog, chunks, condition, schema)
            )
            runs = itertools.groupby(
                kept, lambda pair: (pair[1] - pair[0], starts[pair[1]] // _ROWS_TOGETHER)
            )
            return [[chunk for _, chunk in run] for _, run in runs]

        def read(run: list[int]) -> Block:
            with catalog.file_of(run[0]).unchanged():
                table = self._read_columns(catalog, run, schema)
            first, last = turns[[run[0], run[-1] + 1]].tolist()
            if places is not None and last - first < table.num_rows:
                table = table.take(places[first:last] - starts[run[0]])
            return first, table

        by_file = itertools.groupby(np.flatnonzero(np.diff(turns)).tolist(), catalog.chunk_files.item)
        runs = [
            run for own in on_threads(runs_of, [list(each) for _, each in by_file], remote) for run in own
        ]
        with progress_bar("Reading columns", len(runs), "parts") as report_of:
            for block in on_threads(read, runs, threads=16 if remote else 4):
                yield block
                report_of(1)(1)


def _distinct(numbers: Places) -> tuple[list[int], Places]:
    """As `np.unique` with `return_inverse`, which would sort."""
    low = int(numbers.min())
    present = np.bincount(numbers - low) > 0
    return (np.flatnonzero(present) + low).tolist(), (present.cumsum() - 1)[numbers - low]
