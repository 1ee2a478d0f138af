"""`pin_memory=True`: torch's own pinning, which for workers' batches runs on a thread beside the loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from dataloader2._drop_in.torch_worker import Record, attempt
from datapipes._core.cursor import END
from datapipes._errors.errors import warn
from datapipes._threads.daemons import DaemonExecutor
from datapipes._torch_shim import pin_as_torch
from reading_service._protocol.remote_error import RemoteError


def pins(loader: DataLoader[Any]) -> bool:
    """Whether its batches are to be pinned. Warns where torch does."""
    if not loader.pin_memory:
        return False
    if loader.pin_memory_device:
        warn(f"pin_memory_device={loader.pin_memory_device!r} is deprecated and has no effect.")
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device is None or device.type == "mps":
        warn("'pin_memory' argument is set as true but no accelerator that pins memory is found.")
        return False
    return True


class Pinner:
    """A thread on the caller's device. On another, pinning would start a context there."""

    def __init__(self) -> None:
        device = torch.accelerator.current_device_index()
        self._thread = DaemonExecutor(1, "dataloader2-pin", _start_thread, (device,))

    def start(self, records: Iterable[Record]) -> Iterator[Record]:
        """Begin to pin these records. Taking one from the result waits for it."""
        futures = [self._thread.submit(_pinned, record) for record in records]
        return (future.result() for future in futures)

    def close(self) -> None:
        self._thread.shutdown()


def _start_thread(device: int) -> None:
    torch.set_num_threads(1)  # or each copy would take all cores from the workers
    torch.accelerator.set_device_index(device)


def _pinned(record: Record) -> Record:
    output = record[0]
    return (
        record
        if output is END or type(output) is RemoteError
        else (attempt(pin_as_torch, output), *record[1:])
    )
