"""A CSV file as blocks of whole rows, each of which can be parsed alone, and the types of its columns.

`pyarrow.csv` parses a block whose rows are all sound. Any other is left to the rules in `csv_table`, which
also read the header. Cells are parsed as text, and converted afterwards. A file is a buffer of UTF-8.
"""

from __future__ import annotations

import codecs
import csv
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from datapipes._errors.checks import require
from datapipes._errors.errors import Failure
from datapipes._formats.csv_table import SAMPLE_SIZE, Header, Table, as_dicts, may_swallow_rows, read_header
from datapipes._store.errors import too_long
from datapipes._store.local_file import ENCODING_FIX

# A block ends with the first row that reaches past so many bytes. `shuffle(chunks=)` depends on it for ever.
BLOCK_BYTES = 1 << 24
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# The values that a type holds without loss, narrowest first. 007 and +49 are names, as are longer integers.
_SPELLINGS = {
    "int64": r"0|-?[1-9]\d*",
    "double": r"-?(0|[1-9]\d{0,14})|-?((0|[1-9]\d*)(\.\d*)?|\.\d+)[eE][-+]?[0-2]?\d?\d"
    r"|-?((0|[1-9]\d*)\.\d*|\.\d+)|NaN|nan|-?(inf|Inf|Infinity)",
    "bool": "true|false|True|False|TRUE|FALSE",
}
TYPES = tuple(_SPELLINGS)


class Layout(NamedTuple):
    """How a file's rows are written. It is stored as JSON."""

    header: Header
    options: dict[str, Any]  # of `csv.reader`


class _Rows(Table):
    ragged_fix = "To lose such rows, pass on_error='skip'."


