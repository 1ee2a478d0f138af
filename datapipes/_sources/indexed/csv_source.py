"""CSV and TSV files, read by index. A chunk is a block of rows."""

from __future__ import annotations

import csv
import json
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from datapipes._core.base import label
from datapipes._core.index import Fetch
from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least, require
from datapipes._errors.errors import Failure
from datapipes._formats import csv_blocks
from datapipes._formats.csv_blocks import Header
from datapipes._formats.csv_table import repeated
from datapipes._formats.index_file import Arrays
from datapipes._formats.limits import MAX_SIZE
from datapipes._formats.parquet import check_columns
from datapipes._formats.plain_text import encoding_name, is_plain_text, plain_text
from datapipes._formats.schemas import check_same_names, chosen_columns
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import COUNTS, Catalog
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.table_source import Table, TableSource, by_chunk
from datapipes._sources.selection.conditions import Condition
from datapipes._sources.selection.fields import no_column
from datapipes._sources.selection.selectable import Block
from datapipes._store.chunk_cache import entry_name
from datapipes._store.data_file import DataFile
from datapipes._store.progress import Report

_PYTHON_TYPES = {int: "int64", float: "double", bool: "bool", str: "string"}


class _Files(Table):
    """Also each file's header, the type of every column that all have, and the places of ragged rows."""

    headers: list[Header]
    types: dict[str, Any]
    ragged: Places


