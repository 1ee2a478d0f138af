"""How many outputs a rank gets, without reading any."""

from __future__ import annotations

from datapipes._core.graph import Kind, kind_of, walk
from datapipes._core.head import Level, level_of, narrow
from datapipes._core.pipe import length_of, unknown_length
from datapipes._core.run import Run
from datapipes.iter.counting import LengthSetter
from reading_service._plan.plan import Plan


def rank_length(plan: Plan, rank: int, ranks: int, lanes: int) -> int:
    """The outputs of one rank in a whole epoch, before ranks are evened out. Raises `TypeError`."""
    lanes = lanes if plan.body.lanes else ranks
    try:
        plan.outlet.length = sum(
            _lane_length(plan, Run(lane=lane, lanes=lanes, rank=rank, ranks=ranks))
            for lane in range(rank, lanes, ranks)
        )
    except TypeError:
        plan.outlet.length = None  # the tail may state a length all the same
    return length_of(plan.reader)


def _lane_length(plan: Plan, run: Run) -> int:
    for stage in walk(plan.body.root):
        level = level_of(stage)
        if kind_of(stage) is Kind.SHARD:
            stage._length_share = narrow(run, level or Level.BOTH)[:2]
        elif level and run.lanes > 1:
            raise unknown_length(stage)  # it splits by a rule of its own
        elif isinstance(stage, LengthSetter) and run.lanes > run.ranks and any(map(level_of, walk(stage))):
            raise unknown_length(stage)  # it speaks for the rank, and this is only one of its lanes
    return length_of(plan.body.root)


def outputs_of(plan: Plan, items: int) -> int:
    """How many outputs the body of an item pipeline that drops nothing makes of so many items."""
    for stage in plan.body.stages:
        if kind_of(stage) is Kind.BATCH:
            items = stage._batches(items)
    return items
