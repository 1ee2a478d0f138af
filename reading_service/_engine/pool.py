"""The training process's side of its workers: orders out, replies in, restarts and time-outs.

Invariants: each worker answers its tickets in order. A ticket always describes the work that is still
missing, so sending it to a new worker continues the stream. Whoever uses the pool holds `lock`.
"""

from __future__ import annotations

import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from datapipes._core.errors import add_note, warn
from reading_service._engine.protocol import Ask, Cancel, Died, Order, Ready, Reply, go_on
from reading_service._plan.placement import Workers
from reading_service._transport.errors import Carried

if TYPE_CHECKING:
    from reading_service._engine.flow import Flow

T = TypeVar("T")


class Crew(ABC):
    """All that a kind of worker supplies. Each worker runs `worker.serve`, and first sends `Ready`."""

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

    def spare_buffers(self, worker: int) -> int:
        """How many replies this worker could write into memory that only it can reuse."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Free what the crew itself holds, after its workers were killed."""


def drain(inbox: SimpleQueue[T | None], timeout: float | None) -> list[T]:
    """Wait for an entry, and return all that are there. None only ends the wait."""
    entries = []
    with suppress(Empty):
        entries.append(inbox.get(timeout != 0, timeout or None))
        while not inbox.empty():
            entries.append(inbox.get_nowait())
    return [entry for entry in entries if entry is not None]


@dataclass(slots=True, eq=False)
class Ticket:
    flow: Flow
    order: Order
    worker: int
    replies: deque[Reply] = field(default_factory=deque)
    deaths: int = 0  # since its last record
    singly: bool = False


class PassClosed(RuntimeError):
    """Raised in a prefetch thread that still reads a pass after it was closed."""

    def __init__(self, message: str = "This pass was closed.") -> None:
        super().__init__(message)


