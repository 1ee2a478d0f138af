"""Works out the decisions behind a position of format 1, which does not record them.

`on_error` and device stages may have been added or removed since. So this plans the pipeline as it may have
been, the likeliest way first, and takes the first plan whose stages can all be opened at the position.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from datapipes._core.base import affects_data, is_stage, kind_of, plan_of, traits_of
from datapipes._core.context import Links, ReadContext, Seeds
from datapipes._core.cursor import Cursor
from datapipes._core.graph import clone, inputs
from datapipes._core.position import Position
from datapipes._core.stage import FallibleStage
from datapipes._core.traits import Kind
from datapipes._plan.plan import Plan
from datapipes._plan.positions import ITEMS, LANES
from datapipes._plan.stage_plans import Decisions
from datapipes._torch_shim import IterPipe

# With more stages that could have skipped, only all of them or one at a time are tried.
_ALL_SUBSETS_UP_TO = 4


def decisions_behind(regular: Plan, positions: list[Position], batch_sizes: list[int]) -> Decisions | None:
    """None if no plan of these stages could have given the positions."""
    for plan in _candidates(regular):
        if plan.fixed_batch_sizes() == batch_sizes and all(
            _fits(plan, position) for position in positions[:2]
        ):
            return replace(plan.decisions, old_defaults=True)
    return None


def _candidates(regular: Plan) -> Iterator[Plan]:
    yield regular
    fallible = [
        plan_of(stage).number
        for stage in regular.pipes
        if isinstance(stage, FallibleStage) and is_stage(stage)
    ]
    sizes = range(len(fallible) + 1) if len(fallible) <= _ALL_SUBSETS_UP_TO else (0, 1, len(fallible))
    now = set(regular.decisions.skips)
    subsets = [now, *(set(subset) for size in sizes for subset in combinations(fallible, size))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would be about pipelines that the user never wrote
        plans = [
            Plan(_variant(regular.output, skips, bare), regular.setting, regular.per_worker)
            for skips in sorted(subsets, key=lambda subset: (len(subset ^ now), len(subset)))
            for bare in (False, True)
        ]
    yield from plans
    for number in regular.decisions.fused:  # a `prefetch` came before it
        fused = [other for other in regular.decisions.fused if other != number]
        yield Plan(
            regular.output,
            regular.setting,
            regular.per_worker,
            replace(regular.decisions, fused=tuple(fused)),
        )
    for stage in reversed(
        regular.trunk[(regular.start or 1) - 1 : regular.end - 1]
    ):  # a device stage followed it
        last = plan_of(stage).number
        if affects_data(stage) and not any(plan_of(point).number > last for point in regular.points):
            fused = [plan_of(each).number for each in regular.pipes if _follows_item_stage(each)]
            kept = replace(regular.decisions, body=last, fused=tuple(fused))
            yield Plan(regular.output, regular.setting, regular.per_worker, kept)


def _follows_item_stage(stage: IterPipe) -> bool:
    return kind_of(stage) is Kind.ITEM and kind_of(inputs(stage)[0]) is Kind.ITEM


def _variant(root: IterPipe, skips: set[int], bare: bool) -> IterPipe:
    """A copy in which just these stages skip. If `bare`, it lacks those that leave the data alone."""

    def change(stage: IterPipe) -> IterPipe:
        if isinstance(stage, FallibleStage):
            stage.on_error = "skip" if plan_of(stage).number in skips else "raise"
        return (
            inputs(stage)[0] if bare and not affects_data(stage) and not traits_of(stage).ends_body else stage
        )

    return clone(root, change)


def _fits(plan: Plan, position: Position) -> bool:
    """Opening a stage reads nothing, but takes its position apart."""
    body = plan.body

    def open_body(ctx: ReadContext, at: Position) -> Cursor:
        if at is None:
            pass
        elif body.head is None:
            for _, inner in at[LANES]:
                if not plan.per_worker:  # or only the worker knows its stages
                    replace(ctx, links=replace(ctx.links, shared={})).open(body.root, inner)
        else:
            count, start, mark = at[ITEMS]
            if (count and body.indexed != (mark is None)) or (start != count and not body.itemwise):
                raise ValueError
            if mark is not None:
                ctx.open(body.head, mark[1])
        return _empty()

    ctx = ReadContext(Seeds(0), links=Links(open_body=open_body, open_head=_empty))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ctx.open(plan.reader, position)
    except (TypeError, ValueError, LookupError):
        return False
    finally:
        ctx.close()
    return True


def _empty(*_: object) -> Cursor:
    return Cursor(iter(()), lambda: None)
