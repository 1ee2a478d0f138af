"""Reads the body of an item pipeline, a task at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from datapipes._core.base import batching_of, kind_of, plan_of, traits_of
from datapipes._core.batching import Batching
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Holes, Marker
from datapipes._core.executor import Executor
from datapipes._core.graph import walk
from datapipes._core.index import Fetch, FetchBatch, Index
from datapipes._core.item_stage import ItemStage
from datapipes._core.lazy_fetch import LazyFetch, is_lent, samples_of
from datapipes._core.meters import Meter
from datapipes._core.skips import Skips
from datapipes._core.traits import Kind
from datapipes._plan.plan import Body
from datapipes._random.permutation import Places
from datapipes._random.rng_streams import NO_STREAM
from datapipes._samples.collate import Allocate, has_stock_rules
from datapipes._samples.copying import copies_of, copy_item
from datapipes._samples.stacking import Stack, stacked
from datapipes._torch_shim import derives
from reading_service._protocol.messages import Job
from reading_service._protocol.remote_error import RemoteError
from reading_service._worker.rank_items import RankItems, TaskItems
from reading_service._worker.results import QUICK_REQUEST, RUN_LENGTH, Outcomes, Result, in_runs, singly

# Selecting from a blend of packed rows costs a millisecond however few they are, more than loading a batch.
_SELECTED_TOGETHER = 256


class _Outcomes(Skips):
    """Keeps a task's outcomes for the training process, which alone sees them in stream order."""

    def __init__(self) -> None:
        super().__init__()
        self._events: list[tuple[int, RemoteError | None]] = []

    def passed(self, stage: int) -> None:
        if (stage, None) not in self._events[-1:]:
            self._events.append((stage, None))

    def failed(self, stage: int, error: BaseException, counts: bool = True) -> None:
        self._events.append((stage, RemoteError(error)))

    def take(self) -> Outcomes:
        events, self._events = self._events, []
        return events or ()


class _Level(NamedTuple):
    """A `batch`, and the item stages that follow it."""

    batching: Batching
    meter: Meter
    executor: Executor


