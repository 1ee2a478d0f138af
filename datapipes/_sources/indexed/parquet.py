"""Parquet files, read by index. A chunk is a row group."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from datapipes._core.base import label
from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least, require
from datapipes._formats import parquet
from datapipes._formats.hive import partition_values
from datapipes._formats.index_file import Arrays
from datapipes._formats.parquet_batches import read_batches
from datapipes._formats.schemas import chosen_columns, conformed, one_schema
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import COUNTS, Catalog
from datapipes._sources.indexed.table_source import Table, TableSource, by_chunk
from datapipes._sources.selection.conditions import Condition
from datapipes._sources.selection.fields import no_column, project, schema_names
from datapipes._sources.selection.selectable import Block
from datapipes._store.chunk_cache import ChunkCache, entry_name
from datapipes._store.data_file import DataFile
from datapipes._store.progress import Report, progress_bar
from datapipes._store.side_by_side import on_threads

MAX_ROW_GROUP = 4 << 30  # decoded bytes
_ROWS_TOGETHER = 1 << 17  # of small row groups, when only some columns are read


class _Files(Table):
    """Also, for each file, its schema with its partition columns, and the values of those."""

    schemas: list[Any]
    partitions: list[dict[str, Any]]


class ParquetSource(TableSource):
    """The rows of Parquet files as dicts of the chosen `columns`, read by index.

    The files must have the same columns, and each column gets the type that fits it in all. Folders such as
    `label=a/` add a column, as in pyarrow. `column`, `where` and `split_by` read only what they need, and may
    name columns that are not among `columns`. A row group may have up to `max_size` decoded bytes. The other
    arguments are as for `datapipes.Source`.

    >>> import pyarrow, pyarrow.parquet, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pyarrow.parquet.write_table(pyarrow.table({"x": [1, 2], "y": [3, 4]}), f"{folder}/a.parquet")
    ...     list(ParquetSource(folder, ["y"]).where([("x", ">", 1)]))
    [{'y': 4}]
    """

    _stage_name = "ParquetSource"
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
        self._columns = chosen_columns(columns)
        self._max_size = at_least(1, "max_size", max_size)

    def _index_name(self) -> str:
        return "parquet"

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        """The rows in each row group, the schema, and as JSON the name and the width of each column."""
        footer = _footer(file, self._known.cache)
        schema = footer.schema.to_arrow_schema().remove_metadata()
        counts = [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]
        return {
            COUNTS: np.array(counts, np.int64),
            "columns": np.frombuffer(json.dumps(parquet.column_widths(footer, schema)).encode(), np.uint8),
            "schema": np.frombuffer(schema.serialize(), np.uint8),
        }

    def _join(self, catalog: Catalog) -> _Files:
        arrow, files = require("pyarrow", "parquet"), catalog.files
        partitions, added = partition_values([file.path for file in files], self._paths)

        @functools.cache
        def with_partitions(data: bytes) -> Any:
            schema = arrow.ipc.read_schema(arrow.py_buffer(data))
            return arrow.schema([*schema, *(field for field in added if field.name not in schema.names)])

        def schema_of(number: int) -> Any:
            stored = catalog.of_file("schema", number)
            if not len(stored):  # the first release's indexes have none
                stored = self._scan(files[number], lambda fraction: None)["schema"]
            return with_partitions(stored.tobytes())

        schemas = list(on_threads(schema_of, range(len(files)), not len(catalog["schema"])))
        schema = one_schema([file.name for file in files], schemas, self._columns)
        widths = [json.loads(catalog.of_file("columns", number).tobytes()) for number in range(len(files))]
        chosen = set(schema.names)
        row_sizes = np.array([sum(size for name, size in own if name in chosen) for own in widths])
        sizes = (catalog.counts * row_sizes[catalog.chunk_files]).astype(np.int64)
        table = _Files(schema, sizes, catalog.length)
        table.schemas = schemas
        table.partitions = [  # a column in the file outranks the folder
            {name: value for name, value in own.items() if name not in dict(stored)}
            for own, stored in zip(partitions, widths)
        ]
        return table

    def _decoded(self, catalog: Catalog, chunk: int) -> tuple[Any, Callable[[], Iterator[Any]]]:
        number, table = int(catalog.chunk_files[chunk]), self._table(catalog)
        file, group = catalog.files[number], chunk - int(catalog.first_chunks[number])
        schema, partitions = table.layout.schema, table.partitions[number]

        def tables() -> Iterator[Any]:
            footer, rows = _footer(file, catalog.cache), int(catalog.counts[chunk])
            source = _source(file, footer, [group], self._columns)
            batches = read_batches(
                file.name, source, footer, group, self._columns, rows, self._max_size, False
            )
            for batch in parquet.within(self._max_size, batches, f"Row group {group} of {file.name}"):
                yield conformed(file.name, batch, schema, partitions)

        return [group, partitions], tables

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "paths": self._paths}  # they decide the partitions

    def _field_names(self) -> Iterator[str]:
        return schema_names(self._table(self._catalog()).schemas[0])

    def _blocks(
        self, names: list[str], places: Places | None, condition: Condition | None
    ) -> Iterator[Block]:
        catalog, known = self._catalog(), list(self._field_names())
        table = self._table(catalog)
        if unknown := [name for name in names if name not in known]:
            raise no_column(label(self), unknown[0], known)
        distinct = {id(schema): schema for schema in table.schemas}
        flat = {
            key: project(label(self), each.empty_table(), names, True).schema
            for key, each in distinct.items()
        }
        schema = one_schema(
            [file.name for file in catalog.files], [flat[id(s)] for s in table.schemas], names
        )
        yield 0, schema.empty_table()  # which tries the condition before anything is fetched

        def runs_of(item: tuple[int, list[Any]]) -> list[tuple[int, list[Any]]]:
            """A file's chunks that may pass, in runs that are next to each other."""
            number, chunks = item
            file, first = catalog.files[number], int(catalog.first_chunks[number])
            if condition is not None:
                own = [*table.schemas[number], *(f for f in flat[id(table.schemas[number])] if "." in f.name)]
                footer = functools.partial(_footer, file, catalog.cache)
                kept = parquet.groups_that_may_pass(
                    condition.expression, own, table.partitions[number], footer
                )
                chunks = chunks if kept is None else [each for each in chunks if each[0] - first in kept]
            keyed = itertools.groupby(
                enumerate(chunks),
                lambda pair: (pair[1][0] - pair[0], catalog.chunk_starts[pair[1][0]] // _ROWS_TOGETHER),
            )
            return [(number, [each for _, each in run]) for _, run in keyed]

        def read(run: tuple[int, list[Any]]) -> Block:
            number, chunks = run
            file, groups = (
                catalog.files[number],
                [each[0] - int(catalog.first_chunks[number]) for each in chunks],
            )
            with file.unchanged():
                footer = _footer(file, catalog.cache)
                source = _source(file, footer, groups, names)
                with parquet.open_parquet(file.name, source, footer) as reader:
                    found = reader.read_row_groups(groups, names, use_threads=False)
            found = conformed(
                file.name, project(file.name, found, names, True), schema, table.partitions[number]
            )
            if places is not None and any(rows is not None for _, _, rows in chunks):
                start, stop = catalog.chunk_starts[[chunks[0][0], chunks[-1][0] + 1]]
                found = found.take(places[chunks[0][1] : places.searchsorted(stop)] - start)
            return chunks[0][1], found

        in_files = itertools.groupby(
            by_chunk(catalog, places), lambda each: int(catalog.chunk_files[each[0]])
        )
        remote = bool(catalog.are_remote.any())
        listed = [(number, list(chunks)) for number, chunks in in_files]
        runs = list(itertools.chain.from_iterable(on_threads(runs_of, listed, remote)))
        with progress_bar("Reading columns", len(runs), "parts") as report_of:
            for block in on_threads(read, runs, threads=16 if remote else 4):
                yield block
                report_of(1)(1)


def _source(file: DataFile, footer: Any, groups: list[int], columns: Sequence[str] | None) -> Any:
    """What pyarrow reads these columns of these row groups from."""
    return file.seekable(spans=parquet.byte_spans(footer, groups, columns)) if file.is_remote else file.path


@functools.lru_cache(64)  # parsing it for each row group would take quadratic time
def _footer(file: DataFile, cache: ChunkCache) -> Any:
    def fetched() -> list[Any]:
        with file.unchanged(), parquet.open_parquet(file.name, file.seekable()) as reader:
            return [parquet.footer_bytes(reader.metadata)]

    def parsed(path: str) -> Any:
        with parquet.open_parquet(file.name, path) as reader:
            return reader.metadata

    return (
        cache.open(entry_name("footer", file.key), fetched, parsed) if file.is_remote else parsed(file.path)
    )
