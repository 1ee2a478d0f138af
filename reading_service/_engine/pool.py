"""The training process's side of its workers: orders out, replies in, restarts and time-outs.

Invariants: each worker answers its tickets in order. A ticket always describes the work that is still
missing, so sending it to a new worker continues the stream. Whoever uses the pool holds `lock`.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from datapipes._core.errors import add_note, warn
from reading_service._engine.protocol import Ask, Cancel, Died, Order, Ready, Reply
from reading_service._plan.placement import Workers
from reading_service._transport.errors import Carried

if TYPE_CHECKING:
    from reading_service._engine.flow import Flow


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

    def close(self) -> None:  # noqa: B027
        """Free what the crew itself holds, after its workers were killed."""


@dataclass(slots=True)
class Ticket:
    flow: Flow
    order: Order
    worker: int
    replies: deque[Reply] = field(default_factory=deque)
    deaths: int = 0


class PassClosed(RuntimeError):
    """Raised in a prefetch thread that still reads a pass after it was closed."""


class Pool:
    def __init__(self, crew: Crew, settings: Workers) -> None:
        self.crew, self.settings = crew, settings
        self.lock = threading.RLock()
        self.restarts = 0
        self.queues: list[deque[Ticket]] = [deque() for _ in range(settings.count)]
        self._jobs: list[dict[int, Flow]] = [{} for _ in self.queues]  # that each worker knows
        self._running: set[int] = set()
        self._ready: set[int] = set()
        self._heard = [0.0] * settings.count

    def start(self) -> None:
        for worker in range(len(self.queues)):
            if worker not in self._running:
                self.crew.start(worker)
                self._running.add(worker)

    def stop(self) -> None:
        """End all workers and forget their work. `start` gives new ones."""
        workers, self._running = sorted(self._running), set()
        self._ready.clear()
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
        if order.job_id not in known:
            known[order.job_id] = ticket.flow
            order = order._replace(job=ticket.flow.job_now())
        self.crew.send(ticket.worker, order)

    def cancel(self, job_id: int) -> None:
        for worker, known in enumerate(self._jobs):
            if job_id in known:
                del known[job_id]
                self.crew.send(worker, Cancel(job_id))

    def next_reply(self, ticket: Ticket) -> Reply:
        """Wait for the ticket's next reply, and keep the workers busy meanwhile."""
        limit, began = self.settings.timeout, time.monotonic()
        self._receive(0)
        while True:
            if ticket.flow.closed:
                raise PassClosed("This pass was closed.")
            if ticket.replies:
                return ticket.replies.popleft()
            ticket.flow.fill()
            left = (
                None if limit is None else max(began, self._heard[ticket.worker]) + limit - time.monotonic()
            )
            if left is not None and left <= 0:
                raise TimeoutError(
                    f"Worker {ticket.worker} sent nothing for {limit:g} s, while the loader waited for "
                    f"{ticket.flow.describe(ticket.order)}. If that work is just slow, raise timeout=. "
                    f"The worker's stack:\n{self.crew.stack(ticket.worker)}"
                )
            self._receive(left)

    def _receive(self, timeout: float | None) -> None:
        for worker, message in self.crew.receive(timeout):
            self._heard[worker] = time.monotonic()
            if isinstance(message, Reply):
                queue = self.queues[worker]
                ticket = queue.popleft() if message.final else queue[0]
                if not ticket.flow.closed:
                    ticket.flow.received(ticket, message)
            elif isinstance(message, Ask):
                if (flow := self._jobs[worker].get(message.job_id)) is not None and not flow.closed:
                    self.crew.send(worker, flow.answer(message))
            elif isinstance(message, Ready):
                if message.error is not None:
                    add_note(message.error.error, f"Worker {worker} could not start.")
                    raise message.error.error
                self._ready.add(worker)
            else:
                self._replace(worker, message)

    def _replace(self, worker: int, death: Died) -> None:
        if death.by_itself and worker not in self._ready:
            raise RuntimeError(
                f"Worker {worker} {death.how} before it could start; its own error is printed above. With "
                'spawn or forkserver, keep the training code under `if __name__ == "__main__":`.'
            )
        self.crew.kill([worker])
        self._ready.discard(worker)
        self._jobs[worker].clear()
        queue = self.queues[worker]
        at, gave_up = "", False
        if queue and not queue[0].flow.closed:
            first = queue[0]
            first.deaths += 1
            at = f" at {first.flow.describe(first.order)}"
            if gave_up := first.deaths > self.settings.max_restarts:
                error = RuntimeError(
                    f"Worker {worker} {death.how}{at}, after {first.deaths - 1} restarts there (max_restarts). "
                    "SIGKILL often means too little memory. To debug that work, run it without workers."
                )
                for ticket in [ticket for ticket in queue if ticket.flow is first.flow]:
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
