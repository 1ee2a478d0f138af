"""Reads the body of an item pipeline, a task at a time."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

from datapipes._core.base import batching_of, kind_of, plan_of, traits_of
from datapipes._core.batching import Batching
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Holes, Marker
from datapipes._core.executor import Executor
from datapipes._core.graph import walk
from datapipes._core.index import Fetch, FetchBatch, Index
from datapipes._core.item_stage import ItemStage
from datapipes._core.meters import Count, Meter
from datapipes._core.skips import Skips
from datapipes._core.traits import Kind
from datapipes._plan.plan import Body
from datapipes._random.permutation import Places
from datapipes._random.rng_streams import NO_STREAM
from datapipes._samples.collate import Allocate, has_stock_rules
from datapipes._torch_shim import derives
from reading_service._protocol.messages import Job
from reading_service._protocol.remote_error import RemoteError
from reading_service._worker.rank_items import RankItems, TaskItems
from reading_service._worker.runs import QUICK_REQUEST, Result, fetched_in_runs, stacked_in_runs

# Selecting from a blend of packed rows costs a millisecond however few they are, more than loading a batch.
_SELECTED_TOGETHER = 256


class _Outcomes(Skips):
    """Keeps a task's outcomes for the training process, which alone sees them in stream order."""

    def __init__(self) -> None:
        self.events: list[tuple[int, RemoteError | None]] = []

    def passed(self, stage: int) -> None:
        if (stage, None) not in self.events[-1:]:
            self.events.append((stage, None))

    def failed(self, stage: int, error: BaseException) -> None:
        self.events.append((stage, RemoteError(error)))

    def take(self) -> list[tuple[int, RemoteError | None]]:
        events, self.events = self.events, []
        return events


class _Level(NamedTuple):
    """A `batch`, and the item stages that follow it."""

    batching: Batching
    meter: Meter
    executor: Executor


class _WholeBatches(NamedTuple):
    """For a body that starts with `batch().collate()`, over an index that can give whole batches."""

    rows: Index
    gather: Callable[[Places], FetchBatch]
    allocate: Allocate | None
    collated: Count
    then: Executor  # the item stages that follow

    @classmethod
    def of(cls, ctx: ReadContext, body: Body, index: Index | None) -> _WholeBatches | None:
        if index is None or index.gather is None or len(body.stages) < 2 or not has_stock_rules():
            return None
        batch, collate, *later = body.stages
        if not plan_of(batch).stacked_next or not all(kind_of(stage) is Kind.ITEM for stage in later):
            return None
        allocate = ctx.links.allocate if plan_of(collate).is_last else None
        then = Executor(ctx, cast("list[ItemStage[Any]]", later), lambda _: None)
        return cls(index, index.gather, allocate, ctx.meter(collate).count, then)


