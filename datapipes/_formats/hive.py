"""Hive partitions: a folder named `label=a` gives all rows below it the value "a" in the column `label`.

As in pyarrow, a column holds integers if all its values are, and text otherwise; it is also text where two
values such as 7 and 007 would become one. So one file's values depend on the names of the other folders.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from datapipes._errors.checks import require

_NULL = "__HIVE_DEFAULT_PARTITION__"


def _values(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def _folders(path: str) -> list[str]:
    return path.replace(os.sep, "/").split("/")[:-1]


def _first(root: str | None, path: str, folders: list[str]) -> int:
    """Where the folders that count begin: below the root, or else with the last run of partitions."""
    if root is not None and os.path.join(path, "").startswith(root):
        return len(_folders(root))
    first = len(folders)
    while first and "=" in folders[first - 1]:
        first -= 1
    return first


def _typed(values: list[str], stated: Any) -> Any:
    arrow = require("pyarrow", "parquet")
    text = arrow.array(values, arrow.string())
    try:
        typed = text.cast(stated or arrow.int32())
        return typed if stated or len(typed.unique()) == len(text.unique()) else text
    except arrow.ArrowInvalid:
        if stated:
            raise
        return text


class Partitions:
    """The partition columns of the files of one pass. `types` states the pyarrow types of some."""

    def __init__(self, types: Mapping[str, Any], root: str | None) -> None:
        self._types = types
        self._root = None if root is None else os.path.join(os.path.abspath(root), "")
        self._listed: dict[str, dict[str, tuple[dict[str, int], Any]]] = {}
        self._so_far: dict[str, dict[Any, str]] = {}  # of each column, how each typed value was spelled

    def of(self, path: str, local: bool) -> dict[str, Any]:
        """Each column's value for one file, as a dictionary array of one item."""
        arrow = require("pyarrow", "parquet")
        path = os.path.abspath(path) if local else path.partition("?")[0] if "://" in path else path
        folders = _folders(path)
        first = _first(self._root, path, folders)
        own = _values(folders[first:])
        listed = self._list(folders, first) if own and local else {}
        columns = {}
        for key, value in own.items():
            if key in listed and (value is None or value in listed[key][0]):
                places, dictionary = listed[key]
            else:
                places, dictionary = self._alone(path, key, value)
            index = arrow.array([None if value is None else places[value]], arrow.int32())
            columns[key] = arrow.DictionaryArray.from_arrays(index, dictionary)
        return columns

    def _list(self, folders: list[str], first: int) -> dict[str, tuple[dict[str, int], Any]]:
        """For each column, the place of each value, and the typed values, from all folders of this shape."""
        pattern = "".join(
            f"{glob.escape(name.partition('=')[0])}=*/"
            if "=" in name and at >= first
            else f"{glob.escape(name)}/"
            for at, name in enumerate(folders)
        )
        if pattern not in self._listed:
            places: dict[str, dict[str, int]] = {}
            for found in sorted(glob.glob(pattern)):
                for key, value in _values(_folders(found)[first:]).items():
                    column = places.setdefault(key, {})
                    if value is not None:
                        column.setdefault(value, len(column))
            self._listed[pattern] = {
                key: (column, _typed(list(column), self._types.get(key))) for key, column in places.items()
            }
        return self._listed[pattern]

    def _alone(self, path: str, key: str, value: str | None) -> tuple[dict[str, int], Any]:
        """For a file whose neighbours cannot be listed, its own value decides the type."""
        dictionary = _typed([] if value is None else [value], self._types.get(key))
        if value is not None and key not in self._types:
            seen, typed = self._so_far.setdefault(key, {}), dictionary[0].as_py()
            if seen.setdefault(typed, value) != value or type(typed) is not type(next(iter(seen))):
                raise ValueError(
                    f"The partition column {key!r} is no column of distinct numbers, as {path} shows, and "
                    f"the other folders cannot be listed. Pass partitions={{{key!r}: pyarrow.string()}}."
                )
        return {value or "": 0}, dictionary


def partition_values(paths: Sequence[str], given: Sequence[str]) -> tuple[list[dict[str, Any]], list[Any]]:
    """For files that are all known in advance, each one's values, and the columns' Arrow fields.

    The folders that count are those below the one folder that was `given`, or else those in which the files
    and the given paths differ, and those just above a file.
    """
    paths = [path.partition("?")[0] if "://" in path else path for path in paths]
    roots = [root if "://" in root else os.path.abspath(os.path.expanduser(root)) for root in given]
    below = os.path.join(roots[0], "") if len(roots) == 1 else None
    shared = len(_folders(os.path.commonprefix([*paths, *(os.path.join(root, "") for root in roots)])))  # noqa: RUF071
    found: list[dict[str, Any]] = []
    for path in paths:
        found.append(_values((folders := _folders(path))[min(shared, _first(below, path, folders)) :]))
    fields = []
    for key in dict.fromkeys(key for own in found for key in own):
        having = [own for own in found if own.get(key) is not None]
        typed = _typed([own[key] for own in having], None)
        fields.append(require("pyarrow", "parquet").field(key, typed.type))
        for own, value in zip(having, typed.to_pylist()):
            own[key] = value
    return found, fields


def with_partitions(batch: Any, values: dict[str, Any], columns: Sequence[str] | None) -> Any:
    """`batch` with a column for each of the `values`, and then only `columns`, in that order."""
    every_row = np.zeros(batch.num_rows, np.int32)
    for key, value in values.items():
        batch = batch.append_column(key, value.take(every_row))
    return batch if columns is None else batch.select(columns)
