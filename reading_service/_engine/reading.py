"""Reads a body: the tasks of an item pipeline, or one lane. The same code runs in every kind of worker
and in the training process, which is what makes their data equal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from datapipes._core.cursor import DROP, END, HOLE, Fetch, Index, Position
from datapipes._core.draws import NO_DRAWS
from datapipes._core.errors import Origin
from datapipes._core.graph import Kind, kind_of
from datapipes._core.head import Head
from datapipes._core.item_stage import Step
from datapipes._core.permutation import Positions
from datapipes._core.run import Run
from datapipes._core.skips import Skips
from datapipes.iter.sharding import share
from reading_service._engine.protocol import Job
from reading_service._plan.layout import Layouts
from reading_service._plan.plan import Body
from reading_service._transport.errors import Carried

# A task's outputs, the rank's item count after each of them (None: as after the task), that count after the
# task, where the head stood before it, and the outcomes of the stages that may skip.
Result = tuple[list[Any], list[int] | None, int, Position, Sequence[tuple[int, Carried | None]]]
# A task's mark and its items, each with its origin.
Loaded = tuple[Position, Iterable[tuple[Any, Origin]]]


def job_run(base: Run, job: Job, **changes: Any) -> Run:
    """`base`, set to read this job as its rank does."""
    place = {"rank": job.rank, "ranks": job.ranks, "lane": job.rank, "lanes": job.ranks, "shared": {}}
    return base.but(seed=job.seed, epoch=job.epoch, laps=job.laps, **{**place, **changes})


def read_lane(root: Any, job: Job, lane: int, base: Run) -> Iterator[tuple[Any, Position]]:
    """A lane's outputs, each with the position after it."""
    run = job_run(base, job, lane=lane, lanes=job.lanes, salt=(lane, *job.salt), crowded=job.crowded)
    run.resumed = job.positions[lane] is not None
    cursor = run.open(root, job.positions[lane])
    position = cursor.position
    for output in cursor.items:
        yield output, position()


class RankItems:
    """The items of the head that belong to one rank, numbered from 0."""

    def __init__(self, body: Body, job: Job, base: Run) -> None:
        self._body, self._job = body, job
        if body.shared_head:
            self._first, self._step = job.rank, job.ranks
            self.run = job_run(base, job, rank=0, ranks=1, lane=0, lanes=1, salt=())
        else:
            self._first, self._step = 0, 1
            self.run = job_run(base, job, salt=(job.rank, job.ranks))
        self.run.resumed = job.mark is not None
        self._layouts = Layouts(job.layouts)
        self._head: Head | None = None
        self.index: Index | None = self.run.index(body.head) if body.indexed else None
        self.total = self.length = None
        if self.index is not None and self.index.length is not None:
            self.total = self._layouts.remaining(self.index.length)
            self.length = share(self.total, self._first, self._step)

    def positions(self, start: int, stop: int) -> Positions:
        """Where this rank's items `start` to `stop` are in the head."""
        stop = stop if self.length is None else min(stop, self.length)
        return self._layouts.original(np.arange(start, stop, dtype=np.int64) * self._step + self._first)

    def as_integers(self, positions: Positions) -> Sequence[int]:
        """What `positions` returned, if possible without making an object for each."""
        if self._job.layouts:
            return positions.tolist()
        return range(positions[0], positions[-1] + 1, self._step)

    def load(self, positions: Sequence[int]) -> Loaded:
        """Read on to these positions, lazily: a source may reuse or close what it gave before."""
        if self._head is None:
            self._head = Head(
                self.run,
                self._body.head,
                self._job.mark,
                compare=self._body.shared_head or not self._body.fed,
            )
        head = self._head
        if head.count < positions[0]:  # so that the mark does not depend on this reader's earlier tasks
            head.take(positions[0] - 1)

        def items() -> Iterator[tuple[Any, Origin]]:
            for position in positions:
                if (item := head.take(position)) is END:
                    return
                yield item, head.cursor.origin()

        return head.mark(), items()


class _Outcomes(Skips):
    """Keeps a task's outcomes for the training process, which alone sees them in stream order."""

    def __init__(self) -> None:
        self.events: list[tuple[int, Carried | None]] = []

    def passed(self, stage: int) -> None:
        if (stage, None) not in self.events[-1:]:
            self.events.append((stage, None))

    def failed(self, stage: int, error: BaseException) -> None:
        self.events.append((stage, Carried(error)))

    def take(self) -> list[tuple[int, Carried | None]]:
        events, self.events = self.events, []
        return events


