"""Stages that turn one item into at most one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, TypeVar, cast

from datapipes._core.base import confirmed, holes_of, kind_of, length_of, unknown_length
from datapipes._core.context import ReadContext
from datapipes._core.cursor import DROP, HOLE, Cursor, Holes
from datapipes._core.executor import Executor
from datapipes._core.index import Fetch, Index
from datapipes._core.lazy_fetch import LazyFetch, is_lent, samples_of
from datapipes._core.position import Position, checksum, split_check, with_check
from datapipes._core.skips import OnError
from datapipes._core.stage import FallibleStage, Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import Origin
from datapipes._random.permutation import Places
from datapipes._random.rng_streams import NO_STREAM
from datapipes._samples.copying import copy_item
from datapipes._torch_shim import DataChunk, derives

T_co = TypeVar("T_co", covariant=True)


class ItemStage(FallibleStage[T_co]):
    """Base of stages that turn each item into one output: define `process(item)`.

    Such a stage keeps an item pipeline an item pipeline, so `process` must not remember earlier items.

    >>> class Double(ItemStage):
    ...     def process(self, item):
    ...         return 2 * item
    >>> list(Double([1, 2]))
    [2, 4]
    """

    _traits = Traits(Kind.ITEM, user_code=True)
    retries = 0
    _each = False  # it takes a batch sample by sample, each with a generator and an `on_error` of its own
    _batch_note = ""  # for an error that may come from taking a batch for a sample

    def __init__(self, datapipe: Any, *, on_error: OnError = "raise", retries: int = 0) -> None:
        super().__init__(datapipe, on_error=on_error)
        self.retries = at_least(0, "retries", retries)

    def process(self, item: Any) -> T_co:
        """Return the output for one item."""
        raise NotImplementedError(f"{type(self).__name__} must define process(item).")

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        """What the engine calls for each item."""
        return self.process

    def __len__(self) -> int:
        if self._traits.filters or self.on_error != "raise":
            raise unknown_length(self)
        return length_of(self.datapipe)

    def _is_batch(self, item: Any) -> bool:
        """For a stage with `_each`: whether to take this item sample by sample."""
        return isinstance(item, DataChunk)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        stages: list[ItemStage[Any]] = [self]
        while derives(earlier := stages[0].datapipe, ItemStage) and _indexed_alike(earlier):
            stages.insert(0, earlier)
        if any(stage._traits.filters or holes_of(stage) is Holes.ALL for stage in stages):
            return None
        source = ctx.index(stages[0].datapipe, holes=True)
        return None if source is None else _index_over(ctx, stages, source)

    def _index_over(self, ctx: ReadContext, source: Index) -> Index:
        """This stage alone, applied to the items of `source`."""
        return _index_over(ctx, [self], source)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """Run this stage and those that are fused with it as one loop.

        The global generators are seeded once per `interval` inputs, so the position is the input's
        position at the last seeding and the number of inputs taken; a resume replays those since.
        """
        stages: list[ItemStage[Any]] = [self]
        while (earlier := fused_with(stages[0])) is not None:
            stages.insert(0, earlier)
        seeded = not ctx.plain and any(stage._declare().user_code for stage in stages)
        interval = self._stage_plan.seed_interval if seeded else 1
        rng = ctx.rng_stream(self, continues=interval > 1, runs=stages) if seeded else NO_STREAM
        start, check = split_check(at)
        mark, resume_at = start or (None, 0)
        source = ctx.open(stages[0].datapipe, mark, holes=True)
        taken = resume_at - resume_at % interval
        ended = False  # the input has moved past its last item, so its position no longer tells of that item
        places: list[Origin] = []  # of the inputs that `take` is working on
        executor = Executor(
            ctx, stages, lambda n: places[n - taken] if places else source.origin(), source.holes
        )

        def advance() -> None:
            """Check the input at the place where the pass resumes, and move the mark at a seeding."""
            nonlocal mark
            if taken == resume_at:
                confirmed(self, check, checksum(source.position()))
            if not taken % interval:
                mark = source.position()

        def items() -> Iterator[Any]:
            nonlocal taken, ended
            pads, copies = executor.holes is Holes.ALL, executor.lends() and not self._stage_plan.sent
            numbers = iter(lambda: taken, None) if skips else itertools.count(taken)
            for item in executor.run(source.items, numbers, False, rng, interval):
                taken += 1
                if interval > 1 and (taken == resume_at or not taken % interval):
                    advance()
                if taken <= resume_at:
                    continue
                if item is not DROP:
                    yield copy_item(item) if copies else item
                elif pads:
                    yield HOLE
            ended = True

        def take(count: int) -> tuple[list[Any], list[Origin]]:
            nonlocal taken, places, ended
            assert source.take is not None
            outputs: list[Any] = []
            origins: list[Origin] = []
            while len(outputs) < count:
                replays = taken < resume_at
                wanted = resume_at - taken if replays else count - len(outputs)
                wanted = min(wanted, interval - taken % interval) if seeded else wanted
                inputs, places = source.take(wanted)
                ended = len(inputs) < wanted
                if not inputs:
                    break
                if taken % interval:
                    rng.enter()
                else:
                    rng.seed(taken)
                results = executor.kept(inputs, range(taken, taken + len(inputs)))
                if executor.filters:
                    kept = [result is not DROP for result in results]
                    results, places = list(compress(results, kept)), list(compress(places, kept))
                if not replays:
                    outputs += results
                    origins += places
                taken, places = taken + len(inputs), []
                if interval > 1:
                    advance()
            return outputs, origins

        def position() -> Position:
            if taken < resume_at:
                return at
            if interval == 1:
                return source.position(), taken
            unmarked = 0 < taken < interval and not ended
            return with_check((mark, taken), checksum(source.position()) if unmarked else None)

        def skip() -> bool:
            nonlocal taken
            assert source.skip is not None
            taken += (found := source.skip())
            return found

        skips = source.skip is not None and interval == 1 and not executor.loses
        in_bulk = source.take is not None and not executor.holes
        return Cursor(
            items(),
            position,
            source.origin,
            executor.holes,
            take=take if in_bulk else None,
            skip=skip if skips else None,
        )


def _indexed_alike(stage: ItemStage[Any]) -> bool:
    return kind_of(stage) is Kind.ITEM and type(stage)._indexed is ItemStage._indexed


def _index_over(ctx: ReadContext, stages: list[ItemStage[Any]], source: Index) -> Index:
    executor = Executor(ctx, stages, source.origin, source.holes)

    def select(places: Places) -> Fetch:
        fetch, numbers = source.select(places), places.tolist()
        lent = is_lent(fetch)
        return LazyFetch(
            lambda start, stop: executor.run(samples_of(fetch, start, stop), numbers[start:stop], lent),
            executor.lends(lent),
        )

    return Index(source.length, select, source.origin, True, executor.holes, trace=source.traced)


def fused_with(stage: ItemStage[Any]) -> ItemStage[Any] | None:
    """The item stage before this one with which it shares a loop and a position, if any."""
    fused, earlier = stage._stage_plan.fused, stage.datapipe
    while fused and kind_of(earlier) is Kind.TRANSPARENT:  # added since the epoch began, so left out of it
        earlier = cast(Stage[Any], earlier).datapipe
    return cast(ItemStage[Any], earlier) if fused is not False and kind_of(earlier) is Kind.ITEM else None
