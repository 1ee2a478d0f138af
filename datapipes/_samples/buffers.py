"""Which types of values cannot be changed in place, and a cache for facts about types."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, range, type(None)})


def per_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers the answers of a function of a class."""
    return functools.lru_cache(1024)(function)
