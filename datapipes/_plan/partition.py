"""Partitions a graph into a head (up to the sharding point), a body (for workers) and a tail (once per rank).

The partition depends on the graph alone, never on the number of workers or ranks. That is why positions and
random draws mean the same under every reading service.
"""

from __future__ import annotations

from collections.abc import Callable

from datapipes._core.base import affects_data, kind_of, label, level_of, plan_of, plans_for_skips, traits_of
from datapipes._core.context import is_indexed
from datapipes._core.graph import clone, inputs, walk
from datapipes._core.scheduled import named_inputs
from datapipes._core.traits import Kind, Level
from datapipes._plan.points import fixed_lanes, idle_after_dispatch, sharding_levels
from datapipes._plan.stage_plans import Decisions, plan_stages
from datapipes._torch_shim import IterPipe

ITEM_KINDS = (Kind.ITEM, Kind.BATCH, Kind.TRANSPARENT)


class Partition:
    """A private copy of a pipeline, and where its parts meet.

    The trunk is the chain of stages with one input that ends in the output. The tail is `trunk[end:]`.
    The body of an item pipeline is `trunk[start:end]`; for a lane pipeline `start` is None.

    `per_worker` forces one lane for each worker. With `kept`, the cuts are those of an epoch that has begun,
    except that the body ends earlier where it must.
    """

    def __init__(self, pipe: IterPipe, per_worker: bool = False, kept: Decisions | None = None) -> None:
        self.output = clone(pipe, idle_after_dispatch)
        self.pipes = plan_stages(self.output, kept)
        self.per_worker = per_worker
        self._levels = sharding_levels(self.pipes)
        self.level = self._levels[id(self.output)]
        self.points = [stage for stage in self.pipes if level_of(stage)]
        self.fixed_lanes = fixed_lanes(self.pipes)
        self.trunk = [self.output]
        while len(found := inputs(self.trunk[-1])) == 1 and not named_inputs(self.trunk[-1]):
            self.trunk += found
        self.trunk.reverse()
        self.lane_cause: str | None = None  # in words, why this is no item pipeline
        self.start, self.end = self._cut(self._tail_start()) if kept is None else self._cut_as(kept)
        self.tail = self.trunk[self.end :]

    def parts(self) -> list[str]:
        """For each of `pipes`: "head", "body" or "tail"."""
        ends = self.points if self.start is None else [self.trunk[self.start - 1]]
        head = {id(stage) for end in ends for stage in walk(end)}
        tail = set(map(id, self.tail))
        return [
            "tail" if id(stage) in tail else "head" if id(stage) in head else "body" for stage in self.pipes
        ]

    def _divided(self, pipe: IterPipe) -> bool:
        return Level.WORKERS in self._levels[id(pipe)]

    def _tail_start(self) -> int:
        """The first stage of the trunk that cannot run in workers."""
        trunk = self.trunk
        first = max((place for place, stage in enumerate(trunk) if level_of(stage)), default=0) + 1
        counts = self.per_worker or self._divided(self.output)
        end = len(trunk)
        for place in range(first, end):
            traits = traits_of(trunk[place])
            if traits.ends_body or traits.kind is Kind.DEVICE or (counts and acts_per_rank(trunk[place])):
                end = place
                break
        while end > first and kind_of(trunk[end - 1]) is Kind.TRANSPARENT:
            end -= 1
        return end

    def _cut(self, end: int) -> tuple[int | None, int]:
        trunk, divided = self.trunk, self._divided(self.output)
        start = _item_stages_start(trunk, end)
        if self.per_worker:
            self.lane_cause = "a worker hook has changed the pipeline"
        elif not divided:
            start, end = _last_item_stages_with_work(trunk, end) or (start, end)
        elif kind_of(base := trunk[start - 1]) is not Kind.SHARD:
            self.lane_cause = self._first_obstacle(base)
        elif self.fixed_lanes:
            self.lane_cause = f"{label(base)} asks for lanes"
        if self.lane_cause is None:
            cut = _end_of_tasks(trunk, start, end)
            if not (divided and (later := list(filter(wants_workers, trunk[cut:end])))):
                return start, cut
            self.lane_cause = f"{label(later[0])} follows a {label(trunk[cut])} of items that may be dropped"
        return None, end

    def _first_obstacle(self, last: IterPipe) -> str:
        for stage in filter(self._divided, walk(last)):
            if level_of(stage) and kind_of(stage) is not Kind.SHARD:
                return f"{label(stage)} divides the data by itself"
            if kind_of(stage) not in (*ITEM_KINDS, Kind.SHARD):
                break
        does = {Kind.EXPAND: "makes several items of one", Kind.OPAQUE: "has its own __iter__"}
        return f"{label(stage)} {does.get(kind_of(stage), 'keeps a state from one item to the next')}"

    def _cut_as(self, kept: Decisions) -> tuple[int | None, int]:
        places = {
            plan_of(stage).number: place for place, stage in enumerate(self.trunk) if affects_data(stage)
        }
        end = min(places.get(kept.body, 0) + 1, self._tail_start())
        if kept.head is None:
            self._cut(self._tail_start())
            self.lane_cause = self.lane_cause or "the epoch began as a lane pipeline"
            return None, end
        start = min(places.get(kept.head, 0) + 1, end)
        return start, _end_of_tasks(self.trunk, start, end)


