"""Opens the body of a plan on the workers, and lets them start on the next epoch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from datapipes._core.base import batching_of, kind_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.graph import all_inputs, inputs, is_built_in, walk
from datapipes._core.held import Holdings
from datapipes._core.position import Position
from datapipes._core.traits import Kind
from datapipes._plan.plan import Plan
from datapipes._plan.positions import items_at
from datapipes._plan.sources import can_be_read_early, contents, epoch_takers
from datapipes._samples.copying import copy_item
from datapipes._sources.image_folder import ImageFolderSource
from datapipes._sources.indexed.chunked import ChunkedSource
from datapipes._stages.cache.memory import InMemoryCacheHolder
from datapipes._threads.watchdog import present_watchdog
from datapipes._torch_shim import IterPipe
from reading_service._engine.dispatch import Dispatcher
from reading_service._engine.merging import merge_lanes, merge_tasks
from reading_service._engine.opening import BodySource, job_at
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
    """The workers of one loader.

    They hold copies of users' objects, so they end with their pass, and the next gets new ones. They *stay*
    if the service asks for that, or if the body has nothing that a program could change.
    """

    def __init__(self, settings: Workers, holdings: Holdings) -> None:
        self._shared: dict[str, Any] = {"holdings": holdings, "timeout": settings.timeout}  # by every `Setup`
        self._settings, self._budget = settings, PrefetchBudget(settings)
        self._freeze = copy_item if settings.threads else freeze
        self._pool: Pool | None = None
        self._plans: Sequence[Plan] = ()  # that the workers' setup was made from
        self._root: IterPipe | None = None  # of their body
        self._lengths: list[int] = []  # of their sources
        self._compares = False  # the workers check that their sources are like ours
        self._is_fixed = self._stay = self.may_work_ahead = False
        self.listeners: dict[str, Callable[[Any], None]] = {}  # for what the workers' caches report
        self._open: list[Scheduler] = []
        self._ahead: tuple[Job, Scheduler] | None = None

    @property
    def pool(self) -> Pool:
        assert self._pool is not None
        return self._pool

    @property
    def restarts(self) -> int:
        return 0 if self._pool is None else self._pool.restarts

    def start(self, plans: Sequence[Plan], **more: Any) -> None:
        """Have workers running for the body of the first plan. `more` goes into their `Setup`."""
        root = plans[0].body.root
        lengths = [length for _, length, _ in contents(root)]
        if stale := not (self._stay and plans == self._plans and lengths == self._lengths):
            self._dismiss()
            self._hire(Setup(plans[0].for_workers(), not self._settings.threads, **self._shared, **more))
            self._plans, self._lengths = plans, lengths
            early = self._settings.next_epoch is not False and self._is_fixed
            early = bool(self._settings.next_epoch or early) and not more.get("make_reader")
            self.may_work_ahead = early and can_be_read_early(root)
        self._compares = stale or bool(epoch_takers(root))
        with self.pool.lock:
            self.pool.start()

    def _hire(self, setup: Setup) -> None:
        settings, stages = self._settings, walk(setup.body.root)
        self._root, self._is_fixed = (
            setup.body.root,
            setup.make_reader is None and all(map(_is_fixed, stages)),
        )
        self._stay = settings.persistent or bool(settings.next_epoch) or self._is_fixed
        self.listeners = {}
        for stage in stages if setup.remote and not self._stay else ():
            if isinstance(stage, InMemoryCacheHolder):
                stage._returned_to(self.listeners)
        if self._pool is None:
            self._pool = Pool(settings.make_backend(setup, settings.count), settings)
        else:
            self._pool.backend.renew(setup)

    def probe(self, job: Job, ctx: ReadContext) -> list[Any]:
        """Have every worker prepare for this job, and return what each says."""
        return ProbeScheduler(self.pool, self._budget, job, ctx).answers()

    def open(self, plan: Plan, job: Job, next_seed: int | None, ctx: ReadContext, at: Position) -> Cursor:
        """With `next_seed`, the workers start on the next epoch as soon as they run out of this one."""
        scheduler = self._adopt(job, ctx, at)
        started, at = self._job(plan, job, ctx, at)
        if scheduler is None:
            scheduler = self._scheduler(plan, started, ctx, at)
        self._close_jobs()  # of an earlier lap
        self._open.append(scheduler)
        if plan.reader is plan.outlet:  # a tail is watched as a whole, and may read us on another thread
            scheduler.watchdog = present_watchdog()
        if next_seed is not None and not (ctx.seeds.laps or plan.body.supplied or plan.supplied):
            following = dataclasses.replace(job, seed=next_seed, epoch=job.epoch + 1, layouts=[])
            scheduler.when_issued = lambda: self._work_ahead(plan, following, ctx)
        if not (plan.body.supplied or plan.supplied):  # they work while the engine finishes its checks
            scheduler.start()
        if isinstance(scheduler, LaneScheduler):
            return merge_lanes(scheduler.lane, at)
        assert isinstance(scheduler, TaskScheduler)
        return merge_tasks(plan.body, scheduler.results(), at, ctx.meters.skips)

    def _job(self, plan: Plan, job: Job, ctx: ReadContext, at: Position) -> tuple[Job, Position]:
        job, at = job_at(plan, job, ctx, at)
        count = 1 if self._settings.threads else self._settings.count
        # Also after a resume, when fewer lanes are left than there are processes.
        job.lanes_share_process = len({lane // job.ranks % count for lane in job.positions}) < len(
            job.positions
        )
        if self._compares and self._root is not None:
            job.contents = contents(self._root)
        return job, at

    def _scheduler(self, plan: Plan, job: Job, ctx: ReadContext, at: Position) -> Scheduler:
        if not plan.body.lanes:
            return TaskScheduler(
                self.pool, self._budget, job, ctx, plan.body, items_at(at).task_start, self._freeze
            )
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

    def _close_jobs(self) -> None:
        while self._open:
            scheduler = self._open.pop()
            scheduler.when_issued = None
            scheduler.close()

    def end_pass(self) -> None:
        if self._stay:
            self._close_jobs()
        else:
            self._dismiss()

    def _dismiss(self) -> None:
        self._close_jobs()
        if self._pool is not None:
            with self._pool.lock:
                self._ahead = None
                self._pool.stop()

    def close(self) -> None:
        self._dismiss()
        if self._pool is not None:
            with self._pool.lock:
                self._pool.backend.close()


class BodyOnWorkers(BodySource):
    def __init__(self, plan: Plan, job: Job, workforce: Workforce, next_seed: int | None) -> None:
        super().__init__(plan, job)
        self._workforce, self._next_seed = workforce, next_seed
        self.offloaded = not (plan.body.supplied or plan.supplied)

    def open(self, ctx: ReadContext, at: Position) -> Cursor:
        return self._workforce.open(self.plan, self.job, self._next_seed, ctx, at)

    def close(self) -> None:
        self._workforce.end_pass()


def _is_fixed(stage: IterPipe) -> bool:
    """Whether it is an indexed source, whose files may not change, or a stage with nothing of the user's."""
    if not is_built_in(stage) or traits_of(stage).user_code:
        return False
    if kind_of(stage) is Kind.SOURCE and not isinstance(stage, ChunkedSource | ImageFolderSource):
        return False
    arguments = [value for name, value in vars(stage).items() if not name.startswith("_")]
    looks_up = len(all_inputs(stage)) > len(inputs(stage))
    return not looks_up and not any(callable(each) and not _is_ours(each) for each in arguments)


def _is_ours(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(("datapipes.", "torch."))
