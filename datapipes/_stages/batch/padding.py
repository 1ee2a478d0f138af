"""A collate function for samples of different lengths."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from datapipes._util.checks import at_least


def pad_collate(
    batch: Sequence[Any],
    *,
    pad_value: float | Mapping[Any, float] = 0,
    multiple_of: int = 1,
    with_lengths: bool = False,
) -> Any:
    """Collate as torch does, but first pad each sequence at its end to the longest in the batch.

    Sequences are lists of numbers, and tensors or arrays along their first dimension. Dicts and tuples are
    collated field by field. Set the options with `functools.partial`.

    Args:
        pad_value: one value, or a dict of values by field; fields that it leaves out get 0.
        multiple_of: round the padded length up to a multiple of this.
        with_lengths: give `(padded, lengths)` in place of each padded tensor.

    >>> pad_collate([{"ids": [1, 2], "label": 0}, {"ids": [3], "label": 1}], pad_value=-1)
    {'ids': tensor([[ 1,  2],
            [ 3, -1]]), 'label': tensor([0, 1])}
    """
    at_least(1, "multiple_of", multiple_of)
    if isinstance(batch, Mapping) or not len(batch):
        raise ValueError("pad_collate needs a list of at least one sample. Put batch() before collate().")
    values = pad_value if isinstance(pad_value, Mapping) else {}
    unused = set(values)

    def collate(column: Sequence[Any], name: str, value: Any) -> Any:
        first = column[0]
        if _are_sequences(column):
            padded, lengths = _padded(column, name, value, multiple_of)
            return (padded, torch.tensor(lengths)) if with_lengths else padded
        if not isinstance(first, Mapping | tuple | list):
            return default_collate(list(column))
        if isinstance(first, list) and all(isinstance(part, str) for row in column for part in row):
            return list(column)  # words, which no tensor can hold
        keys = _keys(first)
        if (odd := next((row for row in column if set(_keys(row)) != set(keys)), None)) is not None:
            raise ValueError(
                f"The fields of {name} differ within a batch: {keys} and {_keys(odd)}. "
                "To pad a list of lists, make it an array first."
            )
        unused.difference_update(keys)
        fields = [
            collate([row[key] for row in column], f"{name}[{key!r}]", values.get(key, value)) for key in keys
        ]
        if isinstance(first, Mapping):
            return dict(zip(keys, fields))
        return getattr(first, "_make", list)(fields)

    result = collate(batch, "sample", 0 if isinstance(pad_value, Mapping) else pad_value)
    if unused:
        raise ValueError(f"pad_value names the fields {sorted(unused, key=str)}, which the samples lack.")
    return result


def _keys(row: Any) -> list[Any]:
    return list(row if isinstance(row, Mapping) else range(len(row)))


def _are_sequences(column: Sequence[Any]) -> bool:
    first = column[0]
    if isinstance(first, torch.Tensor | np.ndarray):
        return first.ndim > 0
    if not isinstance(first, list):
        return False
    longest = max(column, key=len)
    return not isinstance(longest, list) or all(issubclass(kind, Number) for kind in set(map(type, longest)))


def _tensor(row: Any) -> torch.Tensor:
    if isinstance(row, torch.Tensor):
        return row
    if isinstance(row, np.ndarray):
        return torch.from_numpy(np.array(row))  # a copy, because it may be read-only or reversed
    return torch.tensor(row) if len(row) else torch.empty(0, dtype=torch.int64)


def _padded(column: Sequence[Any], name: str, value: Any, multiple_of: int) -> tuple[torch.Tensor, list[int]]:
    rows = [_tensor(row) for row in column]
    lengths = [len(row) for row in rows]
    filled = [row for row in rows if len(row)] or rows
    if len(shapes := {tuple(row.shape[1:]) for row in filled}) > 1:
        raise ValueError(
            f"pad_collate pads the first dimension only, and the others of {name} differ: {sorted(shapes)}. "
            "Move the dimension that varies to the front."
        )
    dtype = functools.reduce(torch.promote_types, {row.dtype for row in filled})
    if not (dtype.is_floating_point or dtype.is_complex):
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not low <= value <= high or value != int(value):
            raise ValueError(f"{name} is {dtype}, which cannot hold the pad_value {value!r}.")
    width = -(-max(lengths) // multiple_of) * multiple_of
    padded = filled[0].new_full((len(rows), width, *shapes.pop()), value, dtype=dtype)
    for place, row in enumerate(rows):
        if lengths[place]:
            padded[place, : lengths[place]] = row
    return padded, lengths
