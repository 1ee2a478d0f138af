"""Numbers the stages of a loader's private graph, and gives each its first `StagePlan`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from datapipes._core.base import affects_data, is_stage, kind_of, plan_of, traits_of
from datapipes._core.graph import clone, inputs, walk, walk_scope
from datapipes._core.partial_reads import partly_read_fields
from datapipes._core.scheduled import named_inputs
from datapipes._core.traits import UNPLANNED, Kind, StagePlan
from datapipes._core.user_pipes import open_copy
from datapipes._random.seeds import derive
from datapipes._torch_shim import IterPipe

# Seeding the global generators costs more than a line of text does, so such records share a seeding.
# A resume replays up to that many, so anything that may be a whole file or a batch is seeded alone.
SEED_INTERVAL = 64
# A named input's stages are numbered from a hash of its name. Saved states depend on these.
_SCOPES, _SCOPE_SIZE = 1 << 47, 1 << 16


@dataclass(frozen=True)
class Decisions:
    """An epoch keeps these to its end, even if it is resumed with stages that would be planned otherwise.

    Stages are given by their `StagePlan.number`.
    """

    head: int | None  # the last stage of an item pipeline's head; None for a lane pipeline
    body: int  # the last stage of the body
    skips: tuple[int, ...] = ()  # the stages whose skipped samples the plan allows for
    fused: tuple[int, ...] = ()  # the item stages that share a position with the one before
    # Where a point for ranks precedes one for workers, and the number of ranks has changed: its first value.
    first_ranks: int = 0
    old_defaults: bool = False  # the epoch began in format 1 or 2, before some defaults were corrected


def set_plan(pipe: IterPipe, plan: StagePlan) -> None:
    """Only this package calls it. A user's pipe may have a `__setattr__` of its own."""
    object.__setattr__(pipe, "_stage_plan", plan)


def pinned_copy(root: IterPipe) -> IterPipe:
    """A private copy of a graph whose sources no longer look at the disk."""
    twin = clone(root)
    stages = list(filter(is_stage, walk(twin)))
    # A blend goes first, to pin its sources side by side. Any other stage finds its inputs pinned.
    for stage in [*filter(named_inputs, reversed(stages)), *stages]:
        stage._pin()
    return twin


def plan_stages(root: IterPipe, kept: Decisions | None = None) -> list[IterPipe]:
    """Plan every pipe of a private graph, and return them in the order of their nodes."""
    pipes = walk(root)
    _write_plans(pipes, lambda node, number, _: _first_plan(node, number, kept))
    return pipes


def replan_stages(root: IterPipe) -> None:
    """Number a planned graph again after stages were added. Those are left out of the statistics."""

    def renumbered(node: int, number: int, plan: StagePlan) -> StagePlan:
        return replace(plan, node=-2 - node if plan is UNPLANNED else plan.node, number=number)

    _write_plans(walk(root), renumbered)


def _first_plan(node: int, number: int, kept: Decisions | None) -> StagePlan:
    if kept is None:
        return StagePlan(node, number)
    return StagePlan(
        node, number, skips=number in kept.skips, fused=number in kept.fused, old_defaults=kept.old_defaults
    )


def _write_plans(pipes: list[IterPipe], start: Callable[[int, int, StagePlan], StagePlan]) -> None:
    consumers: dict[int, list[IterPipe]] = defaultdict(list)
    for pipe in pipes:
        for source in inputs(pipe):
            consumers[id(source)].append(pipe)
    records = _record_streams(pipes)
    evened = {id(each) for mark in pipes if traits_of(mark).evens_ranks for each in walk(mark)}
    regrouped: set[int] = set()
    numbers, partly_read = _numbers(pipes[-1], 0), partly_read_fields(pipes[-1])
    for node, pipe in enumerate(pipes):
        later = consumers[id(pipe)]
        if id(pipe) in regrouped or traits_of(pipe).regroups_shards:
            regrouped.update(map(id, later))
        plan = replace(
            start(node, numbers[id(pipe)], plan_of(pipe)),
            seed_interval=SEED_INTERVAL if id(pipe) in records else 1,
            open_copy=None if is_stage(pipe) else open_copy,
            stacked_next=kind_of(pipe) is Kind.BATCH
            and bool(later)
            and all(traits_of(each).stacks for each in later),
            partly_read=partly_read[id(pipe)],
            follows_regrouping=id(pipe) in regrouped,
            ranks_evened=id(pipe) in evened,
        )
        set_plan(pipe, plan if affects_data(pipe) else replace(plan, skips=None))
    for stage in filter(is_stage, pipes):
        stage._pin()
        stage._prepare(consumers[id(stage)])


def plan_copies(root: IterPipe, sent: bool) -> None:
    """Tell the stages of a body which copies they can spare. `sent` outputs leave the process at once."""
    exposed = set() if sent else {id(root)}
    for pipe in reversed(walk(root)):
        traits = traits_of(pipe)
        if traits.user_code or (id(pipe) in exposed and not traits.stacks):
            exposed.update(map(id, inputs(pipe)))
        set_plan(
            pipe, replace(plan_of(pipe), copied_next=id(pipe) not in exposed, sent=sent and pipe is root)
        )


def _numbers(root: IterPipe, number: int) -> dict[int, int]:
    """By id, the numbers of the stages up to `root`, which begin after `number`."""
    numbers = {}
    for pipe in walk_scope(root):
        numbers[id(pipe)] = number = number + affects_data(pipe)
        for name, source in named_inputs(pipe).items():
            scope = derive(number, *name.encode(errors="surrogatepass")) % _SCOPES
            numbers |= _numbers(source, -(scope + 1) * _SCOPE_SIZE)
    return numbers


def _record_streams(pipes: list[IterPipe]) -> set[int]:
    """The pipes whose items are the small parts of something larger, and are not taken apart again."""
    records: set[int] = set()
    for pipe in pipes:
        kind = kind_of(pipe)
        streams = kind in (Kind.EXPAND, Kind.OPAQUE) or (kind is Kind.SOURCE and traits_of(pipe).replayed)
        if streams or (kind is not Kind.BATCH and any(id(source) in records for source in inputs(pipe))):
            records.add(id(pipe))
    expanded: set[int] = set()
    for pipe in reversed(pipes):
        if kind_of(pipe) is Kind.EXPAND or id(pipe) in expanded:
            expanded.update(map(id, inputs(pipe)))
    return records - expanded


def restore_plans(plans: list[tuple[IterPipe, StagePlan]]) -> None:
    """Give unpickled pipes the plans that they had."""
    for pipe, plan in plans:
        set_plan(pipe, plan)
