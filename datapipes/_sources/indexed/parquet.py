"""Parquet files, read by index. A chunk is a row group, which is decoded into the machine's cache."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from datapipes._core.index import Fetch, FetchBatch
from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least, require
from datapipes._errors.errors import Failure
from datapipes._formats.decoded_rows import DecodedRows, Taken, as_columns, row_pieces
from datapipes._formats.hive import partition_values
from datapipes._formats.index_file import Arrays
from datapipes._formats.parquet import check_columns, open_parquet
from datapipes._formats.parquet_batches import read_batches
from datapipes._random.permutation import Places
from datapipes._samples.collate import Allocate, collate
from datapipes._samples.gathering import empty_batch
from datapipes._sources.indexed.built_in import BuiltInSource
from datapipes._sources.indexed.catalog import COUNTS, Catalog, groups
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._store.chunk_cache import ChunkCache, Pieces, entry_name
from datapipes._store.data_file import DataFile
from datapipes._store.errors import unreadable
from datapipes._store.progress import Report

MAX_ROW_GROUP = 4 << 30  # decoded bytes
# A gap between two wanted columns is fetched with them if that is quicker than another request.
_LARGEST_GAP = 1 << 18


class ParquetSource(BuiltInSource[dict[str, Any]]):
    """The rows of Parquet files as dicts of the chosen `columns`, read by index.

    Folders such as `label=a/` add a column, as in pyarrow. Before `batch().collate()`, a batch is gathered
    whole. A row group is decoded at once, and may then have up to `max_size` bytes. The other arguments are
    as for `datapipes.Source`.

    >>> import pyarrow, pyarrow.parquet, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pyarrow.parquet.write_table(pyarrow.table({"x": [1, 2], "y": [3, 4]}), f"{folder}/a.parquet")
    ...     list(ParquetSource(folder, ["y"]))
    [{'y': 3}, {'y': 4}]
    """

    _stage_name = "ParquetSource"
    _unit = "row"
    _gathers = True
    extensions = (".parquet", ".parq", ".pq")

    def __init__(
        self,
        paths: Any,
        columns: Sequence[str] | None = None,
        *,
        split: str | None = None,
        max_size: int = MAX_ROW_GROUP,
        on_error: OnError = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        require("pyarrow.parquet", "parquet")
        super().__init__(paths, split=split, on_error=on_error, storage_options=storage_options)
        self._columns = None if columns is None else list(dict.fromkeys(columns))
        if isinstance(columns, str) or self._columns == []:
            raise ValueError(f"columns must be a list of names, or None for all, got {columns!r}.")
        self._max_size = at_least(1, "max_size", max_size)
        self._partitions: list[dict[str, Any]] = []  # of each file, once known; shared with the copies

    def _index_name(self) -> str:
        return "parquet"

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        """The rows in each row group, and as JSON the name and about the decoded size of each column."""
        footer = _footer(file, self._known.cache)
        row_groups = list(map(footer.row_group, range(footer.num_row_groups)))
        parts = [group.column(number) for group in row_groups[:1] for number in range(group.num_columns)]
        rows = max(row_groups[0].num_rows, 1) if row_groups else 1
        widths = [
            [
                name,
                sum(max(p.total_uncompressed_size, 8 * p.num_values) for p in parts if _in(p, [name])) / rows,
            ]
            for name in footer.schema.to_arrow_schema().names
        ]
        return {
            COUNTS: np.array([group.num_rows for group in row_groups], np.int64),
            "columns": np.frombuffer(json.dumps(widths).encode(), np.uint8),
        }

    def _cached_sizes(self, catalog: Catalog) -> Places:
        """Also the place where all files are known to have the columns, before any row is read."""
        root = self._paths[0] if len(self._paths) == 1 else None
        self._partitions[:] = partition_values([file.path for file in catalog.files], root)
        widths = np.zeros(len(catalog.files))
        for number, file in enumerate(catalog.files):
            if file.size:
                stored = json.loads(catalog.of_file("columns", number).tobytes())
                names = [name for name, _ in stored]
                added = [name for name in self._partitions[number] if name not in names]
                check_columns(file.name, names + added, self._columns, as_dicts=True)
                widths[number] = sum(size for name, size in stored if name in (self._columns or names))
        return (catalog.counts * widths[catalog.chunk_files]).astype(np.int64) + 1

    def _entry(self, catalog: Catalog, chunk: int) -> tuple[str, Pieces]:
        number = int(catalog.chunk_files[chunk])
        file, group = catalog.files[number], chunk - int(catalog.first_chunks[number])
        partitions = self._partitions[number]

        def pieces() -> Iterator[Any]:
            with file.unchanged():
                table = self._decode(file, group, partitions)
            if table.num_rows != catalog.counts[chunk]:
                raise unreadable(file.name, f"its row group {group} has other rows than its footer says")
            return row_pieces(table)

        return entry_name("rows", file.key, group, self._columns, partitions), pieces

    def _decode(self, file: DataFile, group: int, partitions: dict[str, Any]) -> Any:
        arrow, cache = require("pyarrow", "parquet"), self._known.cache
        footer = _footer(file, cache)
        names, described = footer.schema.to_arrow_schema().names, footer.row_group(group)
        stored = self._columns and [name for name in self._columns if name in names]
        source = file.seekable(cache, _byte_spans(described, stored)) if file.is_remote else file.path
        rows = described.num_rows
        table = arrow.Table.from_batches(
            read_batches(file.name, source, footer, group, stored, rows, self._max_size, exact=True)
        )
        for name, value in partitions.items():
            if name not in names:
                table = table.append_column(name, arrow.repeat(value, rows))
        return table if self._columns is None else table.select(self._columns)

    def _open_chunk(self, catalog: Catalog, chunk: int, path: str) -> DecodedRows:
        return DecodedRows(path)

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        def fetch(start: int, stop: int) -> list[Any]:
            items: list[Any] = [None] * len(wanted := places[start:stop])
            for turns, columns in _take(chunks, wanted, None):
                lists = [each if type(each) is list else each.tolist() for each in columns.values()]
                for turn, values in zip(turns.tolist(), zip(*lists) if lists else [()] * len(turns)):
                    items[turn] = dict(zip(columns, values))
                for name, failed in _failures(columns):
                    items[turns[failed]] = Failure(_bad_value(name, columns[name][failed].error))
            return items

        return fetch

    def _gather(self, chunks: OpenChunks, places: Places) -> FetchBatch:
        def fetch(start: int, stop: int, allocate: Allocate | None) -> Any:
            (_, columns), *others = _take(chunks, places[start:stop], allocate)
            if others or any(_failures(columns)):
                return None
            try:
                return {
                    name: collate(allocate, values) if type(values) is list else torch.from_numpy(values)
                    for name, values in columns.items()
                }
            except Exception:  # such as a null. Collating the rows raises it with the column's name
                return None

        return fetch


def _take(
    chunks: OpenChunks, places: Places, allocate: Allocate | None
) -> list[tuple[Places, dict[str, Any]]]:
    """The rows at `places` as columns: for each layout, which of them have it, and their columns."""
    numbers = chunks.catalog.chunks_of(places)
    rows, by_chunk = places - chunks.catalog.chunk_starts[numbers], dict(groups(numbers))
    chunks.prepare(by_chunk)
    by_layout: dict[Any, list[tuple[Places, Taken]]] = {}
    for chunk, turns in by_chunk.items():
        taken = chunks[chunk].value.take(rows[turns])
        by_layout.setdefault(taken.layout, []).append((turns, taken))
    chunks.check(by_chunk)
    found = []
    for pairs in by_layout.values():
        turns, parts = np.concatenate([turns for turns, _ in pairs]), [taken for _, taken in pairs]
        order = None
        if len(parts) > 1:
            order = np.full(len(places), -1)
            order[turns] = np.arange(len(turns))
            order = order[turns := np.flatnonzero(order >= 0)]
        out = empty_batch((parts[0].numbers.shape[1], len(turns)), np.int64, allocate)
        found.append((turns, as_columns(parts, order, out)))
    return found


def _failures(columns: dict[str, Any]) -> Iterator[tuple[str, int]]:
    for name, values in columns.items():
        if type(values) is list and Failure in map(type, values):
            yield from ((name, turn) for turn, value in enumerate(values) if type(value) is Failure)


def _bad_value(column: str, error: Exception) -> ValueError:
    bad = ValueError(
        f"The column {column!r} has a value that Python cannot hold ({error}). Leave it out with columns=, "
        "or the row with on_error='skip'."
    )
    bad.__cause__ = error
    return bad


@functools.lru_cache(16)  # parsing it for each row group would take quadratic time
def _footer(file: DataFile, cache: ChunkCache) -> Any:
    with open_parquet(file.name, file.seekable(cache) if file.is_remote else file.path) as reader:
        return reader.metadata


def _in(part: Any, columns: Sequence[str] | None) -> bool:
    """Whether a column chunk holds one of `columns`, or a field of one."""
    return columns is None or any(f"{part.path_in_schema}.".startswith(f"{name}.") for name in columns)


def _byte_spans(group: Any, columns: Sequence[str] | None) -> list[list[int]]:
    """The parts of the file that hold these columns of a row group."""
    spans: list[list[int]] = []
    for part in filter(lambda part: _in(part, columns), map(group.column, range(group.num_columns))):
        start = part.dictionary_page_offset or part.data_page_offset
        if spans and 0 <= start - spans[-1][1] <= _LARGEST_GAP:
            spans[-1][1] = start + part.total_compressed_size
        else:
            spans.append([start, start + part.total_compressed_size])
    return spans
