"""Finds a graph's sharding points, and refuses graphs that would repeat or lose samples."""

from __future__ import annotations

from dataclasses import replace

from datapipes._core.base import label, level_of, plan_of, traits_of
from datapipes._core.graph import inputs, walk
from datapipes._core.traits import Level
from datapipes._plan.stage_plans import set_plan
from datapipes._util.torch_shim import IterPipe


def sharding_levels(pipes: list[IterPipe]) -> dict[int, Level]:
    """For each of `pipes` (inputs first, by id), the levels at which its stream is already divided."""
    for pipe in pipes:
        if level_of(pipe) is Level.WORKERS:
            for earlier in walk(pipe)[:-1]:
                if level_of(earlier) is Level.BOTH:  # the workers' part of its job is taken
                    set_plan(earlier, replace(plan_of(earlier), level=Level.RANKS))
    levels: dict[int, Level] = {}
    for pipe in pipes:
        sources = inputs(pipe)
        before = {levels[id(source)] for source in sources} or {Level.NONE}
        if len(before) > 1:
            raise _uneven_branches(pipe, sources, levels)
        (level,), own = before, level_of(pipe)
        if own & level or (own and Level.WORKERS in level):
            raise ValueError(
                f"{label(pipe)} divides a stream that an earlier stage has divided already, so samples would "
                "be lost. Keep one sharding point on each path; one for ranks may precede one for workers."
            )
        levels[id(pipe)] = level | own
    return levels


def _uneven_branches(pipe: IterPipe, sources: list[IterPipe], levels: dict[int, Level]) -> ValueError:
    place, lacking = min(enumerate(sources, 1), key=lambda pair: levels[id(pair[1])].value)
    chain = " -> ".join(map(label, walk(lacking)))
    return ValueError(
        f"Input {place} of {label(pipe)}, {chain}, is not sharded as its other inputs are, so every worker "
        f"would read all of it. Add sharding_filter() to that input, or shard once after {label(pipe)}."
    )


def fixed_lanes(points: list[IterPipe]) -> int | None:
    """The L of `sharding_filter(lanes=L)`, if any point states one."""
    stated = {lanes for point in points if (lanes := traits_of(point).lanes) is not None}
    if len(stated) > 1:
        raise ValueError(
            f"The sharding points ask for different lanes: {sorted(stated)}. Give them one number."
        )
    return stated.pop() if stated else None
