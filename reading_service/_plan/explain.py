"""A plan in words: its parts, and the warnings it deserves."""

from __future__ import annotations

from typing import Any

from datapipes._core.cut import does_work
from datapipes._core.graph import Kind, kind_of, label, stage_name
from datapipes._core.head import level_of
from reading_service._plan.placement import Placement
from reading_service._plan.plan import Plan


def parts(plan: Plan) -> list[tuple[Any, str]]:
    """Each stage of the pipeline with its part: "head", "body" or "tail"."""
    return [pair for pair in zip(plan.pipes, plan.parts()) if not isinstance(pair[0], Placement)]


def explain(plan: Plan, workers: int, ranks: int, lanes: int) -> str:
    body = plan.body
    workers = 0 if plan.held_back is not None else workers
    if body.lanes:
        title, reading = f"lane pipeline, L = {lanes}", "read once" if plan.supplied else "read by each lane"
    else:
        title = f"item pipeline, tasks of {body.task_size}"
        reading = "indexed" if body.indexed else "read once" if body.fed else "read by each worker"
    here = "training process"
    places = {"head": reading, "body": "workers" if workers else here, "tail": here}
    lines = [f"{title}; ranks: {ranks}, workers per rank: {workers}"]
    for part, place in places.items():
        names = [_name(stage) for stage, its_part in parts(plan) if its_part == part]
        lines.append(f"{part} ({place}): {' -> '.join(names) or 'empty'}")
    return "\n".join(lines)


def _name(stage: Any) -> str:
    replayed = kind_of(stage) is Kind.OPAQUE or stage._replayed
    return label(stage) + " [replayed]" * replayed


def advice(plan: Plan, workers: int) -> list[str]:
    """Warnings about a pipeline that is right but probably not what was meant."""
    found = []
    head, body, tail = ([s for s, part in parts(plan) if part == name] for name in ("head", "body", "tail"))
    filters = [point for point in plan.points if kind_of(point) is Kind.SHARD]
    shuffles = [
        any(stage_name(stage) == "shuffle" and getattr(stage, "_enabled", True) for stage in stages)
        for stages in (head, body + tail)
    ]
    if filters and shuffles == [False, True]:
        found.append(
            "shuffle() comes only after sharding_filter(), so each rank and worker gets the same samples in "
            "every epoch. Put a shuffle() before sharding_filter() too."
        )
    if not workers:
        return found
    if plan.held_back is not None:
        found.append(
            f"{label(plan.held_back)} must run once per rank but sits on a branch, so no workers are used. "
            "Move it before sharding_filter(), or after the branches meet."
        )
    if slow := [stage for stage in tail if does_work(stage)]:
        found.append(
            f"{label(slow[0])} runs in the training process, not in the workers, because it comes after "
            f"{label(tail[0])}. Move it before that stage."
        )
    idle = plan.body.fed and not any(map(does_work, body)) and not any(map(level_of, plan.points))
    if idle and len(head) > 1:
        found.append(
            "This pipeline has no sharding point, so it is read once, in the training process, and the "
            "workers have little to do. Add sharding_filter() right after the source."
        )
    return found
