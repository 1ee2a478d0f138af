"""The engine's pool of processes, with one lane for each worker, as torch's loader has."""

from __future__ import annotations

import functools
import reprlib
from collections import deque
from dataclasses import replace

import numpy as np

from dataloader2._drop_in.arguments import Arguments, DefaultPrefetch
from dataloader2._drop_in.keys import Task
from dataloader2._drop_in.pinning import Pinner
from dataloader2._drop_in.seeds import UsersGenerators
from dataloader2._drop_in.torch_worker import LanePlace, Record, TorchJob, TorchWorker, WorkerRecipe
from datapipes._core.context import ReadContext
from datapipes._plan.plan import Body
from reading_service._engine.pool import Pool, Ticket
from reading_service._engine.schedulers import Lanes, PrefetchBudget, ProbeScheduler
from reading_service._protocol.messages import Reply, Setup, WorkRequest
from reading_service._protocol.placement import Workers
from reading_service._transport.processes import ProcessBackend
from reading_service._worker_count import DEFAULT_PREFETCH_BYTES

_MOST_RESTARTS = 3  # at one batch


class TorchWorkers:
    """The worker processes of one iterator."""

    def __init__(self, given: Arguments, count: int, seed: int, users: UsersGenerators, pins: bool) -> None:
        settings = Workers(
            count,
            functools.partial(ProcessBackend, given.context, given.timeout),
            timeout=given.timeout,
            max_restarts=_MOST_RESTARTS,
            prefetch_count=None
            if isinstance(given.prefetch_factor, DefaultPrefetch)
            else given.prefetch_factor,
            prefetch_bytes=DEFAULT_PREFETCH_BYTES,
        )
        reader = functools.partial(TorchWorker, seed, given.snapshot_every, users)
        setup = Setup(Body(WorkerRecipe(given.recipe)), True, reader, timeout=given.timeout)
        self.pool = Pool(settings.make_backend(setup, count), settings)
        self.count, self.budget = count, PrefetchBudget(settings)
        self.depth, self.in_order = given.prefetch_factor or 2, given.in_order
        self.pinner = Pinner() if pins else None
        self.closed = False

    def start(self) -> None:
        with self.pool.lock:
            self.pool.start()

    def stop(self) -> None:
        with self.pool.lock:
            self.pool.stop()

    def at_rest(self, job: TorchJob, ctx: ReadContext, ends_pass: bool) -> list[LanePlace | None]:
        """Let the workers finish their requests, and ask each what decides its next pass."""
        self.start()
        job = replace(job, seeding=replace(job.seeding, shared=None), ends_pass=ends_pass)
        return ProbeScheduler(self.pool, self.budget, job, ctx).answers()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self.pinner is not None:
                self.pinner.close()
            self.stop()
            self.pool.backend.close()


class TorchLanes(Lanes):
    """One lane for each worker. Their records are pinned as they come, and can be taken in that order."""

    def __init__(self, workers: TorchWorkers, job: TorchJob, ctx: ReadContext) -> None:
        super().__init__(workers.pool, workers.budget, replace(job, positions=dict(job.positions)), ctx)
        self._pinner = workers.pinner
        self._lanes = [self.lane(lane) for lane in range(workers.count)]
        # Out of order, all replies go to one ticket that never ends, and their lanes are kept beside it.
        self._any = None if workers.in_order else Ticket(self, WorkRequest(self.id, 0, 0, 1), 0)
        self._arrivals: deque[int] = deque()

    def ask(self, lane: int, tasks: list[Task] | None = None) -> None:
        """Ask for the batches of these tasks, or for the next batch of an `IterableDataset`."""
        self.request(lane, lane, 1 if tasks is None else len(tasks), tasks)
        if self._any is not None:
            self._tickets[lane].pop().replies = self._any.replies

    def next_record(self, lane: int) -> tuple[int, Record]:
        """The next record of `lane`, or out of order of any. `lane` must have one to come."""
        if self._any is None:
            return lane, next(self._lanes[lane])
        self._any.worker = lane  # the one to blame for a time-out
        self._any.request = next(iter(self._pool.queues[lane]), self._any).request
        record = next(self._records(deque([self._any])))
        return self._arrivals.popleft(), record

    def received(self, ticket: Ticket, reply: Reply) -> None:
        if self._any is not None:
            if reply.ended:  # the lane's END came before
                return
            reply.final = False
            self._arrivals.append(ticket.worker)
        if self._pinner is not None:
            reply.records = self._pinner.start(reply.records)
        super().received(ticket, reply)

    def _position_after(self, lane: int, reply: Reply) -> LanePlace:
        return {**(self.job.positions[lane] or {}), **(reply.position or {})}

    def _forget(self) -> None:
        super()._forget()
        self._lanes.clear()
        self._any = None

    def describe(self, request: WorkRequest) -> str:
        if not request.items:
            return f"its next batch of epoch {self.job.epoch}"
        number, _, keys, _ = request.items[0]
        shown = reprlib.repr(keys.tolist() if isinstance(keys, np.ndarray) else keys)
        return f"batch {number} of epoch {self.job.epoch}, with the keys {shown}"
