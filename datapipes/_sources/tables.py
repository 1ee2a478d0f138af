"""Tables in memory, as datasets of rows."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipes._core.datasets import View
from datapipes._core.map_stage import in_range
from datapipes._formats.tables import Column, arrow_columns, check_names, frame_columns, rows_of

# The rows that stand for a table when two copies of it are compared.
_COMPARED = 64


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: no such value exists unless the user has."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class TableRows(View, Sequence[dict[Any, Any]]):
    """A DataFrame or an Arrow table, as the sequence of its rows."""

    def __init__(self, table: Any, chosen: Sequence[str] = ()) -> None:
        self.table = table
        self.chosen = list(chosen)  # a digest of each selection that has made it
        self._is_frame = is_instance(table, "pandas", "DataFrame")
        self._kept: dict[Any, Column] | None = None
        check_names(table.columns if self._is_frame else table.schema.names)

    def __reduce__(self) -> tuple[Any, ...]:
        return TableRows, (self.table, self.chosen)

    def columns(self) -> dict[Any, Column]:
        if self._is_frame:  # it may have been changed since
            return frame_columns(self.table)
        self._kept = self._kept or arrow_columns(self.table)
        return self._kept

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[dict[Any, Any]]:
        if (odd := next((index for index in indices if not hasattr(index, "__index__")), None)) is not None:
            raise TypeError(
                f"A table is looked up by row number, got {odd!r:.100}. For a column, ask the table."
            )
        length = len(self)
        return rows_of(self.columns(), np.array([in_range(index, length) for index in indices], np.int64))

    def _type_name(self) -> str:
        return type(self.table).__name__

    def _parts(self) -> Sequence[object]:
        return [self.__getitems__(range(0, len(self), len(self) // _COMPARED + 1)) + self.chosen]


def as_rows(source: Any) -> Any:
    """`source`, unless it is a table: that would give its columns, or their names."""
    tables = ("pandas", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")
    return TableRows(source) if any(is_instance(source, *table) for table in tables) else source
