"""A plan in words: its parts, and the warnings it deserves."""

from __future__ import annotations

from datapipes._core.base import kind_of, label, level_of, traits_of
from datapipes._core.traits import Kind
from datapipes._plan.partition import does_work, wants_workers
from datapipes._plan.plan import Plan
from datapipes._torch_shim import IterPipe

_WITH_LANES = (
    ", whose samples a filter or on_error may drop. If it is slow, shard with sharding_filter(lanes=N) for N "
    "workers on all ranks together: each then makes batches of its own."
)


def parts(plan: Plan) -> list[tuple[IterPipe, str]]:
    """Each stage of the pipeline with its part: "head", "body" or "tail"."""
    marks = [traits.ends_body or traits.evens_ranks for traits in map(traits_of, plan.pipes)]
    return [(stage, part) for stage, part, mark in zip(plan.pipes, plan.parts(), marks) if not mark]


def explain(plan: Plan, workers: int, ranks: int, lanes: int) -> str:
    body = plan.body
    workers = 0 if plan.blocks_workers is not None else workers
    if body.lanes:
        title, reading = f"lane pipeline, L = {lanes}", "read once" if plan.supplied else "read by each lane"
    else:
        title = f"item pipeline, tasks of {body.task_size}"
        reading = "indexed" if body.indexed else "read once" if body.supplied else "read by each worker"
    here = "training process"
    places = {"head": reading, "body": "workers" if workers else here, "tail": here}
    lines = [f"{title}; ranks: {ranks}, workers per rank: {workers}"]
    for part, place in places.items():
        names = [_name(stage) for stage, its_part in parts(plan) if its_part == part]
        lines.append(f"{part} ({place}): {' -> '.join(names) or 'empty'}")
    if body.lanes:
        lines += [f"It runs as lanes because {plan.lane_cause}.", _cost_of_lanes(plan)]
    return "\n".join(lines)


def _cost_of_lanes(plan: Plan) -> str:
    inside = "Inside an epoch the batch size stays, and the number of ranks must divide L."
    if plan.per_worker:
        return "Each worker is one lane. Inside an epoch the batch size, workers and ranks must stay."
    if plan.fixed_lanes:
        return f"Each lane has its own buffers and last batch, and at most L workers have work. {inside}"
    return (
        "Each lane has its own buffers and last batch, so the batches depend on L. An epoch starts with one "
        f"lane per worker; to fix L, pass sharding_filter(lanes=L). {inside}"
    )


def _name(stage: IterPipe) -> str:
    return label(stage) + " [replayed]" * traits_of(stage).replayed


def advice(plan: Plan) -> list[str]:
    """Warnings about a pipeline that leaves its workers idle."""
    found = []
    head, body, tail = ([s for s, part in parts(plan) if part == name] for name in ("head", "body", "tail"))
    if plan.blocks_workers is not None:
        found.append(
            f"{label(plan.blocks_workers)} must run once per rank but sits on a branch, so no workers are "
            "used. Move it before sharding_filter(), or after the branches meet."
        )
    slow = list(filter(wants_workers, tail))
    collating = [stage for stage in tail if traits_of(stage).collates and traits_of(stage).lends]
    for stage in (slow or collating)[:1]:
        batches = [each for each in tail[: tail.index(stage)] if kind_of(each) is Kind.BATCH]
        fix = f". Move it{' and ' + label(batches[0]) if batches else ''} before that stage."
        found.append(
            f"{label(stage)} runs in the training process, not in the workers, because it comes after "
            f"{label(tail[0])}{_WITH_LANES if kind_of(tail[0]) is Kind.BATCH else fix}"
        )
    idle = plan.body.supplied and not any(map(does_work, body)) and not any(map(level_of, plan.points))
    if idle and len(head) > 1:
        found.append(
            "This pipeline has no sharding point, so it is read once, in the training process, and the "
            "workers have little to do. Add sharding_filter() right after the source."
        )
    return found
