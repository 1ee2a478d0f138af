"""Opens the tail of a plan, and its body where there are no workers."""

from __future__ import annotations

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.index import BLOCK
from datapipes._core.position import Position
from datapipes._plan.plan import Plan
from datapipes._plan.positions import LANES, item_position, items_at, lanes_at
from datapipes._samples.copying import copy_item
from datapipes._threads.watchdog import NO_WATCHDOG, present_watchdog
from reading_service._engine.dispatch import Dispatcher
from reading_service._engine.merging import merge_lanes, merge_tasks
from reading_service._protocol.messages import Job
from reading_service._worker.lanes import head_opener, read_lane
from reading_service._worker.results import Result
from reading_service._worker.tasks import Tasks


def open_tail(plan: Plan, ctx: ReadContext, at: Position) -> Cursor:
    """The rank's outputs, each read within the time-out."""
    bare = plan.reader is plan.outlet
    cursor = plan.outlet._cursor(ctx, at) if bare else ctx.open(plan.reader, at)  # spares it a layer
    watchdog = present_watchdog()
    if watchdog is NO_WATCHDOG or (bare and plan.setting.workers and plan.blocks_workers is None):
        return cursor  # `BodyOnWorkers` watches each reply, which is cheaper than each output
    return replace(cursor, items=map(watchdog.call, itertools.repeat(next), itertools.repeat(cursor.items)))


def job_at(plan: Plan, job: Job, ctx: ReadContext, at: Position) -> tuple[Job, Position]:
    """The job and the body's position, for a tail that opens the body at `at`."""
    if not plan.body.lanes:
        at = at or item_position(0)
        return dataclasses.replace(job, laps=ctx.seeds.laps, mark=items_at(at).mark), at
    at = at or {LANES: [(lane, None) for lane in range(job.rank, job.lanes, job.ranks)]}
    return dataclasses.replace(job, laps=ctx.seeds.laps, positions=dict(lanes_at(at))), at


class BodySource(ABC):
    """Makes the outputs of a plan's body for one job. The tail's `Outlet` calls `open`, once for each lap."""

    offloaded = False  # it runs none of users' code in this process

    def __init__(self, plan: Plan, job: Job) -> None:
        self.plan, self.job = plan, job

    @abstractmethod
    def open(self, ctx: ReadContext, at: Position) -> Cursor: ...

    def close(self) -> None:  # noqa: B027
        """The pass is over."""


class BodyHere(BodySource):
    """Runs the body in the training process, with the code that workers run."""

    def open(self, ctx: ReadContext, at: Position) -> Cursor:
        job, at = job_at(self.plan, self.job, ctx, at)
        body = self.plan.body
        if not body.lanes:
            results = _all_tasks(Tasks(body, job, ctx), items_at(at).task_start, body.task_size)
            return merge_tasks(body, results, at, ctx.meters.skips)
        job.lanes_share_process = len(job.positions) > 1
        dispatcher = Dispatcher(self.plan, job, ctx, copy_item if job.lanes_share_process else _same, 1)
        open_head = head_opener(0, _same, dispatcher.answer, _same)
        base = replace(ctx, links=replace(ctx.links, open_head=open_head))
        return merge_lanes(lambda lane: read_lane(body.root, job, lane, base), at)


def _same(value: Any) -> Any:
    return value


def _all_tasks(tasks: Tasks, start: int, size: int) -> Iterator[Result]:
    count = 1  # the first batch does not wait for the arithmetic of a whole block
    while True:
        stop = start
        for result in tasks.run(start, count):
            stop = result.stop
            yield result
        if stop < (start := start + count * size):
            return
        count = max(1, BLOCK // size, min(16, 4 * BLOCK // size))  # a shuffle has a fixed cost for each call
