"""Each thread has a current accelerator of its own, and a new thread starts on the first."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def with_callers_device(work: Callable[P, T]) -> Callable[P, T]:
    """`work`, for a new thread on which "cuda" is to mean what it means on this one. It starts no device."""
    backends = [backend for backend in (torch.cuda, torch.xpu) if backend.is_initialized()]
    current = [(backend, backend.current_device()) for backend in backends]

    def on_that_device(*args: P.args, **kwargs: P.kwargs) -> T:
        for backend, index in current:
            backend.set_device(index)
        return work(*args, **kwargs)

    return on_that_device
