"""How many outputs a rank gets, without reading any."""

from __future__ import annotations

from dataclasses import replace

from datapipes._core.base import batching_of, kind_of, length_of, level_of, plan_of, traits_of, unknown_length
from datapipes._core.context import ReadContext, Reader
from datapipes._core.graph import clone, never_ends, walk
from datapipes._core.sharding import narrow
from datapipes._core.traits import Kind
from datapipes._plan.plan import Outlet, Plan
from datapipes._plan.stage_plans import set_plan
from datapipes._torch_shim import IterPipe


def rank_length(plan: Plan, rank: int, ranks: int, lanes: int) -> int:
    """The outputs of one rank in a whole epoch, before ranks are evened out. Raises `TypeError`."""
    lanes = lanes if plan.body.lanes else ranks
    length: int | None
    try:
        length = sum(
            _lane_length(plan.body.root, Reader(lane, lanes, rank, ranks))
            for lane in range(rank, lanes, ranks)
        )
    except TypeError:
        length = None  # the tail may state a length all the same
    return length_of(plan.tail_over(Outlet(length, never_ends(plan.body.root))))


def _lane_length(root: IterPipe, reader: Reader) -> int:
    """The length of a copy of the body whose sharding points keep this lane's shard."""

    def for_this_lane(stage: IterPipe) -> IterPipe:
        level = level_of(stage)
        if kind_of(stage) is Kind.SHARD:
            shard = narrow(ReadContext(reader=reader), level)[:2]
            set_plan(stage, replace(plan_of(stage), measured_shard=shard))
        elif level and reader.lanes > 1:
            raise unknown_length(stage)  # it splits by a rule of its own
        elif (
            traits_of(stage).states_length and reader.lanes > reader.ranks and any(map(level_of, walk(stage)))
        ):
            raise unknown_length(stage)  # it speaks for the rank, and this is only one of its lanes
        return stage

    return length_of(clone(root, for_this_lane))


def outputs_of(plan: Plan, items: int) -> int:
    """How many outputs the body of an item pipeline that drops nothing makes of so many items."""
    for stage in plan.body.stages:
        if kind_of(stage) is Kind.BATCH:
            items = batching_of(stage).count(items)
    return items