class Tasks:
    """Runs the tasks of an item pipeline. A task is the run of a rank's items that makes one batch."""

    def __init__(self, body: Body, job: Job, base: Run) -> None:
        self._body = body
        self.items = RankItems(body, job, base)
        self._outcomes = _Outcomes()
        run = self.items.run.but(salt=(*self.items.run.salt, *job.salt), skips=self._outcomes)
        index = self.items.index
        self._origin: Origin = None
        origin: Callable[[int], Origin] = index.origin if index else lambda _: self._origin
        kinds = [kind_of(stage) for stage in body.stages]
        first_batch = kinds.index(Kind.BATCH) if Kind.BATCH in kinds else len(kinds)
        self._early = [Step(run, stage, origin) for stage in body.stages[:first_batch]]
        self._late = [
            (stage, run.count(stage), Step(run, stage, lambda _: None) if kind is Kind.ITEM else None)
            for stage, kind in zip(body.stages[first_batch:], kinds[first_batch:])
        ]
        self._at_once = index is not None and not (body.drops and body.itemwise)
        # Of a batch that ranks split, only this rank's part need be loaded.
        splitting = self._late and self._at_once and self._late[0][0]._peer[1] > 1
        self._splitter: Any = self._late[0][0] if splitting else None
        user_code = any(stage._user_code for stage in body.stages) or (index is not None and index.user_code)
        anchor = body.stages[0] if body.stages else body.head
        self._draws = run.draws(anchor, continues=index is None, purpose=1) if user_code else NO_DRAWS

    def run(self, start: int, count: int, feed: Iterable[Loaded] | None = None) -> Iterator[Result]:
        """The results of `count` tasks from item `start`. Fewer means that the data has ended."""
        positions = self.items.positions(start, start + count * self._body.task_size)
        if not len(positions):
            return iter(())
        numbers = self.items.as_integers(positions)
        fetch = None if self.items.index is None else self.items.index.select(positions)
        if fetch is not None and self._at_once:
            return self._by_stage(fetch, numbers, start)
        return self._by_item(fetch, numbers, start, None if feed is None else iter(feed))

    def _by_stage(self, fetch: Fetch, numbers: Sequence[int], start: int) -> Iterator[Result]:
        """The quick way, for indexed items of which none is dropped before the batch."""
        size, seed, splitter = self._body.task_size, self._draws.seed, self._splitter
        early, late, outcomes = self._early, self._late, self._outcomes
        for first in range(0, len(numbers), size):
            mine = numbers[first : first + size]
            count = len(mine)
            stop = start + first + count
            if split := splitter is not None and count >= splitter._smallest:
                part = splitter._part(count)
                first, mine, count = first + part.start, mine[part], part.stop - part.start
            seed(mine[0])
            values = fetch(first, first + count)
            for step in early:
                values = step.many(values, mine)
            if split:
                late[0][1].items += 1
                values = self._finish(late[1:], [splitter.wrapper_class(values)], mine)
            elif late:
                values = self._finish(late, values, mine)
            yield values, None, stop, None, outcomes.take() if outcomes.events else ()

    def _by_item(
        self, fetch: Fetch | None, numbers: Sequence[int], start: int, fed: Iterator[Loaded] | None
    ) -> Iterator[Result]:
        size = self._body.task_size
        for first in range(0, len(numbers), size):
            mine = numbers[first : first + size]
            if fetch is not None:
                self._draws.seed(mine[0])
                loaded: Loaded | None = (None, self._fetched(fetch, first, len(mine)))
            else:
                loaded = self.items.load(mine) if fed is None else next(fed, None)
            if loaded is None or not (yield from self._one_by_one(loaded, mine, start + first)):
                return

    def _fetched(self, fetch: Any, first: int, count: int) -> Iterator[tuple[Any, Origin]]:
        try:
            items = fetch(first, first + count)
        except Exception:
            # Again one at a time, so that the items before the bad one are still delivered.
            yield from ((fetch(place, place + 1)[0], None) for place in range(first, first + count))
        else:
            yield from ((item, None) for item in items)

    def _one_by_one(self, loaded: Loaded, numbers: Sequence[int], start: int) -> Any:
        """Yield the task's result, if it has items, and return whether it had all of them."""
        mark, items = loaded
        values, ends, stop = [], [], start
        if self.items.index is None:
            self._draws.seed(numbers[0])
        try:
            for (item, self._origin), number in zip(items, numbers):
                self._draws.enter()
                if item is not HOLE:
                    for step in self._early:
                        if (item := step.one(item, number)) is DROP:
                            break
                    else:
                        values.append(item)
                        ends.append(stop + 1)
                stop += 1
        except Exception:
            if self._body.itemwise and stop > start:
                yield values, ends, stop, mark, self._outcomes.take()
            raise
        if stop > start:
            if not self._body.itemwise:
                self._draws.enter()
                values = self._finish(self._late, values, numbers)
                ends = [stop] * len(values)
            yield values, ends, stop, mark, self._outcomes.take()
        return stop - start == self._body.task_size

    def _finish(self, stages: list[Any], values: list[Any], numbers: Sequence[int]) -> list[Any]:
        """Apply the stages from the first `batch` on. A batch has the number of its first item."""
        for stage, count, step in stages:
            if step is not None:
                if len(values) == 1:  # nearly always; spares a small batch a tenth of its cost
                    values = [] if (out := step.one(values[0], numbers[0])) is DROP else [out]
                    continue
                values = [out for pair in zip(values, numbers) if (out := step.one(*pair)) is not DROP]
                continue
            size = stage.batch_size
            if len(values) == size:
                values = stage._wrap(values, count)
            else:
                runs = (values[first : first + size] for first in range(0, len(values), size))
                values, numbers = (
                    [batch for run in runs for batch in stage._wrap(run, count)],
                    numbers[::size],
                )
            count.items += len(values)
        return values
