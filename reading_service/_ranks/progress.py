"""How far all ranks are in an epoch, and how that carries over to another plan or number of ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from datapipes._core.base import level_of
from datapipes._core.position import Position, find_tagged
from datapipes._core.traits import Level
from datapipes._errors.errors import LEAVE
from datapipes._plan.decisions import Decisions
from datapipes._plan.format1 import decisions_behind
from datapipes._plan.plan import Plan
from datapipes._plan.positions import ITEMS, LANES, body_tag, item_position, translator, with_body
from datapipes._plan.signature import Signature, check_signature, check_stages, refusal, sign
from datapipes._state.identity import Identity
from reading_service._protocol.placement import RankInfo


@dataclass(frozen=True)
class Progress:
    """The part of a saved state that lies inside an epoch."""

    positions: list[Position]  # of each rank's tail
    lanes: int | None = None  # L, for a lane pipeline
    layouts: list[list[int]] = field(default_factory=list)
    batch_sizes: list[int] = field(default_factory=list)  # those that must not change
    only: int | None = None  # the one rank whose position is known, if the others' are not
    own_data: list[list[int]] | None = None  # each rank's source lengths, with shard=False
    per_worker: bool = False  # each worker had a pipeline of its own
    signature: Signature | None = None  # None if it comes from format 1


def continued(
    saved: Progress,
    plan_with: Callable[[Decisions | None], Plan],
    data: dict[str, Identity],
    rank_info: RankInfo,
    given: Callable[[Plan, Progress], int | None],
) -> tuple[Plan, Progress]:
    """The plan that continues `saved`, and `saved` in its terms. Raises `ValueError` if there is none.

    `plan_with(kept)` plans today's pipeline with those decisions, and `data` identifies its sources.
    `given` is for `check_signature`.
    """
    plan, signature = plan_with(None), saved.signature
    if signature is not None:
        check_stages(signature, plan)
    # Another cut is followed to the end of the epoch. Lanes that the user has asked for are not overruled.
    asked_alike = signature is None or signature.fixed_lanes == (plan.fixed_lanes is not None)
    kept = None
    if saved.per_worker == plan.per_worker and (asked_alike or plan.body.lanes == (saved.lanes is not None)):
        kept = (
            signature.decisions if signature else decisions_behind(plan, saved.positions, saved.batch_sizes)
        )
    if kept is not None and kept != plan.decisions:
        plan = plan_with(kept)
    translate = None if kept is None else translator(kept, plan)
    _check_shape(saved, plan, rank_info)
    if kept is None or translate is None:
        raise refusal(
            "its position does not fit these stages", "Restore on_error, prefetch and to_device as they were"
        )

    def translated() -> Progress:
        return replace(saved, positions=list(map(translate, saved.positions)))

    if signature is not None:
        check_signature(signature, sign(plan, data), plan, saved.lanes, lambda: given(plan, translated()))
    saved = translated()
    if len(saved.positions) == rank_info.count:
        return plan, saved
    if plan.rank_point is not None and not kept.first_ranks and plan.flat_tail:
        plan = plan_with(replace(plan.decisions, first_ranks=len(saved.positions)))
        saved = replace(saved, positions=list(map(_in_shared_head, saved.positions)))
    return plan, _on_other_ranks(saved, plan, rank_info)


def _check_shape(saved: Progress, plan: Plan, rank_info: RankInfo) -> None:
    was, ranks = len(saved.positions), rank_info.count
    if (saved.lanes is not None) != plan.body.lanes:
        raise ValueError(
            "The state was saved from "
            + ("a lane" if saved.lanes else "an item")
            + f" pipeline, and this is not one. Restore lanes= and the worker hooks as they were, {LEAVE}."
        )
    if saved.per_worker != plan.per_worker:
        raise refusal("each worker had a pipeline of its own, from its hooks", "Restore the hooks")
    if saved.batch_sizes != plan.fixed_batch_sizes():
        raise ValueError(
            f"The state was saved with the batch sizes {saved.batch_sizes}, which are now "
            f"{plan.fixed_batch_sizes()}. Inside an epoch only an item pipeline can change them, and only "
            f"after its sharding point. Restore them, {LEAVE}."
        )
    if (saved.own_data is None) != (rank_info.shard or ranks == 1) and (was > 1 or ranks > 1):
        raise ValueError(f"The state was saved with shard={saved.own_data is None}. Use that, {LEAVE}.")
    if saved.only is not None and (saved.only, was) != (rank_info.index, ranks):
        raise ValueError(
            f"This state holds only the position of rank {saved.only} of {was}, because uneven='keep' does "
            f"not share positions, and this is rank {rank_info.index} of {ranks}. Load each rank's own "
            f"state, {LEAVE}."
        )


def _in_shared_head(position: Position) -> Position:
    """A rank's position, with its mark in the rank's own shard turned into one in the whole head."""
    count, start, mark = next(find_tagged(position, ITEMS))[ITEMS]
    inner = mark[1]["mark"] if mark and isinstance(mark[1], dict) else None
    return with_body(position, ITEMS, item_position(count, start, inner))


def _on_other_ranks(saved: Progress, plan: Plan, rank_info: RankInfo) -> Progress:
    was, ranks, tag = len(saved.positions), rank_info.count, body_tag(plan)
    divisible = plan.points and all(level_of(point) is Level.BOTH for point in plan.points)
    if (
        not (divisible or plan.body.shared_head)
        or not plan.flat_tail
        or not rank_info.shard
        or plan.per_worker
    ):
        raise ValueError(
            f"The state was saved on {was} ranks, and this pipeline cannot move to {ranks} inside an epoch, "
            f"because each rank has a stream or a buffer of its own. Use {was} ranks, {LEAVE}."
        )
    if all(position is None for position in saved.positions):  # `seek` has gone back to the start
        return replace(saved, positions=[None] * ranks)
    places = [next(find_tagged(position, tag))[tag] for position in saved.positions]
    layouts = saved.layouts
    if saved.lanes is not None:
        if saved.lanes % ranks:
            counts = [count for count in range(1, saved.lanes + 1) if saved.lanes % count == 0]
            raise ValueError(
                f"The state has {saved.lanes} lanes, which {ranks} ranks cannot share. Use one of {counts} "
                f"ranks, {LEAVE}."
            )
        # Lanes whose turn was nearest go first.
        waiting = sorted(
            ((turn, entry) for place in places for turn, entry in enumerate(place)), key=_by_turn
        )
        new = [{LANES: [entry for _, entry in waiting if entry[0] % ranks == rank]} for rank in range(ranks)]
    else:
        layouts = [*layouts, [place[0] for place in places]]
        earliest = min((place[2] for place in places), key=lambda mark: mark[0] if mark else -1)
        new = [item_position(0, 0, earliest)] * ranks
    return replace(
        saved, positions=[with_body(saved.positions[0], tag, body) for body in new], layouts=layouts
    )


def _by_turn(pair: tuple[int, Any]) -> tuple[int, int]:
    return pair[0], pair[1][0]
