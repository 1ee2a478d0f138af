"""CSV and TSV files, read by index. A chunk is a block of rows."""

from __future__ import annotations

import csv
import json
import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from datapipes._core.base import label
from datapipes._core.index import Fetch, FetchBatch
from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least, require
from datapipes._errors.errors import Failure
from datapipes._formats import csv_blocks
from datapipes._formats.csv_blocks import Layout
from datapipes._formats.csv_table import checked_fieldnames
from datapipes._formats.index_file import Arrays
from datapipes._formats.limits import MAX_SIZE
from datapipes._formats.plain_text import encoding_name, is_plain_text, plain_text
from datapipes._formats.schemas import check_same_columns, chosen_columns
from datapipes._random.permutation import Places
from datapipes._samples.copying import shallow_copy
from datapipes._sources.indexed.catalog import COUNTS, Catalog
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.table_source import Table, TableSource
from datapipes._sources.selection.conditions import Condition
from datapipes._sources.selection.fields import check_known
from datapipes._sources.selection.selectable import Block
from datapipes._store.chunk_cache import entry_name
from datapipes._store.data_file import DataFile
from datapipes._store.progress import Report

_PYTHON_TYPES = {int: "int64", float: "double", bool: "bool", str: "string"}
_DECIMAL_FIX = "Where 2,5 means 2.5, pass decimal=',', with a source of their own for files that have 2.5."


class _Files(Table):
    """Also each file's layout, the type of every column that all have, and the places of damaged rows."""

    layouts: list[Layout]
    types: dict[str, Any]
    damaged: Places
    problems: list[str]  # the first of each file, if it has one


