"""Opens the body of a plan as the one stream that the tail reads, with a position after each output.

`open_here` runs it in the training process. `Workforce.open` runs it on workers, and merges in the same way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor, verified
from datapipes._core.index import BLOCK
from datapipes._core.position import Position
from datapipes._core.skips import Skips
from datapipes._plan.plan import Body, Plan
from datapipes._plan.positions import ITEMS, LANES, items_at, lanes_at
from datapipes._samples.copying import copy_item
from reading_service._engine.dispatch import Dispatcher
from reading_service._protocol.messages import Job
from reading_service._worker.lanes import head_opener, read_lane, unchanged
from reading_service._worker.results import Result
from reading_service._worker.tasks import Tasks


def job_at(plan: Plan, job: Job, ctx: ReadContext, at: Position) -> Job:
    """The job of a tail that opens the body at `at`. It does so once for each lap."""
    if not plan.body.lanes:
        return replace(job, laps=ctx.seeds.laps, mark=items_at(at).mark)
    positions = dict(lanes_at(at)) if at else dict.fromkeys(range(job.rank, job.lanes, job.ranks))
    return replace(job, laps=ctx.seeds.laps, positions=positions)


def open_here(plan: Plan, job: Job, ctx: ReadContext, at: Position) -> Cursor:
    """Run the body in the training process, with the code that workers run."""
    job, body = job_at(plan, job, ctx, at), plan.body
    if not body.lanes:
        results = _all_tasks(Tasks(body, job, ctx), items_at(at).task_start, body.task_size)
        return merge_tasks(body, results, at, ctx.meters.skips)
    job.lanes_share_process = len(job.positions) > 1
    dispatcher = Dispatcher(plan, job, ctx, copy_item if job.lanes_share_process else unchanged, 1)
    open_head = head_opener(0, unchanged, dispatcher.answer, unchanged)
    base = replace(ctx, links=replace(ctx.links, open_head=open_head))
    return merge_lanes(lambda lane: read_lane(body.root, job, lane, base), job.positions)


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


def merge_tasks(body: Body, results: Iterator[Result], at: Position, skips: Skips) -> Cursor:
    """The outputs of tasks in a row, without those that came before `at`."""
    count, start, mark = items_at(at)
    size, itemwise = body.task_size, body.itemwise

    def items() -> Iterator[Any]:
        nonlocal count, start, mark
        for outputs, ends, stop, mark, outcomes in results:  # noqa: B007
            for stage, failure in outcomes:
                if failure is None:
                    skips.passed(stage)
                else:
                    skips.failed(stage, failure.error)
            if ends is None:  # at most one output, so no position lies inside the task
                start = stop
                if stop > count:
                    count = stop
                    yield from outputs
                continue
            if type(ends) is range:  # a `Run`, in which each output ends a task
                for start, output in zip(ends, outputs):
                    if start > count:
                        count = start
                        yield output
                continue
            full = start + size
            for output, end in zip(outputs, ends):
                if end > count:
                    count = end
                    if end == full or not itemwise:
                        start = end
                    yield output
            count = max(count, stop)
            if stop == full or not itemwise:
                start = stop

    return Cursor(items(), lambda: {ITEMS: (count, start, mark)})


def merge_lanes(
    open_lane: Callable[[int], Iterator[tuple[Any, Position]]], starts: dict[int, Position]
) -> Cursor:
    """One output from each lane in turn. The position lists the lanes that are left, the next one first."""
    waiting = deque(starts.items())
    streams = {lane: open_lane(lane) for lane in starts}

    def items() -> Iterator[Any]:
        for lane, position in list(waiting)[1:]:
            if position is not None:
                streams[lane] = verified(streams[lane])
        while waiting:
            lane = waiting[0][0]
            record = next(streams[lane], None)
            waiting.popleft()
            if record is not None:
                waiting.append((lane, record[1]))
                yield record[0]

    return Cursor(items(), lambda: {LANES: tuple(waiting)})
