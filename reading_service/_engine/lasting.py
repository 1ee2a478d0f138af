"""What lasts as long as a loader. Its engine need not: a service may change the pipeline for each pass."""

from __future__ import annotations

from dataclasses import dataclass, field

from datapipes._core.meters import Tally
from datapipes._plan.memories import Memories
from datapipes._plan.record import Outline, outline_of
from datapipes._torch_shim import IterPipe
from reading_service._ranks.lockstep import UnevenStats


@dataclass
class Lasting:
    pipe: IterPipe  # the loader's private copy of the user's, before any service
    tally: Tally
    own_data: bool  # each rank has its own, by shard=False
    local: bool  # this rank reads everything, whatever others there are
    uneven: UnevenStats = field(default_factory=UnevenStats)

    def __post_init__(self) -> None:
        self.memories = Memories(self.pipe)

    def outline(self) -> Outline:
        """The pipeline as it is now. This asks the sources for their lengths."""
        return outline_of(self.pipe, lengths=not self.own_data)