def line_count(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def _after_lines(data: Any, start: int, count: int) -> int:
    return max((line.end() for line in islice(_LINE.finditer(data, start), count)), default=start)


def _lines(name: str, data: bytes, before: int) -> Iterator[str | Failure]:
    for number, line in enumerate(_LINE.finditer(data), before + 1):
        try:
            yield line[0].decode()
        except UnicodeDecodeError as error:
            error.reason = f"Line {number} of {name} is not text in the given encoding. {ENCODING_FIX}."
            yield Failure(error)


def read_layout(
    name: str, data: Any, skip_lines: int, max_size: int, options: dict[str, Any], names: list[str] | None
) -> tuple[Layout, int]:
    """Also gives the offset of the first row."""
    start = _after_lines(data, len(codecs.BOM_UTF8) * (data[:3] == codecs.BOM_UTF8), skip_lines)
    lines = _lines(name, data[start : start + 2 * SAMPLE_SIZE], skip_lines)
    table = _Rows(name, lines, skip_lines, min(max_size, SAMPLE_SIZE), True, options)
    if (header := read_header(table, names)) is None or not header.names:
        raise ValueError(f"{name} has no header. Remove it, or check skip_lines={skip_lines}.")
    return Layout(header, table.options), _after_lines(data, start, table.lines_read - skip_lines)


def block_bounds(
    name: str, data: Any, start: int, layout: Layout, max_size: int
) -> Iterator[tuple[int, int]]:
    """The start and end of each block. Raises for a quote that would swallow rows, which pyarrow allows."""

    def line_end(offset: int) -> int:
        return _after_lines(data, min(offset, len(data)), 1)

    def block(start: int, stop: int) -> tuple[int, int]:
        if stop - start > BLOCK_BYTES + max_size:
            raise too_long(f"A row after line {line_count(data[:start]) + 1}", name, max_size)
        return start, stop

    inner = b"[^%b\r\n]" % re.escape(layout.options["delimiter"].encode())
    # The pattern is searched for far more quickly if it begins with the quote.
    opening = rb'(?<!%b) *"' if layout.options.get("skipinitialspace") else rb'"(?<!%b")'
    quoted_cell = re.compile((opening + rb'[^"]*(?:""[^"]*)*("(?!%b))?') % (inner, inner))
    stop = line_end(start + BLOCK_BYTES)
    for cell in quoted_cell.finditer(data, start) if layout.options.get("quoting") != csv.QUOTE_NONE else ():
        if not cell.lastindex:
            raise ValueError(
                f"A quote at line {line_count(data[: cell.start()]) + 1} of {name} is not closed at the end "
                "of a cell. If the file is whole and its quotes are ordinary text, pass "
                "quoting=csv.QUOTE_NONE."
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


def parse_block(name: str, block: bytes, layout: Layout, before: int = 0) -> tuple[Any, dict[int, Failure]]:
    """A table of text, and by number its damaged rows, which are all null. Blank rows are left out.

    `before` is the number of lines above the block, for messages.
    """
    arrow, header = require("pyarrow", "parquet"), Header(*layout.header)
    with suppress(arrow.ArrowInvalid):
        if (table := _parse_sound(block, header, layout.options)) is not None:
            return table, {}
    rows = _Rows(name, _lines(name, block, before), before, len(block), True, layout.options, verbatim=True)
    records = list(as_dicts(rows, header))
    damaged = {number: record for number, record in enumerate(records) if type(record) is Failure}
    records = [{} if type(record) is Failure else record for record in records]
    return arrow.Table.from_pylist(records, arrow.schema(dict.fromkeys(header.names, "string"))), damaged


def _parse_sound(block: bytes, header: Header, options: dict[str, Any]) -> Any:
    """Gives None or raises where pyarrow cannot give what `csv_table` does."""
    if options.get("skipinitialspace") or block.startswith(codecs.BOM_UTF8):
        return None
    arrow, reader = require("pyarrow", "parquet"), require("pyarrow.csv", "parquet")
    compute, numbers = require("pyarrow.compute", "parquet"), list(map(str, range(header.width)))
    quote = options.get("quoting") != csv.QUOTE_NONE and '"'
    table = reader.read_csv(
        arrow.py_buffer(block if block.endswith((b"\n", b"\r")) else block + b"\n"),
        reader.ReadOptions(use_threads=False, block_size=len(block) + 2, column_names=numbers),
        reader.ParseOptions(delimiter=options["delimiter"], quote_char=quote, newlines_in_values=True),
        reader.ConvertOptions(column_types=dict.fromkeys(numbers, arrow.string())),
    )

    def blank(column: Any) -> Any:
        return compute.or_(compute.equal(column, ""), compute.utf8_is_space(column)).to_numpy()

    if may_swallow_rows(options) and b'"' in block and table.num_rows < line_count(block.rstrip(b"\r\n")) + 1:
        return None
    if not all(blank(column).all() for column in table.columns[len(header.names) :]):
        return None
    table = arrow.table(table.columns[: len(header.names)], header.names)
    if blank(table.column(0)).any():
        return table.filter(~functools.reduce(operator.and_, map(blank, table.columns)))
    return table


def fitting_types(column: Any, candidates: Sequence[str], decimal: str) -> list[str]:
    """Those of some `TYPES` that hold all the values of a column of text. An empty cell fits any."""
    arrow, compute = require("pyarrow", "parquet"), require("pyarrow.compute", "parquet")

    def fits(kind: str) -> bool:
        spelling = _SPELLINGS[kind].replace(r"\.", re.escape(decimal))
        for part in column[:16], column:
            if compute.all(compute.match_substring_regex(part, f"^({spelling})?$")).as_py() is False:
                return False
        try:
            return kind != "int64" or converted(column, arrow.int64(), decimal) is not None
        except arrow.ArrowInvalid:  # too large
            return False

    return list(filter(fits, candidates))


def common_type(fitting: list[list[str]]) -> Any:
    """The narrowest type that fits a column in all files. One with no value fits all, and is text."""
    kinds = [kind for kind in TYPES if all(kind in own for own in fitting)]
    return require("pyarrow", "parquet").type_for_alias(kinds[0] if 0 < len(kinds) < len(TYPES) else "string")


def converted(column: Any, kind: Any, decimal: str) -> Any:
    """A column of text as an Arrow type. Where that is no text, an empty cell is null."""
    arrow, compute = require("pyarrow", "parquet"), require("pyarrow.compute", "parquet")
    is_text = kind in (arrow.string(), arrow.large_string())
    if not is_text and compute.any(empty := compute.equal(column, "")).as_py():
        column = compute.if_else(empty, None, column)
    if decimal != "." and (arrow.types.is_floating(kind) or arrow.types.is_decimal(kind)):
        if len(pointed := column.filter(compute.match_substring(column, "."))):  # it may mark thousands
            raise arrow.ArrowInvalid(f"{pointed[0].as_py()!r} is no number with decimal={decimal!r}")
        column = compute.replace_substring(column, decimal, ".")
    return column.cast(kind)
