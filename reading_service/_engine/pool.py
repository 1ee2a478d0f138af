"""The training process's side of its workers: requests out, replies in, restarts and time-outs.

Invariants: each worker answers its tickets in order. A ticket always describes the work that is still
missing, so sending it to a new worker continues the stream. Whoever uses the pool holds `lock`.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from datapipes._core.context import ReadContext
from datapipes._errors.errors import add_note, warn
from datapipes._threads.watchdog import paused
from reading_service._protocol.backend import WorkerBackend
from reading_service._protocol.messages import (
    Cancel,
    Died,
    HeadItems,
    HeadRequest,
    Job,
    Ready,
    Reply,
    WorkRequest,
    go_on,
)
from reading_service._protocol.placement import Workers
from reading_service._protocol.remote_error import RemoteError

T = TypeVar("T")
_ids = itertools.count()


class Client:
    """One job, as the pool sees it. `schedulers.py` has the kinds."""

    def __init__(self, job: Job, ctx: ReadContext) -> None:
        self.id, self.job, self.ctx = next(_ids), job, ctx
        self.closed = False

    def fill(self) -> None:
        """Give out more requests, if there is room."""

    def received(self, ticket: Ticket, reply: Reply) -> None:
        ticket.replies.append(reply)

    def answer(self, head_request: HeadRequest) -> HeadItems:
        raise NotImplementedError

    def describe(self, request: WorkRequest) -> str:
        return f"the start of epoch {self.job.epoch}"


@dataclass(slots=True, eq=False)
class Ticket:
    scheduler: Client
    request: WorkRequest
    worker: int
    replies: deque[Reply] = field(default_factory=deque)
    deaths: int = 0  # since its last record
    singly: bool = False


class PassClosed(RuntimeError):
    """Raised in a prefetch thread that still reads a pass after it was closed."""

    def __init__(self, message: str = "This pass was closed.") -> None:
        super().__init__(message)


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _free_locks() -> None:
    """A prefetch thread may hold a pool's lock at a fork, and does not exist in the child."""
    for pool in list(_pools):
        pool.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


