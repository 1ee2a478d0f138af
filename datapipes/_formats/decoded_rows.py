"""A decoded row group as the cache holds it, laid out for taking single rows.

The numeric columns without nulls are stored row by row, eight bytes a value, so that one copy takes all of
them. The other columns are an Arrow stream. Both are read through one memory map.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datapipes._errors.checks import require
from datapipes._errors.errors import Failure
from datapipes._formats.index_file import index_pieces, parse_index
from datapipes._formats.tables import Column, arrow_columns
from datapipes._random.permutation import Places
from datapipes._store.errors import unreadable

_STORED_AS = {"b": "b", "i": "i", "u": "i", "f": "f"}  # by NumPy's kind
_DTYPES = {"b": np.int64, "i": np.int64, "f": np.float64}
_OTHER = "o"

# Each column's name, and how it is stored.
Layout = tuple[tuple[str, str], ...]


def row_pieces(table: Any) -> Iterator[Any]:
    """The bytes of the file for a `pyarrow.Table`, in pieces."""
    arrow, columns = require("pyarrow", "parquet"), arrow_columns(table)
    numeric = {name: column.numbers for name, column in columns.items() if column.numbers is not None}
    layout = {name: _STORED_AS[numeric[name].dtype.kind] if name in numeric else _OTHER for name in columns}
    by_column = np.empty((len(numeric), table.num_rows), np.int64)
    for stored, (name, values) in zip(by_column, numeric.items()):
        stored.view(_DTYPES[layout[name]])[...] = values
    others, sink = table.select([name for name in columns if name not in numeric]), arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, others.schema) as writer:
        writer.write_table(others)
    arrays = {"numbers": by_column.T.ravel(), "others": np.frombuffer(sink.getvalue(), np.uint8)}
    return index_pieces({"rows": table.num_rows, "layout": list(layout.items())}, arrays)


class Taken(NamedTuple):
    """Some rows of a row group."""

    layout: Layout
    numbers: NDArray[np.int64]  # one row for each
    others: list[list[Any]]  # for each other column its values, with a `Failure` for one that has none


class DecodedRows:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            stored = parse_index(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), verify=False)
        if stored is None:
            raise unreadable(path, "this entry of the cache is damaged, so delete it")
        self._layout: Layout = tuple(map(tuple, stored.stamp["layout"]))
        width = sum(kind != _OTHER for _, kind in self._layout)
        self._numbers = stored.arrays["numbers"].reshape(stored.stamp["rows"], width)
        self._others: list[Column] = []
        if width < len(self._layout):
            arrow = require("pyarrow", "parquet")
            table = arrow.ipc.open_stream(arrow.py_buffer(stored.arrays["others"])).read_all()
            self._others = list(arrow_columns(table).values())

    def take(self, rows: Places) -> Taken:
        return Taken(
            self._layout, self._numbers.take(rows, 0), [_values(each, rows) for each in self._others]
        )


def _values(column: Column, rows: Places) -> list[Any]:
    try:
        return column.values(rows)
    except (ValueError, OverflowError) as error:  # such as text that is no UTF-8, or a date after 9999
        return [Failure(error)] if len(rows) == 1 else [_values(column, row)[0] for row in rows[:, None]]


def as_columns(parts: Sequence[Taken], order: Places | None, out: NDArray[np.int64]) -> dict[str, Any]:
    """The rows of parts with one layout, in `order`, as an array or a list for each column.

    The arrays are in `out`, which has a row for each numeric column.
    """
    if order is None:
        out[...], others = parts[0].numbers.T, parts[0].others
    else:
        out[...] = np.concatenate([part.numbers for part in parts]).take(order, 0).T
        turns = order.tolist() if parts[0].others else []
        joined = ([value for each in column for value in each] for column in zip(*(p.others for p in parts)))
        others = [[values[turn] for turn in turns] for values in joined]
    numbers, lists = iter(out), iter(others)
    return {
        name: next(lists) if kind == _OTHER else _typed(next(numbers), kind) for name, kind in parts[0].layout
    }


def _typed(stored: NDArray[np.int64], kind: str) -> NDArray[Any]:
    return stored if kind == "i" else stored.view(np.float64) if kind == "f" else stored != 0