class CsvSource(TableSource):
    r"""The rows of CSV or TSV files as dicts, read by index. Files may be compressed.

    A column has one type in all files: integers, floats or booleans if that loses nothing of any value, and
    otherwise text. So `007` stays text. In a column that is not text, an empty cell is None. Blank rows are
    no items. A row with the wrong number of cells or with bytes that are no text is an error as soon as
    the source is read, and `on_error="skip"` loses that row alone. `source[i]` gives any sound row.

    Args:
        types: for some columns their type, as `int`, `float`, `bool`, `str`, a pyarrow type or its name.
        columns: those to give. `column`, `where` and `split_by` may name the others too.
        delimiter: by default a comma, a semicolon or a tab, found as `parse_csv` finds it.
        decimal: `","` if all the files write 2.5 as `2,5`.
        quoting: `csv.QUOTE_NONE` if quotes are ordinary text.
        skipinitialspace: whether spaces after a delimiter are left out. A header that has them needs it.
        fieldnames: the names of the columns of files that have no header.
        skip_lines: the lines to leave out at the start of each file, such as a title.
        encoding: of all files that have no byte order mark. A file that is UTF-8 is refused with any other.
        max_size: the most bytes of a row.

    The other arguments are as for `datapipes.Source`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.csv").write_text("zip;age\n01234;31\n56789;\n")
    ...     list(CsvSource(folder))
    [{'zip': '01234', 'age': 31}, {'zip': '56789', 'age': None}]
    """

    _stage_name = "CsvSource"
    _scans_whole = True
    _looks_up = False  # whether only the rows that are asked for have to be sound
    _type_fix = (
        f"A CSV column is text unless all its values are numbers. {_DECIMAL_FIX} "
        "With types={name: float}, an error names the file and the value that is no number."
    )
    extensions = (".csv", ".tsv", ".tab")

    def __init__(
        self,
        paths: Any,
        types: Mapping[str, Any] | None = None,
        *,
        columns: Sequence[str] | None = None,
        split: str | None = None,
        delimiter: str | None = None,
        decimal: str = ".",
        quoting: int | None = None,
        skipinitialspace: bool | None = None,
        fieldnames: Sequence[str] | None = None,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        require("pyarrow.csv", "parquet")
        super().__init__(paths, split=split, on_error=on_error, storage_options=storage_options)
        self._columns = chosen_columns(columns)
        if not isinstance(types, Mapping | None):
            raise TypeError(f"types must be a dict such as {{'zip': str}}, got {types!r}. Is it columns=?")
        self._types = {name: _arrow_type(name, kind) for name, kind in (types or {}).items()}
        if not (delimiter is None or (isinstance(delimiter, str) and len(delimiter.encode()) == 1)):
            raise ValueError(f"delimiter must be one ASCII character, got {delimiter!r}.")
        if decimal not in (".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
        self._decimal = decimal
        if quoting not in (None, csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE):
            raise ValueError(f"quoting must be csv.QUOTE_MINIMAL or csv.QUOTE_NONE, got {quoting!r}.")
        self._fieldnames = checked_fieldnames(fieldnames)
        stated = {
            "strict": True,
            "delimiter": delimiter,
            "quoting": quoting,
            "skipinitialspace": skipinitialspace,
        }
        self._format: dict[str, Any] = {name: value for name, value in stated.items() if value is not None}
        self._skip_lines = at_least(0, "skip_lines", skip_lines)
        self._encoding = encoding_name(encoding)
        self._max_size = at_least(1, "max_size", max_size)

    def _index_name(self) -> str:
        settings = self._format, self._fieldnames, self._skip_lines, self._encoding, self._decimal
        return f"csv-{entry_name(settings)[:8]}"

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "types": str(self._types)}

    def _copy_name(self, file: DataFile) -> str:
        return entry_name("plain text", self._encoding, file.key)

    def _open_copy(self, file: DataFile) -> IO[bytes]:
        """The file as UTF-8, from the cache."""

        def pieces() -> Iterator[Any]:
            with file.unchanged(), file.stream() as stream:
                yield from plain_text(file.name, stream, self._encoding)

        return self._known.cache.open(self._copy_name(file), pieces, lambda path: open(path, "rb"))

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        """Each block's bytes and rows, the damaged rows, and as JSON the layout and the types that fit."""
        packed = not is_plain_text(file.read(0, 8), self._encoding)
        with self._open_copy(file) if packed or file.is_remote else open(file.path, "rb") as stream:
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if stream.read(1) else b""
        settings = self._skip_lines, self._max_size, self._format, self._fieldnames
        layout, start = csv_blocks.read_layout(file.name, data, *settings)
        fitting, lines = (
            dict.fromkeys(layout.header.names, csv_blocks.TYPES),
            csv_blocks.line_count(data[:start]),
        )
        spans = list(csv_blocks.block_bounds(file.name, data, start, layout, self._max_size))
        counts: list[int] = []
        damaged, problem = [], ""
        for start, stop in spans:
            cells, failures = csv_blocks.parse_block(file.name, block := data[start:stop], layout, lines)
            problem = problem or next((str(each.error) for each in failures.values()), "")
            damaged += [sum(counts) + number for number in failures]
            for name, kinds in fitting.items():
                fitting[name] = tuple(csv_blocks.fitting_types(cells[name], kinds, self._decimal))
            counts.append(cells.num_rows)
            lines += csv_blocks.line_count(block)
            report(stop / len(data))
        described = {"layout": layout, "types": fitting, "problem": problem}
        return {
            COUNTS: np.array(counts, np.int64),
            "spans": np.array(spans, np.int64).ravel(),
            "damaged": np.array(damaged, np.int64),
            "packed": np.array([packed]),
            "described": np.frombuffer(json.dumps(described).encode(), np.uint8),
        }

    def _check_sound(self) -> None:
        if len((table := self._table(self._catalog())).damaged) and self.on_error == "raise":
            raise ValueError(next(filter(None, table.problems)))

    def _join(self, catalog: Catalog) -> _Files:
        arrow, files = require("pyarrow", "parquet"), catalog.files
        described = [json.loads(catalog.of_file("described", n).tobytes()) for n in range(len(files))]
        fitting = {file.name: each["types"] for file, each in zip(files, described)}
        check_same_columns({name: list(own) for name, own in fitting.items()}, self._columns)
        types = {
            name: csv_blocks.common_type([own[name] for own in fitting.values()])
            for name in described[0]["types"]
            if all(name in own for own in fitting.values())
        }
        check_known(f"types= names a column of {label(self)}, which", self._types, types)
        types |= self._types
        schema = arrow.schema([(name, types[name]) for name in self._columns or types])
        sizes = np.diff(catalog["spans"])[::2] * len(schema) // len(types) + 8 * len(schema) * catalog.counts
        table = _Files(schema, sizes, catalog.length)
        table.layouts, table.types = [Layout(*each["layout"]) for each in described], types
        table.problems = [each["problem"] for each in described]
        table.damaged = catalog["damaged"] + catalog.file_starts[:-1].repeat(
            np.diff(catalog.file_bounds("damaged"))
        )
        return table

    def _rows(self, catalog: Catalog, chunk: int, schema: Any) -> Any:
        """These columns of a block."""
        arrow, number = require("pyarrow", "parquet"), catalog.chunk_files[chunk]
        file, (start, stop) = catalog.files[number], catalog["spans"][2 * chunk : 2 * chunk + 2].tolist()
        if catalog["packed"][number] or catalog.cache.has(self._copy_name(file)):
            with self._open_copy(file) as stream:
                stream.seek(start)
                block = stream.read(stop - start)
        else:
            block = file.read(start, stop)
        cells, _ = csv_blocks.parse_block(file.name, block, self._table(catalog).layouts[number])
        columns = []
        for field in schema:
            try:
                columns.append(csv_blocks.converted(cells[field.name], field.type, self._decimal))
            except arrow.ArrowException as error:
                raise ValueError(
                    f"The column {field.name!r} of {file.name} does not fit its type in types=: {error}. "
                    f"{_DECIMAL_FIX} Otherwise leave it as text, and convert it in a map()."
                ) from error
        return arrow.table(columns, schema=schema)

    def _chunk_key(self, catalog: Catalog, chunk: int) -> Any:
        return self._index_name(), int(catalog["spans"][2 * chunk])

    def _decode(self, catalog: Catalog, chunk: int) -> Iterator[Any]:
        yield self._rows(catalog, chunk, self._table(catalog).layout.schema)

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        fetch, catalog = super()._select(chunks, places), chunks.catalog
        if not len((table := self._table(catalog)).damaged):
            return fetch
        if not self._looks_up:
            self._check_sound()
        failed, files = np.isin(places, table.damaged), catalog.chunk_files[catalog.chunks_of(places)]
        fault = "The row's cells do not fit the header, or are no text. The file's first such row: "
        return lambda start, stop: [
            Failure(ValueError(fault + table.problems[file])) if fails else row
            for row, fails, file in zip(fetch(start, stop), failed[start:stop], files[start:stop])
        ]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        source = self
        if len(self._table(self._catalog()).damaged):
            (source := shallow_copy(self))._looks_up = True
        return TableSource.__getitems__(source, indices)

    def _gather(self, chunks: OpenChunks, places: Places) -> FetchBatch:
        self._check_sound()
        return super()._gather(chunks, places)

    def _blocks(
        self, names: list[str], places: Places | None, condition: Condition | None
    ) -> Iterator[Block]:
        self._check_sound()
        return super()._blocks(names, places, condition)

    def _field_names(self) -> Iterator[str]:
        return iter(self._table(self._catalog()).types)

    def _schema_of(self, catalog: Catalog, names: list[str]) -> Any:
        return require("pyarrow", "parquet").schema(
            [(name, self._table(catalog).types[name]) for name in names]
        )

    def _read_columns(self, catalog: Catalog, chunks: list[int], schema: Any) -> Any:
        return require("pyarrow", "parquet").concat_tables(
            [self._rows(catalog, each, schema) for each in chunks]
        )


def _arrow_type(column: str, kind: Any) -> Any:
    if isinstance(kind, (arrow := require("pyarrow", "parquet")).DataType):
        return kind
    try:
        return arrow.type_for_alias(_PYTHON_TYPES.get(kind, kind))
    except (TypeError, ValueError, AttributeError):
        raise ValueError(
            f"The type of {column!r} must be int, float, bool, str, a pyarrow type or its name, got {kind!r}."
        ) from None
