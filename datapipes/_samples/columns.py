"""Several small samples, held as one stack for each field. Making it copies them, and it pickles quickly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from datapipes._samples.buffers import IMMUTABLE, is_array
from datapipes._samples.collate import stackable

_LARGEST = 1 << 12  # bytes of a field, which is copied twice
_SCALARS = IMMUTABLE | {np.dtype(code).type for code in "?bBhHiIlLqQefdSU"}
_dtype_of, _is_contiguous = attrgetter("dtype"), attrgetter("flags.c_contiguous")


@dataclass(slots=True)
class Columns:
    """Iterating gives the samples. Each has memory of its own."""

    kind: type | None  # of the samples: tuple, list or dict, or None if each is just its one field
    keys: tuple[Any, ...]
    fields: list[tuple[type | None, Any]]  # the type of the rows and their stack, or None and the values

    def __len__(self) -> int:
        return len(self.fields[0][1])

    def __iter__(self) -> Iterator[Any]:
        fields = [_rows(*field) for field in self.fields]
        if self.kind is None:
            return fields[0]
        rows = zip(*fields)
        if self.kind is dict:
            return map(dict, map(zip, repeat(self.keys), rows))
        return rows if self.kind is tuple else map(list, rows)


def _rows(kind: type | None, stack: Any) -> Iterator[Any]:
    if kind is None:
        return iter(stack)
    arrays = map(np.array, stack)  # views would each keep the whole stack alive
    return arrays if kind is np.ndarray else map(torch.from_numpy, arrays)


def as_columns(samples: Sequence[Any]) -> Columns | None:
    """None unless the samples are alike, and hold only numbers, strings, and small arrays or tensors."""
    first = samples[0]
    kind = type(first) if type(first) in (tuple, list, dict) else None
    keys = tuple(first) if kind is dict else ()
    if kind is not None and (not first or set(map(type, samples)) != {kind}):
        return None
    if kind is dict and set(map(tuple, samples)) != {keys}:
        return None
    try:
        rows = map(dict.values, samples) if kind is dict else samples
        fields = [samples] if kind is None else list(zip(*rows, strict=True))
        buffers = [id(field[0]) for field in fields if type(field[0]) not in _SCALARS]
        if len(set(buffers)) < len(buffers):  # two fields are one object, and must stay so
            return None
        return Columns(kind, keys, list(map(_stacked, fields)))
    except (RuntimeError, TypeError, ValueError):  # they differ in shape, or NumPy cannot hold them
        return None


def _stacked(values: Sequence[Any]) -> tuple[type | None, Any]:
    kinds, first = set(map(type, values)), values[0]
    if kinds <= _SCALARS:
        return None, values
    # Stacking would promote mixed dtypes, and lose the order of a transposed row in memory.
    small = len(kinds) == 1 and is_array(first) and first.nbytes <= _LARGEST
    if small and len(set(map(_dtype_of, values))) == 1:
        if type(first) is torch.Tensor:
            if all(map(torch.Tensor.is_contiguous, values)) and not any(map(vars, values)):
                return torch.Tensor, torch.stack(tuple(values)).numpy()
        elif type(first) is np.ndarray and stackable(first.dtype) and all(map(_is_contiguous, values)):
            return np.ndarray, np.stack(values)
    raise TypeError("These values cannot be stacked.")
