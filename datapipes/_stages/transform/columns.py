"""Stages that pick, drop and rearrange the columns of tuples, lists and dicts."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

from datapipes._core.base import label
from datapipes._core.item_stage import ItemStage
from datapipes._core.traits import Kind, Traits
from datapipes._stages.order.counting import CountingStage


def _listed(indices: Any) -> list[Any]:
    return list(indices) if isinstance(indices, list) else [indices]


class _ColumnStage(ItemStage[Any]):
    _traits = Traits(Kind.ITEM)

    def __init__(self, datapipe: Any, missing_ok: bool) -> None:
        super().__init__(datapipe)
        self.missing_ok = missing_ok

    def _columns(self, item: Any) -> dict[Any, Any]:
        """The item's columns by key or position."""
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, tuple | list):
            return dict(enumerate(item))
        raise TypeError(f"{label(self)} needs tuples, lists or dicts, got {type(item).__name__}.")

    def _chosen(self, item: Any, columns: dict[Any, Any], indices: list[Any]) -> list[Any]:
        """`indices` as keys of `columns`."""
        if not isinstance(item, Mapping):
            indices = [i + len(item) if isinstance(i, int) and -len(item) <= i < 0 else i for i in indices]
        if not self.missing_ok and (missing := [index for index in indices if index not in columns]):
            raise (KeyError if isinstance(item, Mapping) else IndexError)(
                f"{label(self)} names the columns {missing}, and an item has {list(columns)!r:.300}. "
                "If only some items have them, pass missing_ok=True."
            )
        return indices


def _like(item: Any, columns: dict[Any, Any]) -> Any:
    if isinstance(item, Mapping):
        return columns
    return tuple(columns.values()) if isinstance(item, tuple) else list(columns.values())


def _is_start(index: Any, item: Mapping[Any, Any]) -> bool:
    return isinstance(index, int) and index not in item


class Dropper(_ColumnStage):
    """Remove one column, or a list of them, from each item.

    A column that an item lacks is an error, unless `missing_ok`.

    >>> list(Dropper([(1, 2, 3)], [0, -1]))
    [(2,)]
    """

    _stage_name = "drop"

    def __init__(self, datapipe: Any, indices: Hashable | list[Any], *, missing_ok: bool = False) -> None:
        super().__init__(datapipe, missing_ok)
        self.indices = _listed(indices)

    def process(self, item: Any) -> Any:
        columns = self._columns(item)
        chosen = self._chosen(item, columns, self.indices)
        return _like(item, {key: value for key, value in columns.items() if key not in chosen})


class Slicer(_ColumnStage):
    """Keep `item[index:stop:step]` of each item, or the columns in a list, in the item's own order.

    A listed column that an item lacks is an error, unless `missing_ok`.

    >>> list(Slicer([(1, 2, 3)], 1)), list(Slicer([{"a": 1, "b": 2}], ["b"]))
    ([(2, 3)], [{'b': 2}])
    """

    _stage_name = "slice"

    def __init__(
        self,
        datapipe: Any,
        index: Any,
        stop: int | None = None,
        step: int | None = None,
        *,
        missing_ok: bool = False,
    ) -> None:
        super().__init__(datapipe, missing_ok)
        if isinstance(index, list | str) and (stop is not None or step is not None):
            raise ValueError(f"stop and step need an integer index, got {index!r}. Leave them out.")
        if step == 0:
            raise ValueError("step must not be 0.")
        self.index, self.stop, self.step = index, stop, step

    def process(self, item: Any) -> Any:
        if isinstance(item, Mapping):
            if self.stop is not None or self.step is not None or _is_start(self.index, item):
                raise TypeError("A dict has no range of columns. Give slice() a list of keys.")
        elif not isinstance(self.index, list):
            return item[self.index : self.stop : self.step]
        columns = self._columns(item)
        chosen = self._chosen(item, columns, _listed(self.index))
        return _like(item, {key: value for key, value in columns.items() if key in chosen})


