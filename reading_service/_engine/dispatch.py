"""Heads of lane pipelines that are read once, in the training process, and dealt to the lanes."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from datapipes._core.cursor import END, Cursor, Position, find_tagged
from datapipes._core.errors import Origin
from datapipes._core.graph import label
from datapipes._core.head import Head
from datapipes._core.run import Run
from reading_service._engine.protocol import Ask, Dealt, Job
from reading_service._engine.reading import job_run
from reading_service._plan.plan import Plan
from reading_service._transport.errors import Carried

# Items kept for one lane while others run ahead of it. More means that the gap grows without end.
_LAG_LIMIT = 100_000


def ask_key(ask: Ask) -> tuple[Any, ...]:
    return ask[:4]


def supplied(
    job_id: int, post: Callable[[Ask], None], collect: Callable[[Ask], Dealt], thaw: Any, holes: bool = True
) -> Callable[..., Cursor]:
    """The `Run.supply` of a lane. It asks for the next items as soon as it gets some."""

    def supply(point: Any, laps: tuple[int, ...], first: int, step: int, mark: Position) -> Cursor:
        origin: Origin = None

        def items() -> Iterator[Any]:
            nonlocal mark, origin
            ask = Ask(job_id, point._facts.slot, laps, first, step, mark)
            post(ask)
            while True:
                dealt = collect(ask)
                if dealt.items and dealt.error is None:
                    ask = ask._replace(mark=dealt.items[-1][1])
                    post(ask)
                for item, mark, origin in dealt.items:  # noqa: B007, B020
                    yield thaw(item)
                if dealt.error is not None:
                    raise dealt.error.error
                if not dealt.items:
                    return

        return Cursor(items(), lambda: mark, lambda: origin, holes)

    return supply


class Dispatcher:
    """Answers the lanes of one job. `freeze` keeps an item safe from what its source does next."""

    def __init__(self, plan: Plan, job: Job, base: Run, freeze: Callable[[Any], Any], size: int) -> None:
        self._plan, self._job, self._base = plan, job, base
        self._starts = dict(job.positions)
        self._freeze, self._size = freeze, size
        self._shared: dict[Any, Any] = {}
        self._deals: dict[tuple[int, tuple[int, ...]], _Deal] = {}

    def answer(self, ask: Ask) -> Dealt:
        key = (ask.slot, ask.laps)
        items: list[Any] = []
        try:
            if key not in self._deals:
                self._deals[key] = self._begin(ask)
            deal = self._deals[key]
            deal.give(ask, self._size, items)
            if not items and deal.finish(ask.first):
                del self._deals[key]
        except Exception as error:
            return Dealt(ask_key(ask), items, Carried(error))
        return Dealt(ask_key(ask), items)

    def _begin(self, ask: Ask) -> _Deal:
        (point,) = (stage for stage in self._plan.points if stage._facts.slot == ask.slot)
        marks = {}
        for lane, position in self._starts.items():
            run = job_run(self._base, self._job, lane=lane, lanes=self._job.lanes, shared=self._shared)
            first, _, upstream = point._stride(run.but(laps=ask.laps))
            tag = [point._facts.number, *ask.laps]
            found = [each["mark"] for each in find_tagged(position, "head") if list(each["head"]) == tag]
            marks[first] = min(found, key=_count, default=None)
        # What comes before the point is one rank's stream, however many lanes take from it.
        upstream = upstream.but(lane=upstream.rank, lanes=upstream.ranks)
        return _Deal(upstream, self._plan.supplied[ask.slot], marks, ask.step, self._freeze)


def _count(mark: Position) -> int:
    return mark[0] if mark else 0


class _Deal:
    """One reader of a head, and what it has read for the lanes that have not asked yet."""

    def __init__(self, run: Run, pipe: Any, marks: dict[int, Position], step: int, freeze: Any) -> None:
        self._run, self._pipe, self._step, self._freeze = run, pipe, step, freeze
        self._head = Head(run, pipe, min(marks.values(), key=_count))
        self._queues: dict[int, deque[Any]] = defaultdict(deque)
        self._asked = {first: _count(mark) for first, mark in marks.items()}  # nothing before this is kept
        self._queued = dict(self._asked)  # nothing before this is to be queued
        self._open = set(marks)
        self._error: Exception | None = None

    def give(self, ask: Ask, size: int, items: list[Any]) -> None:
        lane, wanted, queue = ask.first, _count(ask.mark), self._queues[ask.first]
        if wanted < self._asked[lane]:  # its worker died, and the new one starts further back
            self._head, self._error = Head(self._run, self._pipe, ask.mark), None
            self._queued[lane] = wanted
            queue.clear()
        while len(items) < size and (queue or self._read()):
            if queue and _count((entry := queue.popleft())[1]) > wanted:
                items.append(entry)
                self._asked[lane] = _count(entry[1])

    def _read(self) -> bool:
        if self._error is not None:  # each lane meets it after the items that came before
            raise self._error
        number = self._head.count
        try:
            if (item := self._head.take(number)) is END:
                return False
            lane = number % self._step
            if number >= self._queued.get(lane, number + 1):
                self._queued[lane] = number + 1
                self._queues[lane].append((self._freeze(item), self._head.mark(), self._head.cursor.origin()))
                if len(self._queues[lane]) > _LAG_LIMIT:
                    raise BufferError(
                        f"One lane has fallen {_LAG_LIMIT:,} items of {label(self._pipe)} behind the others. "
                        "Make that source re-iterable and use sharding_filter(), so that each lane reads it."
                    )
        except Exception as error:
            self._error = error
            raise
        return True

    def finish(self, lane: int) -> bool:
        """Note that a lane has had all its items, and return whether all have."""
        self._open.discard(lane)
        return not self._open and bool(self._run.laps)
