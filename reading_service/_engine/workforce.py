"""Opens the body of a plan on the workers, and lets them start on the next epoch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from datapipes._core.base import batching_of, has_method, kind_of, traits_of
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
from datapipes._sources.indexed.chunked import ChunkedSource
from datapipes._threads.watchdog import present_watchdog
from datapipes._torch_shim import IterPipe
from reading_service._engine.body import job_at, merge_lanes, merge_tasks
from reading_service._engine.dispatch import Dispatcher
from reading_service._engine.pool import Pool
from reading_service._engine.schedulers import LaneScheduler, PrefetchBudget, ProbeScheduler, TaskScheduler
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

    pool: Pool  # from the first `start` on

    def __init__(self, settings: Workers, holdings: Holdings) -> None:
        self._settings, self._holdings, self._budget = settings, holdings, PrefetchBudget(settings)
        self._plans: Sequence[Plan] = ()  # that the workers' setup was made from
        self._lengths: list[int] = []  # of their sources
        self._contents: list[list[Any]] = []  # of our sources, if the workers must compare theirs
        self._stay = self.may_work_ahead = False
        self._past_restarts = 0  # of the pools that were closed
        self.listeners: dict[str, Callable[[Any], None]] = {}  # for what the workers' caches report
        self._open: TaskScheduler | LaneScheduler | None = None
        self._ahead: tuple[Job, TaskScheduler | LaneScheduler] | None = None  # of the next epoch

    @property
    def restarts(self) -> int:
        return self._past_restarts + (self.pool.restarts if self._plans else 0)

    def start(self, plans: Sequence[Plan], **more: Any) -> None:
        """Have workers running for the body of the first plan. `more` goes into their `Setup`."""
        settings, root = self._settings, plans[0].body.root
        lengths = [length for _, length, _ in contents(root)]
        if stale := not (self._stay and plans == self._plans and lengths == self._lengths):
            self._dismiss()
            body = plans[0].for_workers()
            setup = Setup(
                body, not settings.threads, holdings=self._holdings, timeout=settings.timeout, **more
            )
            self._hire(setup, root)
            self._plans, self._lengths = plans, lengths
        compares = not settings.threads and (stale or epoch_takers(root))
        with self.pool.lock:
            self.pool.start()
        self._contents = contents(self._root) if compares else []

    def _hire(self, setup: Setup, whole: IterPipe) -> None:
        settings, stages = self._settings, walk(setup.body.root)
        self._root, usual = setup.body.root, setup.make_reader is None
        fixed = usual and all(map(_is_fixed, stages))
        early = fixed if settings.next_epoch is None else settings.next_epoch
        self._stay = settings.persistent or early or fixed
        self.may_work_ahead = early and usual and can_be_read_early(whole)
        self.listeners = {}
        for stage in stages if setup.remote and not self._stay else ():
            if has_method(stage, "_returned_to"):  # a cache in memory, which must outlive them
                cast(Any, stage)._returned_to(self.listeners)
        if self._plans:
            self.pool.backend.renew(setup)
        else:
            self.pool = Pool(settings.make_backend(setup, settings.count), settings)

    def probe(self, job: Job, ctx: ReadContext) -> list[Any]:
        """Have every worker prepare for this job, and return what each says."""
        return ProbeScheduler(self.pool, self._budget, job, ctx).answers()

    def open(self, plan: Plan, job: Job, next_seed: int | None, ctx: ReadContext, at: Position) -> Cursor:
        """With `next_seed`, the workers start on the next epoch as soon as they run out of this one."""
        scheduler = self._adopt(job, ctx, at) or self._scheduler(plan, job, ctx, at)
        self._close_job()  # of an earlier lap
        self._open = scheduler
        if plan.reader is plan.outlet:  # a tail is watched as a whole, and may read us on another thread
            scheduler.watchdog = present_watchdog()
        if not plan.reads_head_here:
            if next_seed is not None and not ctx.seeds.laps:
                following = replace(job, seed=next_seed, epoch=job.epoch + 1, layouts=[])
                scheduler.when_issued = lambda: self._work_ahead(plan, following, ctx)
            scheduler.start()  # they work while the engine finishes its checks
        if isinstance(scheduler, LaneScheduler):
            return merge_lanes(scheduler.lane, scheduler.starts)
        return merge_tasks(plan.body, scheduler.results(), at, ctx.meters.skips)

    def _scheduler(
        self, plan: Plan, job: Job, ctx: ReadContext, at: Position
    ) -> TaskScheduler | LaneScheduler:
        job, threads = job_at(plan, job, ctx, at), self._settings.threads
        job.contents, frozen = self._contents, copy_item if threads else freeze
        if not plan.body.lanes:
            return TaskScheduler(
                self.pool, self._budget, job, ctx, plan.body, items_at(at).task_start, frozen
            )
        # Also after a resume, when fewer lanes are left than there are processes.
        processes = {0 if threads else lane // job.ranks % self._settings.count for lane in job.positions}
        job.lanes_share_process = len(processes) < len(job.positions)
        sizes = [batching_of(stage).size for stage in walk(plan.body.root) if kind_of(stage) is Kind.BATCH]
        dispatcher = Dispatcher(plan, job, ctx, frozen, max(_HEAD_ITEMS, 2 * max(sizes, default=0)))
        return LaneScheduler(self.pool, self._budget, job, ctx, dispatcher)

    def _work_ahead(self, plan: Plan, job: Job, ctx: ReadContext) -> None:
        if (present := self._open) is None:
            return
        if self._ahead is None:  # it asks the sources for their lengths
            self._ahead = job, self.pool.unlocked(present, lambda: self._scheduler(plan, job, ctx, None))
        self._ahead[1].taken_room = present.requests_ahead()
        self._ahead[1].fill()

    def _adopt(self, job: Job, ctx: ReadContext, at: Position) -> TaskScheduler | LaneScheduler | None:
        """The scheduler that was started ahead, if it is the one that is wanted now."""
        if self._ahead is None:
            return None
        (guess, scheduler), self._ahead = self._ahead, None
        if guess == job and at is None and not ctx.seeds.laps and not scheduler.closed:
            scheduler.ctx, scheduler.taken_room = ctx, 0
            return scheduler
        scheduler.close()
        return None

    def _close_job(self) -> None:
        scheduler, self._open = self._open, None
        if scheduler is not None:
            scheduler.when_issued = None
            scheduler.close()

    def end_pass(self) -> None:
        if self._stay:
            self._close_job()
        else:
            self._dismiss()

    def _dismiss(self) -> None:
        self._close_job()
        if self._plans:
            with self.pool.lock:
                self._ahead = None
                self.pool.stop()

    def close(self) -> None:
        """End the workers and their backend. `start` makes new ones."""
        self._dismiss()
        if self._plans:
            self._past_restarts, self._plans = self.restarts, ()
            with self.pool.lock:
                self.pool.backend.close()


def _is_fixed(stage: IterPipe) -> bool:
    """Whether it is an indexed source, whose files may not change, or a stage with nothing of the user's."""
    if not is_built_in(stage) or traits_of(stage).user_code:
        return False
    if kind_of(stage) is Kind.SOURCE and not isinstance(stage, ChunkedSource):
        return False
    arguments = [value for name, value in vars(stage).items() if not name.startswith("_")]
    looks_up = len(all_inputs(stage)) > len(inputs(stage))
    return not looks_up and not any(callable(each) and not _is_ours(each) for each in arguments)


def _is_ours(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(("datapipes.", "torch."))
