"""How many items a scheduled stage, such as a blend, had given when a state was saved."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from datapipes._core.base import kind_of, length_of, plan_of, traits_of
from datapipes._core.context import ReadContext, Reader, Seeds, is_indexed
from datapipes._core.graph import clone
from datapipes._core.position import Position, find_tagged
from datapipes._core.scheduled import Scheduled
from datapipes._core.traits import Kind
from datapipes._plan.plan import Plan
from datapipes._plan.positions import LANES, body_tag, items_at
from datapipes._plan.rank_layouts import RankLayouts
from datapipes._random.rng_streams import GlobalRngOwner
from datapipes._torch_shim import IterPipe
from reading_service._engine.body import open_here
from reading_service._protocol.messages import Job
from reading_service._ranks.progress import Progress

_ONE_FOR_ONE = (Kind.ITEM, Kind.TRANSPARENT, Kind.COUNT)


def items_given(job: Job, plan: Plan, saved: Progress) -> int | None:
    """For the first stage of the trunk: no later item has had any effect. None if any may have."""
    later = plan.trunk[1:]
    if not plan.flat_tail or plan.per_worker or not all(map(_reads_in_order, later)):
        return None
    bodies = [position and next(find_tagged(position, body_tag(plan))) for position in saved.positions]
    if plan.body.indexed and all(kind_of(stage) in _ONE_FOR_ONE for stage in _head_after_first(plan)):
        counts = [items_at(body).count for body in bodies]
        return _furthest([*saved.layouts, counts]) if plan.body.shared_head else int(max(counts))
    with suppress(Exception):  # the pipeline has changed so much that it cannot be read as it was
        return _by_reading(job, plan, saved, bodies)
    return None


def _reads_in_order(stage: IterPipe) -> bool:
    """False for a permutation, for `cycle` and the like."""
    return kind_of(stage) is not Kind.GROUP or not (traits_of(stage).resumes_in_place or is_indexed(stage))


def _head_after_first(plan: Plan) -> list[IterPipe]:
    return plan.trunk[1 : [id(stage) for stage in plan.trunk].index(id(plan.body.head)) + 1]


def _furthest(layouts: list[list[int]]) -> int:
    ends = [0]
    for number, counts in enumerate(layouts):
        last = [(count - 1) * len(counts) + rank for rank, count in enumerate(counts) if count]
        ends += (RankLayouts(layouts[:number]).original(np.array(last, np.int64)) + 1).tolist()
    return max(ends)


def _by_reading(job: Job, plan: Plan, saved: Progress, bodies: list[Position]) -> int | None:
    """Have each lane or rank make its next output as the saved run would have, and see how far it reads."""
    number = plan_of(plan.trunk[0]).number
    schedule = saved.record.schedules[str(number)]

    def as_it_was(stage: IterPipe) -> IterPipe:
        if isinstance(stage, Scheduled) and plan_of(stage).number == number:
            stage._follow(schedule)
        return stage

    plan = Plan(clone(plan.output, as_it_was), plan.setting, False, plan.decisions)
    readers = list(_readers(job, saved, bodies))
    reaches = [_reach(plan, *reader) for reader in readers]
    # A reader that has met the end may have given a short batch, or be gone from the state.
    if len(readers) < (saved.lanes or len(bodies)) or not all(reaches):
        return None
    with suppress(TypeError):
        if max(reaches) + len(readers) > length_of(plan.trunk[0]):
            return None
    return max(reaches)


def _readers(job: Job, saved: Progress, bodies: list[Any]) -> Iterator[tuple[Job, Position]]:
    for rank, body in enumerate(bodies):
        if body is None:
            continue
        own, ranks, salt = (rank, len(bodies), ()) if saved.own_data is None else (0, 1, (rank,))
        for at in [{LANES: [lane]} for lane in body[LANES]] if saved.lanes else [body]:
            yield Job(job.seed, job.epoch, own, ranks, saved.lanes or ranks, salt, layouts=saved.layouts), at


def _reach(plan: Plan, job: Job, at: Position) -> int:
    owner = GlobalRngOwner()
    ctx = ReadContext(Seeds(job.seed, job.epoch, owner=owner), Reader(previews=True))
    try:
        next(open_here(plan, job, ctx, at).items, None)
    finally:
        ctx.close()
        owner.release()
    return ctx.meter(plan.trunk[0]).count.furthest
