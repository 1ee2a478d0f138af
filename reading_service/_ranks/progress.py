"""How far all ranks are in an epoch."""

from __future__ import annotations

from dataclasses import dataclass, field

from datapipes._core.position import Position
from datapipes._plan.record import Record


@dataclass(frozen=True)
class Progress:
    """The part of a saved state that lies inside an epoch."""

    positions: list[Position]  # of each rank's tail
    record: Record  # of the pipeline in which they have their meaning
    lanes: int | None = None  # L, for a lane pipeline
    layouts: list[list[int]] = field(default_factory=list)
    batch_sizes: list[int] = field(default_factory=list)  # those that must not change
    only: int | None = None  # the one rank whose position is known, if the others' are not
    own_data: list[list[int]] | None = None  # each rank's source lengths, with shard=False
    per_worker: bool = False  # each worker had a pipeline of its own


@dataclass(frozen=True)
class Counted:
    """By arithmetic, each rank's items so far, its items in all and its steps to come. None is endless."""

    starts: list[int]
    lengths: list[int] | None
    steps: list[int] | None
    task_size: int

    def items_after(self, steps: int) -> list[int]:
        reached = [start + steps * self.task_size for start in self.starts]
        return list(map(min, reached, self.lengths)) if self.lengths else reached

    def limit(self, uneven: str, rank: int) -> int | None:
        """How many steps that rank takes."""
        if self.steps is None:
            return None
        return self.steps[rank] if uneven == "keep" else (max if uneven == "pad" else min)(self.steps)
