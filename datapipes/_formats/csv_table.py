"""The rules by which lines of CSV or TSV become a header and rows, for `CsvSource` and the stages alike."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from datapipes._errors.errors import Failure, add_note
from datapipes._formats.delimiters import find_delimiter, is_blank
from datapipes._store.errors import too_long

# The lines that decide the delimiter, and among which a title may end.
_SAMPLE, SAMPLE_SIZE = 50, 2**20
_EXCEL_HINT = re.compile(r"sep=(.)[\r\n]+")


class Header(NamedTuple):
    names: list[Any]
    width: int  # with the unnamed columns that spreadsheets leave at the right
    origin: str  # as messages name it


class Table:
    """The rows of one file, each with `line`, the number of its first line.

    `lines` are those after the first `skip_lines`, with their ends, and with a `Failure` for each bad one.
    With `verbatim`, the delimiter is not looked for: it is that of `options`, or a comma.
    """

    ragged_fix = "To allow rows of any length, pass ragged=True."

    def __init__(
        self,
        name: str,
        lines: Iterator[Any],
        skip_lines: int,
        max_size: int,
        skip_empty: bool,
        options: dict[str, Any],
        verbatim: bool = False,
    ) -> None:
        self.name, self.line = name, skip_lines
        self._skip_lines, self._max_size, self._skip_empty = skip_lines, max_size, skip_empty
        self.options = dict(options)  # of `csv.reader`
        self.lines_read = skip_lines  # lines given to the csv module
        self._size = 0  # of the current row
        self._failure: Failure | None = None  # of a line in the current row
        sample = [] if verbatim else self._sample(lines)
        if sample and isinstance(sample[0], str) and (hint := _EXCEL_HINT.fullmatch(sample[0])):
            self.options.setdefault("delimiter", hint[1])
            self.lines_read += 1
            del sample[0]
        if not (verbatim or {"delimiter", "dialect"} & self.options.keys()):
            good = [_remains(line) for line in sample]
            _allow_fields_of(sum(map(len, good)))
            self.options["delimiter"] = find_delimiter(self.name, self.lines_read + 1, good, self.options)
        self._reader = csv.reader(self._counted(chain(sample, lines)), **self.options)

    @staticmethod
    def _sample(lines: Iterator[Any]) -> list[Any]:
        sample, size = [], 0
        for line in lines:
            sample.append(line)
            size += len(text := _remains(line))
            if not text or len(sample) == _SAMPLE or size > SAMPLE_SIZE:
                break
        return sample

    def _counted(self, lines: Iterable[Any]) -> Iterator[str]:
        max_size = self._max_size
        allowed = min(max_size, csv.field_size_limit())
        for line in lines:
            self.lines_read += 1
            if type(line) is Failure:
                self._failure = self._failure or line
                if not (text := _remains(line)):
                    raise line.error
                line = text
            self._size += len(line)
            if self._size > allowed:
                if self._size > max_size + 1:  # the last line break does not count
                    error = too_long(f"The row at line {self.line}", self.name, max_size)
                    raise ValueError(f"{error} If not, look there for a quote that is never closed.")
                _allow_fields_of(self._size)
            yield line

    def __iter__(self) -> Iterator[Any]:
        reader, skip_empty = self._reader, self._skip_empty
        while True:
            self.line, self._size, self._failure = self.lines_read + 1, 0, None
            try:
                row = next(reader, None)
            except csv.Error as error:
                failure = self._failure or Failure(self._malformed(error))
                if self.lines_read > self.line:  # the next row's start is unknown, so none can be trusted
                    add_note(failure.error, f"From line {self.line}, the rest of the file cannot be read.")
                    raise failure.error from None
                yield failure
                continue
            if self.lines_read > self.line and row and may_swallow_rows(self.options):
                self._check_spanning(row)
            if self._failure is not None:
                yield self._failure
            elif row is None:
                return
            elif (row and type(row[0]) is str and row[0].strip()) or not (skip_empty and is_blank(row)):
                yield row

    def _check_spanning(self, row: list[Any]) -> None:
        """Refuse a row of which each line would be a whole row too. A doubled quote shows real quoting."""
        text = "\t".join(map(str, row))
        widths = {line.count("\t") + 1 for line in text.split("\n")}
        if widths == {len(row)} != {1} and "\n" in text and '"' not in text:
            raise ValueError(
                f"A quoted cell from line {self.line} of {self.name} holds what look like whole rows. Pass "
                "quoting=csv.QUOTE_NONE if its quotes are ordinary text, and otherwise csv.QUOTE_MINIMAL."
            )

    def _malformed(self, error: csv.Error) -> csv.Error:
        return csv.Error(
            f"The row at line {self.line} of {self.name} is malformed: {error}. If the file is whole "
            "and its quotes are ordinary text, pass quoting=csv.QUOTE_NONE; "
            "if it writes them as \\\", escapechar='\\\\'."
        )

    def ragged(self, row: list[Any], width: int, since: str) -> Failure:
        """The failure of a row with another number of cells than `width`."""
        early = len(row) > width and self.line <= self._skip_lines + _SAMPLE
        title = f"If the lines above it are a title, pass skip_lines={self.line - 1}. " * early
        return Failure(
            ValueError(
                f"Line {self.line} of {self.name} has {len(row)} cells, but {since} has {width}. {title}"
                f"If {self._reader.dialect.delimiter!r} is not the separator, pass delimiter=. "
                + self.ragged_fix
            )
        )


def may_swallow_rows(options: dict[str, Any]) -> bool:
    """Many TSV files have no quoting, and two stray quotes would then make one row of several."""
    return options.get("delimiter") == "\t" and bool(options.get("strict")) and "quoting" not in options


def _remains(line: str | Failure) -> str:
    """A line, or what is left of a bad one. Its quotes tell where the row ends, so only that row is lost."""
    if isinstance(line, str):
        return line
    error = line.error
    return error.object.decode(errors="replace") + "\n" if isinstance(error, UnicodeDecodeError) else ""


def _allow_fields_of(size: int) -> None:
    # The csv module has one limit for the whole process, so it is raised only when a file needs it.
    if size > csv.field_size_limit():
        csv.field_size_limit(min(2 * size, 2**31 - 1))


def as_lists(table: Table, ragged: bool, as_tuple: bool) -> Iterator[Any]:
    """The rows, with a `Failure` in place of each bad one."""
    width, since, title = 0, "", 0
    for row in table:
        if type(row) is not Failure:
            if not width:
                width, since = len(row), f"line {table.line}"
                title = table.line if width > 2 and is_blank(row[1:]) and not is_blank(row) else 0
            elif title:
                if not ragged and all(isinstance(cell, str) and cell.strip()[:1].isalpha() for cell in row):
                    raise ValueError(
                        f"Line {title} of {table.name} has only its first cell filled, and the next looks "
                        f"like a header. For a title pass skip_lines={title}, and for data ragged=True."
                    )
                title = 0
            if len(row) != width and row and not ragged:
                row = table.ragged(row, width, since)
            elif as_tuple:
                row = tuple(row)
        yield row


def as_dicts(
    table: Table, header: Header, ragged: bool = False, restkey: Any = None, restval: Any = None
) -> Iterator[Any]:
    """The rows after the header by its names, with a `Failure` in place of each bad one."""
    (names, width, since), named = header, len(header.names)
    for row in table:
        if type(row) is Failure:
            yield row
        elif len(row) == width and (named == width or is_blank(row[named:])):
            yield dict(zip(names, row))
        elif ragged or not row:
            yield _ragged_dict(names, row, restkey, restval)
        elif len(row) == width:
            yield Failure(
                ValueError(
                    f"Line {table.line} of {table.name} has a value in a column that {since} does not "
                    f"name. If the lines above it are a title, pass skip_lines={table.line - 1}; "
                    "otherwise name the columns with fieldnames= and skip_lines=."
                )
            )
        else:
            yield table.ragged(row, width, since)


def as_verbatim_dicts(table: Table, names: list[Any] | None, restkey: Any, restval: Any) -> Iterator[Any]:
    """The rows as `csv.DictReader` gives them, with a `Failure` in place of each bad one."""
    rows = iter(table)
    header = next(rows, []) if names is None else names
    if isinstance(header, Failure):
        raise header.error
    for row in filter(None, rows):
        yield row if type(row) is Failure else _ragged_dict(header, row, restkey, restval)


def _ragged_dict(names: list[Any], row: list[Any], restkey: Any, restval: Any) -> dict[Any, Any]:
    record = dict(zip(names, row + [restval] * (len(names) - len(row))))
    return {**record, restkey: row[len(names) :]} if len(row) > len(names) else record


def repeated(names: Sequence[Any]) -> list[Any]:
    return [name for name, count in Counter(names).items() if count > 1]


def checked_fieldnames(fieldnames: Any) -> list[Any] | None:
    names = None if fieldnames is None else list(fieldnames)
    if isinstance(fieldnames, str) or repeated(names or ()):
        raise ValueError(f"fieldnames must be a list of different names, got {fieldnames!r}.")
    return names


def read_header(table: Table, fieldnames: list[Any] | None) -> Header | None:
    """`fieldnames`, or else the first row that is not blank. None if there is no such row."""
    if fieldnames is not None:
        return Header(fieldnames, len(fieldnames), "fieldnames=")
    header = next((row for row in table if type(row) is Failure or not is_blank(row)), None)
    if header is None:
        return None
    if type(header) is Failure:  # skipping it would make the next row the header
        raise header.error
    names = list(header)
    while names and is_blank(names[-1:]):
        names.pop()
    if twice := repeated(names):
        raise ValueError(
            f"The header at line {table.line} of {table.name} repeats the column name {twice[0]!r}. "
            f"Name the columns with fieldnames=[...] and skip_lines={table.line}."
        )
    spaced = len(names) > 1 and all(isinstance(name, str) and name.startswith(" ") for name in names[1:])
    if spaced and "skipinitialspace" not in table.options:
        raise ValueError(
            f"In the header at line {table.line} of {table.name}, a space follows each separator. Pass "
            "skipinitialspace=True to remove such spaces from names and values, or False to keep them."
        )
    return Header(names, len(header), f"the header at line {table.line}")
