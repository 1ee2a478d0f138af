"""A crew of threads. Records are passed as they are; a stuck thread can only be left behind."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from reading_service._engine.pool import Crew
from reading_service._engine.protocol import Ask, Died, Ready, Reply, Setup
from reading_service._engine.worker import Channel, serve
from reading_service._transport.recycling import Recycler

_GRACE_SECONDS = 1.0


def _size(value: Any, depth: int = 6) -> int:
    """Roughly the bytes that a record holds. Of a long list, the first item speaks for all."""
    if isinstance(value, torch.Tensor):
        return value.numel() * value.itemsize
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if not depth or not isinstance(value, list | tuple | dict):
        return 0
    parts = list(value.values()) if isinstance(value, dict) else value
    if len(parts) > 8 and not isinstance(value, dict):
        return len(parts) * _size(parts[0], depth - 1)
    return sum(_size(part, depth - 1) for part in parts)


class _ThreadChannel(Channel):
    def __init__(self, worker: int, outbox: SimpleQueue[Any]) -> None:
        super().__init__()
        self._worker, self._outbox = worker, outbox
        self._recycler = Recycler()

    def allocate(self, nbytes: int) -> Any:
        return self._recycler.allocate(nbytes)

    def pack(self, record: Any) -> Any:
        self.nbytes += _size(record[0])
        return record

    def send(self, message: Reply | Ask | Ready | Died) -> None:
        self._outbox.put((self._worker, self, message))


def _work(setup: Setup, worker: int, count: int, channel: _ThreadChannel) -> None:
    channel.send(Ready())
    try:
        serve(setup, worker, count, channel)
    except BaseException as error:  # from cleaning up; the errors of orders travel in replies
        channel.send(Died(f"ended with {error!r}", by_itself=True))


class ThreadCrew(Crew):
    def __init__(self, setup: Setup, count: int) -> None:
        self._setup, self._count = setup, count
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._threads: dict[int, tuple[threading.Thread, _ThreadChannel]] = {}

    def start(self, worker: int) -> None:
        channel = _ThreadChannel(worker, self._inbox)
        arguments = (self._setup, worker, self._count, channel)
        thread = threading.Thread(target=_work, args=arguments, name=f"dataloader2-{worker}", daemon=True)
        self._threads[worker] = (thread, channel)
        thread.start()

    def send(self, worker: int, message: Any) -> None:
        self._threads[worker][1].deliver(message)

    def receive(self, timeout: float | None) -> list[tuple[int, Any]]:
        entries = []
        with suppress(Empty):
            entries.append(self._inbox.get(timeout != 0, timeout or None))
            while not self._inbox.empty():
                entries.append(self._inbox.get_nowait())
        return [(entry[0], entry[2]) for entry in entries if entry is not None and not entry[1].closed]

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
