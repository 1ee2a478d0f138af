"""A CSV file as blocks of whole rows, which `pyarrow.csv` parses one at a time.

Cells are always parsed as text, and converted afterwards. A file is given as a buffer of UTF-8.
"""

from __future__ import annotations

import codecs
import csv
import functools
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from datapipes._errors.checks import require
from datapipes._formats.csv_table import repeated
from datapipes._formats.delimiters import find_delimiter, is_blank
from datapipes._store.errors import too_long
from datapipes._store.local_file import ENCODING_FIX

# A block ends with the first row that reaches past so many bytes. `shuffle(chunks=)` depends on it for ever.
BLOCK_BYTES = 1 << 24
_START_LINES, _START_BYTES = 50, 1 << 20  # which decide the delimiter, and hold the header
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_AFTER_SPACE = r'^ +"([^"]*)"$'  # a quoted cell, whose quotes pyarrow takes for text
_LINE_END = re.compile(rb"\r\n?|\n|\Z")
# The values that a type holds without loss, narrowest first. 007 and +49 are names, as are longer integers.
_SPELLINGS = {
    "int64": r"0|-?[1-9]\d*",
    "double": r"-?(0|[1-9]\d{0,14})|-?((0|[1-9]\d*)(\.\d*)?|\.\d+)[eE][-+]?[0-2]?\d?\d"
    r"|-?((0|[1-9]\d*)\.\d*|\.\d+)|NaN|nan|-?(inf|Inf|Infinity)",
    "bool": "true|false|True|False|TRUE|FALSE",
}
TYPES = tuple(_SPELLINGS)


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    width: int  # with the unnamed columns that spreadsheets leave at the right
    end: int  # the offset of the first row
    spaced: bool = False  # a space follows each of its delimiters, and so is no part of any cell


class Parsed(NamedTuple):
    cells: Any  # a table of text. A row that has the wrong number of cells is all null
    ragged: list[tuple[int, int, str]]  # the number, the count of cells and the text of each such row


def line_at(data: Any, offset: int) -> int:
    return 1 + sum(1 for _ in re.compile(rb"\r\n?|\n").finditer(data, 0, offset))


def _decoded(name: str, data: Any, start: int, stop: int) -> str:
    try:
        return str(data[start:stop], "utf-8")
    except UnicodeDecodeError as error:
        line = line_at(data, start + error.start)
        raise ValueError(
            f"Line {line} of {name} is not text in the given encoding. {ENCODING_FIX}."
        ) from error


def read_header(
    name: str, data: Any, skip_lines: int, delimiter: str | None, quoted: bool, fieldnames: list[str] | None
) -> Header:
    """A file with no header and no rows has no names."""
    start = len(codecs.BOM_UTF8) * (data[:3] == codecs.BOM_UTF8)
    for line in islice(_LINE.finditer(data, start), skip_lines):
        start = line.end()
    spans = [line.span() for line in islice(_LINE.finditer(data, start, start + _START_BYTES), _START_LINES)]
    if spans and spans[-1][1] == start + _START_BYTES:  # that line may be cut short
        spans.pop()
        if not spans:
            raise too_long("The first line", name, _START_BYTES)
    lines = [_decoded(name, data, *span) for span in spans]
    if lines and (hint := re.fullmatch(r"sep=(.)[\r\n]+", lines[0])):  # Excel's
        delimiter, start = delimiter or hint[1], spans.pop(0)[1]
        del lines[0]
    options: dict[str, Any] = {} if quoted else {"quoting": csv.QUOTE_NONE}
    delimiter = delimiter or find_delimiter(name, line_at(data, start), lines, options)
    if fieldnames is not None:
        return Header(delimiter, fieldnames, len(fieldnames), start)
    reader = csv.reader(lines, delimiter=delimiter, **options)
    cells = next((row for row in reader if not is_blank(row)), [])
    names = [re.sub(_AFTER_SPACE, r"\1", cell).strip() if quoted else cell.strip() for cell in cells]
    while names[-1:] == [""]:
        names.pop()
    if twice := repeated(names):
        line = line_at(data, spans[reader.line_num - 1][0])
        raise ValueError(
            f"The header at line {line} of {name} repeats the column name {twice[0]!r}. If it is a title, "
            f"pass skip_lines={line}; otherwise also name the columns, with fieldnames=."
        )
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in cells[1 : len(names)])
    return Header(delimiter, names, len(cells), spans[reader.line_num - 1][1] if spans else start, spaced)


