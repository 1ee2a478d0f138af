"""The messages between the training process and its workers.

A worker answers orders one after another, each with replies of which the last is `final`. It keeps
nothing that an order and its job do not determine, so a new worker can take over a dead one's orders.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from datapipes._core.cursor import Position
from datapipes._core.graph import walk
from datapipes._core.tally import Counts
from reading_service._plan.plan import Body
from reading_service._transport.errors import Carried

_NOTES = ("_facts", "_sharding_level")


@dataclass
class Setup:
    """What every worker is started with."""

    body: Body
    remote: bool  # workers have their own memory and their own global generators
    whole: Any = None  # the pipeline that `init_fn` and `reset_fn` are given
    init_fn: Callable[..., Any] | None = None
    reset_fn: Callable[..., Any] | None = None

    def __getstate__(self) -> Any:
        # A pipe's own `__getstate__`, as torch's have, would leave out what the plan has noted on it.
        pipes = [pipe for root in (self.body.root, self.whole) if root is not None for pipe in walk(root)]
        notes = [(pipe, {name: vars(pipe)[name] for name in _NOTES if name in vars(pipe)}) for pipe in pipes]
        return vars(self), notes

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[0])
        for pipe, notes in state[1]:
            vars(pipe).update(notes)


@dataclass
class Job:
    """One pass over the body, for one rank."""

    seed: int  # of the epoch
    epoch: int
    rank: int
    ranks: int
    lanes: int
    salt: tuple[int, ...] = ()  # tells apart ranks that are not sharded
    laps: tuple[int, ...] = ()
    layouts: list[list[int]] = field(default_factory=list)
    contents: list[list[Any]] = field(default_factory=list)
    crowded: bool = False
    order_scale: int = 1  # orders are planned so many times larger than usual
    rebuilt: bool = False  # each worker runs the pipeline that its hooks returned
    # Where a worker that meets this job now must start: a mark in the head, or each lane's position.
    mark: Position = None
    positions: dict[int, Position] = field(default_factory=dict)


class Order(NamedTuple):
    """`size` tasks from item `start`, or `size` outputs of `lane`. Size 0 asks what the hooks changed."""

    job_id: int
    lane: int | None
    start: int
    size: int
    feed: list[Any] | None = None  # for each task, what the training process read for it
    job: Job | None = None  # the first time that this worker meets it
    singly: bool = False  # a worker died in it, so each record leaves at once, to find the place


class Cancel(NamedTuple):
    """The job is over. Its orders are answered with nothing."""

    job_id: int


class Ask(NamedTuple):
    """A lane wants more items from a head that is read in the training process."""

    job_id: int
    slot: int
    laps: tuple[int, ...]
    first: int
    step: int
    mark: Position  # just after the last item that it got


class Dealt(NamedTuple):
    """The answer to an `Ask`: (item, mark, origin) triples. None at all means the end."""

    key: tuple[Any, ...]
    items: list[Any]
    error: Carried | None = None


@dataclass(slots=True)
class Reply:
    records: Iterable[Any] = ()
    size: int = 0  # how many records
    final: bool = True
    ended: bool = False  # there is no more data after these records
    error: Carried | None = None  # what happened after these records
    position: Position = None  # a lane's, after these records
    seconds: float = 0.0
    nbytes: int = 0
    counts: Counts = field(default_factory=dict)
    witnessed: list[tuple[str, int]] = field(default_factory=list)
    paused: bool = False  # the order is far larger than planned, and the worker waits for `go_on`


def go_on(job_id: int) -> Dealt:
    """Lets a paused worker make the next part of its order."""
    return Dealt((job_id,), [])


class Ready(NamedTuple):
    """The worker has loaded the pipeline, or says why it could not."""

    error: Carried | None = None


class Died(NamedTuple):
    """From a crew, not a worker."""

    how: str  # such as "was killed by SIGKILL"
    by_itself: bool  # it exited, as a worker with a broken start-up does
