"""Opens one rank's pass through an epoch: the tail over a body, kept in step with the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any

from datapipes._core.base import batching_of, kind_of, label, traits_of, wrapped_by
from datapipes._core.context import Links, ReadContext, Reader
from datapipes._core.cursor import END, Cursor
from datapipes._core.graph import never_ends
from datapipes._core.meters import unless_all_failed
from datapipes._core.position import Position
from datapipes._core.traits import Kind
from datapipes._plan.lengths import rank_length
from datapipes._plan.partition import may_skip
from datapipes._plan.plan import Plan
from datapipes._stages.order.stability import is_shuffled
from datapipes._stages.shard.fullsync import FullSync
from datapipes._threads.watchdog import NO_WATCHDOG, present_watchdog
from reading_service._engine.body import open_here
from reading_service._engine.steps import Steps
from reading_service._protocol.messages import Job
from reading_service._ranks.agreement import Terms
from reading_service._ranks.consistency import ConsistencyCheck
from reading_service._ranks.lockstep import Delivery, Lockstep, UnevenStats
from reading_service._ranks.progress import Progress


@dataclass
class EpochPass:
    """One rank's way through one epoch."""

    seed: int  # the one that the ranks agreed on
    steps: Iterator[Delivery]
    start: Progress  # its `positions` are those before the first step
    release: Callable[[], None]  # gives the global generators back; call it after every step
    close: Callable[[], None]


def open_steps(
    plan: Plan,
    job: Job,
    ctx: ReadContext,
    terms: Terms,
    start: Progress,
    consistency: ConsistencyCheck,
    uneven: UnevenStats,
) -> Iterator[Delivery]:
    """The rank's outputs from `start` on."""
    ranks, fresh = terms.ranks, not any(start.positions) and not start.layouts
    spare = partial(_spare_batch, plan, job, ctx)
    if terms.control is not None and not fresh and ranks.uneven == "pad" and _can_only_be_previewed(plan):
        with suppress(Exception):  # it matters only if this rank comes to pad, and is then raised
            spare = partial(next, repeat(spare()))
    cursor = _open_tail(plan, ctx, start.positions[ranks.index])
    if fresh:  # the rest of a pass may rightly be all bad samples, and a whole one not
        items = unless_all_failed(cursor.items, plan.output, ctx.meters)
        cursor = replace(cursor, items=_as_many_as_stated(items, plan, job))
    if terms.control is None:
        return _alone(cursor)
    may_drop = ranks.uneven_given or _is_for_training(plan)
    if ranks.split and not may_drop:
        cursor = replace(cursor, items=_unless_split_drops(cursor.items, plan, ctx))
    lockstep = Lockstep(terms.control, ranks, cursor, uneven, consistency, spare, fresh, may_drop)
    if plan.arithmetic and ranks.shard:
        return lockstep.counted(Steps(plan, terms, start).counted)
    return lockstep.kept() if ranks.uneven == "keep" else lockstep.voted()


def _open_tail(plan: Plan, ctx: ReadContext, at: Position) -> Cursor:
    """The rank's outputs, each read within the time-out."""
    bare = plan.reader is plan.outlet
    cursor = plan.outlet._cursor(ctx, at) if bare else ctx.open(plan.reader, at)  # spares it a layer
    watchdog = present_watchdog()
    if watchdog is NO_WATCHDOG or (bare and plan.setting.workers and plan.blocks_workers is None):
        return cursor  # a scheduler watches each reply, which is cheaper than each output
    return replace(cursor, items=map(watchdog.call, repeat(next), repeat(cursor.items)))


def _alone(cursor: Cursor) -> Iterator[Delivery]:
    position = cursor.position
    for output in cursor.items:
        yield output, [position()].copy, False


def _spare_batch(plan: Plan, job: Job, base: ReadContext) -> Any:
    """The batch that `uneven="pad"` repeats: this rank's first of the epoch, or else another rank's."""
    for rank in range(job.rank, job.rank + job.ranks):
        open_body = partial(open_here, plan, replace(job, rank=rank % job.ranks, layouts=[]))
        ctx = ReadContext(
            base.seeds, Reader(previews=True), links=Links(base.links.allocate, None, open_body)
        )
        try:
            if (batch := next(_open_tail(plan, ctx, None).items, END)) is not END:
                return batch
        finally:
            ctx.close()
    raise ValueError("uneven='pad' has no batch to repeat, because this rank has no data. Give it some.")


def _can_only_be_previewed(plan: Plan) -> bool:
    """Whether the first batch must be made before the pass changes a wrapped iterable, or uses it up."""
    iterates = any(traits_of(stage).replayed and wrapped_by(stage) is not None for stage in plan.pipes)
    return iterates and all(traits.replayed for traits in map(traits_of, plan.pipes) if traits.read_once)


def _is_for_training(plan: Plan) -> bool:
    """Whether other samples are left over in each epoch, or the pipeline asks to end with the first rank."""
    asks = any(isinstance(stage, FullSync) for stage in plan.pipes)
    return asks or is_shuffled(plan.output) or never_ends(plan.body.root)


def _unless_split_drops(items: Iterator[Any], plan: Plan, ctx: ReadContext) -> Iterator[Any]:
    batches = [stage for stage in plan.pipes if kind_of(stage) is Kind.BATCH]
    counts = [ctx.meter(stage).count for stage in batches if not batching_of(stage).drop_last]
    before = sum(count.dropped for count in counts)
    yield from items
    if sum(count.dropped for count in counts) > before:
        raise ValueError(
            "split=True cannot divide a last batch with fewer samples than ranks, so this pass, which is not "
            "shuffled, has lost them. Evaluate without split, or pass uneven='drop' to do without them."
        )


def _as_many_as_stated(items: Iterator[Any], plan: Plan, job: Job) -> Iterator[Any]:
    """Tasks pass a `set_length` by, so it cannot count its items itself."""
    between = plan.trunk[plan.start or plan.end : plan.end]
    stated = [stage for stage in between if traits_of(stage).states_length]

    def counted() -> Iterator[Any]:
        given = 0
        for given, item in enumerate(items, 1):  # noqa: B007
            yield item
        with suppress(TypeError):  # a later stage hides the length
            if given != (expected := rank_length(plan, job.rank, job.ranks, job.lanes)):
                raise ValueError(
                    f"By {label(stated[-1])} an epoch has {expected:,} batches, and this one had {given:,}. "
                    "Give set_length() the true number of items, or leave it out."
                )

    return counted() if stated and not may_skip(plan.output) else items
