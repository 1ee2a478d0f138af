"""Finds a graph's sharding points, and refuses graphs that would repeat or lose samples."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from datapipes._core.base import kind_of, label, level_of, plan_of, traits_of
from datapipes._core.graph import inputs, walk
from datapipes._core.stage import TransparentStage
from datapipes._core.traits import Kind, Level, Traits
from datapipes._plan.stage_plans import set_plan
from datapipes._torch_shim import IterPipe


class _IdlePoint(TransparentStage[Any]):
    """Stands for a sharding point after a dispatch, which does the dividing for both."""

    _stage_name = "idle"

    def __init__(self, point: IterPipe) -> None:
        super().__init__(*inputs(point))
        self.level = level_of(point)
        self._label, self._traits = label(point), Traits(Kind.TRANSPARENT, lanes=traits_of(point).lanes)

    def _detail(self) -> str:
        return self._label


def idle_after_dispatch(pipe: IterPipe) -> IterPipe:
    """For `clone`: `pipe`, or a stand-in if it is one of our sharding points and follows a dispatch."""
    return _IdlePoint(pipe) if kind_of(pipe) is Kind.SHARD and _follows_dispatch(pipe) else pipe


def _follows_dispatch(point: IterPipe) -> bool:
    """A point that was given a shard by hand does not count, since that shard would be lost."""
    earlier = walk(point)[:-1]
    return traits_of(point).applied_shard[1] == 1 and any(traits_of(each).dispatches for each in earlier)


def _set_level(point: IterPipe, level: Level) -> None:
    set_plan(point, replace(plan_of(point), level=level))


def _divide_the_work(pipes: list[IterPipe]) -> None:
    """Settle which point divides among ranks and which among workers, where several could."""
    asked = [pipe.level if type(pipe) is _IdlePoint else level_of(pipe) for pipe in pipes]
    for pipe in filter(level_of, pipes):
        if kind_of(pipe) is Kind.OPAQUE and _follows_dispatch(pipe):
            _set_level(pipe, Level.NONE)
        if level_of(pipe) is not Level.WORKERS:
            continue
        for_ranks = [earlier for earlier in walk(pipe)[:-1] if Level.RANKS in level_of(earlier)]
        for earlier in for_ranks:  # the workers' part of its job is taken
            _set_level(earlier, Level.RANKS)
        # The ranks are divided only later, or on another branch, so a dispatch must do that as well.
        if traits_of(pipe).dispatches and not for_ranks and any(Level.RANKS in level for level in asked):
            _set_level(pipe, Level.BOTH)


def sharding_levels(pipes: list[IterPipe]) -> dict[int, Level]:
    """For each of `pipes` (inputs first, by id), the levels at which its stream is already divided."""
    _divide_the_work(pipes)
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


def fixed_lanes(pipes: list[IterPipe]) -> int | None:
    """The L of `sharding_filter(lanes=L)`, if any point states one."""
    stated = {lanes for pipe in pipes if (lanes := traits_of(pipe).lanes) is not None}
    if len(stated) > 1:
        raise ValueError(
            f"The sharding points ask for different lanes: {sorted(stated)}. Give them one number."
        )
    return stated.pop() if stated else None
