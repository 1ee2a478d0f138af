"""Heads of lane pipelines that are read once, in the training process, and dealt to the lanes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from datapipes._core.cursor import END, Cursor, Position, find_tagged
from datapipes._core.errors import Origin
from datapipes._core.head import Head
from datapipes._core.run import Run
from datapipes.iter.prefetching import reading_ahead
from reading_service._engine.protocol import Ask, Dealt, Job
from reading_service._engine.reading import job_run
from reading_service._plan.plan import Plan
from reading_service._transport.errors import Carried

# Items kept for one lane while others run ahead of it. More means that the gap grows without end.
_LAG_LIMIT = 100_000
_ENTRY_BYTES = 400  # of the Python objects around one kept item


def ask_key(ask: Ask) -> tuple[Any, ...]:
    return *ask[:4], _count(ask.mark)


def supplied(
    job_id: int, post: Callable[[Ask], None], collect: Callable[[Ask], Dealt], thaw: Any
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
                for item, mark, origin in dealt.items:  # noqa: B007
                    yield thaw(item)
                if dealt.error is not None:
                    raise dealt.error.error
                if not dealt.items:
                    return

        return Cursor(items(), lambda: mark, lambda: origin, holes=True)

    return supply


class Dispatcher:
    """Answers the lanes of one job. `freeze` keeps an item safe from what its source does next."""

    def __init__(self, plan: Plan, job: Job, base: Run, freeze: Callable[[Any], Any], size: int) -> None:
        self._plan, self._job, self._base = plan, job, base
        self._starts = dict(job.positions)
        self._freeze, self._size = freeze, size
        self._shared: dict[Any, Any] = {}
        self._deals: dict[tuple[int, tuple[int, ...]], _Deal] = {}
        self._lock = threading.Lock()  # lanes in this process may ask from their prefetch threads
        self._kept_bytes = 0

    def keep_for_restarts(self, nbytes: int) -> None:
        """Keep so much, for each lane, of what it was given since its position in `job.positions`.

        The worker that replaces a dead one asks for that again, and the head may not be able to repeat it.
        """
        self._kept_bytes = nbytes

    def answer(self, ask: Ask) -> Dealt:
        key = (ask.slot, ask.laps)
        items: list[Any] = []
        with self._lock:
            try:
                if key not in self._deals:
                    self._deals[key] = self._begin(ask)
                deal = self._deals[key]
                share = deal.shares[ask.first]
                deal.give(share, ask.mark, self._size, items)
                if self._kept_bytes and items:
                    marks = _marks_in(self._job.positions[share.lane], deal.tag)
                    share.trim(min(map(_count, marks), default=0), self._kept_bytes)
                if not items and deal.finish(ask.first) and ask.laps:
                    del self._deals[key]
            except Exception as error:
                return Dealt(ask_key(ask), items, Carried(error))
        return Dealt(ask_key(ask), items)

    def _begin(self, ask: Ask) -> _Deal:
        (point,) = (stage for stage in self._plan.points if stage._facts.slot == ask.slot)
        base = self._base.threaded() if reading_ahead() else self._base
        tag, shares, marks = [point._facts.number, *ask.laps], {}, []
        for lane, position in self._starts.items():
            run = job_run(base, self._job, lane=lane, lanes=self._job.lanes, shared=self._shared)
            first, _, upstream = point._stride(run.but(laps=ask.laps))
            marks.append(min(_marks_in(position, tag), key=_count, default=None))
            shares[first] = _Share(lane, _count(marks[-1]), keeps=bool(self._kept_bytes))
        # What comes before the point is one rank's stream, however many lanes take from it.
        upstream = upstream.but(lane=upstream.rank, lanes=upstream.ranks)
        pipe = self._plan.supplied[ask.slot]
        return _Deal(
            lambda mark: Head(upstream, pipe, mark),
            min(marks, key=_count),
            shares,
            ask.step,
            self._freeze,
            tag,
        )


def _marks_in(position: Position, tag: list[int]) -> list[Position]:
    return [each["mark"] for each in find_tagged(position, "head") if list(each["head"]) == tag]


def _count(mark: Position) -> int:
    return mark[0] if mark else 0


class _Share:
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


class _Deal:
    """One reader of a head, and the shares of the lanes, by their first item."""

    def __init__(
        self,
        open_head: Callable[[Position], Head],
        mark: Position,
        shares: dict[int, _Share],
        step: int,
        freeze: Any,
        tag: list[int],
    ) -> None:
        self.shares, self.tag = shares, tag
        self._open_head, self._step, self._freeze = open_head, step, freeze
        self._head = open_head(mark)
        self._open = set(shares)
        self._error: Exception | None = None

    def give(self, share: _Share, mark: Position, size: int, items: list[Any]) -> None:
        wanted = _count(mark)
        # Never forwards: another lane may have moved the head further back, and still need what follows.
        if not share.go_back(wanted) and wanted < self._head.count:
            self._head, self._error = self._open_head(mark), None
        while len(items) < size and (share.waiting or self._read()):
            if share.waiting and _count((entry := share.take())[1]) > wanted:
                items.append(entry)

    def _read(self) -> bool:
        if self._error is not None:  # each lane meets it after the items that came before
            raise self._error
        number = self._head.count
        try:
            if (item := self._head.take(number)) is END:
                return False
            share = self.shares.get(number % self._step)
            if share is not None and number >= share.high:
                share.waiting.append((self._freeze(item), self._head.mark(), self._head.cursor.origin()))
                share.high = number + 1
                if len(share.waiting) > _LAG_LIMIT:
                    raise BufferError(
                        f"Lane {share.lane} has fallen {_LAG_LIMIT:,} items behind the others. Make its "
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
