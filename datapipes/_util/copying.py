"""Copies of items that share nothing mutable with the original, at a fraction of `copy.deepcopy`'s cost."""

from __future__ import annotations

import copy
from collections import deque
from pathlib import PurePath
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import torch

from datapipes._util.torch_shim import PIPES

T = TypeVar("T")

IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, range, type(None)})

# A longer collection is data, not a set of buffers.
_NESTED_UP_TO = 4096


def copy_item(item: Any, depth: int = 8) -> Any:
    """A deep copy. What cannot be copied, such as an open file, is returned as it is."""
    kind = type(item)
    if kind in IMMUTABLE:
        return item
    if kind is torch.Tensor:
        return item.clone()
    if kind is np.ndarray and not item.dtype.hasobject:
        return item.copy(order="K")
    if depth:  # beyond that it may be a cycle, which deepcopy handles
        if kind is tuple or kind is list:
            flat = IMMUTABLE.issuperset(map(type, item))
            return kind(item if flat else [copy_item(part, depth - 1) for part in item])
        if kind is dict:
            return {key: copy_item(part, depth - 1) for key, part in item.items()}
    if isinstance(item, (*PIPES, PurePath)):
        return item
    try:
        return copy.deepcopy(item)
    except Exception:
        return item


def copy_buffers(value: Any, depth: int = 3) -> Any:
    """A copy of a collection and of the collections in it, which shares all other objects."""
    if not isinstance(value, list | dict | set | deque):
        return value
    twin = copy.copy(value)
    if depth and len(value) <= _NESTED_UP_TO and isinstance(twin, list | dict):
        for key, part in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
            if (own := copy_buffers(part, depth - 1)) is not part:
                twin[key] = own
    return twin


def copy_items(items: list[Any]) -> list[Any]:
    return items if IMMUTABLE.issuperset(map(type, items)) else [copy_item(item) for item in items]


def shallow_copy(value: T) -> T:
    """A new object with the same attributes. It bypasses `__getstate__`, which users write for pickling."""
    twin = object.__new__(type(value))
    for name, part in vars(value).items():
        own_method = isinstance(part, MethodType) and part.__self__ is value  # it would act on the original
        vars(twin)[name] = MethodType(part.__func__, twin) if own_method else part
    return twin
