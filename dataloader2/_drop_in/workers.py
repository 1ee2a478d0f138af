"""The engine's pool of processes, with one lane for each worker, as torch's loader has."""

from __future__ import annotations

import functools
import reprlib
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from dataloader2._drop_in.fetching import Recipe
from dataloader2._drop_in.keys import Task
from dataloader2._drop_in.pinning import Pinner
from dataloader2._drop_in.stream import Place
from dataloader2._drop_in.torch_worker import Record, TorchWorker, WorkerRecipe
from datapipes._core.context import ReadContext
from datapipes._plan.plan import Body
from reading_service._engine.pool import Pool, Ticket
from reading_service._engine.schedulers import PrefetchBudget, ProbeScheduler, Scheduler
from reading_service._protocol.messages import Job, Reply, Setup, WorkRequest
from reading_service._protocol.placement import Workers
from reading_service._transport.processes import ProcessBackend
from reading_service._worker_count import DEFAULT_PREFETCH_BYTES

_MOST_RESTARTS = 3  # at one batch


class DefaultPrefetch(int):
    """The `prefetch_factor` of a loader that was given none. It survives a trainer's rebuilding."""


def worker_settings(loader: DataLoader[Any], count: int) -> Workers:
    timeout, factor = loader.timeout or None, loader.prefetch_factor
    return Workers(
        count,
        functools.partial(ProcessBackend, loader.multiprocessing_context, timeout),
        timeout=timeout,
        max_restarts=_MOST_RESTARTS,
        prefetch_count=None if isinstance(factor, DefaultPrefetch) else factor,
        prefetch_bytes=DEFAULT_PREFETCH_BYTES,
    )


class TorchWorkers:
    """The worker processes of one iterator."""

    def __init__(
        self, recipe: Recipe, worker_init_fn: Any, base_seed: int, mark_every: int, settings: Workers
    ) -> None:
        reader = functools.partial(TorchWorker, base_seed, mark_every)
        setup = Setup(Body(WorkerRecipe(recipe, worker_init_fn)), True, reader)
        self.pool = Pool(settings.make_backend(setup, settings.count), settings)
        self.count, self.budget = settings.count, PrefetchBudget(settings)
        self.pinner: Pinner | None = None
        self.closed = False

    def start(self) -> None:
        with self.pool.lock:
            self.pool.start()

    def at_rest(self, job: Job, ctx: ReadContext) -> list[Place | None]:
        """Let the workers finish their requests, and ask each what decides its next pass."""
        self.start()
        return ProbeScheduler(self.pool, self.budget, replace(job, mark=None), ctx).answers()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self.pinner is not None:
                self.pinner.close()
            with self.pool.lock:
                self.pool.stop()
                self.pool.backend.close()


class TurnScheduler(Scheduler):
    """Sends what its pass asks for, each request to a chosen worker, and gives the records back."""

    def __init__(self, torch_workers: TorchWorkers, job: Job, ctx: ReadContext, in_order: bool) -> None:
        super().__init__(
            torch_workers.pool, torch_workers.budget, replace(job, positions=dict(job.positions)), ctx
        )
        self._pinner = torch_workers.pinner
        self._tickets: list[deque[Ticket]] = [deque() for _ in range(torch_workers.count)]
        self._lanes: list[Iterator[Record]] = [self._records(tickets) for tickets in self._tickets]
        # Out of order, all replies go to one ticket that never ends, and their lanes are kept beside it.
        self._any = None if in_order else Ticket(self, WorkRequest(self.id, 0, 0, 1), 0)
        self._arrivals: deque[int] = deque()

    def request(self, lane: int, tasks: list[Task] | None = None) -> None:
        """Ask for the batches of these tasks, or for the next batch of an `IterableDataset`."""
        with self._pool.lock:
            request = WorkRequest(self.id, lane, 0, 1 if tasks is None else len(tasks), tasks)
            ticket = self._pool.submit(self, request, lane)
        if self._any is None:
            self._tickets[lane].append(ticket)
        else:
            ticket.replies = self._any.replies

    def next_record(self, lane: int) -> tuple[int, Record]:
        """The next record of `lane`, or out of order of any. `lane` must have one to come."""
        if self._any is None:
            return lane, next(self._lanes[lane])
        self._any.worker = lane  # the one to blame for a time-out
        self._any.request = next(iter(self._pool.queues[lane]), self._any).request
        record = next(self._records(deque([self._any])))
        return self._arrivals.popleft(), record

    def received(self, ticket: Ticket, reply: Reply) -> None:
        lane = ticket.worker
        if reply.position is not None:
            self.job.positions[lane] = {**(self.job.positions[lane] or {}), **reply.position}
        if self._any is not None:
            if reply.ended:  # the lane's END came before
                return
            reply.final = False
            self._arrivals.append(lane)
        if self._pinner is not None:
            reply.records = self._pinner.start(reply.records)
        super().received(ticket, reply)

    def _rest(self, request: WorkRequest, reply: Reply) -> WorkRequest:
        items = None if request.items is None else request.items[reply.size :]
        return request._replace(size=request.size - reply.size, items=items)

    def _forget(self) -> None:
        for tickets in self._tickets:
            tickets.clear()
        self._lanes.clear()
        self._any = None

    def describe(self, request: WorkRequest) -> str:
        if not request.items:
            return f"its next batch of epoch {self.job.epoch}"
        number, _, keys, _ = request.items[0]
        shown = reprlib.repr(keys.tolist() if isinstance(keys, np.ndarray) else keys)
        return f"batch {number} of epoch {self.job.epoch}, with the keys {shown}"
