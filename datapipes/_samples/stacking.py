"""Writes samples that are alike into one stack for each field, each sample as soon as it is made.

That is the only copy that a sample needs on its way into a batch. A stack can also give its samples back, and
it pickles much quicker than they do.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch

from datapipes._samples.buffers import IMMUTABLE
from datapipes._samples.collate import ALLOCATE_FROM, Allocate, collate_exactly, stackable
from datapipes._samples.copying import copies_of, copy_item

# Up to so many bytes, reading a tensor's memory is quicker than any call of torch's, and keeps the GIL.
_SMALL = 1 << 13
_DEEPEST = 8  # levels of a sample; beyond that it may be a cycle
_PLAIN_DTYPES = {
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}
_SCALARS = IMMUTABLE | {np.dtype(code).type for code in "?bBhHiIlLqQefdSU"}


class _Unlike(Exception):
    """A sample does not fit those before it."""


class _Field:
    """One field of the samples. This kind takes any value, and keeps a copy."""

    def __init__(self) -> None:
        self._values: list[Any] = []

    def add(self, value: Any) -> None:
        self._values.append(value if type(value) in _SCALARS else copy_item(value))

    def rows(self, count: int) -> Iterator[Any]:
        """The first `count` values, each with memory of its own."""
        return islice(self._values, count)

    def collated(self, count: int) -> Any:
        return collate_exactly(None, self._values[:count])


class _Scalars(_Field):
    def add(self, value: Any) -> None:
        if type(value) not in _SCALARS:
            raise _Unlike
        self._values.append(value)


class _SmallTensors(_Field):
    def __init__(self, first: torch.Tensor) -> None:
        self._shape, self._dtype, self._size, self._data = first.shape, first.dtype, first.nbytes, bytearray()

    def add(self, value: Any) -> None:
        if type(value) is not torch.Tensor or value.dtype is not self._dtype or not _is_plain(value):
            raise _Unlike
        dense = value if value.is_contiguous() else value.contiguous()
        if value.shape != self._shape or value.is_neg() or not (address := dense.data_ptr()):
            raise _Unlike
        self._data += (ctypes.c_char * self._size).from_address(address)

    def rows(self, count: int) -> Iterator[Any]:
        if self._dtype is torch.bfloat16:
            return map(torch.clone, self.collated(count).unbind())
        return map(torch.from_numpy, map(np.array, self.collated(count).numpy()))

    def collated(self, count: int) -> Any:
        return torch.frombuffer(self._data, dtype=self._dtype, count=count * self._shape.numel()).view(
            count, *self._shape
        )


class _Tensors(_Field):
    def __init__(self, first: torch.Tensor, capacity: int, allocate: Allocate | None) -> None:
        self._shape, self._count = first.shape, 0
        if allocate is not None and (size := first.nbytes * capacity) >= ALLOCATE_FROM:
            self._stack = torch.frombuffer(allocate(size), dtype=first.dtype).view(capacity, *first.shape)
        else:
            self._stack = first.new_empty((capacity, *first.shape))

    def add(self, value: Any) -> None:
        alike = type(value) is torch.Tensor and value.dtype is self._stack.dtype and _is_plain(value)
        if not alike or value.shape != self._shape:
            raise _Unlike
        self._stack[self._count] = value
        self._count += 1

    def rows(self, count: int) -> Iterator[Any]:
        return map(torch.clone, self.collated(count).unbind())

    def collated(self, count: int) -> Any:
        return self._stack if count == len(self._stack) else self._stack[:count]


class _Arrays(_Field):
    def __init__(self, first: np.ndarray[Any, Any], capacity: int, allocate: Allocate | None) -> None:
        self._shape, self._dtype, self._count = first.shape, first.dtype, 0
        size = first.nbytes * capacity
        memory = allocate(size) if allocate is not None and size >= ALLOCATE_FROM else None
        self._stack = np.ndarray((capacity, *first.shape), first.dtype, memory)

    def add(self, value: Any) -> None:
        if type(value) is not np.ndarray or value.dtype != self._dtype or value.shape != self._shape:
            raise _Unlike
        self._stack[self._count] = value
        self._count += 1

    def rows(self, count: int) -> Iterator[Any]:
        return map(np.array, self._stack[:count])  # views would each keep the whole stack alive

    def collated(self, count: int) -> Any:
        return torch.from_numpy(self._stack[:count])


class _Sequences(_Field):
    def __init__(self, kind: type, fields: list[_Field]) -> None:
        self._kind, self.fields = kind, fields

    def add(self, value: Any) -> None:
        if type(value) is not self._kind or len(value) != len(self.fields):
            raise _Unlike
        for field, part in zip(self.fields, value):
            field.add(part)

    def rows(self, count: int) -> Iterator[Any]:
        return map(self._kind, zip(*(field.rows(count) for field in self.fields)))

    def collated(self, count: int) -> Any:
        return [field.collated(count) for field in self.fields]


class _Dicts(_Sequences):
    def __init__(self, keys: tuple[Any, ...], fields: list[_Field]) -> None:
        super().__init__(tuple, fields)
        self._keys = keys

    def add(self, value: Any) -> None:
        if type(value) is not dict or tuple(value) != self._keys:
            raise _Unlike
        for field, part in zip(self.fields, value.values()):
            field.add(part)

    def rows(self, count: int) -> Iterator[Any]:
        return map(dict, map(zip, repeat(self._keys), super().rows(count)))

    def collated(self, count: int) -> Any:
        return dict(zip(self._keys, super().collated(count)))


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is nothing but values in this process's memory."""
    special = tensor.requires_grad or tensor.is_nested or tensor.__dict__
    return tensor.is_cpu and tensor.layout is torch.strided and not special


