"""Opens the body of a plan on the workers, and lets them start on the next epoch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from datapipes._core.base import batching_of, kind_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.graph import walk
from datapipes._core.position import Position
from datapipes._core.traits import Kind
from datapipes._plan.plan import Plan
from datapipes._plan.positions import ITEMS
from datapipes._plan.snapshot import AttributeSnapshot, Snapshot
from datapipes._plan.sources import can_be_read_early, contents_reader
from datapipes._samples.copying import copy_item
from datapipes._threads.watchdog import present_watchdog
from reading_service._engine.dispatch import Dispatcher
from reading_service._engine.merging import merge_lanes, merge_tasks
from reading_service._engine.opening import job_at
from reading_service._engine.pool import Pool
from reading_service._engine.schedulers import (
    LaneScheduler,
    PrefetchBudget,
    ProbeScheduler,
    Scheduler,
    TaskScheduler,
)
from reading_service._protocol.messages import Job, Setup
from reading_service._protocol.pickling import freeze
from reading_service._protocol.placement import Workers

# Items that a dispatcher sends a lane at once, at least; and at least two batches, for the overlap.
_HEAD_ITEMS = 16


class Workforce:
    """The workers of one loader, which live on from pass to pass."""

    def __init__(self, plans: Sequence[Plan], setup: Setup, settings: Workers) -> None:
        self.plans = plans  # that `setup` was made from
        root = plans[0].body.root
        self._contents = contents_reader(setup.body.root)
        self.out_of_date = Snapshot(root).out_of_date
        self._copied = setup.roots if setup.remote else []
        self._attributes: list[AttributeSnapshot] = []
        self.may_work_ahead = settings.next_epoch and setup.make_reader is None and can_be_read_early(root)
        self.pool = Pool(settings.make_backend(setup, settings.count), settings)
        self._settings, self._budget = settings, PrefetchBudget(settings)
        self._freeze = copy_item if settings.threads else freeze
        self._open: list[Scheduler] = []
        self._ahead: tuple[Job, Scheduler] | None = None

    def note_attributes(self) -> None:
        """Call it once the sources know the epoch, since the workers' copies are told that too."""
        if not self._attributes or any(snapshot.changed_by_the_epoch for snapshot in self._attributes):
            self._attributes = list(map(AttributeSnapshot, self._copied))

    def attributes_changed(self) -> bool:
        """Whether the user has since changed a dataset or a function of which the workers have a copy."""
        return any(snapshot.out_of_date() for snapshot in self._attributes)

    def probe(self, job: Job, ctx: ReadContext) -> list[Any]:
        """Have every worker prepare for this job, and return what each says."""
        return ProbeScheduler(self.pool, self._budget, job, ctx).answers()

    def open(self, plan: Plan, job: Job, next_seed: int | None, ctx: ReadContext, at: Position) -> Cursor:
        """With `next_seed`, the workers start on the next epoch as soon as they run out of this one."""
        scheduler = self._adopt(job, ctx, at)
        started, at = self._job(plan, job, ctx, at)
        if scheduler is None:
            scheduler = self._scheduler(plan, started, ctx, at)
        self.close_pass()  # an earlier lap
        self._open.append(scheduler)
        if plan.reader is plan.outlet:  # a tail is watched as a whole, and may read us on another thread
            scheduler.watchdog = present_watchdog()
        if next_seed is not None and not (ctx.seeds.laps or plan.body.supplied or plan.supplied):
            following = dataclasses.replace(job, seed=next_seed, epoch=job.epoch + 1, layouts=[])
            scheduler.when_issued = lambda: self._work_ahead(plan, following, ctx)
        if isinstance(scheduler, LaneScheduler):
            return merge_lanes(scheduler.lane, at)
        assert isinstance(scheduler, TaskScheduler)
        return merge_tasks(plan.body, scheduler.results(), at, ctx.meters.skips)

    def _job(self, plan: Plan, job: Job, ctx: ReadContext, at: Position) -> tuple[Job, Position]:
        job, at = job_at(plan, job, ctx, at)
        job.lanes_share_process = plan.body.lanes and len(job.positions) > (
            1 if self._settings.threads else self._settings.count
        )
        if (
            plan.body.lanes and not job.lanes_share_process
        ):  # after a resume, the lanes that are left may still share one
            workers = {lane // job.ranks % self._settings.count for lane in job.positions}
            job.lanes_share_process = len(workers) < len(job.positions)
        job.contents = self._contents()
        return job, at

    def _scheduler(self, plan: Plan, job: Job, ctx: ReadContext, at: Position) -> Scheduler:
        if not plan.body.lanes:
            return TaskScheduler(self.pool, self._budget, job, ctx, plan.body, at[ITEMS][1], self._freeze)
        sizes = [batching_of(stage).size for stage in walk(plan.body.root) if kind_of(stage) is Kind.BATCH]
        dispatcher = Dispatcher(plan, job, ctx, self._freeze, max(_HEAD_ITEMS, 2 * max(sizes, default=0)))
        return LaneScheduler(self.pool, self._budget, job, ctx, dispatcher)

    def _work_ahead(self, plan: Plan, job: Job, ctx: ReadContext) -> None:
        def following(job: Job) -> Scheduler:  # asks the sources for their lengths
            started, at = self._job(plan, job, ctx, None)
            return self._scheduler(plan, started, ctx, at)

        if not self._open:
            return
        if self._ahead is None:
            self._ahead = (job, self.pool.unlocked(self._open[-1], following, job))
        self._ahead[1].taken_room = sum(scheduler.requests_ahead() for scheduler in self._open)
        self._ahead[1].fill()

    def _adopt(self, job: Job, ctx: ReadContext, at: Position) -> Scheduler | None:
        """The flow that was started ahead, if it is the one that is wanted now."""
        if self._ahead is None:
            return None
        (guess, scheduler), self._ahead = self._ahead, None
        if guess == job and at is None and not ctx.seeds.laps and not scheduler.closed:
            scheduler.ctx, scheduler.taken_room = ctx, 0
            return scheduler
        scheduler.close()
        return None

    def close_pass(self) -> None:
        while self._open:
            scheduler = self._open.pop()
            scheduler.when_issued = None
            scheduler.close()

    def close(self) -> None:
        self.close_pass()
        with self.pool.lock:
            self._ahead = None
            self.pool.stop()
            self.pool.backend.close()
