"""Copies nested batches into page-locked memory, from which a GPU can read while it computes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from datapipes._samples.buffers import IMMUTABLE
from datapipes._samples.nested import fields, rebuild


def map_parts(fn: Callable[[Any], Any], value: Any, method: str) -> Any:
    """`value` with `fn` applied to each part that has that method. Containers keep their type."""
    if type(value) in IMMUTABLE or isinstance(value, type):
        return value
    if callable(getattr(type(value), method, None)):
        return fn(value)
    parts = fields(value) or {}
    changed = {key: new for key, part in parts.items() if (new := map_parts(fn, part, method)) is not part}
    return rebuild(value, {**parts, **changed}) if changed else value


def is_dense_on_cpu(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_cpu:
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_quantized)


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """A pinned copy from torch's host allocator, which reuses a buffer once all copies from it have ended."""
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()  # it refuses overlaps


def _needs_argument(method: Callable[..., Any]) -> bool:
    """torchdata passed the device, and torch passes nothing. An optional argument may mean anything else."""
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    except ValueError:  # a compiled method that tells no signature
        pass
    return False


def pin_memory_fn(data: Any, device: Any = None) -> Any:
    """Pin the dense CPU tensors of a nested batch. Without CUDA the batch is returned as it is.

    An object with a `pin_memory` method pins itself, and is given `device` only if it requires an argument.

    >>> pin_memory_fn({"x": torch.ones(2), "name": "a"})
    {'x': tensor([1., 1.]), 'name': 'a'}
    """
    if not torch.cuda.is_available():
        return data

    def pin(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return pinned(part) if is_dense_on_cpu(part) else part
        return part.pin_memory(device) if _needs_argument(part.pin_memory) else part.pin_memory()

    return map_parts(pin, data, "pin_memory")
