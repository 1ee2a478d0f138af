"""The one schema of a table that is stored in several files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from datapipes._errors.checks import require
from datapipes._formats.csv_table import repeated

_PANDAS_INDEXES = ("", "Unnamed: 0", "__index_level_0__")


def chosen_columns(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    if isinstance(columns, str) or not (listed := list(dict.fromkeys(columns))):
        raise ValueError(f"columns must be a list of names, or None for all, got {columns!r}.")
    return listed


def check_same_columns(files: Mapping[str, Sequence[str]], columns: Sequence[str] | None) -> None:
    """Each file, given with its columns' names, has the chosen `columns` once, or else those of the first."""
    first_file, first_names = next(iter(files.items()))
    for file, names in files.items():
        for column in columns or names:
            if column not in names:  # pyarrow would leave it out
                raise ValueError(f"{file} has no column {column!r}. Choose columns= from {list(names)}.")
        if twice := [name for name in repeated(names) if name in (columns or names)]:
            raise ValueError(f"{file} repeats the column name {twice[0]!r}. Leave it out with columns=.")
        if columns is None and (odd := sorted(set(names) ^ set(first_names))):
            has, lacks = (file, first_file) if odd[0] in names else (first_file, file)
            raise ValueError(
                f"{has} has the column {odd[0]!r}, and {lacks} does not. Choose columns= from those that "
                f"both have, {[name for name in first_names if name in names]}, or make two sources."
                + " That column is probably pandas' index, which index=False leaves out of a file."
                * (odd[0] in _PANDAS_INDEXES)
            )


def one_schema(files: Mapping[str, Any], columns: Sequence[str] | None) -> Any:
    """The schema that fits these columns in the schemas of all files: integers beside floats are floats."""
    arrow, first = require("pyarrow", "parquet"), next(iter(files))
    check_same_columns({file: schema.names for file, schema in files.items()}, columns)
    joined = _plain(files[first], names := columns or files[first].names)
    for file, schema in files.items():
        try:
            joined = arrow.unify_schemas([joined, _plain(schema, names)], promote_options="permissive")
        except arrow.ArrowException as error:
            raise ValueError(
                f"{file} and {first} are not one table: {error}. Write them with one schema, or leave "
                "that column out with columns=."
            ) from error
    return joined


def _plain(schema: Any, names: Sequence[str]) -> Any:
    """Dictionaries and views are ways to store values, and give the same rows."""
    arrow = require("pyarrow", "parquet")
    same = {"string_view": arrow.large_string(), "binary_view": arrow.large_binary()}
    kinds = (schema.field(name).type for name in names)
    values = (kind.value_type if arrow.types.is_dictionary(kind) else kind for kind in kinds)
    return arrow.schema([(name, same.get(str(kind), kind)) for name, kind in zip(names, values)])


def conformed(file: str, rows: Any, schema: Any, constants: Mapping[str, Any]) -> Any:
    """A table or batch as a table of `schema`. A column that it lacks has one value, from `constants`."""
    arrow, columns, present = require("pyarrow", "parquet"), [], set(rows.schema.names)
    for name, kind in zip(schema.names, schema.types):
        try:
            if name not in present:
                columns.append(arrow.repeat(arrow.scalar(constants.get(name)).cast(kind), rows.num_rows))
            else:
                columns.append(column if (column := rows.column(name)).type == kind else column.cast(kind))
        except arrow.ArrowException as error:
            raise ValueError(
                f"The column {name!r} is {kind} in other files, which cannot hold its values in {file}: "
                f"{error}. Write the files with one schema, or leave it out with columns=."
            ) from error
    return arrow.table(columns, schema=schema)
