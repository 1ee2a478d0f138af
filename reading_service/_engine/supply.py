"""Opens the body of a plan for its tail: in this process, or on the workers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from datapipes._core.copying import copy_item
from datapipes._core.cursor import Cursor, Position
from datapipes._core.graph import Kind, kind_of, walk
from datapipes._core.run import BLOCK, Run
from datapipes._core.seeds import derive
from reading_service._engine.dispatch import Dispatcher, supplied
from reading_service._engine.flow import Flow, LaneFlow, Pace, ProbeFlow, TaskFlow
from reading_service._engine.merging import ITEMS, LANES, item_position, merge_lanes, merge_tasks
from reading_service._engine.pool import Pool
from reading_service._engine.protocol import Job, Setup
from reading_service._engine.reading import Result, Tasks, read_lane
from reading_service._plan.placement import Workers
from reading_service._plan.plan import Plan
from reading_service._plan.sources import Snapshot, can_be_read_early, contents_reader
from reading_service._transport.pickling import freeze

# Items that a dispatcher sends a lane at once, at least; and at least two batches, for the overlap.
_DEALT = 16


def epoch_seed(seed: int, epoch: int) -> int:
    return derive(seed, epoch)


def _started(plan: Plan, job: Job, run: Run, at: Position) -> tuple[Job, Position]:
    """The job and the body's position, for a tail that opens the body at `at`."""
    if not plan.body.lanes:
        at = at or item_position(0)
        return dataclasses.replace(job, laps=run.laps, mark=at[ITEMS][2]), at
    at = at or {LANES: [(lane, None) for lane in range(job.rank, job.lanes, job.ranks)]}
    return dataclasses.replace(job, laps=run.laps, positions=dict(at[LANES])), at


def open_here(plan: Plan, job: Job, run: Run, at: Position) -> Cursor:
    job, at = _started(plan, job, run, at)
    body = plan.body
    if not body.lanes:
        return merge_tasks(
            body, _all_tasks(Tasks(body, job, run), at[ITEMS][1], body.task_size), at, run.skips
        )
    job.crowded = len(job.positions) > 1
    dispatcher = Dispatcher(plan, job, run, copy_item if job.crowded else _same, 1)
    base = run.but(supply=supplied(0, _same, dispatcher.answer, _same))
    return merge_lanes(lambda lane: read_lane(body.root, job, lane, base), at)


def _same(value: Any) -> Any:
    return value


def _all_tasks(tasks: Tasks, start: int, size: int) -> Iterator[Result]:
    count = max(1, BLOCK // size)
    for first in itertools.count(start, count * size):
        stop = first
        for result in tasks.run(first, count):
            stop = result[2]
            yield result
        if stop < first + count * size:
            return


class Remote:
    """The workers of one loader, which live on from pass to pass."""

    def __init__(self, plan: Plan, rebuilt: Plan | None, settings: Workers) -> None:
        body, whole = plan.for_workers(), None if rebuilt is None else rebuilt.body.root
        self._contents = contents_reader(body.root)
        self.out_of_date = Snapshot(plan.body.root).out_of_date
        self.may_work_ahead = settings.next_epoch and rebuilt is None and can_be_read_early(plan.body.root)
        setup = Setup(body, not settings.threads, whole, settings.init_fn, settings.reset_fn)
        self.pool = Pool(settings.make_crew(setup, settings.count), settings)
        self._settings, self._pace = settings, Pace(settings)
        self._freeze = copy_item if settings.threads else freeze
        self._open: list[Flow] = []
        self._ahead: tuple[Job, Flow] | None = None

    def hooks_change(self, job: Job, run: Run) -> bool:
        """Run the workers' hooks for this epoch, and return whether any of them changed its pipeline."""
        return ProbeFlow(self.pool, self._pace, job, run).changed()

    def open(self, plan: Plan, job: Job, next_seed: int | None, run: Run, at: Position) -> Cursor:
        """With `next_seed`, the workers start on the next epoch as soon as they run out of this one."""
        flow = self._adopt(job, run, at)
        started, at = self._job(plan, job, run, at)
        if flow is None:
            flow = self._flow(plan, started, run, at)
        self.close_pass()  # an earlier lap
        self._open.append(flow)
        if next_seed is not None and not (run.laps or plan.body.fed or plan.supplied):
            following = dataclasses.replace(job, seed=next_seed, epoch=job.epoch + 1, layouts=[])
            flow.when_issued = lambda: self._work_ahead(plan, following, run)
        if isinstance(flow, LaneFlow):
            return merge_lanes(flow.lane, at)
        assert isinstance(flow, TaskFlow)
        return merge_tasks(plan.body, flow.results(), at, run.skips)

    def _job(self, plan: Plan, job: Job, run: Run, at: Position) -> tuple[Job, Position]:
        job, at = _started(plan, job, run, at)
        job.crowded = plan.body.lanes and len(job.positions) > (
            1 if self._settings.threads else self._settings.count
        )
        if plan.body.lanes and not job.crowded:  # after a resume, the lanes that are left may still share one
            workers = {lane // job.ranks % self._settings.count for lane in job.positions}
            job.crowded = len(workers) < len(job.positions)
        job.contents = self._contents()
        return job, at

    def _flow(self, plan: Plan, job: Job, run: Run, at: Position) -> Flow:
        if not plan.body.lanes:
            return TaskFlow(self.pool, self._pace, job, run, plan.body, at[ITEMS][1], self._freeze)
        sizes = [stage.batch_size for stage in walk(plan.body.root) if kind_of(stage) is Kind.BATCH]
        dispatcher = Dispatcher(plan, job, run, self._freeze, max(_DEALT, 2 * max(sizes, default=0)))
        return LaneFlow(self.pool, self._pace, job, run, dispatcher)

    def _work_ahead(self, plan: Plan, job: Job, run: Run) -> None:
        if self._ahead is None:
            started, at = self._job(plan, job, run, None)
            self._ahead = (job, self._flow(plan, started, run, at))
        self._ahead[1].taken_room = sum(flow.orders_ahead() for flow in self._open)
        self._ahead[1].fill()

    def _adopt(self, job: Job, run: Run, at: Position) -> Flow | None:
        """The flow that was started ahead, if it is the one that is wanted now."""
        if self._ahead is None:
            return None
        (guess, flow), self._ahead = self._ahead, None
        if guess == job and at is None and not run.laps and not flow.closed:
            flow.run, flow.taken_room = run, 0
            return flow
        flow.close()
        return None

    def close_pass(self) -> None:
        while self._open:
            flow = self._open.pop()
            flow.when_issued = None
            flow.close()

    def close(self) -> None:
        self.close_pass()
        with self.pool.lock:
            self._ahead = None
            self.pool.stop()
            self.pool.crew.close()
