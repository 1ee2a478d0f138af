"""The backend of threads. Records are passed as they are; a stuck thread can only be left behind."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from datapipes._threads.devices import with_callers_device
from reading_service._protocol.backend import Channel, WorkerBackend, drain
from reading_service._protocol.messages import Died, HeadRequest, Ready, Reply, Setup
from reading_service._transport.recycling import Recycler
from reading_service._worker.serve import serve

_GRACE_SECONDS = 1.0
_COLLECTIONS, _STRINGS = (list, tuple, dict), (str, bytes, bytearray)


def _size(parts: Any, depth: int = 6) -> int:
    """Roughly the bytes that a collection holds. Of a long list, the first item speaks for all."""
    if isinstance(parts, dict):
        parts = list(parts.values())  # at once: another thread may be adding to it
    elif len(parts) > 8:
        return len(parts) * _size([parts[0]], depth)
    total = 0
    for part in parts:
        if isinstance(part, _COLLECTIONS):
            total += _size(part, depth - 1) if depth else 0
        elif isinstance(part, _STRINGS):
            total += len(part)
        elif isinstance(part, torch.Tensor):
            total += part.numel() * part.itemsize
        elif isinstance(part, np.ndarray):
            total += part.nbytes
    return total


class _ThreadChannel(Channel):
    def __init__(self, worker: int, outbox: SimpleQueue[Any], recycler: Recycler) -> None:
        super().__init__()
        self._worker, self._outbox, self._recycler = worker, outbox, recycler

    def allocate(self, nbytes: int) -> Any:
        return self._recycler.allocate(nbytes)

    def pack(self, record: Any) -> Any:
        self.nbytes += _size(record[:1])
        return record

    def send(self, message: Reply | HeadRequest | Ready | Died) -> None:
        self._outbox.put((self._worker, self, message))


def _work(setup: Setup, worker: int, count: int, channel: _ThreadChannel) -> None:
    channel.send(Ready())
    try:
        serve(setup, worker, count, channel)
    except BaseException as error:  # from cleaning up; the errors of requests travel in replies
        channel.send(Died(f"ended with {error!r}", by_itself=True))


class ThreadBackend(WorkerBackend):
    def __init__(self, setup: Setup, count: int) -> None:
        self._setup, self._count = setup, count
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._recycler = Recycler(count)
        self._threads: dict[int, tuple[threading.Thread, _ThreadChannel]] = {}

    def start(self, worker: int) -> None:
        channel = _ThreadChannel(worker, self._inbox, self._recycler)
        arguments = (self._setup, worker, self._count, channel)
        thread = threading.Thread(
            target=with_callers_device(_work), args=arguments, name=f"dataloader2-{worker}", daemon=True
        )
        self._threads[worker] = (thread, channel)
        thread.start()

    def renew(self, setup: Setup) -> None:
        self._setup = setup

    def send(self, worker: int, message: Any) -> None:
        self._threads[worker][1].deliver(message)

    def receive(self, timeout: float | None) -> list[tuple[int, Any]]:
        entries = drain(self._inbox, timeout)
        return [(worker, message) for worker, channel, message in entries if not channel.closed]

    def wake(self) -> None:
        self._inbox.put(None)

    def kill(self, workers: list[int]) -> None:
        ending = [self._threads.pop(worker) for worker in workers if worker in self._threads]
        for _, channel in ending:
            channel.deliver(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread, _ in ending:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def stack(self, worker: int) -> str:
        frame = sys._current_frames().get(self._threads[worker][0].ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else "none; the thread has ended"