class Stack:
    """Room for `capacity` samples like `first`. Iterating gives back those that were added."""

    def __init__(self, first: Any, capacity: int, allocate: Allocate | None = None) -> None:
        self._count = 0
        self.has_buffers = False  # some field is a stack of arrays or tensors
        self.is_light = True  # each field is a number, a string, or a small array or tensor of its own
        self._root = self._field_for(first, capacity, allocate, set(), _DEEPEST)

    def _field_for(
        self, value: Any, capacity: int, allocate: Allocate | None, seen: set[int], depth: int
    ) -> _Field:
        kind = type(value)
        if kind in _SCALARS:
            return _Scalars()
        self.is_light &= id(value) not in seen
        seen.add(id(value))
        # A list of numbers, such as token ids, is copied quicker as a whole.
        if (kind is dict or kind is tuple or (kind is list and len(value) <= _DEEPEST)) and value and depth:
            parts = value.values() if kind is dict else value
            fields = [self._field_for(part, capacity, allocate, seen, depth - 1) for part in parts]
            return _Dicts(tuple(value), fields) if kind is dict else _Sequences(kind, fields)
        is_tensor = kind is torch.Tensor and value.dtype in _PLAIN_DTYPES and _is_plain(value)
        if (is_tensor or (kind is np.ndarray and value.ndim and stackable(value.dtype))) and value.nbytes:
            self.has_buffers = True
            self.is_light &= value.nbytes <= _SMALL
            if not is_tensor:
                return _Arrays(value, capacity, allocate)
            return _SmallTensors(value) if value.nbytes <= _SMALL else _Tensors(value, capacity, allocate)
        self.is_light = False
        return _Field()

    def add(self, sample: Any) -> bool:
        """Copy a sample in. False if it is unlike the first, and then no other may be added."""
        try:
            self._root.add(sample)
        except _Unlike:
            return False
        self._count += 1
        return True

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return self._root.rows(self._count) if self._count else iter(())

    def collated(self) -> Any:
        """What default collation makes of the samples."""
        return self._root.collated(self._count)


def stacked(capacity: int, allocate: Allocate | None, samples: Iterator[Any]) -> Stack | list[Any]:
    """Copies of at most `capacity` samples: a stack if they are alike and hold arrays, or else a list."""
    for first in samples:
        if type(first) in _SCALARS or not (stack := Stack(first, capacity, allocate)).has_buffers:
            return [copy_item(first), *copies_of(samples)]
        add, sample = stack.add, first
        if add(first):
            for sample in samples:
                if not add(sample):
                    break
            else:
                return stack
        return [*stack, copy_item(sample), *copies_of(samples)]
    return []