class Pool:
    def __init__(self, backend: WorkerBackend, settings: Workers) -> None:
        self.backend, self.settings = backend, settings
        self.lock = threading.RLock()
        _pools.add(self)
        self.restarts = 0
        self.pid = os.getpid()
        self.queues: list[deque[Ticket]] = [deque() for _ in range(settings.count)]
        self._jobs: list[dict[int, Client]] = [{} for _ in self.queues]  # that each worker knows
        self._running: set[int] = set()
        self._ready: set[int] = set()
        self._false_starts = [0] * settings.count  # deaths in a row before `Ready`
        self._head_requests: deque[tuple[int, HeadRequest]] = deque()
        self._paused: dict[int, int] = {}  # by worker: the job in which it waits for `go_on`
        self.waited = 0.0  # seconds spent waiting for workers; the time of users' code here is not theirs
        self._heard = [0.0] * settings.count  # on that clock

    def start(self) -> None:
        if self.pid != os.getpid():  # the loader came here through a fork, and needs workers of its own
            self.stop()
            self.pid = os.getpid()
        for worker in range(len(self.queues)):
            if worker not in self._running:
                with paused():  # joining a cluster has a limit of its own
                    self.backend.start(worker)
                self._running.add(worker)

    def stop(self) -> None:
        """End all workers and forget their work. `start` gives new ones."""
        workers, self._running = sorted(self._running), set()
        self._ready.clear()
        self._head_requests.clear()
        self._paused.clear()
        self._false_starts = [0] * len(self.queues)
        for queue, jobs in zip(self.queues, self._jobs):
            for scheduler in jobs.values():
                scheduler.closed = True
            queue.clear()
            jobs.clear()
        self.backend.kill(workers)

    def submit(self, scheduler: Client, request: WorkRequest, worker: int) -> Ticket:
        ticket = Ticket(scheduler, request, worker)
        self.queues[worker].append(ticket)
        self._send(ticket)
        return ticket

    def _send(self, ticket: Ticket) -> None:
        request, known = ticket.request, self._jobs[ticket.worker]
        if ticket.singly:
            request = request._replace(singly=True)
        if ticket.scheduler.ctx.meters.tally.profile.on:
            request = request._replace(profiled=True)
        if request.job_id not in known:
            known[request.job_id] = ticket.scheduler
            job, scale = ticket.scheduler.job, self.settings.request_scale
            request = request._replace(job=replace(job, positions=dict(job.positions), request_scale=scale))
        self.backend.send(ticket.worker, request)

    def cancel(self, job_id: int) -> None:
        for worker, known in enumerate(self._jobs):
            if job_id in known:
                del known[job_id]
                self.backend.send(worker, Cancel(job_id))

    def unlocked(self, scheduler: Client, work: Callable[[], T]) -> T:
        """Run users' code without the lock, so that a pass can be closed while that code is stuck."""
        self.lock.release()
        try:
            with paused(False):
                result = work()
        finally:
            self.lock.acquire()
        if scheduler.closed:
            raise PassClosed
        return result

    def next_reply(self, ticket: Ticket) -> Reply:
        """Wait for the ticket's next reply, and keep the workers busy meanwhile."""
        scheduler, worker = ticket.scheduler, ticket.worker
        limit, began = self.settings.timeout, self.waited
        left: float | None = 0
        while not scheduler.closed:
            self._receive(left)
            while self._head_requests and not scheduler.closed:
                self._answer(*self._head_requests.popleft())
            if scheduler.closed:
                break
            reply = ticket.replies.popleft() if ticket.replies else None
            if worker in self._paused and (reply is None or reply.paused):
                job_id = self._paused.pop(worker)
                if job_id in self._jobs[worker]:
                    self.backend.send(worker, go_on(job_id))
            if reply is not None:
                return reply
            scheduler.fill()
            left = None if limit is None else max(began, self._heard[worker]) + limit - self.waited
            if left is not None and left <= 0:
                raise TimeoutError(
                    f"Worker {worker} sent nothing for {limit:g} s, while the loader waited for "
                    f"{scheduler.describe(ticket.request)}. If that work is just slow, raise timeout=. "
                    f"The worker's stack:\n{self.backend.stack(worker)}"
                )
        raise PassClosed

    def _answer(self, worker: int, head_request: HeadRequest) -> None:
        if (scheduler := self._jobs[worker].get(head_request.job_id)) is not None and not scheduler.closed:
            self.backend.send(worker, self.unlocked(scheduler, lambda: scheduler.answer(head_request)))

    def _receive(self, timeout: float | None) -> None:
        start = time.monotonic()
        messages = self.backend.receive(timeout)
        if timeout != 0:
            self.waited += time.monotonic() - start
        for worker, message in messages:
            self._heard[worker] = self.waited
            if isinstance(message, Reply):
                queue = self.queues[worker]
                ticket = queue.popleft() if message.final else queue[0]
                if not ticket.scheduler.closed:
                    if message.paused:
                        self._paused[worker] = ticket.scheduler.id
                    ticket.scheduler.received(ticket, message)
            elif isinstance(message, HeadRequest):
                self._head_requests.append((worker, message))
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
        self.backend.kill([worker])
        self._ready.discard(worker)
        self._jobs[worker].clear()
        self._paused.pop(worker, None)
        self._head_requests = deque(entry for entry in self._head_requests if entry[0] != worker)
        queue = self.queues[worker]
        at, gave_up = "", False
        if started and queue and not queue[0].scheduler.closed:
            first = queue[0]
            request = first.request._replace(size=1) if first.singly else first.request
            first.deaths, first.singly = first.deaths + 1, True
            at = f" at {first.scheduler.describe(request)}"
            if gave_up := first.deaths > self.settings.max_restarts:
                hint = " SIGKILL often means too little memory." * ("SIGKILL" in death.how)
                error = RuntimeError(
                    f"Worker {worker} {death.how}{at}, after {first.deaths - 1} restarts there "
                    f"(max_restarts).{hint} To debug that work, run it without workers."
                )
                # Other lanes go on, since some of their outputs come before this place.
                for ticket in [
                    t for t in queue if t.scheduler is first.scheduler and t.request.lane == request.lane
                ]:
                    queue.remove(ticket)
                    first.scheduler.received(ticket, Reply(error=RemoteError(error)))
        self.queues[worker] = deque(ticket for ticket in queue if not ticket.scheduler.closed)
        self.restarts += 1
        self.backend.start(worker)
        for ticket in self.queues[worker]:
            self._send(ticket)
        if not gave_up:
            warn(
                f"Worker {worker} {death.how}{at}. A new one takes over; the data is unchanged.",
                RuntimeWarning,
            )
