"""Which part of a `split_by` a value belongs to. Users' splits depend on it for ever; golden tests pin it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from datapipes._errors.checks import require
from datapipes._random.permutation import splitmix
from datapipes._random.seeds import derive

_AT_ONCE = 1 << 20  # values that are Python objects together


def check_weights(weights: Any) -> list[Any]:
    """The weights of the parts of a split, in their order."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict such as {{'train': 9, 'valid': 1}}, got {weights!r}.")
    values = list(weights.values())
    if not all(isinstance(v, Real) and 0 <= float(v) < math.inf for v in values) or not any(values):
        raise ValueError(f"weights must be numbers, none negative and not all 0, got {weights!r}.")
    return values


def parts_of(column: Any, weights: list[float], seed: int) -> NDArray[Any]:
    """For each value of an Arrow column, the number of its part."""
    arrow = require("pyarrow", "parquet")
    if arrow.types.is_nested(column.type):
        raise TypeError(f"split_by() needs a column of single values, such as names, got {column.type}.")
    ends = np.cumsum(weights, dtype=np.float64)
    parts = [np.zeros(0, np.min_scalar_type(len(weights)))]
    for start in range(0, len(column), _AT_ONCE):
        values = column.slice(start, _AT_ONCE)
        distinct = values.unique()
        sums = np.fromiter(map(crc32, map(_spelled, distinct.to_pylist())), np.uint64, len(distinct))
        shares = (splitmix(sums, np.uint64(derive(seed))) >> np.uint64(11)) / 2.0**53
        which = (ends / ends[-1]).searchsorted(shares, "right").astype(parts[0].dtype)
        parts.append(which[require("pyarrow.compute", "parquet").index_in(values, distinct).to_numpy()])
    return np.concatenate(parts)


def _spelled(value: Any) -> bytes:
    """7, 7.0 and "7" are one value, since one more file may turn a column of the first into the others."""
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is bytes else str(value).encode()
