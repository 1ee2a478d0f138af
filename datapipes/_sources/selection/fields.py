"""The fields of items, as columns. A dotted name reaches into a nested field."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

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


def check_known(source: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    if unknown := [name for name in names if name not in known]:
        raise no_column(source, unknown[0], known)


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
    seen = set()
    for items in blocks:
        for name in names:
            values = [_field(item, name) for item in items]
            if any(value is not _MISSING for value in values):
                seen.add(name)
            with _of_one_type(source, name):
                parts[name].append(arrow.table({name: arrow.array(list(map(_plain, values)))}))
    if not all(parts.values()):  # there is no item
        return arrow.table(dict.fromkeys(names, arrow.nulls(0)))
    columns = {}
    for name, tables in parts.items():
        if name not in seen:
            raise no_column(source, name, known())
        with _of_one_type(source, name):
            columns[name] = arrow.concat_tables(tables, promote_options="permissive").column(0)
    return arrow.table(columns)


def _plain(value: Any) -> Any:
    return None if value is _MISSING else value.tolist() if hasattr(value, "tolist") else value


@contextmanager
def _of_one_type(source: str, name: str) -> Iterator[None]:
    try:
        yield
    except (require("pyarrow", "parquet").ArrowException, OverflowError) as error:
        raise ValueError(
            f"The values of {name!r} in {source} have no one type ({error}). Mend the data, or work out a "
            "mask in Python and pass it to select()."
        ) from error


def schema_names(fields: Iterable[Any], prefix: str = "") -> Iterator[str]:
    """The names that reach something in a table with these Arrow fields."""
    for field in fields:
        yield prefix + field.name
        if require("pyarrow.types", "parquet").is_struct(field.type):
            yield from schema_names(field.type, f"{prefix}{field.name}.")


def project(table: Any, names: Sequence[str]) -> Any:
    """Those of these fields that a `pyarrow.Table` has, each as a column."""
    arrow, found = require("pyarrow", "parquet"), table.select([])
    for name in names:
        flat = table
        while name not in flat.schema.names and any(map(arrow.types.is_struct, flat.schema.types)):
            flat = flat.flatten()
        if name in flat.schema.names:
            kind = (column := flat.column(name)).type
            plain = column.cast(kind.value_type) if arrow.types.is_dictionary(kind) else column
            found = found.append_column(name, plain)
    return found
