"""How far all ranks are in an epoch, and how that carries over to another number of ranks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from datapipes._core.cursor import Position, find_tagged
from datapipes._core.head import Level, level_of
from reading_service._engine.merging import ITEMS, LANES, item_position
from reading_service._plan.placement import Share
from reading_service._plan.plan import Plan

_LEAVE = "or leave this epoch with loader.set_epoch(loader.epoch + 1)"


@dataclass
class Progress:
    """The part of a saved state that lies inside an epoch. Its fields are the stored format."""

    positions: list[Position]  # of each rank's tail
    lanes: int | None = None  # L, for a lane pipeline
    layouts: list[list[int]] = field(default_factory=list)
    batch_sizes: list[int] = field(default_factory=list)  # those that must not change
    only: int | None = None  # the one rank whose position is known, if the others' are not
    own_data: list[list[int]] | None = None  # each rank's source lengths, with shard=False
    rebuilt: bool = False  # workers' hooks made their own pipelines


def carried_over(saved: Progress, plan: Plan, share: Share) -> Progress:
    """`saved`, for this plan and these ranks. Raises `ValueError` if it cannot be continued exactly."""
    was, ranks = len(saved.positions), share.count
    if (saved.lanes is not None) != plan.body.lanes:
        raise ValueError(
            "The state was saved from "
            + ("a lane" if saved.lanes else "an item")
            + f" pipeline, and this is not one. Restore lanes= and the worker hooks as they were, {_LEAVE}."
        )
    if saved.batch_sizes != plan.fixed_batch_sizes():
        raise ValueError(
            f"The state was saved with the batch sizes {saved.batch_sizes}, which are now "
            f"{plan.fixed_batch_sizes()}. Inside an epoch only an item pipeline can change them, and only "
            f"after its sharding point. Restore them, {_LEAVE}."
        )
    if (saved.own_data is None) != (share.shard or ranks == 1) and (was > 1 or ranks > 1):
        raise ValueError(f"The state was saved with shard={saved.own_data is None}. Use that, {_LEAVE}.")
    if saved.only is not None and (saved.only, was) != (share.index, ranks):
        raise ValueError(
            f"This state holds only the position of rank {saved.only} of {was}, because uneven='keep' does "
            f"not share positions, and this is rank {share.index} of {ranks}. Load each rank's own state, "
            f"{_LEAVE}."
        )
    if was == ranks:
        return saved
    divisible = plan.points and all(level_of(point) is Level.BOTH for point in plan.points)
    if not (divisible or plan.body.shared_head) or not plan.flat_tail or not share.shard or saved.rebuilt:
        raise ValueError(
            f"The state was saved on {was} ranks, and this pipeline cannot move to {ranks} inside an epoch, "
            f"because each rank has a stream or a buffer of its own. Use {was} ranks, {_LEAVE}."
        )
    tag = LANES if plan.body.lanes else ITEMS
    places = [next(find_tagged(position, tag))[tag] for position in saved.positions]
    layouts = saved.layouts
    if saved.lanes is not None:
        if saved.lanes % ranks:
            counts = [count for count in range(1, saved.lanes + 1) if saved.lanes % count == 0]
            raise ValueError(
                f"The state has {saved.lanes} lanes, which {ranks} ranks cannot share. Use one of {counts} "
                f"ranks, {_LEAVE}."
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
    positions = [_with_body(saved.positions[0], tag, body) for body in new]
    return Progress(positions, saved.lanes, layouts, saved.batch_sizes)


def _by_turn(pair: tuple[int, Any]) -> tuple[int, int]:
    return pair[0], pair[1][0]


def _with_body(position: Position, tag: str, body: Position) -> Position:
    if isinstance(position, dict) and tag in position:
        return body
    if isinstance(position, list | tuple):
        return [_with_body(part, tag, body) for part in position]
    return position
