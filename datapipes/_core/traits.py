"""What a stage says about itself (`Traits`), and what the planner tells it in return (`StagePlan`).

These two are the whole conversation between stages and the planner.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from datapipes._core.batching import Batching
from datapipes._core.cursor import Holes

if TYPE_CHECKING:
    from datapipes._core.context import ReadContext
    from datapipes._core.cursor import Cursor
    from datapipes._core.position import Position
    from datapipes._torch_shim import IterPipe


class Kind(enum.Enum):
    """What a stage does to its stream."""

    SOURCE = "source"
    ITEM = "item"  # one item into at most one
    BATCH = "batch"
    SHARD = "shard"
    EXPAND = "expand"  # one item into many
    GROUP = "group"  # buffers, reorders, merges or branches, and keeps its own position
    COUNT = "count"  # counts the stream, so it runs once per rank
    DEVICE = "device"  # belongs in the training process
    TRANSPARENT = "transparent"  # leaves the stream as it is
    OPAQUE = "opaque"  # has its own `__iter__`; resumed by replaying it


class Level(enum.Flag):
    """Among whom a sharding point divides its stream."""

    NONE = 0
    RANKS = 1
    WORKERS = 2
    BOTH = 3


@dataclass(frozen=True, slots=True)
class Traits:
    """All that the planner knows of a stage."""

    kind: Kind
    user_code: bool = False  # calls functions that may be slow or draw from the global generators

    # What becomes of the items
    lends: bool = False  # they come straight from a user's function, so they are copied to be kept
    filters: bool = False  # drops some on purpose
    skips: bool = False  # drops those that fail, by `on_error`
    takes_rng: bool = False  # its function also gets a generator of the sample's own
    batching: Batching | None = None
    collates: bool = False  # only puts a batch together, so it is no reason to use workers
    stacks: bool = False  # collates by torch's default rules, which copy the samples
    endless: bool | None = None  # whether they go on for ever. None: if all its inputs do
    states_length: bool = False  # its `len()` is what the user said of the whole rank

    # How it is read
    scans_index: bool = False  # reads by index where it can, and its position is then another
    replayed: bool = False  # resumes by replaying its input from the start of the pass
    resumes_in_place: bool = False  # a GROUP stage that reads none of its input again on a resume
    lists_files: bool = False  # gives the names that it finds in folders at the time of reading
    reads_ahead: bool = False

    # Where it may run
    read_once: bool = False  # must not be read by several workers
    replicable: bool = True  # several workers may each run a copy
    after_workers: bool = False  # with no sharding point, workers may run the stages before it
    suits_tail: bool = False  # meant for the training process, so it is no reason for lanes or a warning
    ends_body: bool = False  # the mark of a service with workers: later stages run once per rank
    evens_ranks: bool = False  # the mark of the service that ends all ranks together

    # Sharding points
    level: Level = Level.NONE
    lanes: int | None = None
    dispatches: bool = False  # the user asked for the input to be read once
    applied_shard: tuple[int, int] = (0, 1)  # the index and count given to `apply_sharding`
    regroups_shards: bool = False  # turns files into row groups before a point that the user placed


@functools.lru_cache(maxsize=256, typed=True)
def amended(traits: Traits, **changes: Any) -> Traits:
    """`dataclasses.replace`, remembered: a plan asks each stage for its traits some thirty times."""
    return replace(traits, **changes)


@dataclass(frozen=True, slots=True)
class StagePlan:
    """What the planner has decided for one stage of a loader's private graph."""

    node: int = -1  # its place in the graph; keys the statistics. Negative for stand-ins
    # Keys the seeds. Stages that leave the data alone do not shift it. It is negative inside a named input.
    number: int = 0
    seed_interval: int = 1  # how many items share one seeding of the global generators
    # How to read a pipe with its own `__iter__`.
    open_copy: Callable[[ReadContext, IterPipe, Position], Cursor] | None = None

    # A resumed epoch keeps these as they were when it began. None follows the stage as it is now.
    skips: bool | None = None  # whether positions and cuts allow for skipped samples
    fused: bool | None = None  # whether an item stage shares one loop and one position with the one before

    level: Level | None = None  # in place of the stage's own, where it shares its job with another point
    supplied: bool = False  # the training process reads this sharding point's input, and sends the items
    supplied_always: bool = False  # under every service, and not only on threads
    supplied_holes: Holes = Holes.NONE  # what those items may have
    measured_shard: tuple[int, int] = (0, 1)  # the lane whose length is being measured, and their number
    batch_part: tuple[int, int] = (0, 1)  # this rank among the ranks that split each batch, and their number
    stacked_next: bool = False  # only the default collate sees the outputs, and it copies them
    copied_next: bool = False  # nothing can change the outputs before they are collated or sent
    sent: bool = False  # each output leaves the process as soon as it is made, which copies it
    old_defaults: bool = False  # the epoch began under a release whose defaults were others
    is_last: bool = False  # no later stage could keep a buffer that is going to be reused
    partly_read: frozenset[Any] = frozenset()  # fields that a source may give as streams in place of bytes
    follows_regrouping: bool = False  # some stage before it `regroups_shards`
    ranks_evened: bool = False  # a reading service ends all ranks together


UNPLANNED = StagePlan()