class _Collation(NamedTuple):
    """A body's only `batch`, with the default `collate` after it: samples can go straight into the batch."""

    allocate: Allocate | None
    meter: Meter
    then: Executor  # the item stages that follow

    @classmethod
    def of(cls, ctx: ReadContext, body: Body) -> _Collation | None:
        places = [place for place, stage in enumerate(body.stages) if kind_of(stage) is Kind.BATCH]
        if len(places) != 1 or not has_stock_rules():
            return None
        batch, *later = body.stages[places[0] :]
        if not (later and plan_of(batch).stacked_next):
            return None
        then = Executor(ctx, cast("list[ItemStage[Any]]", later[1:]), lambda _: None)
        return cls(ctx.links.allocate if plan_of(later[0]).is_last else None, ctx.meter(later[0]), then)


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
        self._selected: tuple[range, Fetch] | None = None  # some of the rank's items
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
        self._collation = _Collation.of(ctx, body)
        self._sent = plan_of(body.root).sent
        user_code = any(traits_of(stage).user_code for stage in body.stages) or (index and index.user_code)
        anchor = body.stages[0] if body.stages else self._items.head
        runs = [*(walk(self._items.head) if index else ()), *body.stages]
        self._rng = ctx.rng_stream(anchor, index is None, purpose=1, runs=runs) if user_code else NO_STREAM

    def run(
        self, start: int, count: int, supplied: Iterable[TaskItems] | None = None, together: bool = False
    ) -> Iterator[Result]:
        """The results of `count` tasks from item `start`. Fewer means that the data has ended.

        With `together`, quick tasks of one item may share a `Run`.
        """
        body, index = self._body, self._index
        places = self._items.places(start, start + count * body.task_size)
        if not len(places):
            return iter(())
        numbers = self._items.as_integers(places)
        if index is None:
            return self._streamed(numbers, start, None if supplied is None else iter(supplied))
        if self._levels:
            return self._batches(index, places, numbers, start)
        fetch, offset = self._select(index, start, places)
        if body.drops:
            return self._sifted(fetch, offset, numbers, start)
        together = together and count >= QUICK_REQUEST
        step = RUN_LENGTH if together and (self._rng is NO_STREAM or not index.user_code) else 1
        outputs = self._single_outputs(
            _fetched(fetch, offset, len(numbers), step), is_lent(fetch), numbers, start
        )
        return (in_runs if together else singly)(
            outputs, start, self._early.lends(is_lent(fetch)), self._sent
        )

    def _select(self, index: Index, start: int, places: Places) -> tuple[Fetch, int]:
        """A fetch, and where these places start in it. A short request shares one with those that follow."""
        if len(places) >= _SELECTED_TOGETHER:
            return index.select(places), 0
        known = self._selected
        if known is None or start not in known[0] or start + len(places) - 1 not in known[0]:
            wider = self._items.places(start, start + _SELECTED_TOGETHER)
            known = self._selected = range(start, start + len(wider)), index.select(wider)
        return known[1], start - known[0].start

    def _single_outputs(
        self, items: Iterator[Any], lent: bool, numbers: Sequence[int], start: int
    ) -> Iterator[Any]:
        """For tasks of one indexed item, which nothing drops."""
        outputs = items if self._early.idle else self._early.run(items, numbers, lent)
        seed, reach = self._rng.seed, self._items.reach
        for place, number in enumerate(numbers, start):
            reach(place, place + 1)
            seed(number)
            yield next(outputs)

    def _batches(self, index: Index, places: Places, numbers: Sequence[int], start: int) -> Iterator[Result]:
        """For tasks that make a batch of indexed items."""
        size, batching, collation = self._body.task_size, self._levels[0].batching, self._collation
        gather = index.gather(places) if index.gather and collation and self._early.idle else None
        fetch, offset = None, 0
        for first in range(0, len(numbers), size):
            mine = numbers[first : first + size]
            stop, whole = start + first + len(mine), len(mine) >= batching.smallest
            self._items.reach(start + first, stop)
            if own_part := whole and batching.parts > 1:  # of a batch that ranks split, only that is loaded
                part = batching.own_part(len(mine))
                first, mine = first + part.start, mine[part]
            values = self._gathered(gather, first, mine) if gather is not None and whole else None
            if values is None:
                if fetch is None:
                    fetch, offset = self._select(index, start, places)
                self._rng.seed(mine[0])
                values = self._batched(self._samples(fetch, offset + first, mine), mine, own_part)
            yield Result(values, None, stop, None, self._outcomes.take())

    def _gathered(self, gather: FetchBatch, first: int, numbers: Sequence[int]) -> list[Any] | None:
        """The quickest way. A batch that cannot be gathered is loaded by row, which also names any error."""
        assert self._collation is not None
        self._rng.seed(numbers[0])
        batch = None
        with suppress(Exception):
            batch = gather(first, first + len(numbers), self._collation.allocate)
        return None if batch is None else self._after_collation(batch, numbers[0])

    def _samples(self, fetch: Fetch, first: int, numbers: Sequence[int]) -> Stack | list[Any]:
        early, lent, stop = self._early, is_lent(fetch), first + len(numbers)
        keep = self._keeper(early.lends(lent), len(numbers))
        if not early.idle:
            return keep(early.run(samples_of(fetch, first, stop), numbers, lent))
        return fetch.drained(keep, first, stop) if type(fetch) is LazyFetch else fetch(first, stop)

    def _keeper(self, lent: bool, count: int) -> Callable[[Iterator[Any]], Stack | list[Any]]:
        """How to put the samples of a batch aside."""
        if not lent:
            return list
        return copies_of if self._collation is None else partial(stacked, count, self._collation.allocate)

    def _sifted(self, fetch: Fetch, offset: int, numbers: Sequence[int], start: int) -> Iterator[Result]:
        """For tasks of indexed items that may be dropped."""
        size = self._body.task_size
        for first in range(0, len(numbers), size):
            mine = numbers[first : first + size]
            self._items.reach(start + first, start + first + len(mine))
            self._rng.seed(mine[0])
            items = _fetched(fetch, offset + first, len(mine), size)
            yield from self._itemwise(items, is_lent(fetch), mine, start + first)

    def _streamed(
        self, numbers: Sequence[int], start: int, supplied: Iterator[TaskItems] | None
    ) -> Iterator[Result]:
        """For the tasks of a head that is read in order. One that is short is the last."""
        size = self._body.task_size
        for first in range(0, len(numbers), size):
            mine = numbers[first : first + size]
            if supplied is None:
                self._items.reach(start + first, start + first + len(mine))
            if (loaded := self._items.load(mine) if supplied is None else next(supplied, None)) is None:
                return
            self._loaded, stop = loaded, start + first
            self._rng.seed(mine[0])
            run = self._streamed_batch if self._levels else self._itemwise
            for result in run(loaded, False, mine, stop):
                stop = result.stop
                yield result
            if stop < start + first + size:
                return

    def _streamed_batch(
        self, items: Iterable[Any], lent: bool, numbers: Sequence[int], start: int
    ) -> list[Result]:
        samples = self._keeper(self._early.lends(), len(numbers))(
            self._early.run(items, numbers, lent, self._rng)
        )
        if not samples:
            return []
        self._rng.enter()
        values, stop = self._batched(samples, numbers), start + len(samples)
        return [Result(values, [stop] * len(values), stop, self._loaded.mark, self._outcomes.take())]

    def _itemwise(
        self, items: Iterable[Any], lent: bool, numbers: Sequence[int], start: int
    ) -> Iterator[Result]:
        """The result of a task without a `batch`, if it has items. Those before an error are delivered."""
        values, ends, stop, failure = [], [], start, None
        copies = self._early.lends(lent) and not (self._sent and len(numbers) == 1)
        try:
            for item in self._early.run(items, numbers, lent, self._rng):
                stop += 1
                if type(item) is not Marker:
                    values.append(copy_item(item) if copies else item)
                    ends.append(stop)
        except Exception as error:
            failure = error
        if stop > start:
            yield Result(values, ends, stop, self._loaded.mark, self._outcomes.take())
        if failure is not None:
            raise failure

    def _batched(
        self, samples: Stack | list[Any], numbers: Sequence[int], own_part: bool = False
    ) -> list[Any]:
        """Apply the stages from the first `batch` on. A batch has the number of its first item."""
        if isinstance(samples, Stack):
            if (batch := self._collated(samples, own_part)) is not None:
                return self._after_collation(batch, numbers[0])
            samples = list(samples)
        for level in self._levels:
            batching, meter, executor = level
            samples = [batching.wrapper(samples)] if own_part else batching.batches(samples, meter)
            meter.count.items += len(samples)
            if len(samples) == 1 and level is self._levels[-1]:
                return self._output(executor, samples[0], numbers[0])
            numbers = numbers[:: batching.size]
            samples = [each for each in executor.kept(samples, numbers) if type(each) is not Marker]
        return samples

    def _collated(self, stack: Stack, own_part: bool) -> Any:
        """None leaves it to the stages themselves, which drop or split the batch, or name an error."""
        assert self._collation is not None
        batching = self._levels[0].batching
        if own_part or (batching.parts == 1 and len(stack) >= batching.smallest):
            with suppress(Exception):
                return self._collation.meter.timed(stack.collated, lambda _: 0)()
        return None

    def _after_collation(self, batch: Any, number: int) -> list[Any]:
        assert self._collation is not None
        self._levels[0].meter.count.items += 1
        self._collation.meter.count.items += 1
        return self._output(self._collation.then, batch, number)

    def _output(self, last: Executor, batch: Any, number: int) -> list[Any]:
        if type(output := last.one(batch, number)) is Marker:
            return []
        return [copy_item(output) if last.lends() and not self._sent else output]


def _fetched(fetch: Fetch, first: int, count: int, step: int) -> Iterator[Any]:
    """The items one at a time. A fetch that gives only lists is asked for `step` at once."""
    if type(fetch) is LazyFetch:
        return samples_of(fetch, first, first + count)
    return _in_steps(fetch, first, first + count, step)


def _in_steps(fetch: Fetch, first: int, last: int, step: int) -> Iterator[Any]:
    for start in range(first, last, step):
        stop = min(start + step, last)
        try:
            items: Iterable[Any] = fetch(start, stop)
        except Exception:
            if stop - start == 1:
                raise
            items = _in_steps(fetch, start, stop, 1)  # so that those before the bad one are still delivered
        yield from items
