"""Arrow tables and pandas DataFrames, read by row number: as dicts, or as whole batches.

A row holds Python values, as in `to_pylist()` and `to_dict("records")`. So whatever their width in the table,
integers collate to int64 and floats to float64.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from datapipes._errors.checks import require
from datapipes._formats.csv_table import repeated
from datapipes._random.permutation import Places
from datapipes._samples.collate import Allocate, collate
from datapipes._samples.copying import copies_of
from datapipes._samples.gathering import take_rows

# The numbers of an Arrow table in several chunks are copied into one array for each column, up to this size.
_JOINED_BYTES = 1 << 29
COLLATED = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


class Column(NamedTuple):
    values: Callable[[Places], list[Any]]  # the Python values in these rows
    numbers: Any = None  # the whole column as a NumPy array, if it is plain numbers with no null


def number_column(array: Any) -> Column:
    # The largest uint64 values collate to an error, and not to negative numbers.
    exact = array.dtype != np.uint64 or not array.size or int(array.max()) < 2**63
    return Column(lambda places: array[places].tolist(), array if exact else None)


def rows_of(columns: Mapping[Any, Column], places: Places) -> list[dict[Any, Any]]:
    if not columns:
        return [{} for _ in places]
    return rows_from(list(columns), [column.values(places) for column in columns.values()])


def rows_from(names: list[Any], columns: list[list[Any]]) -> list[dict[Any, Any]]:
    return list(map(dict, map(zip, repeat(names), zip(*columns))))


def is_number(kind: Any) -> bool:
    """Whether NumPy has this Arrow type."""
    types = require("pyarrow.types", "parquet")
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def batch_of(columns: Mapping[Any, Column], places: Places, allocate: Allocate | None) -> Any:
    """A `Gatherer`, once `columns` is given. Strings, lists, dates and nulls are collated as by row."""
    return {
        name: collate(allocate, column.values(places))
        if column.numbers is None
        else take_rows(column.numbers, places, allocate, COLLATED[column.numbers.dtype.kind])
        for name, column in columns.items()
    }


def check_names(names: Sequence[Any]) -> None:
    if twice := repeated(names):
        raise ValueError(f"The table repeats the column name {twice[0]!r}, so a row is no dict. Rename one.")


def arrow_columns(table: Any) -> dict[Any, Column]:
    """The columns of a `pyarrow.Table` or `RecordBatch`."""
    check_names(table.schema.names)
    columns, room = {}, _JOINED_BYTES
    for name, column in zip(table.schema.names, table.columns):
        chunks = getattr(column, "chunks", [column])
        column = chunks[0] if len(chunks) == 1 else column
        numeric = is_number(column.type) and not column.null_count
        if numeric and (len(chunks) == 1 or (room := room - column.nbytes) >= 0):
            columns[name] = number_column(column.to_numpy(zero_copy_only=False))
        else:
            columns[name] = Column(functools.partial(_taken if len(chunks) == 1 else _picked, column))
    return columns


def _taken(array: Any, places: Places) -> list[Any]:
    if len(places) <= 4:  # a call of `take` costs as much as picking several
        return _picked(array, places)
    try:
        return array.take(places).to_pylist()
    except NotImplementedError:  # Arrow cannot `take` from every type
        return _picked(array, places)


def _picked(column: Any, places: Places) -> list[Any]:
    """`take` would join all the chunks first."""
    return [column[place].as_py() for place in places.tolist()]


def frame_columns(frame: Any) -> dict[Any, Column]:
    """The columns of a `pandas.DataFrame`. Its index is left out."""
    check_names(frame.columns)
    return {
        name: number_column(series.to_numpy())
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in COLLATED
        else Column(functools.partial(_cells, series))
        for name, series in frame.items()
    }


def _cells(series: Any, places: Places) -> list[Any]:
    """`to_dict` turns NumPy's scalars into Python's, and `pandas.NA` into None."""
    cells = series.take(places).reset_index(drop=True).to_dict().values()
    return copies_of(cells)
