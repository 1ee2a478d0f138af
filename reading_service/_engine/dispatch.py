"""Heads of lane pipelines that are read once, in the training process, and dealt to the lanes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from datapipes._core.base import Pipe, plan_of
from datapipes._core.context import ReadContext, Reader
from datapipes._core.cursor import END
from datapipes._core.graph import inputs
from datapipes._core.position import Position, find_tagged
from datapipes._core.sharding import HeadReader, Mark, stride
from datapipes._plan.plan import Plan
from datapipes._stages.device.prefetching import reading_ahead
from datapipes._threads.watchdog import progress
from reading_service._protocol.messages import HeadItems, HeadRequest, Job
from reading_service._protocol.remote_error import RemoteError
from reading_service._worker.lanes import job_context

# Items kept for one lane while others run ahead of it. More means that the gap grows without end.
_LAG_LIMIT = 100_000
_ENTRY_BYTES = 400  # of the Python objects around one kept item


class Dispatcher:
    """Answers the lanes of one job. `freeze` keeps an item safe from what its source does next."""

    def __init__(
        self, plan: Plan, job: Job, base: ReadContext, freeze: Callable[[Any], Any], size: int
    ) -> None:
        self._plan, self._job, self._base = plan, job, base
        self._starts = dict(job.positions)
        self._freeze, self._size = freeze, size
        self._shared: dict[Any, Any] = {}
        self._dealers: dict[tuple[int, tuple[int, ...]], _Dealer] = {}
        self._lock = threading.Lock()  # lanes in this process may ask from their prefetch threads
        self._kept_bytes = 0

    def keep_for_restarts(self, nbytes: int) -> None:
        """Keep so much, for each lane, of what it was given since its position in `job.positions`.

        The worker that replaces a dead one asks for that again, and the head may not be able to repeat it.
        """
        self._kept_bytes = nbytes

    def answer(self, head_request: HeadRequest) -> HeadItems:
        key = (head_request.node, head_request.laps)
        items: list[Any] = []
        with self._lock:
            try:
                if key not in self._dealers:
                    self._dealers[key] = self._begin(head_request)
                dealer = self._dealers[key]
                queue = dealer.queues[head_request.first]
                dealer.give(queue, head_request.mark, self._size, items)
                if self._kept_bytes and items:
                    marks = _marks_in(self._job.positions[queue.lane], dealer.tag)
                    queue.trim(min(map(_count, marks), default=0), self._kept_bytes)
                if not items and dealer.finish(head_request.first) and head_request.laps:
                    del self._dealers[key]
            except Exception as error:
                return HeadItems(head_request.key, items, RemoteError(error))
        return HeadItems(head_request.key, items)

    def _begin(self, head_request: HeadRequest) -> _Dealer:
        point = cast(Pipe[Any], self._plan.supplied[head_request.node])
        job, tag = self._job, [plan_of(point).number, *head_request.laps]
        base = self._base.threaded() if reading_ahead() else self._base
        base = job_context(base, job, Reader(job.rank, job.ranks, job.rank, job.ranks))
        seeds, links = (
            replace(base.seeds, seed=head_request.seed, laps=head_request.laps),
            replace(base.links, shared=self._shared),
        )
        base = replace(base, seeds=seeds, links=links)
        queues, marks = {}, []
        for lane, position in self._starts.items():
            first, _, upstream = stride(
                replace(base, reader=replace(base.reader, lane=lane, lanes=job.lanes)), point
            )
            marks.append(min(_marks_in(position, tag), key=_count, default=None))
            queues[first] = _LaneQueue(lane, _count(marks[-1]), keeps=bool(self._kept_bytes))
        # What comes before the point is one rank's stream, however many lanes take from it.
        upstream = replace(upstream, reader=base.reader)
        (pipe,) = inputs(point)
        return _Dealer(
            lambda mark: HeadReader(upstream, pipe, mark),
            min(marks, key=_count),
            queues,
            head_request.step,
            self._freeze,
            tag,
        )


def _marks_in(position: Position, tag: list[int]) -> list[Position]:
    return [each["mark"] for each in find_tagged(position, "head") if list(each["head"]) == tag]


def _count(mark: Position) -> int:
    return Mark.of(mark).count


class _LaneQueue:
    """One lane's (item, mark, origin) entries with counts above `low`, up to `high`: given, then waiting."""

    def __init__(self, lane: int, count: int, keeps: bool) -> None:
        self.lane, self.low, self.high, self._keeps = lane, count, count, keeps
        self.waiting: deque[Any] = deque()
        self._given: deque[Any] = deque()
        self._nbytes = 0
        self._needed = self._earlier = count

    def take(self) -> Any:
        entry = self.waiting.popleft()
        if self._keeps:
            self._given.append(entry)
            self._nbytes += len(entry[0]) + _ENTRY_BYTES
        else:
            self.low = _count(entry[1])
        return entry

    def trim(self, needed: int, nbytes: int) -> None:
        """Stays one step behind `needed`: a first window's position has a mark only for its end."""
        if needed != self._needed:
            self._earlier, self._needed = min(self._needed, needed), needed
        while self._given and (self._nbytes > nbytes or _count(self._given[0][1]) <= self._earlier):
            entry = self._given.popleft()
            self._nbytes -= len(entry[0]) + _ENTRY_BYTES
            self.low = _count(entry[1])

    def go_back(self, count: int) -> bool:
        """Make the entries above `count` wait again. False means that they must be read again."""
        while self._given and _count(self._given[-1][1]) > count:
            self.waiting.appendleft(self._given.pop())
            self._nbytes -= len(self.waiting[0][0]) + _ENTRY_BYTES
        if count >= self.low:
            return True
        self.waiting.clear()
        self.low = self.high = count
        return False


class _Dealer:
    """One reader of a head, and the queues of the lanes, by their first item."""

    def __init__(
        self,
        open_head: Callable[[Position], HeadReader],
        mark: Position,
        queues: dict[int, _LaneQueue],
        step: int,
        freeze: Any,
        tag: list[int],
    ) -> None:
        self.queues, self.tag = queues, tag
        self._open_head, self._step, self._freeze = open_head, step, freeze
        self._head = open_head(mark)
        self._open = set(queues)
        self._error: Exception | None = None

    def give(self, queue: _LaneQueue, mark: Position, size: int, items: list[Any]) -> None:
        wanted = _count(mark)
        # Never forwards: another lane may have moved the head further back, and still need what follows.
        if not queue.go_back(wanted) and wanted < self._head.count:
            self._head, self._error = self._open_head(mark), None
        while len(items) < size and (queue.waiting or self._read()):
            if queue.waiting and _count((entry := queue.take())[1]) > wanted:
                items.append(entry)

    def _read(self) -> bool:
        if self._error is not None:  # each lane meets it after the items that came before
            raise self._error
        number = self._head.count
        try:
            if (item := self._head.take(number)) is END:
                return False
            progress()
            queue = self.queues.get(number % self._step)
            if queue is not None and number >= queue.high:
                queue.waiting.append((self._freeze(item), self._head.mark(), self._head.cursor.origin()))
                queue.high = number + 1
                if len(queue.waiting) > _LAG_LIMIT:
                    raise BufferError(
                        f"Lane {queue.lane} has fallen {_LAG_LIMIT:,} items behind the others. Make its "
                        "source re-iterable and use sharding_filter(), so that each lane reads it."
                    )
        except Exception as error:
            self._error = error
            raise
        return True

    def finish(self, first: int) -> bool:
        """Note that a lane has had all its items, and return whether all have."""
        self._open.discard(first)
        return not self._open
