"""The engine's pool of processes, with one lane for each worker, as torch's loader has."""

from __future__ import annotations

import functools
import reprlib
from collections import deque
from dataclasses import replace

import numpy as np
import torch

from dataloader2._drop_in.arguments import Arguments, DefaultPrefetch
from dataloader2._drop_in.keys import Task
from dataloader2._drop_in.seeds import UsersGenerators
from dataloader2._drop_in.source import is_stateful
from dataloader2._drop_in.torch_worker import LanePlace, Record, TorchJob, TorchWorker, WorkerRecipe, attempt
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END
from datapipes._core.meters import Meters, Tally
from datapipes._plan.plan import Body
from datapipes._threads.daemons import DaemonExecutor
from datapipes._torch_shim import pin_as_torch
from reading_service._engine.pool import Pool, Ticket
from reading_service._engine.schedulers import Lanes, PrefetchBudget, ProbeScheduler
from reading_service._protocol.messages import Reply, Setup, WorkRequest
from reading_service._protocol.placement import Workers
from reading_service._protocol.remote_error import RemoteError
from reading_service._transport.processes import ProcessBackend
from reading_service._worker_count import DEFAULT_PREFETCH_BYTES

_MOST_RESTARTS = 3  # at one batch


class TorchWorkers:
    """The worker processes of one iterator, and the thread that pins their batches."""

    def __init__(
        self, given: Arguments, count: int, seed: int, users: UsersGenerators, tally: Tally, pins: bool
    ) -> None:
        ahead = given.prefetch_factor
        settings = Workers(
            count,
            functools.partial(ProcessBackend, given.context, given.timeout),
            timeout=given.timeout,
            max_restarts=_MOST_RESTARTS,
            prefetch_count=None if isinstance(ahead, DefaultPrefetch) else ahead,
            prefetch_bytes=DEFAULT_PREFETCH_BYTES,
        )
        reader = functools.partial(TorchWorker, seed, given.snapshot_every, users)
        setup = Setup(Body(WorkerRecipe(given.recipe)), True, reader, timeout=given.timeout)
        self.pool = Pool(settings.make_backend(setup, count), settings)
        self.count, self.budget, self.ctx = count, PrefetchBudget(settings), ReadContext(meters=Meters(tally))
        self.depth, self.in_order = ahead or 2, given.in_order
        self.have_places = given.iterable or is_stateful(given.dataset)  # in their copies of the dataset
        self.taken_at: deque[float] = deque()  # when the loop took its latest batches, also in the last pass
        self.pinner, self.closed = None, False
        if pins:
            device = torch.accelerator.current_device_index()
            self.pinner = DaemonExecutor(1, "dataloader2-pin", _start_pinning, (device,))

    def start(self) -> None:
        with self.pool.lock:
            self.pool.start()

    def stop(self) -> None:
        with self.pool.lock:
            self.pool.stop()

    def at_rest(self, job: TorchJob, ends_pass: bool) -> list[LanePlace | None]:
        """Let the workers finish their requests, and ask each what decides its next pass."""
        self.start()
        job = replace(job, seeding=replace(job.seeding, shared=None), ends_pass=ends_pass)
        return ProbeScheduler(self.pool, self.budget, job, self.ctx).answers()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self.pinner is not None:
                self.pinner.shutdown()
            self.stop()
            self.pool.backend.close()


def _start_pinning(device: int) -> None:
    torch.set_num_threads(1)  # or each copy would take all cores from the workers
    torch.accelerator.set_device_index(device)  # or pinning would start a context on another


def _pinned(record: Record) -> Record:
    output = record[0]
    is_batch = output is not END and type(output) is not RemoteError
    return (attempt(pin_as_torch, output), *record[1:]) if is_batch else record


class TorchLanes(Lanes):
    """One lane for each worker. Their records are pinned as they come, and can be taken in that order."""

    def __init__(self, workers: TorchWorkers, job: TorchJob) -> None:
        workers.start()
        super().__init__(
            workers.pool, workers.budget, replace(job, positions=dict(job.positions)), workers.ctx
        )
        self._pinner = workers.pinner
        self._lanes = [self.lane(lane) for lane in range(workers.count)]
        # Out of order, all replies go to one ticket that never ends, and their lanes are kept beside it.
        self._any = None if workers.in_order else Ticket(self, WorkRequest(self.id, 0, 0, 1), 0)
        self._arrivals: deque[int] = deque()

    def ask(self, lane: int | None, tasks: list[Task] | None = None) -> None:
        """Ask for the batches of these tasks, or for the next batch of an `IterableDataset`.

        Without a lane, each task goes to the worker with the least to do.
        """
        if lane is None:
            for task in tasks or ():
                loads = list(map(len, self._pool.queues))
                self.ask(loads.index(min(loads)), [task])
            return
        self.request(lane, lane, 1 if tasks is None else len(tasks), tasks)
        if self._any is not None:
            self._tickets[lane].pop().replies = self._any.replies

    def next_record(self, lane: int) -> tuple[int, Record]:
        """The next record of `lane`, or out of order of any. There must be one to come."""
        try:
            if self._any is None:
                return lane, next(self._lanes[lane])
            busiest = max(self._pool.queues, key=len)
            oldest = busiest[0] if busiest else self._any  # to blame for a time-out
            self._any.worker, self._any.request = oldest.worker, oldest.request
            record = next(self._records(deque([self._any])))
            return self._arrivals.popleft(), record
        except TimeoutError as error:
            if type(error) is TimeoutError and (timeout := self._pool.settings.timeout):
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds. {error}") from None
            raise

    def received(self, ticket: Ticket, reply: Reply) -> None:
        if self._any is not None:
            if reply.ended:  # the lane's END came before
                return
            reply.final = False
            self._arrivals.append(ticket.worker)
        if self._pinner is not None:
            futures = [self._pinner.submit(_pinned, record) for record in reply.records]
            reply.records = (future.result() for future in futures)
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
