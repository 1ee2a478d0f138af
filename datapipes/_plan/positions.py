"""The position of a body, and how it is moved into the tail of another plan.

A rank's position is that of the last stage of its tail. Somewhere inside is the body's, a dict with one key.
Each loop of item stages in the tail, and each counting stage, wraps what is before it as `(inner, count)`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from datapipes._core.base import affects_data, batching_of, kind_of, label, plan_of, traits_of
from datapipes._core.position import Position, find_tagged
from datapipes._core.traits import Kind
from datapipes._plan.plan import Plan
from datapipes._plan.stage_plans import Decisions
from datapipes._state.refusal import inexact
from datapipes._torch_shim import IterPipe

ITEMS, LANES = "items", "lanes"


class ItemsAt(NamedTuple):
    """Where a rank is in an item pipeline."""

    count: int  # type: ignore[assignment]  # of the rank's items that are done
    task_start: int  # the count at which the present task began
    mark: Position  # in a head that has no index, at or before that task


class LaneAt(NamedTuple):
    lane: int
    position: Position  # of its last stage


def item_position(count: int, task_start: int | None = None, mark: Position = None) -> Position:
    """After `count` of a rank's items. A resume runs the task at `task_start` again, for the same draws."""
    return {ITEMS: (count, count if task_start is None else task_start, mark)}


def items_at(position: Position) -> ItemsAt:
    """The place of an item pipeline's body, from its position or that of a tail over it."""
    return ItemsAt(*next(find_tagged(position, ITEMS))[ITEMS]) if position else ItemsAt(0, 0, None)


def lanes_at(position: Position) -> list[LaneAt]:
    """The lanes that are left, the next one first, from a body's position or that of a tail over it."""
    return [LaneAt(*each) for each in next(find_tagged(position, LANES))[LANES]]


def body_tag(plan: Plan) -> str:
    return LANES if plan.body.lanes else ITEMS


def with_body(position: Position, tag: str, body: Position) -> Position:
    """A flat tail's `position`, with `body` in place of the body's."""
    if isinstance(position, dict) and tag in position:
        return body
    if isinstance(position, list | tuple):
        return [with_body(part, tag, body) for part in position]
    return position


def after_steps(plan: Plan, items: int, steps: int) -> Position:
    """Of a rank that has had so many items in so many steps, if its tail gives one output for each input."""
    stages = {plan_of(stage).number: stage for stage in plan.tail if affects_data(stage)}
    position = item_position(items)
    for _ in _loops(stages, plan.decisions.fused, plan.decisions.body):
        position = (position, steps)
    return position


def translator(kept: Decisions, plan: Plan) -> Callable[[Position], Position]:
    """Turns positions saved under `kept` into those of a plan that kept as much of it as it could."""
    now = plan.decisions
    stages = {plan_of(stage).number: stage for stage in plan.pipes if affects_data(stage)}
    moved = [number for number in stages if now.body < number <= kept.body]  # from the body to the tail
    regrouped = sorted(set(kept.fused) ^ set(now.fused))
    if now.head != kept.head:
        raise inexact("a device stage now comes before the stages that workers ran", "Move it")
    for number in [*moved, *regrouped]:
        stage = stages[number]
        # In a lane, only an item stage that replays nothing has its input's present position.
        plain = kind_of(stage) is Kind.ITEM and (plan_of(stage).seed_interval == 1 or number > kept.body)
        if number <= now.body or not plan.flat_tail or (plan.body.lanes and not plain) or plan.per_worker:
            raise inexact(
                f"{label(stage)} would now run in another place, where its saved position means nothing",
                "Take out the to_device, pin_memory or on_error that was added before it",
            )
    stopped_skipping = any(not traits_of(stages[number]).skips for number in kept.skips if number in stages)
    old_loops = _loops(stages, kept.fused, kept.body)
    gone = sum(min(loop) > now.body and max(loop) <= kept.body for loop in _loops(stages, kept.fused, 0))

    def translate(position: Position) -> Position:
        if position is None or not plan.flat_tail:
            return position
        counts: dict[int, int] = {}
        for loop in reversed(old_loops):
            position, count = position
            counts.update(dict.fromkeys(loop, count))
        if plan.body.lanes:
            lanes, taken = position[LANES], 0
            for _ in range(gone):
                taken = sum(inner[1] for _, inner in lanes if inner)
                lanes = [(lane, inner and inner[0]) for lane, inner in lanes]
            position = {LANES: lanes}
        else:
            taken, start, mark = items_at(position)
            # To run the task again would now raise on a sample that it skipped.
            position = item_position(taken, taken if stopped_skipping else start, mark)
        for number in moved:
            if kind_of(stages[number]) is Kind.BATCH:
                taken = -(-taken // batching_of(stages[number]).size)
            counts[number] = taken
        for loop in _loops(stages, now.fused, now.body):
            position = (position, counts[loop[0]])
        return position

    return translate if moved or regrouped or stopped_skipping else lambda position: position


def _loops(stages: dict[int, IterPipe], fused: tuple[int, ...], after: int) -> list[list[int]]:
    """The stages behind number `after` that wrap a position, grouped by the wrapper that they share."""
    loops: list[list[int]] = []
    for number, stage in stages.items():
        if number > after and kind_of(stage) in (Kind.ITEM, Kind.COUNT):
            if number in fused and loops:
                loops[-1].append(number)
            else:
                loops.append([number])
    return loops