def _item_stages_start(trunk: list[IterPipe], end: int) -> int:
    start = end
    while start > 1 and kind_of(trunk[start - 1]) in ITEM_KINDS:
        start -= 1
    return start


def _end_of_tasks(trunk: list[IterPipe], start: int, end: int) -> int:
    """A task makes a batch of so many items in a row, so it cannot make one after any may be dropped."""
    dropped = may_skip(trunk[start - 1])
    for place in range(start, end):
        if kind_of(trunk[place]) is Kind.BATCH and dropped:
            return place
        dropped = dropped or drops(trunk[place])
    return end


def _last_item_stages_with_work(trunk: list[IterPipe], end: int) -> tuple[int, int] | None:
    """For a pipeline that is read once: the last row of item stages that is worth sending to workers."""
    user_code_from = _first_reached(trunk, lambda stage: traits_of(stage).user_code)
    skips_from = _first_reached(trunk, _skips)
    while True:
        start = _item_stages_start(trunk, end)
        base = trunk[start - 1]
        if any(map(does_work, trunk[start:end])) or (start > user_code_from and is_indexed(base)):
            return start, end
        # A buffer needs the places of skipped samples, which workers do not send.
        buffers_skips = kind_of(base) is Kind.GROUP and start > skips_from
        if start == 1 or not traits_of(base).after_workers or buffers_skips:
            return None
        end = start - 1


def _first_reached(trunk: list[IterPipe], holds: Callable[[IterPipe], bool]) -> int:
    """The first place in the trunk at or before which there is such a stage."""
    if any(map(holds, walk(trunk[0]))):
        return 0
    return next((place for place, stage in enumerate(trunk) if holds(stage)), len(trunk))


def acts_per_rank(stage: IterPipe) -> bool:
    return kind_of(stage) in (Kind.COUNT, Kind.DEVICE) or not traits_of(stage).replicable


def does_work(stage: IterPipe) -> bool:
    return kind_of(stage) is Kind.ITEM and not traits_of(stage).collates


def runs_user_code(root: IterPipe) -> bool:
    return any(traits_of(stage).user_code for stage in walk(root))


def _skips(stage: IterPipe) -> bool:
    return traits_of(stage).skips or plans_for_skips(stage)


def drops(stage: IterPipe) -> bool:
    return traits_of(stage).filters or _skips(stage)


def may_skip(root: IterPipe) -> bool:
    return any(map(_skips, walk(root)))


def wants_workers(stage: IterPipe) -> bool:
    """Whether it would be a loss to run the stage in the training process."""
    return does_work(stage) and not traits_of(stage).suits_tail