class CsvSource(TableSource):
    r"""The rows of CSV or TSV files as dicts, read by index. Files may be compressed.

    A column has one type in all files: integers, floats or booleans if that loses nothing of any value, and
    otherwise text. So `007` stays text. In a column that is not text, an empty cell is None. Blank rows are
    no items. A row with the wrong number of cells is an error, and `on_error="skip"` loses that row alone.

    Args:
        types: for some columns their type, as `int`, `float`, `bool`, `str`, a pyarrow type or its name.
        columns: those to give. `column`, `where` and `split_by` may name the others too.
        delimiter: by default a comma, a semicolon or a tab, found as `parse_csv` finds it.
        quoting: `csv.QUOTE_NONE` if quotes are ordinary text.
        fieldnames: the names of the columns of files that have no header.
        skip_lines: the lines to leave out at the start of each file, such as a title.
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
    extensions = (".csv", ".tsv", ".tab")

    def __init__(
        self,
        paths: Any,
        types: Mapping[str, Any] | None = None,
        *,
        columns: Sequence[str] | None = None,
        split: str | None = None,
        delimiter: str | None = None,
        quoting: int = csv.QUOTE_MINIMAL,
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
        self._fieldnames = None if fieldnames is None else list(fieldnames)
        if isinstance(fieldnames, str) or self._fieldnames == [] or repeated(self._fieldnames or ()):
            raise ValueError(f"fieldnames must be a list that names each column once, got {fieldnames!r}.")
        self._delimiter, self._quoted = delimiter, quoting != csv.QUOTE_NONE
        self._skip_lines = at_least(0, "skip_lines", skip_lines)
        self._encoding = encoding_name(encoding)
        self._max_size = at_least(1, "max_size", max_size)

    def _index_name(self) -> str:
        settings = self._delimiter, self._quoted, self._fieldnames, self._skip_lines, self._encoding
        return f"csv-{entry_name(settings)[:8]}"

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "types": str(self._types)}

    def _open_plain(self, file: DataFile, packed: bool) -> IO[bytes]:
        """The file as local UTF-8: itself, or else a copy in the cache."""

        def pieces() -> Iterator[Any]:
            with file.unchanged(), file.stream() as stream:
                yield from plain_text(file.name, stream, self._encoding)

        if not packed and not file.is_remote:
            return open(file.path, "rb")
        name = entry_name("plain text", self._encoding, file.key)
        return self._known.cache.open(name, pieces, lambda path: open(path, "rb"))

    def _scan(self, file: DataFile, report: Report) -> Arrays:
        """Each block's bytes and rows, the ragged rows, and as JSON the header and the types that fit."""
        packed = not is_plain_text(file.read(0, 8), self._encoding)
        with self._open_plain(file, packed) as stream:
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if stream.read(1) else b""
        options = self._skip_lines, self._delimiter, self._quoted, self._fieldnames
        header = csv_blocks.read_header(file.name, data, *options)
        if not header.names:
            raise ValueError(f"{file.name} has no header. Remove it, or check skip_lines={self._skip_lines}.")
        fitting, problem = dict.fromkeys(header.names, csv_blocks.TYPES), ""
        counts: list[int] = []
        spans, ragged = [], []
        for span in csv_blocks.block_bounds(file.name, data, header, self._quoted, self._max_size):
            parsed, its_problem = csv_blocks.scan_block(file.name, data, span, header, self._quoted)
            problem = self._skippable(problem or its_problem)
            ragged += [sum(counts) + row[0] for row in parsed.ragged]
            for name, kinds in fitting.items():
                fitting[name] = tuple(csv_blocks.fitting_types(parsed.cells[name], kinds))
            counts.append(parsed.cells.num_rows)
            spans.append(span)
            report(span[1] / len(data))
        described = {"header": header, "types": fitting, "problem": problem}
        return {
            COUNTS: np.array(counts, np.int64),
            "spans": np.array(spans, np.int64).ravel(),
            "ragged": np.array(ragged, np.int64),
            "packed": np.array([packed]),
            "described": np.frombuffer(json.dumps(described).encode(), np.uint8),
        }

    def _skippable(self, problem: str) -> str:
        if problem and self.on_error == "raise":
            raise ValueError(problem)
        return problem

    def _join(self, catalog: Catalog) -> _Files:
        arrow, files = require("pyarrow", "parquet"), catalog.files
        described = [json.loads(catalog.of_file("described", n).tobytes()) for n in range(len(files))]
        headers = [Header(*each["header"]) for each in described]
        for file, header, each in zip(files, headers, described):
            self._skippable(each["problem"])
            check_columns(file.name, header.names, self._columns, as_dicts=True)
            if self._columns is None:
                check_same_names(file.name, header.names, files[0].name, headers[0].names)
        types = {}
        for name in headers[0].names:
            if all(name in each["types"] for each in described):
                kinds = [
                    kind for kind in csv_blocks.TYPES if all(kind in d["types"][name] for d in described)
                ]
                # Only a column with no value fits all.
                types[name] = arrow.type_for_alias(
                    kinds[0] if 0 < len(kinds) < len(csv_blocks.TYPES) else "string"
                )
        if unknown := [name for name in self._types if name not in types]:
            raise no_column(f"types= names a column of {label(self)}, which", unknown[0], types)
        types |= self._types
        schema = arrow.schema([(name, types[name]) for name in self._columns or types])
        sizes = np.diff(catalog["spans"])[::2] * len(schema) // len(types) + 8 * len(schema) * catalog.counts
        table = _Files(schema, sizes, catalog.length)
        table.headers, table.types = headers, types
        table.ragged = catalog["ragged"] + np.repeat(
            catalog.file_starts[:-1], np.diff(catalog.file_bounds("ragged"))
        )
        return table

    def _rows(self, catalog: Catalog, chunk: int, names: list[str]) -> Any:
        """These columns of a block."""
        arrow, table, number = require("pyarrow", "parquet"), self._table(catalog), catalog.chunk_files[chunk]
        file, (start, stop) = catalog.files[number], catalog["spans"][2 * chunk : 2 * chunk + 2].tolist()
        if catalog["packed"][number]:
            with self._open_plain(file, packed=True) as stream:
                stream.seek(start)
                block = stream.read(stop - start)
        else:
            block = file.read(start, stop)
        cells, columns = (
            csv_blocks.parse_block(file.name, block, table.headers[number], self._quoted).cells,
            {},
        )
        for name in names:
            try:
                columns[name] = csv_blocks.converted(cells[name], table.types[name])
            except arrow.ArrowException as error:
                raise ValueError(
                    f"The column {name!r} of {file.name} does not fit its type in types=: {error}. Leave it "
                    "as text, and convert it in a map()."
                ) from error
        return arrow.table(columns)

    def _decoded(self, catalog: Catalog, chunk: int) -> tuple[Any, Callable[[], Iterator[Any]]]:
        key = self._index_name(), int(catalog["spans"][2 * chunk])
        return key, lambda: iter([self._rows(catalog, chunk, self._table(catalog).layout.names)])

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        fetch, catalog = super()._select(chunks, places), chunks.catalog
        if not len(ragged := self._table(catalog).ragged):
            return fetch
        failed, error = (
            np.isin(places, ragged).tolist(),
            "The row has another number of cells than the header.",
        )
        return lambda start, stop: [
            Failure(ValueError(error)) if fails else row
            for row, fails in zip(fetch(start, stop), failed[start:stop])
        ]

    def _field_names(self) -> Iterator[str]:
        return iter(self._table(self._catalog()).types)

    def _blocks(
        self, names: list[str], places: Places | None, condition: Condition | None
    ) -> Iterator[Block]:
        catalog = self._catalog()
        types = self._table(catalog).types
        if unknown := [name for name in names if name not in types]:
            raise no_column(label(self), unknown[0], types)
        yield 0, require("pyarrow", "parquet").schema([(name, types[name]) for name in names]).empty_table()
        for chunk, first, rows in by_chunk(catalog, places):
            with catalog.file_of(chunk).unchanged():
                table = self._rows(catalog, chunk, names)
            yield first, table if rows is None else table.take(rows)


def _arrow_type(column: str, kind: Any) -> Any:
    arrow = require("pyarrow", "parquet")
    try:
        return (
            kind if isinstance(kind, arrow.DataType) else arrow.type_for_alias(_PYTHON_TYPES.get(kind, kind))
        )
    except (TypeError, ValueError, AttributeError):
        raise ValueError(
            f"The type of {column!r} must be int, float, bool, str, a pyarrow type or its name, got {kind!r}."
        ) from None
