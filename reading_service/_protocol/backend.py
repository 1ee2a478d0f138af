"""What a kind of worker supplies: a `WorkerBackend` for the training process, and a `Channel` each."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from reading_service._protocol.messages import Cancel, HeadItems, HeadRequest, Reply, Setup, WorkRequest

T = TypeVar("T")


class WorkerBackend(ABC):
    """All that a kind of worker supplies. Each worker runs `serve`, and first sends `Ready`."""

    @abstractmethod
    def start(self, worker: int) -> None:
        """Start a worker without waiting for it."""

    @abstractmethod
    def send(self, worker: int, message: Any) -> None:
        """Hand a message to the worker's `Channel.deliver`. If it is dead, `receive` will say so."""

    @abstractmethod
    def receive(self, timeout: float | None) -> list[tuple[int, Any]]:
        """Block until there are messages or a `Died`, `wake` is called, or the time is up."""

    @abstractmethod
    def wake(self) -> None:
        """Make `receive` return. Any thread may call it."""

    @abstractmethod
    def kill(self, workers: list[int]) -> None:
        """End these workers. Nothing more is received from them."""

    @abstractmethod
    def stack(self, worker: int) -> str:
        """What a worker is doing, as a Python stack."""

    @abstractmethod
    def renew(self, setup: Setup) -> None:
        """All workers were killed. Those that start from now on get this setup."""

    def spare_buffers(self, worker: int) -> int:
        """How many replies this worker could write into memory that only it can reuse."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Free what the backend itself holds, after its workers were killed."""


def drain(inbox: SimpleQueue[T | None], timeout: float | None) -> list[T]:
    """Wait for an entry, and return all that are there. None only ends the wait."""
    entries = []
    with suppress(Empty):
        entries.append(inbox.get(timeout != 0, timeout or None))
        while not inbox.empty():
            entries.append(inbox.get_nowait())
    return [entry for entry in entries if entry is not None]


class Channel:
    """A worker's side of its link to the training process. A subclass says how records and replies leave."""

    nbytes = 0  # of the records packed since the last reply
    part_seconds = 0.05  # a request that turns out to take longer is answered in parts

    def __init__(self) -> None:
        self.requests: SimpleQueue[WorkRequest | Cancel | None] = SimpleQueue()
        self.cancelled: set[int] = set()
        self.closed = False
        self._answers: dict[tuple[Any, ...], deque[HeadItems]] = {}  # two readers of a head may ask alike
        self._arrival = threading.Condition()

    def deliver(self, message: WorkRequest | Cancel | HeadItems | None) -> None:
        """Take a message from the training process, on any thread. None ends the worker."""
        if isinstance(message, WorkRequest):
            self.requests.put(message)
            return
        with self._arrival:
            if isinstance(message, HeadItems):
                self._answers.setdefault(message.key, deque()).append(message)
            elif message is None:
                self.closed = True
            else:
                self.cancelled.add(message.job_id)
                self._answers = {key: at for key, at in self._answers.items() if key[0] != message.job_id}
            self._arrival.notify_all()
        if not isinstance(message, HeadItems):
            self.requests.put(message)

    def over(self, job_id: int) -> bool:
        return self.closed or job_id in self.cancelled

    def wait_for(self, key: tuple[Any, ...]) -> HeadItems:
        with self._arrival:
            self._arrival.wait_for(lambda: key in self._answers or self.over(key[0]))
            if key not in self._answers:
                raise RuntimeError("This pass was closed.")
            return (self._answers[key] if len(self._answers[key]) > 1 else self._answers.pop(key)).popleft()

    def allocate(self, nbytes: int) -> Any:
        """A uint8 array for the last stage to write its output into."""
        raise NotImplementedError

    def pack(self, record: Any) -> Any:
        """A record as it travels. Adds its size to `nbytes`."""
        raise NotImplementedError

    def send(self, message: Reply | HeadRequest) -> None:
        """Send to the training process. A `HeadRequest` may come from a second thread."""
        raise NotImplementedError
