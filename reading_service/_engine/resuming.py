"""Finds the plan that continues a saved epoch, and puts the saved positions into its terms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from datapipes._core.base import level_of
from datapipes._core.position import Position
from datapipes._core.scheduled import named_inputs
from datapipes._core.sharding import Mark
from datapipes._core.traits import Level
from datapipes._plan.comparing import check_record, check_stages
from datapipes._plan.plan import Plan
from datapipes._plan.positions import (
    ITEMS,
    LANES,
    body_tag,
    item_position,
    items_at,
    lanes_at,
    translator,
    with_body,
)
from datapipes._plan.record import with_plan
from datapipes._plan.stage_plans import Decisions
from datapipes._plan.stored.format1 import decisions_behind
from datapipes._state.refusal import StateRefused, inexact
from reading_service._engine.given import items_given
from reading_service._protocol.placement import RankInfo
from reading_service._ranks.agreement import Terms
from reading_service._ranks.progress import Progress


def resume(
    saved: Progress, plan_with: Callable[[Decisions | None], Plan], terms: Terms
) -> tuple[Plan, Progress]:
    """Raises `StateRefused` if there is no such plan."""
    ranks = terms.ranks
    # An epoch is finished with the decisions that it began with, even if it would be planned otherwise now.
    plan = plan_with(None)
    kept = _decisions_of(saved, plan)
    if kept is not None and kept != plan.decisions:
        plan = plan_with(kept)
    translate = None if kept is None else translator(kept, plan)
    _check_shape(saved, plan, ranks)
    if kept is None or translate is None:
        raise inexact(
            "its position does not fit these stages", "Restore on_error, prefetch and to_device as they were"
        )
    saved = replace(saved, positions=list(map(translate, saved.positions)))
    if saved.record.decisions is not None:
        _check_record(saved, plan, terms)
    if len(saved.positions) == ranks.count:
        return plan, saved
    if plan.rank_point is not None and not kept.first_ranks and plan.flat_tail:
        plan = plan_with(replace(plan.decisions, first_ranks=len(saved.positions)))
        saved = replace(saved, positions=list(map(_in_shared_head, saved.positions)))
    return plan, _on_other_ranks(saved, plan, ranks)


def _decisions_of(saved: Progress, regular: Plan) -> Decisions | None:
    """None if they cannot be kept: lanes or hooks that the user has asked for are not overruled."""
    record = saved.record
    if record.decisions is not None:
        check_stages(record, regular)
    if saved.per_worker != regular.per_worker:
        return None
    if record.decisions is None:
        return decisions_behind(regular, saved.positions, saved.batch_sizes)
    asked_alike = record.fixed_lanes == (regular.fixed_lanes is not None)
    return record.decisions if asked_alike or regular.body.lanes == (saved.lanes is not None) else None


def _check_record(saved: Progress, plan: Plan, terms: Terms) -> None:
    """A blend may change for the items still to come. To learn which those are may take reading."""
    now = with_plan(terms.record, plan)
    try:
        return check_record(saved.record, now, plan, saved.lanes, given=None)
    except StateRefused:
        if not named_inputs(plan.trunk[0]):
            raise
    check_record(saved.record, now, plan, saved.lanes, items_given(terms.job(), plan, saved))


def _check_shape(saved: Progress, plan: Plan, rank_info: RankInfo) -> None:
    was, ranks = len(saved.positions), rank_info.count
    if (saved.lanes is not None) != plan.body.lanes:
        raise StateRefused(
            f"The state was saved from {'a lane' if saved.lanes else 'an item'} pipeline, and this is not "
            "one. Restore lanes= and the worker hooks as they were"
        )
    if saved.per_worker != plan.per_worker:
        raise inexact("each worker had a pipeline of its own, from its hooks", "Restore the hooks")
    if saved.batch_sizes != plan.fixed_batch_sizes():
        raise StateRefused(
            f"The state was saved with the batch sizes {saved.batch_sizes}, which are now "
            f"{plan.fixed_batch_sizes()}. Inside an epoch only an item pipeline can change them, and only "
            f"after its sharding point. Restore them"
        )
    if (saved.own_data is None) != (rank_info.shard or ranks == 1) and (was > 1 or ranks > 1):
        raise StateRefused(f"The state was saved with shard={saved.own_data is None}. Use that")
    if saved.only is not None and (saved.only, was) != (rank_info.index, ranks):
        raise StateRefused(
            f"This state holds only the position of rank {saved.only} of {was}, because uneven='keep' does "
            f"not share positions, and this is rank {rank_info.index} of {ranks}. Load each rank's own "
            f"state"
        )


def _in_shared_head(position: Position) -> Position:
    """A rank's position, with its mark in the rank's own shard turned into one in the whole head."""
    count, start, mark = items_at(position)
    at_point = Mark.of(mark).position
    inner = at_point["mark"] if isinstance(at_point, dict) else None
    return with_body(position, ITEMS, item_position(count, start, inner))


def _on_other_ranks(saved: Progress, plan: Plan, rank_info: RankInfo) -> Progress:
    was, ranks, tag = len(saved.positions), rank_info.count, body_tag(plan)
    divisible = plan.body.shared_head or {level_of(point) for point in plan.points} == {Level.BOTH}
    if not (divisible and plan.flat_tail and rank_info.shard) or plan.per_worker:
        raise StateRefused(
            f"The state was saved on {was} ranks, and this pipeline cannot move to {ranks} inside an epoch, "
            f"because each rank has a stream or a buffer of its own. Use {was} ranks"
        )
    if all(position is None for position in saved.positions):  # `seek` has gone back to the start
        return replace(saved, positions=[None] * ranks)
    layouts = saved.layouts
    if saved.lanes is not None:
        if saved.lanes % ranks:
            counts = [count for count in range(1, saved.lanes + 1) if saved.lanes % count == 0]
            raise StateRefused(
                f"The state has {saved.lanes} lanes, which {ranks} ranks cannot share. Use one of {counts} "
                f"ranks"
            )
        # Lanes whose turn was nearest go first.
        waiting = sorted((turn, *each) for at in saved.positions for turn, each in enumerate(lanes_at(at)))
        new = [{LANES: [each[1:] for each in waiting if each[1] % ranks == rank]} for rank in range(ranks)]
    else:
        places = list(map(items_at, saved.positions))
        layouts = [*layouts, [place.count for place in places]]
        earliest = min((place.mark for place in places), key=lambda mark: Mark.of(mark).count if mark else -1)
        new = [item_position(0, 0, earliest)] * ranks
    return replace(
        saved, positions=[with_body(saved.positions[0], tag, body) for body in new], layouts=layouts
    )
