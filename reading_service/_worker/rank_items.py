"""Which items of an item pipeline's head belong to one rank, and how they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from datapipes._core.context import ReadContext, Reader
from datapipes._core.cursor import END
from datapipes._core.index import Index
from datapipes._core.lookahead import Lookahead
from datapipes._core.position import Position
from datapipes._core.sharding import HeadReader, shard_size
from datapipes._errors.errors import Origin
from datapipes._plan.plan import Body
from datapipes._plan.rank_layouts import RankLayouts
from datapipes._random.permutation import Places
from datapipes._random.rng_streams import NO_STREAM
from reading_service._protocol.messages import Job
from reading_service._worker.lanes import job_context


class TaskItems:
    """One task's items from a head that is read in order. Iterate them once, and then ask for `mark`."""

    def __init__(self, mark: Position, items: Iterable[tuple[Any, Origin]]) -> None:
        self.mark, self._items = mark, items
        self.origin: Origin = None  # of the last item

    def __iter__(self) -> Iterator[Any]:
        for item, origin in self._items:
            self.origin = origin
            yield item


class RankItems:
    """The items of the head that belong to one rank, numbered from 0."""

    def __init__(self, body: Body, job: Job, base: ReadContext) -> None:
        assert body.head is not None
        self._body, self.head, self._job = body, body.head, job
        resumed = job.mark is not None
        if body.shared_head:
            self._first, self._step = job.rank, job.ranks
            self.ctx = job_context(base, job, Reader(resumed=resumed))
        else:
            self._first, self._step = 0, 1
            reader = Reader(job.rank, job.ranks, job.rank, job.ranks, resumed)
            self.ctx = job_context(base, job, reader, (job.rank, job.ranks))
        self._layouts = RankLayouts(job.layouts)
        self._head: HeadReader | None = None
        self.index = self.ctx.index(self.head, holes=True) if body.indexed or body.first_ranks else None
        self.total = self.length = None
        if self.index is not None and self.index.length is not None:
            self.total = self._layouts.remaining(self.index.length)
            self.length = shard_size(self.total, self._first, self._step)
        # Call it with the bounds of this rank's items before they are loaded.
        self.reach: Callable[[int, int], None] = lambda start, stop: None
        if self.index is not None:
            self.reach = Lookahead(self.ctx, self.head, self.index, self.places, self.length, job.ranks).reach

    def places(self, start: int, stop: int) -> Places:
        """Where this rank's items `start` to `stop` are in the head."""
        stop = stop if self.length is None else min(stop, self.length)
        return self._layouts.original(np.arange(start, stop, dtype=np.int64) * self._step + self._first)

    def as_integers(self, places: Places) -> Sequence[int]:
        """What `places` returned, if possible without making an object for each."""
        if self._job.layouts:
            return places.tolist()
        return range(places[0], places[-1] + 1, self._step)

    def load(self, places: Sequence[int]) -> TaskItems:
        """Read on to these places, lazily: a source may reuse or close what it gave before."""
        if self.index is not None:
            return TaskItems(None, self._looked_up(self.index, places))
        if self._head is None:
            compare = self._body.shared_head or not self._body.supplied
            self._head = HeadReader(self.ctx, self.head, self._job.mark, compare)
        head = self._head
        if head.count < places[0]:  # so that the mark does not depend on this reader's earlier tasks
            self.ctx.meters.clock.mutely(head.take, places[0] - 1)
        mark = head.mark()

        def items() -> Iterator[tuple[Any, Origin]]:
            for place in places:
                if (item := head.take(place)) is END:
                    return
                # A resume reads this task's items again. A mark at the very start vouches for nothing at all.
                if not places[0] or places[0] < place == places[-1]:
                    loaded.mark = head.checked(mark, head.mark())
                yield item, head.cursor.origin()

        loaded = TaskItems(mark, items())
        return loaded

    def _looked_up(self, index: Index, places: Sequence[int]) -> Iterator[tuple[Any, Origin]]:
        """For a head that has an index, and that the user wants read in the training process."""
        fetch = index.select(np.array(places, np.int64))
        rng = self.ctx.rng_stream(self.head, continues=False) if index.user_code else NO_STREAM
        for turn, place in enumerate(places):
            rng.seed(place)
            yield fetch(turn, turn + 1)[0], index.origin(place)
