"""Small facts about values: which cannot be changed in place, and where an array's memory is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, range, type(None)})


def address_of(array: Any) -> int:
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.__array_interface__["data"][0]


def per_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers the answers of a function of a class."""
    return functools.lru_cache(1024)(function)
