"""Cuts a graph into a head (up to the sharding point), a body (for workers) and a tail (once per rank).

The cut depends on the graph alone, never on the number of workers or ranks. That is why positions and
random draws mean the same under every reading service.
"""

from __future__ import annotations

from typing import Any

from datapipes._core.facts import annotate
from datapipes._core.graph import Kind, clone, inputs, kind_of, walk
from datapipes._core.head import Level, level_of
from datapipes._core.points import fixed_lanes, sharding_levels
from datapipes._core.run import Run

ITEM_KINDS = (Kind.ITEM, Kind.BATCH, Kind.PASS)


class Cut:
    """A private copy of a pipeline, and where its parts meet.

    The trunk is the chain of stages with one input that ends in the output. The tail is `trunk[end:]`.
    The body of an item pipeline is `trunk[start:end]`; for a lane pipeline `start` is None.
    """

    def __init__(self, pipe: Any, per_worker: bool = False) -> None:
        self.output = clone(pipe)
        self.pipes = annotate(self.output)
        self._levels = sharding_levels(self.pipes)
        self.level = self._levels[id(self.output)]
        self.points = [stage for stage in self.pipes if level_of(stage)]
        self.fixed_lanes = fixed_lanes(self.points)
        self.trunk = [self.output]
        while len(found := inputs(self.trunk[0])) == 1:
            self.trunk.insert(0, found[0])
        end = self._tail_start(self.trunk, per_worker)
        items = None if per_worker else self._cut_items(self.trunk, end)
        self.start: int | None = items[0] if items else None
        self.end = items[1] if items else end
        self.tail = self.trunk[self.end :]

    def parts(self) -> list[str]:
        """For each of `pipes`: "head", "body" or "tail"."""
        ends = self.points if self.start is None else [self.trunk[self.start - 1]]
        head = {id(stage) for end in ends for stage in walk(end)}
        tail = set(map(id, self.tail))
        return [
            "tail" if id(stage) in tail else "head" if id(stage) in head else "body" for stage in self.pipes
        ]

    def _divided(self, pipe: Any) -> bool:
        return Level.WORKERS in self._levels[id(pipe)]

    def _acts_per_rank(self, stage: Any) -> bool:
        return kind_of(stage) in (Kind.COUNT, Kind.DEVICE) or not replicable(stage)

    def _tail_start(self, trunk: list[Any], per_worker: bool) -> int:
        first = max((place for place, stage in enumerate(trunk) if level_of(stage)), default=0) + 1
        counts = per_worker or self._divided(self.output)
        end = len(trunk)
        for place in range(first, end):
            stage = trunk[place]
            marked = vars(stage).get("has_workers") is True and kind_of(stage) is Kind.PASS
            if marked or kind_of(stage) is Kind.DEVICE or (counts and self._acts_per_rank(stage)):
                end = place
                break
        while end > first and kind_of(trunk[end - 1]) is Kind.PASS:
            end -= 1
        return end

    def _cut_items(self, trunk: list[Any], end: int) -> tuple[int, int] | None:
        """Where the body of an item pipeline starts and ends on the trunk; None for a lane pipeline."""
        divided = self._divided(self.output)
        start = _run_start(trunk, end)
        if not divided:
            start, end = _last_run_with_work(trunk, end) or (start, end)
        elif self.fixed_lanes or kind_of(trunk[start - 1]) is not Kind.SHARD:
            return None
        drops = may_skip(trunk[start - 1])
        for place in range(start, end):
            stage = trunk[place]
            if kind_of(stage) is Kind.BATCH and drops:
                return None if divided and any(map(does_work, trunk[place:end])) else (start, place)
            drops = drops or (kind_of(stage) is Kind.ITEM and stage._drops)
        return start, end


def _run_start(trunk: list[Any], end: int) -> int:
    start = end
    while start > 1 and kind_of(trunk[start - 1]) in ITEM_KINDS:
        start -= 1
    return start


def _last_run_with_work(trunk: list[Any], end: int) -> tuple[int, int] | None:
    """For a pipeline that is read once: the last run of item stages that is worth sending to workers."""
    while True:
        start = _run_start(trunk, end)
        base = trunk[start - 1]
        if any(map(does_work, trunk[start:end])) or (
            is_indexed(base) and any(map(runs_user_code, walk(base)))
        ):
            return start, end
        # A buffer needs the places of skipped samples, which workers do not send.
        buffers_skips = kind_of(base) is Kind.GROUP and may_skip(base)
        if start == 1 or kind_of(base) is Kind.OPAQUE or not base._after_workers or buffers_skips:
            return None
        end = start - 1


def does_work(stage: Any) -> bool:
    return kind_of(stage) is Kind.ITEM and not stage._gathers


def runs_user_code(stage: Any) -> bool:
    return kind_of(stage) is Kind.OPAQUE or stage._user_code


def may_skip(head: Any) -> bool:
    return any(
        kind_of(stage) is not Kind.OPAQUE and vars(stage).get("on_error", "raise") != "raise"
        for stage in walk(head)
    )


def replicable(stage: Any) -> bool:
    return not hasattr(type(stage), "is_replicable") or bool(stage.is_replicable())


def is_indexed(pipe: Any) -> bool:
    return Run(seed=0).index(pipe) is not None