class Pool:
    def __init__(self, crew: Crew, settings: Workers) -> None:
        self.crew, self.settings = crew, settings
        self.lock = threading.RLock()
        self.restarts = 0
        self._pid = os.getpid()
        self.queues: list[deque[Ticket]] = [deque() for _ in range(settings.count)]
        self._jobs: list[dict[int, Flow]] = [{} for _ in self.queues]  # that each worker knows
        self._running: set[int] = set()
        self._ready: set[int] = set()
        self._false_starts = [0] * settings.count  # deaths in a row before `Ready`
        self._asks: deque[tuple[int, Ask]] = deque()
        self._paused: dict[int, int] = {}  # by worker: the job in which it waits for `go_on`
        self._waited = 0.0  # seconds spent waiting for workers; the time of users' code here is not theirs
        self._heard = [0.0] * settings.count  # on that clock

    def start(self) -> None:
        if self._pid != os.getpid():  # the loader came here through a fork, and needs workers of its own
            self.stop()
            self._pid = os.getpid()
        for worker in range(len(self.queues)):
            if worker not in self._running:
                self.crew.start(worker)
                self._running.add(worker)

    def stop(self) -> None:
        """End all workers and forget their work. `start` gives new ones."""
        workers, self._running = sorted(self._running), set()
        self._ready.clear()
        self._asks.clear()
        self._paused.clear()
        self._false_starts = [0] * len(self.queues)
        for queue, jobs in zip(self.queues, self._jobs):
            for flow in jobs.values():
                flow.closed = True
            queue.clear()
            jobs.clear()
        self.crew.kill(workers)

    def submit(self, flow: Flow, order: Order, worker: int) -> Ticket:
        ticket = Ticket(flow, order, worker)
        self.queues[worker].append(ticket)
        self._send(ticket)
        return ticket

    def _send(self, ticket: Ticket) -> None:
        order, known = ticket.order, self._jobs[ticket.worker]
        if ticket.singly:
            order = order._replace(singly=True)
        if order.job_id not in known:
            known[order.job_id] = ticket.flow
            order = order._replace(job=ticket.flow.job_now())
        self.crew.send(ticket.worker, order)

    def cancel(self, job_id: int) -> None:
        for worker, known in enumerate(self._jobs):
            if job_id in known:
                del known[job_id]
                self.crew.send(worker, Cancel(job_id))

    def unlocked(self, flow: Flow, work: Callable[[Any], T], argument: Any) -> T:
        """Run users' code without the lock, so that a pass can be closed while that code is stuck."""
        self.lock.release()
        try:
            result = work(argument)
        finally:
            self.lock.acquire()
        if flow.closed:
            raise PassClosed
        return result

    def next_reply(self, ticket: Ticket) -> Reply:
        """Wait for the ticket's next reply, and keep the workers busy meanwhile."""
        if self._pid != os.getpid():
            raise RuntimeError("This pass began in another process, before a fork. Call iter(loader) again.")
        flow, worker = ticket.flow, ticket.worker
        limit, began = self.settings.timeout, self._waited
        left: float | None = 0
        while not flow.closed:
            self._receive(left)
            while self._asks and not flow.closed:
                self._answer(*self._asks.popleft())
            if flow.closed:
                break
            reply = ticket.replies.popleft() if ticket.replies else None
            if worker in self._paused and (reply is None or reply.paused):
                job_id = self._paused.pop(worker)
                if job_id in self._jobs[worker]:
                    self.crew.send(worker, go_on(job_id))
            if reply is not None:
                return reply
            flow.fill()
            left = None if limit is None else max(began, self._heard[worker]) + limit - self._waited
            if left is not None and left <= 0:
                raise TimeoutError(
                    f"Worker {worker} sent nothing for {limit:g} s, while the loader waited for "
                    f"{flow.describe(ticket.order)}. If that work is just slow, raise timeout=. "
                    f"The worker's stack:\n{self.crew.stack(worker)}"
                )
        raise PassClosed

    def _answer(self, worker: int, ask: Ask) -> None:
        if (flow := self._jobs[worker].get(ask.job_id)) is not None and not flow.closed:
            self.crew.send(worker, self.unlocked(flow, flow.answer, ask))

    def _receive(self, timeout: float | None) -> None:
        start = time.monotonic()
        messages = self.crew.receive(timeout)
        self._waited += time.monotonic() - start
        for worker, message in messages:
            self._heard[worker] = self._waited
            if isinstance(message, Reply):
                queue = self.queues[worker]
                ticket = queue.popleft() if message.final else queue[0]
                if not ticket.flow.closed:
                    if message.paused:
                        self._paused[worker] = ticket.flow.id
                    ticket.flow.received(ticket, message)
            elif isinstance(message, Ask):
                self._asks.append((worker, message))
            elif isinstance(message, Ready):
                if message.error is not None:
                    add_note(message.error.error, f"Worker {worker} could not start.")
                    raise message.error.error
                self._ready.add(worker)
                self._false_starts[worker] = 0
            else:
                self._replace(worker, message)

    def _replace(self, worker: int, death: Died) -> None:
        started = worker in self._ready
        self._false_starts[worker] += not started
        if not started and (death.by_itself or self._false_starts[worker] > self.settings.max_restarts):
            raise RuntimeError(
                f"Worker {worker} {death.how} before it could start; any error of its own is printed above. "
                'With spawn or forkserver, keep the training code under `if __name__ == "__main__":`.'
            )
        self.crew.kill([worker])
        self._ready.discard(worker)
        self._jobs[worker].clear()
        self._paused.pop(worker, None)
        self._asks = deque(entry for entry in self._asks if entry[0] != worker)
        queue = self.queues[worker]
        at, gave_up = "", False
        if started and queue and not queue[0].flow.closed:
            first = queue[0]
            order = first.order._replace(size=1) if first.singly else first.order
            first.deaths, first.singly = first.deaths + 1, True
            at = f" at {first.flow.describe(order)}"
            if gave_up := first.deaths > self.settings.max_restarts:
                hint = " SIGKILL often means too little memory." * ("SIGKILL" in death.how)
                error = RuntimeError(
                    f"Worker {worker} {death.how}{at}, after {first.deaths - 1} restarts there "
                    f"(max_restarts).{hint} To debug that work, run it without workers."
                )
                # Other lanes go on, since some of their outputs come before this place.
                for ticket in [t for t in queue if t.flow is first.flow and t.order.lane == order.lane]:
                    queue.remove(ticket)
                    first.flow.received(ticket, Reply(error=Carried(error)))
        self.queues[worker] = deque(ticket for ticket in queue if not ticket.flow.closed)
        self.restarts += 1
        self.crew.start(worker)
        for ticket in self.queues[worker]:
            self._send(ticket)
        if not gave_up:
            warn(
                f"Worker {worker} {death.how}{at}. A new one takes over; the data is unchanged.",
                RuntimeWarning,
            )
