"""A `ShardedOptimizer` under Accelerate, which asks all ranks for a `state_dict()` that only one has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def sharded_in(optimizer: Any) -> Any:
    """The `ShardedOptimizer` that this is or wraps, or None. Nothing may import its module."""
    while optimizer is not None and "_share_is_enough" not in getattr(optimizer, "__dict__", ()):
        optimizer = getattr(optimizer, "optimizer", None)
    return optimizer


@contextmanager
def being_prepared(optimizer: Any) -> Iterator[None]:
    """Accelerate moves an optimizer's state to the device and loads it again. A rank's share will do."""
    sharded = sharded_in(optimizer)
    if sharded is not None:
        sharded._share_is_enough = True
    try:
        yield
    finally:
        if sharded is not None:
            sharded._share_is_enough = False


def before_saving(accelerator: Any) -> None:
    """Bring each state to the first rank. The answers of the others are thrown away."""
    if not accelerator.project_configuration.save_on_each_node:
        for sharded in filter(None, map(sharded_in, accelerator._optimizers)):
            if sharded._consolidated_on != 0:
                sharded.consolidate_state_dict()
            sharded._share_is_enough = not accelerator.is_main_process
