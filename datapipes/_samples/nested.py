"""One walk over nested mappings, lists, tuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the parts of a container by key, index or attribute name, and None for anything else."""
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """Return a new container of the type of ``like`` that holds ``parts``."""
    if isinstance(like, (list, tuple)):
        make = getattr(like, "_make", type(like))  # A named tuple's constructor takes no iterable.
        return make(list(parts.values()))
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return parts
    result = copy.copy(like)
    for key, part in parts.items():
        if isinstance(result, MutableMapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # The dataclass may be frozen.
    return result


def map_tensors(fn: Callable[[str, torch.Tensor], Any], value: Any, path: str) -> Any:
    """Return ``value`` with each tensor replaced by ``fn(its path, tensor)``."""
    if isinstance(value, torch.Tensor):
        return fn(path, value)
    parts = fields(value)
    if parts is None:
        return value
    return rebuild(value, {key: map_tensors(fn, part, f"{path}[{key!r}]") for key, part in parts.items()})
