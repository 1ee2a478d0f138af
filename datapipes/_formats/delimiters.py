"""Tells comma, semicolon and tab separation apart from a file's first lines.

`csv.Sniffer` will not do: it guesses where the lines allow two readings, and fails on a single column.
"""

from __future__ import annotations

import csv
from collections import Counter
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

_CANDIDATES = ",\t;"  # the first is the default


def is_blank(row: list[Any]) -> bool:
    """Whether a row has no cell with anything in it."""
    return all(isinstance(cell, str) and not cell.strip() for cell in row)


class _Fit(NamedTuple):
    """How well a delimiter explains some lines. The greater is the better."""

    rows: int  # that it cuts into the most common number of cells
    tidy: int  # minus the quotes that it leaves inside cells
    every: bool  # those are all the rows


def _fit(lines: list[str], options: dict[str, Any]) -> _Fit:
    rows: list[list[Any]] = []
    reader = csv.reader(lines, **options)
    for _ in lines:
        with suppress(csv.Error, ValueError):
            rows.append(next(reader, []))
    rows = [row for row in rows if not is_blank(row)]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    count = max(widths.values(), default=0)
    # A few cuts below a first row with none are punctuation in a single column, not a table under a title.
    if not count or (len(rows[0]) == 1 and 2 * count < len(rows)):
        return _Fit(0, 0, False)
    quote = reader.dialect.quotechar or '"'
    return _Fit(count, -sum(str(cell).count(quote) for row in rows for cell in row), count == len(rows))


def find_delimiter(name: Any, first_line: int, lines: list[str], options: dict[str, Any]) -> str:
    """The delimiter that makes a table of `lines`. Raises if two do so equally well."""
    named_tab = any(suffix in (".tsv", ".tab") for suffix in PurePath(str(name).lower()).suffixes)
    fits = {mark: _fit(lines, {**options, "delimiter": mark}) for mark in _CANDIDATES}
    best = max(_CANDIDATES, key=fits.__getitem__)
    if named_tab and (fits["\t"].every or not fits[best].every):
        return "\t"
    equals = [mark for mark in _CANDIDATES if fits[mark] == fits[best]]
    if len(equals) > 1 and fits[best].every:
        raise ValueError(
            f"From line {first_line}, {name} makes a table with {' and with '.join(map(repr, equals))}. "
            "Say which one separates its columns, with delimiter=."
        )
    return best