class Tasks:
    """Runs the tasks of an item pipeline. A task is the row of a rank's items that makes one batch."""

    def __init__(self, body: Body, job: Job, base: ReadContext) -> None:
        self._body = body
        self._outcomes = _Outcomes()
        if body.indexed:  # then only this task loads its items, so it reports those that the source skips
            base = replace(base, meters=replace(base.meters, skips=self._outcomes))
        self._items = RankItems(body, job, base)
        self._index = index = self._items.index if body.indexed else None
        ctx = self._items.ctx
        seeds = replace(ctx.seeds, salt=(*ctx.seeds.salt, *job.salt), first_ranks=body.first_ranks)
        ctx = replace(ctx, seeds=seeds, meters=replace(ctx.meters, skips=self._outcomes))
        self._loaded = TaskItems(None, ())
        self._selected: tuple[int, int, Fetch] | None = None  # a run of the rank's items
        batches = [stage for stage in body.stages if kind_of(stage) is Kind.BATCH]
        rows: list[list[ItemStage[Any]]] = [[]]
        for stage in body.stages:
            if derives(stage, ItemStage):
                rows[-1].append(stage)
            else:
                rows.append([])
        holes = Holes.ERRORS if body.drops else Holes.NONE  # the head may have skipped some of the items
        self._early = Executor(ctx, rows[0], index.origin if index else lambda _: self._loaded.origin, holes)
        self._levels = [
            _Level(batching_of(stage), ctx.meter(stage), Executor(ctx, row, lambda _: None))
            for stage, row in zip(batches, rows[1:])
        ]
        self._whole = _WholeBatches.of(ctx, body, index)
        user_code = any(traits_of(stage).user_code for stage in body.stages) or (index and index.user_code)
        anchor = body.stages[0] if body.stages else self._items.head
        runs = [*(walk(self._items.head) if index else ()), *body.stages]
        self._rng = ctx.rng_stream(anchor, index is None, purpose=1, runs=runs) if user_code else NO_STREAM

    def run(self, start: int, count: int, supplied: Iterable[TaskItems] | None = None) -> Iterator[Result]:
        """The results of `count` tasks from item `start`. Fewer means that the data has ended."""
        body = self._body
        places = self._items.places(start, start + count * body.task_size)
        if not len(places):
            return iter(())
        numbers = self._items.as_integers(places)
        if self._whole is not None:
            return self._gathered(self._whole, places, numbers, start)
        fetch = None if self._index is None else self._select(self._index, start, places)
        if fetch is not None and not body.stages and not body.drops:
            return self._bare(fetch, numbers, start)
        if fetch is not None and not (body.drops and body.itemwise):
            return self._by_stage(fetch, numbers, start)
        return self._by_item(fetch, numbers, start, None if supplied is None else iter(supplied))

    def run_together(self, start: int, count: int, remote: bool) -> Iterator[Result]:
        """Like `run`, for a worker: quick tasks of one item may share a `Run`. `remote` ones are pickled."""
        body, index = self._body, self._index
        if count < QUICK_REQUEST or self._levels or body.drops or index is None or not index.keeps_values:
            return self.run(start, count)
        if remote:
            return stacked_in_runs(self.run(start, count))
        if body.stages or not len(places := self._items.places(start, start + count)):
            return self.run(start, count)
        return fetched_in_runs(self._select(index, start, places), start, len(places))

    def _select(self, index: Index, start: int, places: Places) -> Fetch:
        """A short request shares its arithmetic with those that follow."""
        if len(places) >= _SELECTED_TOGETHER:
            return index.select(places)
        known = self._selected
        if known is None or not known[0] <= start <= known[1] - len(places):
            wider = self._items.places(start, start + _SELECTED_TOGETHER)
            known = self._selected = start, start + len(wider), index.select(wider)
        fetch, offset = known[2], start - known[0]
        return lambda first, stop: fetch(offset + first, offset + stop)

    def _gathered(
        self, whole: _WholeBatches, places: Places, numbers: Sequence[int], start: int
    ) -> Iterator[Result]:
        """The quickest way. A batch that cannot be gathered is loaded by row, which also names any error."""
        fetch, (batching, meter, _), outcomes = whole.gather(places), self._levels[0], self._outcomes
        for first in range(0, len(numbers), batching.size):
            mine, batch = numbers[first : first + batching.size], None
            if len(mine) >= batching.smallest:
                part = batching.own_part(len(mine))
                self._rng.seed(mine[part.start])
                with suppress(Exception):
                    batch = fetch(first + part.start, first + part.stop, whole.allocate)
            if batch is None:
                yield from self._by_stage(
                    whole.rows.select(places[first : first + len(mine)]), mine, start + first
                )
                continue
            meter.count.items += 1
            whole.collated.items += 1
            (batch,) = whole.then.by_stage([batch], mine[part])
            values = [] if type(batch) is Marker else [batch]
            yield values, None, start + first + len(mine), None, outcomes.take() if outcomes.events else ()

    def _bare(self, fetch: Fetch, numbers: Sequence[int], start: int) -> Iterator[Result]:
        """For a body that is only its indexed head, so that a task is one item."""
        seed = self._rng.seed
        for place, number in enumerate(numbers):
            seed(number)
            yield fetch(place, place + 1), None, start + place + 1, None, ()

    def _by_stage(self, fetch: Fetch, numbers: Sequence[int], start: int) -> Iterator[Result]:
        """The quick way, for indexed items of which none is dropped before the batch."""
        size, seed, early, outcomes = (
            self._body.task_size,
            self._rng.seed,
            self._early.by_stage,
            self._outcomes,
        )
        # Of a batch that ranks split, only this rank's part need be loaded.
        split = next((level.batching for level in self._levels[:1] if level.batching.parts > 1), None)
        for first in range(0, len(numbers), size):
            mine = numbers[first : first + size]
            stop = start + first + len(mine)
            if own_part := split is not None and len(mine) >= split.smallest:
                part = split.own_part(len(mine))
                first, mine = first + part.start, mine[part]
            seed(mine[0])
            values = self._batched(early(fetch(first, first + len(mine)), mine), mine, own_part)
            yield values, None, stop, None, outcomes.take() if outcomes.events else ()

    def _by_item(
        self, fetch: Fetch | None, numbers: Sequence[int], start: int, supplied: Iterator[TaskItems] | None
    ) -> Iterator[Result]:
        size = self._body.task_size
        for first in range(0, len(numbers), size):
            mine = numbers[first : first + size]
            if fetch is None:
                if (loaded := self._items.load(mine) if supplied is None else next(supplied, None)) is None:
                    return
                self._loaded = loaded
            self._rng.seed(mine[0])
            items = self._loaded if fetch is None else _fetched(fetch, first, len(mine))
            if not (yield from self._task(items, mine, start + first)):
                return

    def _task(
        self, items: Iterable[Any], numbers: Sequence[int], start: int
    ) -> Generator[Result, None, bool]:
        """Yield the task's result, if it has items, and return whether it had all of them."""
        values, ends, stop = [], [], start
        try:
            early, rng = self._early, self._rng
            for item in (
                early.by_stage(list(items), numbers)
                if self._body.by_stage
                else early.by_item(items, numbers, rng)
            ):
                stop += 1
                if type(item) is not Marker:
                    values.append(item)
                    ends.append(stop)
        except Exception:
            if self._body.itemwise and stop > start:
                yield values, ends, stop, self._loaded.mark, self._outcomes.take()
            raise
        if stop > start:
            if not self._body.itemwise:
                self._rng.enter()
                values = self._batched(values, numbers)
                ends = [stop] * len(values)
            yield values, ends, stop, self._loaded.mark, self._outcomes.take()
        return stop - start == self._body.task_size

    def _batched(self, values: list[Any], numbers: Sequence[int], own_part: bool = False) -> list[Any]:
        """Apply the stages from the first `batch` on. A batch has the number of its first item."""
        for batching, meter, executor in self._levels:
            values = [batching.wrapper(values)] if own_part else batching.batches(values, meter)
            meter.count.items += len(values)
            if len(values) > 1:
                numbers = numbers[:: batching.size]
            values = executor.by_stage(values, numbers)
            if executor.loses:
                values = [value for value in values if type(value) is not Marker]
        return values


def _fetched(fetch: Fetch, first: int, count: int) -> Iterator[Any]:
    try:
        items = fetch(first, first + count)
    except Exception:
        # Again one at a time, so that the items before the bad one are still delivered.
        yield from (fetch(place, place + 1)[0] for place in range(first, first + count))
    else:
        yield from items