def block_bounds(
    name: str, data: Any, header: Header, quoted: bool, max_size: int
) -> Iterator[tuple[int, int]]:
    """The start and end of each block. Raises for a quote that would swallow rows, which pyarrow allows."""

    def line_end(offset: int) -> int:
        return _LINE_END.search(data, min(offset, len(data))).end()  # type: ignore[union-attr]

    def block(start: int, stop: int) -> tuple[int, int]:
        if stop - start > BLOCK_BYTES + max_size:
            raise too_long(f"A row after line {line_at(data, start)}", name, max_size)
        return start, stop

    edge = b"[^%b\r\n]" % re.escape(header.delimiter.encode())
    start, stop = header.end, line_end(header.end + BLOCK_BYTES)
    cells = re.compile(rb'"(?<!%b")[^"]*(?:""[^"]*)*("(?!%b))?' % (edge, edge))
    for cell in cells.finditer(data, start) if quoted else ():
        if not cell.lastindex:
            raise ValueError(
                f"A quote at line {line_at(data, cell.start())} of {name} is not closed at the end of a "
                "cell. If the file is whole and its quotes are ordinary text, pass quoting=csv.QUOTE_NONE."
            )
        while cell.end() > stop:
            if cell.start() < stop:
                stop = line_end(cell.end())
            else:
                yield block(start, stop)
                start, stop = stop, line_end(stop + BLOCK_BYTES)
    while start < len(data):
        yield block(start, stop)
        start, stop = stop, line_end(stop + BLOCK_BYTES)


def parse_block(name: str, block: bytes, header: Header, quoted: bool) -> Parsed:
    """Blank rows are left out."""
    arrow, reader = require("pyarrow", "parquet"), require("pyarrow.csv", "parquet")
    compute, odd = require("pyarrow.compute", "parquet"), {}

    def note(row: Any) -> str:
        odd[row.number - 1] = row.actual_columns, row.text
        return "skip"

    numbers = list(map(str, range(header.width)))
    table = reader.read_csv(
        arrow.py_buffer(block if block.endswith((b"\n", b"\r")) else block + b"\n"),
        reader.ReadOptions(use_threads=False, block_size=len(block) + 2, column_names=numbers),
        reader.ParseOptions(
            delimiter=header.delimiter,
            quote_char=quoted and '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=note,
        ),
        reader.ConvertOptions(column_types=dict.fromkeys(numbers, arrow.string())),
    )

    def blank(column: Any) -> Any:
        return compute.or_(compute.equal(column, ""), compute.utf8_is_space(column)).to_numpy()

    sound = np.delete(np.arange(table.num_rows + len(odd)), list(odd))
    rows = np.full(table.num_rows + len(odd), -1)
    rows[sound] = np.arange(table.num_rows)
    kept = np.ones(len(rows), bool)
    if blank(table.column(0)).any():
        kept[sound] = ~functools.reduce(np.logical_and, map(blank, table.columns))
    for number, (_, text) in odd.items():
        kept[number] = bool(text.replace(header.delimiter, "").strip())
    if not all(blank(column).all() for column in table.columns[len(header.names) :]):
        raise ValueError(
            f"{name} has values in a column that its header, {header.names}, does not name. If that line is "
            "a title, pass skip_lines=; otherwise also name the columns, with fieldnames=."
        )
    table = table.select(numbers[: len(header.names)]).rename_columns(header.names)
    if header.spaced:
        cells = [
            compute.replace_substring_regex(each, _AFTER_SPACE, r"\1") if quoted else each for each in table
        ]
        table = arrow.table([compute.utf8_ltrim(each, " ") for each in cells], header.names)
    if odd or not kept.all():
        table = table.take(arrow.array(rows[kept], mask=rows[kept] < 0))
    turns = kept.cumsum() - 1
    return Parsed(table, [(int(turns[number]), *row) for number, row in odd.items() if kept[number]])


def scan_block(
    name: str, data: Any, span: tuple[int, int], header: Header, quoted: bool
) -> tuple[Parsed, str]:
    """As `parse_block`, with the line in every error. The text describes the first ragged row, if any."""
    if not (block := data[slice(*span)]).isascii():
        _decoded(name, data, *span)
    parsed = parse_block(name, block, header, quoted)
    for _, count, text in parsed.ragged[:1]:
        found = re.search(rb"(?<![^\r\n])%b(?![^\r\n])" % re.escape(text.encode()), block)
        line = line_at(data, span[0] + (found.start() if found else 0))
        title = f"If the lines above it are a title, pass skip_lines={line - 1}. " * (count > header.width)
        return parsed, (
            f"Line {line} of {name} has {count} cells, and its header has {header.width}. {title}If "
            f"{header.delimiter!r} is not the separator, pass delimiter=; to lose such rows, on_error='skip'."
        )
    return parsed, ""


def fitting_types(column: Any, candidates: Sequence[str]) -> list[str]:
    """Those of some `TYPES` that hold all the values of a column of text. An empty cell fits any."""
    arrow, compute = require("pyarrow", "parquet"), require("pyarrow.compute", "parquet")

    def fits(kind: str) -> bool:
        for part in column[:16], column:
            if compute.all(compute.match_substring_regex(part, f"^({_SPELLINGS[kind]})?$")).as_py() is False:
                return False
        try:
            return kind != "int64" or converted(column, arrow.int64()) is not None
        except arrow.ArrowInvalid:  # too large
            return False

    return list(filter(fits, candidates))


def converted(column: Any, kind: Any) -> Any:
    """A column of text as an Arrow type. Where that is no text, an empty cell is null."""
    arrow, compute = require("pyarrow", "parquet"), require("pyarrow.compute", "parquet")
    if (
        kind not in (arrow.string(), arrow.large_string())
        and compute.any(empty := compute.equal(column, "")).as_py()
    ):
        column = compute.if_else(empty, None, column)
    return column.cast(kind)
