"""Digests of a few rows of a list, an array or a table. None of a user's code runs for them."""

from __future__ import annotations

import math
import sys
from itertools import islice
from typing import Any

import numpy as np
import torch

from datapipes._state.digest import digest, folded
from datapipes._state.identity import spread

# Other hardware may compute a float a little differently. With few of them, each rounded to about a tenth,
# there is next to no chance that one lies on the edge between two roundings.
_ROWS, _FIELDS, _STEPS, _SMALLEST = 32, 8, 8, 1e-4
_LIBRARIES = {"pandas": ("DataFrame", "Series"), "pyarrow": ("Table", "Array", "ChunkedArray")}


def _library_of(value: object) -> str | None:
    """Without importing any: no such value exists unless the user has."""
    for library, names in (*_LIBRARIES.items(), ("datasets", ("Dataset",))):
        if issubclass(type(value), tuple(getattr(sys.modules.get(library), name, ()) for name in names)):
            return library
    return None


def _is_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return type(value) in (np.ndarray, np.memmap)


def is_table(value: Any) -> bool:
    """Whether `row_digests` can read it."""
    if _is_array(value):
        return bool(value.ndim)
    return type(value) in (list, tuple, range) or _library_of(value) is not None


def row_digests(table: Any) -> list[int | None] | None:
    """A digest of each of some rows, or None for one that is None. None if this is no table."""
    if not is_table(table):
        return None
    places, library = spread(len(table), _ROWS), _library_of(table)
    if library == "datasets":  # in this format it decodes nothing, and calls no transform
        rows = table.with_format("arrow")[places].to_pylist()
    elif library == "pandas":
        rows = table.iloc[places].to_numpy().tolist()
    elif library == "pyarrow":
        rows = [table.slice(place, 1).to_pylist() for place in places]
    elif _is_array(table):
        return list(map(_digest, _some_values(table, places)))
    else:
        rows = [table[place] for place in places]
    return [None if row is None else _digest(row) for row in rows]


def _some_values(array: Any, *rows: list[int]) -> list[Any]:
    """Two values of an array, or of each of its `rows`."""
    shape = array.shape[len(rows) :]
    if 0 in array.shape:
        return []
    parts = [array[(*rows, *(size // part for size in shape))] for part in (2, 3)[: len(shape) + 1]]
    values = [part.tolist() if hasattr(part, "tolist") else part for part in parts]
    if not rows:
        return values
    return list(zip(*values)) if shape else values[0]  # numbers, as in a list of them


def _digest(value: Any, depth: int = 3) -> int:
    if type(value) is int:
        return value
    if type(value) is not float and depth and _is_array(value):
        value = _some_values(value)
    if isinstance(value, float | np.floating):
        size = abs(float(value))
        return 4 * round(_STEPS * math.log(size)) + 1 + int(value < 0) if _SMALLEST <= size < math.inf else 0
    if depth and isinstance(value, dict):  # a sum, because the order of keys may differ between processes
        return sum(_digest(part, depth - 1) for part in islice(value.values(), _FIELDS**2))
    if depth and isinstance(value, list | tuple):
        total = 0
        for part in value[:_FIELDS]:
            total = folded(total, _digest(part, depth - 1))
        return total
    return digest(value, moved=True, depth=0)
