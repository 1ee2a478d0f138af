"""Joins what the body made into the one stream that the tail reads, with a position after each output."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from datapipes._core.cursor import Cursor, verified
from datapipes._core.position import Position
from datapipes._core.skips import Skips
from datapipes._plan.plan import Body
from datapipes._plan.positions import ITEMS, LANES, items_at
from reading_service._worker.results import Result


def merge_tasks(body: Body, results: Iterator[Result], at: Position, skips: Skips) -> Cursor:
    count, start, mark = items_at(at)
    size, itemwise = body.task_size, body.itemwise

    def items() -> Iterator[Any]:
        nonlocal count, start, mark
        for outputs, ends, stop, mark, events in results:  # noqa: B007
            for stage, failure in events:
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


def merge_lanes(open_lane: Callable[[int], Iterator[tuple[Any, Position]]], at: Position) -> Cursor:
    """One output from each lane in turn. The position lists the lanes that are left, the next one first."""
    waiting = deque(map(tuple, at[LANES]))
    streams = {lane: open_lane(lane) for lane, _ in waiting}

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