class Flattener(_ColumnStage):
    """Lift one level of nesting in the columns `indices`, by default all. Clashing dict keys are an error.

    So is a column that an item lacks, unless `missing_ok`.

    >>> list(Flattener([(1, (2, [3])), {"a": 1, "b": {"c": 2}}]))
    [(1, 2, [3]), {'a': 1, 'c': 2}]
    """

    _stage_name = "flatten"

    def __init__(
        self, datapipe: Any, indices: Hashable | list[Any] | None = None, *, missing_ok: bool = False
    ) -> None:
        super().__init__(datapipe, missing_ok)
        self.indices = None if indices is None or indices == [] else _listed(indices)

    def process(self, item: Any) -> Any:
        columns = self._columns(item)
        chosen = columns if self.indices is None else self._chosen(item, columns, self.indices)
        if not isinstance(item, Mapping):
            parts: list[Any] = []
            for key, value in columns.items():
                parts += value if key in chosen and isinstance(value, tuple | list) else [value]
            return tuple(parts) if isinstance(item, tuple) else parts
        flat: dict[Any, Any] = {}
        for key, value in columns.items():
            lifted = value if key in chosen and isinstance(value, Mapping) else {key: value}
            if clashes := [name for name in lifted if name in flat]:
                raise ValueError(f"Flattening gives the keys {clashes} twice. Rename or drop them first.")
            flat.update(lifted)
        return flat


class Rows2Columnar(ItemStage[dict[Any, list[Any]]]):
    """Turn each batch of rows into a dict of columns. Rows that would leave columns uneven are an error.

    `column_names` names the fields of tuple or list rows, or picks those of dict rows.

    >>> list(Rows2Columnar([[(1, "a"), (2, "b")]], ["id", "text"]))
    [{'id': [1, 2], 'text': ['a', 'b']}]
    """

    _stage_name = "rows2columnar"
    _traits = Traits(Kind.ITEM)

    def __init__(self, source_datapipe: Any, column_names: list[str] | None = None) -> None:
        super().__init__(source_datapipe)
        self.column_names = list(column_names or ())
        if isinstance(column_names, str) or len(set(self.column_names)) < len(self.column_names):
            raise ValueError(f"column_names must be a list of distinct names, got {column_names!r}.")

    def process(self, item: Any) -> dict[Any, list[Any]]:
        if isinstance(item, Mapping):
            raise TypeError("rows2columnar() needs batches of rows, got one dict. Put batch() before it.")
        names = self.column_names
        columns: dict[Any, list[Any]] = {name: [] for name in names}
        for number, row in enumerate(item):
            if not isinstance(row, Mapping):
                if len(row) != len(names):
                    raise ValueError(
                        f"Row {number} has {len(row)} fields and column_names has {len(names)}. "
                        "Give one name for each field."
                    )
                row = dict(zip(names, row))
            elif not names and not number:
                columns = {name: [] for name in row}
            elif not columns.keys() <= row.keys() or (not names and len(row) != len(columns)):
                raise ValueError(
                    f"Row {number} has the keys {list(row)}, not {list(columns)}. "
                    "Fill in what is missing with map(), or pick the common keys with column_names=."
                )
            for name, column in columns.items():
                column.append(row[name])
        return columns


class IndexAdder(CountingStage[dict[Any, Any]]):
    """Number the dicts of a stream under the key `index_name`. The input's own dicts are left as they are.

    >>> list(IndexAdder([{"a": 5}, {"a": 6}]))
    [{'a': 5, 'index': 0}, {'a': 6, 'index': 1}]
    """

    _stage_name = "add_index"

    def __init__(self, source_datapipe: Any, index_name: str = "index") -> None:
        super().__init__(source_datapipe)
        self.index_name = index_name

    def _numbered(self, number: int, item: Any) -> Any:
        if not isinstance(item, MutableMapping):
            raise TypeError(f"add_index() needs dicts, got {type(item).__name__}. Use enumerate() instead.")
        if self.index_name in item:
            raise ValueError(
                f"add_index() would overwrite the field {self.index_name!r}. Pass another index_name=, or "
                "drop() that field first."
            )
        row = copy.copy(item)
        row[self.index_name] = number
        return row
