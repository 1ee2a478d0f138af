"""The fields of items, as columns. A dotted name reaches into a nested field."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipes._errors.checks import require

_MISSING = object()
# The members of a WebDataset sample that hold a value, and not just bytes.
_MEMBERS: dict[str, Any] = {".json": json.loads, ".cls": int, ".txt": bytes.decode}
_MOST_NAMED = 40


def no_column(source: str, name: str, names: Iterable[str]) -> ValueError:
    known = list(dict.fromkeys(names))
    shown = ", ".join(map(repr, known[:_MOST_NAMED])) + " and more" * (len(known) > _MOST_NAMED)
    has = f"It has {shown}." if known else "Its items have no fields."
    return ValueError(f"{source} has no column {name!r}. {has}")


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value))
    return {name: getattr(value, name) for name in getattr(type(value), "__dataclass_fields__", ())}


def _child(children: Mapping[Any, Any], key: Any) -> Any:
    value = children[key]
    return _MEMBERS[key](value) if type(value) is bytes and key in _MEMBERS else value


def _field(item: Any, name: str) -> Any:
    """A key may have dots of its own, and an extension may be given without its first."""
    children = item if type(item) is dict else _children(item)
    end = len(name)
    while end > 0:
        for key in (name[:end], "." + name[:end]):
            if key in children:
                value = _child(children, key)
                return value if end == len(name) else _field(value, name[end + 1 :])
        end = name.rfind(".", 0, end)
    return _MISSING


def field_names(item: Any, prefix: str = "") -> Iterator[str]:
    """The names that reach something in `item`, but for those inside its lists."""
    children = _children(item)
    for key in children:
        yield f"{prefix}{key}"
        if not isinstance(value := _child(children, key), list):
            yield from field_names(value, f"{prefix}{key}.")


def field_types(item: Any) -> dict[str, str]:
    """An item that has no fields is one, with no name."""
    children = {} if isinstance(item, list) else _children(item)
    return {str(key): type(value).__name__ for key, value in (children or {"": item}).items()}


def keys_beside(item: Any, names: Sequence[str]) -> frozenset[Any]:
    """The keys of `item` that none of `names` needs."""
    return frozenset(
        key
        for key in _children(item)
        if not any(f".{name.lstrip('.')}.".startswith(f".{str(key).lstrip('.')}.") for name in names)
    )


def table_of(
    source: str, blocks: Iterable[list[Any]], names: Sequence[str], known: Callable[[], Iterable[str]]
) -> Any:
    """These fields of the items in `blocks`, as a `pyarrow.Table`. An item that lacks one has a null."""
    arrow = require("pyarrow", "parquet")
    parts: dict[str, list[Any]] = {name: [] for name in names}
    unseen = dict.fromkeys(names)
    for items in blocks:
        for name in names:
            values = [_field(item, name) for item in items]
            if name in unseen and any(value is not _MISSING for value in values):
                del unseen[name]
            parts[name].append(_as_table(source, name, values))
    if unseen:
        raise no_column(source, next(iter(unseen)), known())
    columns = {}
    for name, tables in parts.items():
        try:
            columns[name] = arrow.concat_tables(tables, promote_options="permissive").column(0)
        except arrow.ArrowException as error:
            raise _mixed(source, name, error) from error
    return arrow.table(columns)


def _as_table(source: str, name: str, values: list[Any]) -> Any:
    arrow = require("pyarrow", "parquet")
    plain = [
        None if value is _MISSING else value.tolist() if hasattr(value, "tolist") else value
        for value in values
    ]
    try:
        return arrow.table({name: arrow.array(plain)})
    except (arrow.ArrowException, OverflowError) as error:
        raise _mixed(source, name, error) from error


def _mixed(source: str, name: str, error: Exception) -> ValueError:
    return ValueError(
        f"The values of {name!r} in {source} have no one type ({error}). Mend the data, or work out a mask "
        "in Python and pass it to select()."
    )


def schema_names(fields: Iterable[Any], prefix: str = "") -> Iterator[str]:
    """The names that reach something in a table with these Arrow fields."""
    for field in fields:
        yield prefix + field.name
        if require("pyarrow.types", "parquet").is_struct(field.type):
            yield from schema_names(field.type, f"{prefix}{field.name}.")


def project(source: str, table: Any, names: Sequence[str], lenient: bool = False) -> Any:
    """These fields of a `pyarrow.Table`, each as a column. With `lenient`, those of them that it has."""
    arrow, found = require("pyarrow", "parquet"), table.select([])
    for name in names:
        flat = table
        while name not in flat.schema.names and any(map(arrow.types.is_struct, flat.schema.types)):
            flat = flat.flatten()
        if name in flat.schema.names:
            kind = (column := flat.column(name)).type
            found = found.append_column(
                name, column.cast(kind.value_type) if arrow.types.is_dictionary(kind) else column
            )
        elif not lenient:
            raise no_column(source, name, schema_names(table.schema))
    return found


def packed(column: Any) -> NDArray[np.uint8]:
    """An Arrow column as bytes to store. Numbers are made one run, which NumPy can map."""
    arrow = require("pyarrow", "parquet")
    table, sink = arrow.table({"": column}), arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks() if arrow.types.is_primitive(column.type) else table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def unpacked(data: NDArray[np.uint8]) -> NDArray[Any]:
    """The read-only array of what `packed` gave. Among numbers a null is NaN, if floats can hold them."""
    arrow = require("pyarrow", "parquet")
    column = arrow.ipc.open_stream(arrow.py_buffer(data)).read_all().column(0)
    array = (column.chunk(0) if column.num_chunks == 1 else column).to_numpy(zero_copy_only=False)
    if arrow.types.is_integer(column.type) and column.null_count and (np.abs(array) >= 2**53).any():
        array = np.array(column.to_pylist(), object)
    array.flags.writeable = False
    return array
