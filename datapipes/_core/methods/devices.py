"""Method forms of the stages that bring batches to the accelerator."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from datapipes._core.methods.late import stages

if TYPE_CHECKING:
    import torch

    from datapipes.iter import IterDataPipe

T_co = TypeVar("T_co", covariant=True)


class DeviceMethods(Generic[T_co]):
    """Mixed into `IterDataPipe`."""

    def pin_memory(
        self,
        device: torch.device | str | int | None = None,
        pin_memory_fn: Callable[[Any, Any], Any] | None = None,
    ) -> IterDataPipe[T_co]:
        """Copy each batch into pinned memory. See `PinMemory`."""
        if pin_memory_fn is None:
            return stages.PinMemory(self, device)
        return stages.PinMemory(self, device, pin_memory_fn)

    def to_device(self, device: torch.device | str | int) -> IterDataPipe[T_co]:
        """Move the tensors of each batch to `device`. See `DeviceMover`."""
        return stages.DeviceMover(self, device)
