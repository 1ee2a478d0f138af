"""Parquet files, read by index. A chunk is a row group."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least, require
from datapipes._formats import parquet
from datapipes._formats.hive import partition_values
from datapipes._formats.index_file import Arrays
from datapipes._formats.parquet import ParquetFile, read_batches
from datapipes._formats.schemas import chosen_columns, conformed, one_schema
from datapipes._sources.indexed.catalog import COUNTS, Catalog
from datapipes._sources.indexed.table_source import Table, TableSource
from datapipes._sources.selection.conditions import Condition
from datapipes._sources.selection.fields import project, schema_names
from datapipes._store.chunk_cache import ChunkCache, entry_name
from datapipes._store.data_file import DataFile
from datapipes._store.errors import too_large
from datapipes._store.progress import Report
from datapipes._store.side_by_side import on_threads

MAX_ROW_GROUP = 4 << 30  # decoded bytes


class _Files(Table):
    """Also, for each file, its schema with its partition columns, and the values of those."""

    schemas: list[Any]
    distinct: dict[str, Any]  # each schema once, by the name of its first file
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
        schema = _schema(footer)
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
            stored = catalog.of_file("schema", number)  # the first release's indexes have none
            return with_partitions(
                bytes(stored if len(stored) else _schema(_footer(files[number], catalog.cache)).serialize())
            )

        schemas = list(on_threads(schema_of, range(len(files)), not len(catalog["schema"])))
        firsts: dict[int, tuple[str, Any]] = {}
        for file, own in zip(files, schemas):
            firsts.setdefault(id(own), (file.name, own))
        schema = one_schema(distinct := dict(firsts.values()), self._columns)
        widths = [json.loads(catalog.of_file("columns", number).tobytes()) for number in range(len(files))]
        chosen = set(schema.names)
        row_sizes = np.array([sum(size for name, size in own if name in chosen) for own in widths])
        sizes = (catalog.counts * row_sizes[catalog.chunk_files]).astype(np.int64)
        table = _Files(schema, sizes, catalog.length)
        table.schemas, table.distinct = schemas, distinct
        table.partitions = [  # a column in the file outranks the folder
            {name: value for name, value in own.items() if name not in dict(stored)}
            for own, stored in zip(partitions, widths)
        ]
        return table

    def _chunk_key(self, catalog: Catalog, chunk: int) -> Any:
        number = catalog.chunk_files.item(chunk)
        return chunk - catalog.first_chunks.item(number), self._table(catalog).partitions[number]

    def _decode(self, catalog: Catalog, chunk: int) -> Iterator[Any]:
        (group, partitions), file, size = self._chunk_key(catalog, chunk), catalog.file_of(chunk), 0
        opened = _opened(file, catalog.cache, [group], self._columns)
        for batch in read_batches(opened, group, self._columns, catalog.counts.item(chunk), self._max_size):
            if (size := size + batch.nbytes) > self._max_size:
                raise too_large(f"Row group {group} of {file.name}", self._max_size)
            yield conformed(file.name, batch, self._table(catalog).layout.schema, partitions)

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "paths": self._paths}  # they decide the partitions

    def _field_names(self) -> Iterator[str]:
        return schema_names(self._table(self._catalog()).schemas[0])

    def _schema_of(self, catalog: Catalog, names: list[str]) -> Any:
        distinct = self._table(catalog).distinct
        return one_schema(
            {file: project(own.empty_table(), names).schema for file, own in distinct.items()}, names
        )

    def _may_pass(self, catalog: Catalog, chunks: list[int], condition: Condition, schema: Any) -> list[int]:
        table, number = self._table(catalog), catalog.chunk_files.item(chunks[0])
        own = project(table.schemas[number].empty_table(), schema.names).schema
        footer = functools.partial(_footer, catalog.files[number], catalog.cache)
        kept = parquet.groups_that_may_pass(condition.expression, own, table.partitions[number], footer)
        return [chunk for chunk in chunks if kept is None or chunk - catalog.first_chunks[number] in kept]

    def _read_columns(self, catalog: Catalog, chunks: list[int], schema: Any) -> Any:
        (first, partitions), file = self._chunk_key(catalog, chunks[0]), catalog.file_of(chunks[0])
        groups = list(range(first, first + len(chunks)))
        with _opened(file, catalog.cache, groups, schema.names).open() as reader:
            found = reader.read_row_groups(groups, schema.names, use_threads=False)
        return conformed(file.name, project(found, schema.names), schema, partitions)


def _schema(footer: Any) -> Any:
    return footer.schema.to_arrow_schema().remove_metadata()


def _opened(file: DataFile, cache: ChunkCache, groups: list[int], columns: list[str] | None) -> ParquetFile:
    """Of a remote file, these columns of these row groups are fetched at once."""
    footer = _footer(file, cache)
    source = file.seekable(spans=parquet.byte_spans(footer, groups, columns)) if file.is_remote else file.path
    return ParquetFile(file.name, source, footer)


@functools.lru_cache(64)
def _footer(file: DataFile, cache: ChunkCache) -> Any:
    def fetched() -> list[Any]:
        with file.unchanged():
            return [parquet.footer_bytes(parquet.read_footer(file.name, file.seekable()))]

    read = functools.partial(parquet.read_footer, file.name)
    return cache.open(entry_name("footer", file.key), fetched, read) if file.is_remote else read(file.path)
