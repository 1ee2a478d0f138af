"""Opens one rank's pass through an epoch: the tail over a body, kept in step with the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from datapipes._core.base import batching_of, kind_of, label, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.graph import never_ends
from datapipes._core.meters import unless_all_failed
from datapipes._core.sharding import shard_size
from datapipes._core.traits import Kind
from datapipes._plan.lengths import outputs_of, rank_length
from datapipes._plan.partition import may_skip
from datapipes._plan.plan import Plan
from datapipes._plan.positions import items_at
from datapipes._stages.order.stability import is_shuffled
from datapipes._stages.shard.fullsync import FullSync
from reading_service._engine.opening import BodySource, open_tail
from reading_service._engine.padding import spare_batch
from reading_service._protocol.messages import Job
from reading_service._protocol.placement import RankInfo
from reading_service._ranks.agreement import Terms
from reading_service._ranks.consistency import ConsistencyCheck
from reading_service._ranks.lockstep import Counted, Delivery, Lockstep, UnevenStats
from reading_service._ranks.progress import Progress
from reading_service._worker.rank_items import RankItems


@dataclass
class EpochPass:
    """One rank's way through one epoch."""

    seed: int  # the one that the ranks agreed on
    steps: Iterator[Delivery]
    start: Progress  # its `positions` are those before the first step
    release: Callable[[], None]  # gives the global generators back; call it after every step
    close: Callable[[], None]


def open_steps(
    body: BodySource,
    ctx: ReadContext,
    terms: Terms,
    start: Progress,
    consistency: ConsistencyCheck,
    uneven: UnevenStats,
) -> Iterator[Delivery]:
    """The rank's outputs from `start` on."""
    plan, job, ranks = body.plan, body.job, terms.ranks
    ctx = replace(ctx, links=replace(ctx.links, open_body=body.open, offloaded=body.offloaded))
    at, fresh = start.positions[ranks.index], not any(start.positions) and not start.layouts
    if terms.control is None:
        steps = _alone(_whole(open_tail(plan, ctx, at), plan, ctx, fresh))
        return _as_many_as_stated(plan, job, steps) if fresh else steps
    spare = spare_batch(plan, job, ctx, now=not fresh and ranks.uneven == "pad")
    cursor = _whole(open_tail(plan, ctx, at), plan, ctx, fresh)
    may_drop = ranks.uneven_given or _is_for_training(plan)
    if ranks.split and not may_drop:
        cursor = replace(cursor, items=_unless_split_drops(cursor.items, plan, ctx))
    lockstep = Lockstep(terms.control, ranks, cursor, uneven, consistency, spare, fresh, may_drop)
    if plan.arithmetic and ranks.shard:
        return lockstep.counted(_counts(plan, job, ranks, start))
    return lockstep.kept() if ranks.uneven == "keep" else lockstep.voted()


def _whole(cursor: Cursor, plan: Plan, ctx: ReadContext, fresh: bool) -> Cursor:
    """The rest of a pass may rightly be all bad samples, and a whole one not."""
    return (
        replace(cursor, items=unless_all_failed(cursor.items, plan.output, ctx.meters)) if fresh else cursor
    )


def _alone(cursor: Cursor) -> Iterator[Delivery]:
    position = cursor.position
    for output in cursor.items:
        yield output, [position()].copy, False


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


def _counts(plan: Plan, job: Job, ranks: RankInfo, start: Progress) -> Counted:
    starts = [items_at(position).count for position in start.positions]
    total = RankItems(plan.body, job, ReadContext()).total
    if total is None:
        return Counted(starts, None, None, plan.body.task_size)
    lengths = [shard_size(total, rank, ranks.count) for rank in range(ranks.count)]
    steps = [outputs_of(plan, length - had) for length, had in zip(lengths, starts)]
    return Counted(starts, lengths, steps, plan.body.task_size)


def _as_many_as_stated(plan: Plan, job: Job, steps: Iterator[Delivery]) -> Iterator[Delivery]:
    """Tasks pass a `set_length` by, so it cannot count its items itself."""
    between = plan.trunk[plan.start or plan.end : plan.end]
    stated = [stage for stage in between if traits_of(stage).states_length]
    if not stated or may_skip(plan.output):
        return steps

    def counted() -> Iterator[Any]:
        given = 0
        for given, step in enumerate(steps, 1):  # noqa: B007
            yield step
        try:
            expected = rank_length(plan, 0, 1, job.lanes)
        except TypeError:
            return
        if given != expected:
            raise ValueError(
                f"By {label(stated[-1])} an epoch has {expected:,} batches, and this one had {given:,}. "
                "Give set_length() the true number of items, or leave it out."
            )

    return counted()
