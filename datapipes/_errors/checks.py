"""Checks of arguments and of optional dependencies."""

from __future__ import annotations

import importlib
import operator
from typing import Any


def at_least(minimum: int, name: str, value: Any) -> int:
    """Return `value` as an int, or raise an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value!r}.")
    return operator.index(value)


def check_callable(name: str, value: Any) -> Any:
    """Return `value`, or raise an error that names the argument."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r:.100}. Pass it without calling it.")
    return value


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This feature needs the module {module!r}. Install dataloader2 with its [{extra}] extra."
        ) from error
