"""A collate function for samples of different lengths."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from datapipes._errors.checks import at_least
from datapipes._samples.collate import ALLOCATE_FROM, Allocate, collate_exactly
from datapipes._samples.unstacked import Unstacked, collate_unstacked

Dims = int | Sequence[int]

# The fields that transformers gives a meaning. The token id that pads `input_ids` would be wrong in them.
LABEL_FIELDS = ("labels", "shift_labels")
_ZERO_FIELDS = ("attention_mask", "decoder_attention_mask", "token_type_ids", "position_ids", "document_ids")
IGNORED_LABEL = -100  # what torch's cross entropy leaves out by default


def pad_collate(
    batch: Sequence[Any],
    *,
    pad_value: float | Mapping[Any, float] = 0,
    multiple_of: int = 1,
    with_lengths: bool = False,
    dim: Dims | Mapping[Any, Dims] = 0,
) -> Any:
    """Collate as torch does, but first pad each sequence at its end to the longest in the batch.

    Sequences are lists of numbers, and tensors or arrays along `dim`. Dicts and tuples are
    collated field by field. Set the options with `functools.partial`.

    Args:
        pad_value: one value, or a dict of values by field; fields that it leaves out get 0. Unless a dict
            names them, `labels` and `shift_labels` get -100, which a loss ignores, or the one value if that
            is negative. `attention_mask`, `token_type_ids` and `position_ids` get 0.
        multiple_of: round the padded length up to a multiple of this.
        with_lengths: give `(padded, lengths)` in place of each padded tensor.
        dim: the dimension of a sample to pad, or several, or a dict of those by field. It is -1 for audio of
            `[channels, time]`, and `(-2, -1)` for images. With several, `lengths` has a column for each.
            A field with one dimension is always padded in that.

    >>> pad_collate([{"ids": [1, 2], "label": 0}, {"ids": [3], "label": 1}], pad_value=-1)
    {'ids': tensor([[ 1,  2],
            [ 3, -1]]), 'label': tensor([0, 1])}
    """
    return pad_collate_into(None, batch, pad_value, multiple_of, with_lengths, dim)


def pad_options(fn: Any) -> dict[str, Any] | None:
    """All options of `fn`, if it is `pad_collate`, alone or in a `functools.partial`."""
    if type(fn) is functools.partial and not fn.args:
        return None if (options := pad_options(fn.func)) is None else options | fn.keywords
    return dict(pad_collate.__kwdefaults__ or {}) if fn is pad_collate else None


def pad_collate_into(
    allocate: Allocate | None,
    batch: Sequence[Any],
    pad_value: float | Mapping[Any, float],
    multiple_of: int,
    with_lengths: bool,
    dim: Dims | Mapping[Any, Dims],
) -> Any:
    """`pad_collate`, which takes the memory of large tensors from `allocate`."""
    at_least(1, "multiple_of", multiple_of)
    if isinstance(batch, Mapping) or not len(batch):
        raise ValueError("pad_collate needs a list of at least one sample. Put batch() before collate().")
    values = pad_value if isinstance(pad_value, Mapping) else {}
    dims = dim if isinstance(dim, Mapping) else {}
    unused = {*values, *dims}

    def field(column: list[Any], name: str, key: Any, value: Any, along: Dims) -> Any:
        if key in values or key in _ZERO_FIELDS:
            value = values.get(key, 0)
        elif key in LABEL_FIELDS and value >= 0 and _are_sequences(column):
            column = [_signed(row) for row in column]
            value = value if column[0].dtype is torch.bool else IGNORED_LABEL
        return collate(column, f"{name}[{key!r}]", value, dims.get(key, along))

    def collate(column: Sequence[Any], name: str, value: Any, along: Dims) -> Any:
        first = column[0]
        if type(first) is Unstacked:
            return collate_unstacked(column)
        if _are_sequences(column):
            padded, lengths = _padded(column, name, value, multiple_of, along, allocate)
            return (padded, torch.tensor(lengths)) if with_lengths else padded
        if not isinstance(first, Mapping | tuple | list):
            return collate_exactly(None, list(column))
        if isinstance(first, list) and all(isinstance(part, str) for row in column for part in row):
            return list(column)  # words, which no tensor can hold
        keys = _keys(first)
        if (odd := next((row for row in column if set(_keys(row)) != set(keys)), None)) is not None:
            raise ValueError(
                f"The fields of {name} differ within a batch: {keys} and {_keys(odd)}. "
                "To pad a list of lists, make it an array first."
            )
        unused.difference_update(keys)
        fields = [field([row[key] for row in column], name, key, value, along) for key in keys]
        if isinstance(first, Mapping):
            return dict(zip(keys, fields))
        return getattr(first, "_make", list)(fields)

    result = collate(
        batch,
        "sample",
        0 if isinstance(pad_value, Mapping) else pad_value,
        0 if isinstance(dim, Mapping) else dim,
    )
    if unused:
        option = "pad_value" if unused & values.keys() else "dim"
        raise ValueError(f"{option} names the fields {sorted(unused, key=str)}, which the samples lack.")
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


def _signed(labels: Any) -> torch.Tensor:
    """Class numbers without a sign could not hold the ignored label."""
    tensor = _tensor(labels)
    return tensor if tensor.dtype.is_signed or tensor.dtype is torch.bool else tensor.long()


def _axes(dim: Dims, ndim: int, name: str) -> list[int]:
    given = list(dim) if isinstance(dim, Sequence) else [dim]
    if ndim == 1:
        return [0]
    if not given or not all(isinstance(each, int) and -ndim <= each < ndim for each in given):
        raise ValueError(f"{name} has {ndim} dimensions, so dim={dim!r} cannot be padded. Pass dim by field.")
    return [each % ndim for each in given]


def _padded(
    column: Sequence[Any], name: str, value: Any, multiple_of: int, dim: Dims, allocate: Allocate | None
) -> tuple[torch.Tensor, list[Any]]:
    rows = [_tensor(row) for row in column]
    filled = [row for row in rows if len(row)] or rows
    ndim = filled[0].ndim
    axes = _axes(dim, ndim, name)
    others = {tuple(size for axis, size in enumerate(row.shape) if axis not in axes) for row in filled}
    if len(others) > 1 or any(row.ndim != ndim for row in filled):
        padded_only = "the first dimension" if axes == [0] else f"dim={dim!r}"
        raise ValueError(
            f"pad_collate pads {padded_only} only, and the others of {name} differ: {sorted(others)}. "
            "Pass all that vary, such as dim=(-2, -1)."
        )
    dtype = functools.reduce(torch.promote_types, {row.dtype for row in filled})
    if not (dtype.is_floating_point or dtype.is_complex):
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not low <= value <= high or value != int(value):
            raise ValueError(f"{name} is {dtype}, which cannot hold the pad_value {value!r}.")
    lengths = [[row.shape[axis] if row.ndim == ndim else 0 for axis in axes] for row in rows]
    shape = list(filled[0].shape)
    for axis, sizes in zip(axes, zip(*lengths)):
        shape[axis] = -(-max(sizes) // multiple_of) * multiple_of
    size = len(rows) * math.prod(shape) * dtype.itemsize
    if allocate and size >= ALLOCATE_FROM and all(row.is_cpu and not row.requires_grad for row in rows):
        padded = torch.frombuffer(allocate(size), dtype=dtype).view(len(rows), *shape)
    else:
        padded = filled[0].new_empty((len(rows), *shape), dtype=dtype)
    for place, (row, own) in enumerate(zip(rows, lengths)):
        part = padded[place]
        for axis, used in zip(axes, own):  # each value is written once
            part.narrow(axis, used, shape[axis] - used).fill_(value)
            part = part.narrow(axis, 0, used)
        if row.numel():
            part.copy_(row)
        else:
            part.fill_(value)
    return padded, lengths if len(axes) > 1 else [length for (length,) in lengths]
