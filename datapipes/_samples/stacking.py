"""Writes samples that are alike into one stack for each field, each sample as soon as it is made.

That is the only copy that a sample needs on its way into a batch. A stack can also give its samples back, and
it pickles much quicker than they do.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from datapipes._samples.buffers import IMMUTABLE
from datapipes._samples.collate import ALLOCATE_FROM, Allocate, collate_exactly, stackable
from datapipes._samples.copying import copies_of, copy_item
from datapipes._samples.gathering import empty_batch

# Up to so many bytes, reading a tensor's memory is quicker than any call of torch's, and keeps the GIL.
_SMALL = 1 << 13
_DEEPEST = 8  # levels of a sample; beyond that it may be a cycle
_PLAIN_DTYPES = {
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}
_SCALARS = IMMUTABLE | {np.dtype(code).type for code in "?bBhHiIlLqQefdSU"}

Add = Callable[[Any], None]


class _Unlike(Exception):
    """A sample does not fit those before it."""


def _refuse() -> NoReturn:
    raise _Unlike


class _Field:
    """One field of the samples. This kind takes any value, and keeps a copy."""

    column: type = list  # what torch gives strings in: a list if they come from dicts, or else a tuple

    def __init__(self) -> None:
        self._values: list[Any] = []

    def adder(self) -> Add:
        """The function that adds a value, or raises. It is a closure, since it runs for each sample."""
        return lambda value: self._values.append(copy_item(value))

    def rows(self, count: int) -> Iterator[Any]:
        """The first `count` values, each with memory of its own."""
        return islice(self._values, count)

    def collated(self, count: int) -> Any:
        return collate_exactly(None, self.column(self._values[:count]))


class _Scalars(_Field):
    def adder(self) -> Add:
        append = self._values.append
        return lambda value: append(value if type(value) in _SCALARS else _refuse())


class _SmallTensors(_Field):
    def __init__(self, first: torch.Tensor) -> None:
        self._shape, self._dtype, self._data = first.shape, first.dtype, bytearray()

    def adder(self) -> Add:
        shape, dtype, extend = self._shape, self._dtype, self._data.extend
        bytes_at = (ctypes.c_char * (shape.numel() * dtype.itemsize)).from_address

        def add(value: Any) -> None:
            # Of a tensor that is sparse or nested, one of these raises.
            if type(value) is not Tensor or value.dtype is not dtype or value.shape != shape:
                raise _Unlike
            if not value.is_cpu or value.requires_grad or value.__dict__ or value.is_neg():
                raise _Unlike
            if not value.is_contiguous():
                value = value.contiguous()
            if not (address := value.data_ptr()):
                raise _Unlike
            extend(bytes_at(address))

        return add

    def rows(self, count: int) -> Iterator[Any]:
        if self._dtype is torch.bfloat16:
            return map(torch.clone, self.collated(count).unbind())
        return map(torch.from_numpy, map(np.array, self.collated(count).numpy()))

    def collated(self, count: int) -> Any:
        return torch.frombuffer(self._data, dtype=self._dtype, count=count * self._shape.numel()).view(
            count, *self._shape
        )


class _Buffers(_Field):
    """Arrays or large tensors, which are written into a stack that is made beforehand."""

    def __init__(self, first: Any, capacity: int, allocate: Allocate | None) -> None:
        self._kind: Any = type(first)
        self._count = 0
        if self._kind is np.ndarray:
            self._stack = empty_batch((capacity, *first.shape), first.dtype, allocate)
        elif allocate is not None and (size := first.nbytes * capacity) >= ALLOCATE_FROM:
            self._stack = torch.frombuffer(allocate(size), dtype=first.dtype).view(capacity, *first.shape)
        else:
            self._stack = first.new_empty((capacity, *first.shape))

    def adder(self) -> Add:
        kind, stack, dtype, shape = self._kind, self._stack, self._stack.dtype, self._stack.shape[1:]

        def add(value: Any) -> None:
            if type(value) is not kind or value.dtype != dtype or value.shape != shape:
                raise _Unlike
            stack[self._count] = value if kind is np.ndarray or _is_plain(value) else _refuse()
            self._count += 1

        return add

    def rows(self, count: int) -> Iterator[Any]:
        # Views would each keep the whole stack alive.
        return map(np.array if self._kind is np.ndarray else torch.clone, self._stack[:count])

    def collated(self, count: int) -> Any:
        stack = self._stack if count == len(self._stack) else self._stack[:count]
        return torch.from_numpy(stack) if self._kind is np.ndarray else stack


class _Sequences(_Field):
    def __init__(self, kind: Any, fields: list[_Field]) -> None:
        self._kind, self.fields = kind, fields
        for field in fields:
            field.column = tuple

    def adder(self) -> Add:
        kind, adders = self._kind, [field.adder() for field in self.fields]

        def add_pair(value: Any) -> None:
            if type(value) is not kind:
                raise _Unlike
            one, other = value
            add_one(one)
            add_other(other)

        def add(value: Any) -> None:
            if type(value) is not kind or len(value) != len(adders):
                raise _Unlike
            for add_part, part in zip(adders, value):
                add_part(part)

        add_one, add_other = adders[0], adders[-1]
        return add_pair if len(adders) == 2 else add

    def rows(self, count: int) -> Iterator[Any]:
        return map(self._kind, zip(*(field.rows(count) for field in self.fields)))

    def collated(self, count: int) -> Any:
        return [field.collated(count) for field in self.fields]


class _Dicts(_Sequences):
    def __init__(self, keys: tuple[Any, ...], fields: list[_Field]) -> None:
        self._kind, self.fields, self._keys = tuple, fields, keys

    def adder(self) -> Add:
        keys, adders = self._keys, [field.adder() for field in self.fields]

        def add(value: Any) -> None:
            if type(value) is not dict or tuple(value) != keys:
                raise _Unlike
            for add_part, part in zip(adders, value.values()):
                add_part(part)

        return add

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
            small = is_tensor and value.nbytes <= _SMALL
            return _SmallTensors(value) if small else _Buffers(value, capacity, allocate)
        self.is_light = False
        return _Field()

    def fill(self, samples: Iterable[Any]) -> list[Any]:
        """Copy the samples in. It stops at one that is unlike the first, and returns that in a list."""
        add, count = self._root.adder(), self._count
        try:
            for sample in samples:
                try:
                    add(sample)
                except (_Unlike, RuntimeError, ValueError):
                    return [sample]
                count += 1
            return []
        finally:
            self._count = count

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
        if (kind := type(first)) in _SCALARS:
            return [first] + [sample if type(sample) is kind else copy_item(sample) for sample in samples]
        if not (stack := Stack(first, capacity, allocate)).has_buffers:
            return [copy_item(first), *copies_of(samples)]
        unlike = stack.fill(chain([first], samples))
        return [*stack, *copies_of(chain(unlike, samples))] if unlike else stack
    return []
