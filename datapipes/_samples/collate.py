"""torch's `default_collate`, quicker, and able to stack into memory that the caller supplies.

The common shapes have short paths. Anything unusual, errors included, goes to torch's own code.
"""

from __future__ import annotations

import copy
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from datapipes._errors.errors import add_note, never_skipped
from datapipes._samples.unstacked import Unstacked, collate_unstacked
from datapipes._torch_shim import collate_with, default_collate_fn_map

Allocate = Callable[[int], Any]  # bytes -> a uint8 array of that size

# Below this, checking the dtypes and wrapping a buffer costs more than copying the result later.
ALLOCATE_FROM = 48 * 1024
_SEQUENCES = (list, tuple)
_TORCHS = {kind: fn for kind, fn in default_collate_fn_map.items() if fn.__module__.startswith("torch.")}
_STOCK = _TORCHS, {**_TORCHS, Unstacked: collate_unstacked}
_NUMBERS = {bool, int, float}
_dtype_of = attrgetter("dtype")


def has_stock_rules() -> bool:
    """False once the user has taught torch's `default_collate` new ones."""
    return default_collate_fn_map in _STOCK


def stackable(dtype: np.dtype[Any]) -> bool:
    """Whether torch has this dtype."""
    return dtype.kind in "biufc" and dtype.char not in "gG" and dtype.isnative


def collate(allocate: Allocate | None, batch: Any, exactly: bool = False) -> Any:
    if type(batch) is dict and 0 not in batch:
        raise never_skipped(
            TypeError("collate() needs lists of samples, got a single dict. Put batch() first.")
        )
    if not has_stock_rules() or not isinstance(batch, _SEQUENCES):
        return default_collate(batch)
    return _collate(batch, allocate, exactly)


def collate_exactly(allocate: Allocate | None, batch: Any) -> Any:
    """For pipes. torch goes by the first sample, and so drops others' fields and rounds their floats."""
    return collate(allocate, batch, exactly=True)


def check_fields(samples: Sequence[Mapping[Any, Any]]) -> None:
    """Refuse samples of which a later one has a field that the first lacks."""
    first = samples[0]
    if max(map(len, samples)) > len(first):
        key = next(key for sample in samples for key in sample if key not in first)
        raise ValueError(
            f"Only some samples of the batch have the field {key!r}. Give it to all of them, or drop it, "
            "in a map() first."
        )


def _check_nested_fields(batch: Sequence[Any]) -> None:
    """The same at any depth, for the containers that are left to torch."""
    first = batch[0]
    if isinstance(first, Mapping) and all(isinstance(sample, Mapping) for sample in batch):
        check_fields(batch)
        for key in first:
            _check_nested_fields([sample[key] for sample in batch])
    elif isinstance(first, tuple) and all(isinstance(sample, tuple) for sample in batch):
        for column in zip(*batch):
            _check_nested_fields(column)


def _check_unrounded(batch: Sequence[Any], stacked: Any) -> Any:
    """`stacked`, unless integers that came with floats have lost digits in it."""
    if isinstance(stacked, torch.Tensor) and stacked.is_floating_point() and stacked.layout is torch.strided:
        for number, value in enumerate(batch):
            if getattr(value, "dtype", None) is not stacked.dtype and not _is_float(value):
                own = torch.as_tensor(value)
                if not torch.equal(stacked[number].to(own.dtype), own):
                    raise ValueError(
                        f"The batch has both integers and floats in one field, and {stacked.dtype} cannot "
                        f"hold {value!r:.100}. Give the field one type in a map() first."
                    )
    return stacked


def _is_float(value: Any) -> bool:
    return (
        value.is_floating_point() if isinstance(value, torch.Tensor) else np.asarray(value).dtype.kind == "f"
    )


def _collate(batch: Sequence[Any], allocate: Allocate | None, exactly: bool) -> Any:
    first = batch[0]
    kind = type(first)
    if kind is torch.Tensor:
        stacked = _stack_tensors(batch, allocate)
        mixed = exactly and stacked.is_floating_point() and len(set(map(_dtype_of, batch))) > 1
        return _check_unrounded(batch, stacked) if mixed else stacked
    if kind is tuple or kind is list:
        try:
            columns = list(zip(*batch, strict=True))
        except (TypeError, ValueError):
            return default_collate(batch)  # type: ignore[arg-type]
        return [_collate(column, allocate, exactly) for column in columns]
    if kind is dict:
        fields = {}
        try:
            for key in first:
                fields[key] = _collate([sample[key] for sample in batch], allocate, exactly)
        except Exception as error:
            add_note(
                error, f"The samples' field {key!r} cannot be collated. Mend or drop it in a map() first."
            )
            raise
        if exactly:
            check_fields(batch)
        return fields
    if kind is int or kind is float:
        code, dtype = ("q", torch.int64) if kind is int else ("d", torch.float64)
        try:
            return torch.frombuffer(bytearray(struct.pack(f"{len(batch)}{code}", *batch)), dtype=dtype)
        except (struct.error, TypeError, ValueError):  # such as a float among integers
            pass
    elif kind is np.ndarray and (stacked := _stack_arrays(batch, allocate)) is not None:
        return stacked

    if exactly and kind in _NUMBERS and any(isinstance(value, float) for value in batch):
        return torch.tensor(batch, dtype=torch.float64)  # as if a float had come first

    def stack(tensors: Sequence[Any], collate_fn_map: Any) -> Any:
        return _stack_tensors(tensors, allocate)

    collated = collate_with(batch, collate_fn_map={**default_collate_fn_map, torch.Tensor: stack})
    if exactly:
        _check_nested_fields(batch)
        if len({getattr(value, "dtype", None) for value in batch}) > 1:
            _check_unrounded(batch, collated)
    return copy.copy(batch) if collated is batch else collated  # torch hands strings back in their list


def _stack_tensors(batch: Any, allocate: Allocate | None) -> Any:
    first = batch[0]
    if type(first) is not torch.Tensor or first.layout is not torch.strided or first.is_nested:
        return default_collate(batch)
    size = first.nbytes * len(batch)
    if allocate is not None and size >= ALLOCATE_FROM and first.is_cpu and not first.is_quantized:
        dtype = first.dtype
        try:
            # With `out`, torch would cast mixed dtypes down instead of promoting them.
            if all(tensor.dtype is dtype and not tensor.requires_grad for tensor in batch):
                out = torch.frombuffer(allocate(size), dtype=dtype).view(len(batch), *first.shape)
                return torch.stack(batch, out=out)
        except AttributeError:
            pass
    return torch.stack(batch)


def _stack_arrays(batch: Sequence[Any], allocate: Allocate | None) -> Any:
    first = batch[0]
    dtype, shape = first.dtype, first.shape
    if not stackable(dtype) or not shape or not first.size:
        return None
    if not all(type(each) is np.ndarray and each.dtype == dtype and each.shape == shape for each in batch):
        return None
    size = math.prod(shape) * len(batch) * dtype.itemsize
    if allocate is not None and size >= ALLOCATE_FROM:
        out = np.ndarray((len(batch), *shape), dtype, allocate(size))
    else:
        out = np.empty((len(batch), *shape), dtype)
    np.concatenate(batch, out=out.reshape(-1, *shape[1:]))
    return torch.from_numpy(out)
