"""The ranks that train one model together, and the few messages that they exchange between steps.

Messages use DDP's own group, from the training thread, and only while DDP is idle. So they pair up in
the same order on all ranks, on any backend, and no further group is needed.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from dataloader2._collectives import device_for, gather_objects

T = TypeVar("T")


class Replicas:
    """The ranks of a DDP model, or the one process of any other."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._device = device
        # torch.compile puts a module of its own around DDP.
        self._ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
        self._group = None if self._ddp is None else self._ddp.process_group
        self.count: int = 1 if self._ddp is None else dist.get_world_size(self._group)
        if self._ddp is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                f"There are {dist.get_world_size()} ranks but the model is a {type(model).__name__}. "
                "Pass the DistributedDataParallel wrapper itself; FSDP is not supported."
            )

    def no_sync(self) -> AbstractContextManager[Any]:
        """Return a context in which gradients only accumulate. It must cover the forward pass too."""
        return nullcontext() if self._ddp is None else self._ddp.no_sync()

    def average(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the mean of ``tensor`` over the ranks, overwriting it."""
        if self.count > 1:
            dist.all_reduce(tensor, group=self._group)
        return tensor / self.count

    def add_up(self, numbers: list[int]) -> list[int]:
        """Return the sum of each number over the ranks."""
        if self.count == 1:
            return numbers
        tensor = torch.tensor(numbers, device=self._device)
        dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Return every rank's ``value``."""
        if self.count == 1:
            return [value]
        return gather_objects(value, self._group, device_for(self._group, [self._device]))

    def ask_first(self, decide: Callable[[], T]) -> T:
        """Return on all ranks what ``decide`` returns on rank 0. If it raises, all ranks do."""
        if self._group is None or self.count == 1:
            return decide()
        source = dist.get_global_rank(self._group, 0)
        message: list[Any] = [None, None]
        try:
            if dist.get_rank() == source:
                message[0] = decide()
        except Exception as error:
            message[1] = repr(error)
            raise
        finally:
            dist.broadcast_object_list(message, source, group=self._group, device=self._device)
        if message[1] is not None:
            raise RuntimeError(f"Rank {source} failed to choose a batch size: {message[1]}")
        answer: T = message[0]
        return answer
