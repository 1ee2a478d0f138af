"""The buffers of a sample: the arrays, tensors, lists and dicts in it, which can be changed in place."""

from __future__ import annotations

import ctypes
import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from datapipes._samples.nested import fields

IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, range, type(None)})
DEEPEST = 8  # levels of a sample; beyond that it may be a cycle

_DICTS = (dict, OrderedDict, defaultdict)
_CHECKED_BYTES = 4096  # of each array, evenly spread
_LONG = 64  # a longer list that starts and ends with a number or a string is taken to hold nothing else


def is_array(value: Any) -> bool:
    """Whether this is a writable array or tensor that is nothing but values in this process's memory."""
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap:
        return value.flags.writeable and not value.dtype.hasobject
    if kind is not torch.Tensor or not value.is_cpu or value.layout is not torch.strided:
        return False
    special = value.requires_grad or value.is_nested or value.is_quantized or value.__dict__
    return not (special or (torch.cuda.is_initialized() and value.is_pinned()))


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """What a record holds, by key. None for anything that is not known to be a mere record."""
    kind = type(value)
    if kind in _DICTS:
        return value
    if kind is tuple or kind is list:
        flat = len(value) > _LONG and type(value[0]) in IMMUTABLE and type(value[-1]) in IMMUTABLE
        return {} if flat else dict(enumerate(value))
    if kind is SimpleNamespace:
        return vars(value)
    if kind is bytearray or kind is set:
        return {}
    named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make")
    return fields(value) if named_tuple or dataclasses.is_dataclass(kind) else None


def is_changeable(record: Any) -> bool:
    frozen = dataclasses.is_dataclass(record) and record.__dataclass_params__.frozen  # type: ignore[union-attr]
    return not (isinstance(record, tuple) or frozen)


def buffers_in(value: Any, depth: int = DEEPEST) -> Iterator[Any]:
    """The buffers of a sample, each record before what it holds."""
    if type(value) in IMMUTABLE:
        return
    if is_array(value):
        yield value
    elif depth and (parts := parts_of(value)) is not None:
        if is_changeable(value):
            yield value
        for part in list(parts.values()):
            yield from buffers_in(part, depth - 1)


def address_of(array: Any) -> int:
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.__array_interface__["data"][0]


def span_of(array: Any) -> range:
    """The addresses from an array's first byte to its last."""
    is_tensor = isinstance(array, torch.Tensor)
    strides = [step * array.itemsize for step in array.stride()] if is_tensor else array.strides
    reaches = [step * (size - 1) for step, size in zip(strides, array.shape)]
    start = address_of(array) + sum(reach for reach in reaches if reach < 0)
    return range(start, start + (sum(map(abs, reaches)) + array.itemsize if array.nbytes else 0))


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def bytes_at(span: range) -> NDArray[np.uint8]:
    """A view of that memory, which the caller must keep alive. `Tensor.numpy()` would mark the tensor."""
    return np.frombuffer(memoryview((ctypes.c_char * len(span)).from_address(span.start)), np.uint8)


def place_of(buffer: Any) -> int:
    """Equal for two buffers that are, or start at, the same memory."""
    return address_of(buffer) if is_array(buffer) else id(buffer)


def checksum(buffer: Any) -> int:
    """Of what a buffer holds now. It means something only in this process."""
    if is_array(buffer):
        span = span_of(buffer)
        return hash(bytes_at(span)[:: len(span) // _CHECKED_BYTES | 1].tobytes())
    values = buffer if type(buffer) in (list, set, bytearray) else (parts_of(buffer) or {}).values()
    first = list(islice(values, 256))
    return hash(tuple(value if type(value) in IMMUTABLE else id(value) for value in first))


def memory_owner(buffer: Any) -> Any:
    """The object that a NumPy array is a view of. Anything else is its own."""
    while isinstance(buffer, np.ndarray) and buffer.base is not None:
        buffer = buffer.base
    return buffer.obj if isinstance(buffer, memoryview) else buffer
