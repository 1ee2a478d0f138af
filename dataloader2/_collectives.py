"""Where the data of a collective must be. NCCL takes only CUDA tensors, each rank's on its own GPU."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist


def device_types(group: dist.ProcessGroup | None) -> list[str]:
    """The kinds of device whose tensors `group` can send."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def device_for(group: dist.ProcessGroup | None, in_use: Iterable[torch.device] = ()) -> torch.device:
    """The CPU if `group` takes that. Otherwise a device `in_use` here, the group's own, or the current."""
    types = device_types(group)
    if "cpu" in types:
        return torch.device("cpu")
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
    return next((each for each in (*in_use, bound) if each and each.type in types), torch.device(types[0]))


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """torch sends objects from the current device, which is 0 on every rank that has not set another."""
    return nullcontext() if device.index is None else getattr(torch, device.type).device(device)


def gather_objects(value: Any, group: dist.ProcessGroup | None, device: torch.device) -> list[Any]:
    """Every rank's `value`, sent from what `device_for` gave."""
    values = [value] * dist.get_world_size(group)
    with made_current(device):
        dist.all_gather_object(values, value, group=group)
    return values
