"""The messages between the training process and its workers.

A worker answers requests one after another, each with replies of which the last is `final`. It keeps
nothing that a request and its job do not determine, so a new worker can take over a dead one's requests.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from datapipes._core.base import plan_of
from datapipes._core.graph import walk
from datapipes._core.held import Holdings
from datapipes._core.meters import Counts
from datapipes._core.position import Position
from datapipes._plan.plan import Body
from datapipes._plan.stage_plans import restore_plans
from datapipes._threads.profiling import Line
from datapipes._torch_shim import IterPipe
from reading_service._protocol.remote_error import RemoteError


@dataclass
class Setup:
    """What every worker is started with."""

    body: Body
    remote: bool  # workers have their own memory and their own global generators
    # Makes the `BodyReader` of worker i of n, where that is not the usual one.
    make_reader: Callable[[Setup, int, int], Any] | None = None
    whole: IterPipe | None = None  # a second pipeline, for that reader
    holdings: Holdings = field(default_factory=Holdings)  # a forked worker's walks are then short too
    timeout: float | None = None  # the service's, which bounds how long a worker waits out an outage

    @property
    def roots(self) -> list[IterPipe]:
        return [self.body.root] if self.whole is None else [self.body.root, self.whole]

    def __getstate__(self) -> Any:
        # A pipe's own `__getstate__`, as torch's have, would leave out its plan.
        return vars(self), [(pipe, plan_of(pipe)) for root in self.roots for pipe in walk(root)]

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[0])
        restore_plans(state[1])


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
    held_keys: dict[str, int] = field(default_factory=dict)  # of the generators that users' objects hold
    lanes_share_process: bool = False
    request_scale: int = 1  # requests are planned so many times larger than usual
    per_worker: bool = False  # each worker is one lane, with a pipeline of its own
    # Where a worker that meets this job now must start: a mark in the head, or each lane's position.
    mark: Position = None
    positions: dict[int, Position] = field(default_factory=dict)


class WorkRequest(NamedTuple):
    """`size` tasks from item `start`, or `size` outputs of `lane`. Size 0 asks for `BodyReader.probe`."""

    job_id: int
    lane: int | None
    start: int
    size: int
    items: list[Any] | None = None  # for each task, what the training process read for it
    job: Job | None = None  # the first time that this worker meets it
    singly: bool = False  # a worker died in it, so each record leaves at once, to find the place
    profiled: bool = False  # the worker samples its stack meanwhile


class Cancel(NamedTuple):
    """The job is over. Its requests are answered with nothing."""

    job_id: int


class HeadRequest(NamedTuple):
    """A lane wants more items from a head that is read in the training process."""

    job_id: int
    node: int  # of the sharding point
    seed: int | None
    laps: tuple[int, ...]
    first: int
    step: int
    mark: Position  # just after the last item that it got

    @property
    def key(self) -> tuple[Any, ...]:
        """Pairs it with its answer."""
        return self.job_id, self.node, self.laps, self.first, self.mark[0] if self.mark else 0


class HeadItems(NamedTuple):
    """The answer to a `HeadRequest`: (item, mark, origin) triples. None at all means the end."""

    key: tuple[Any, ...]
    items: list[Any]
    error: RemoteError | None = None


@dataclass(slots=True)
class Reply:
    records: Iterable[Any] = ()
    size: int = 0  # how many records, of which a `Run` counts once for each of its tasks
    final: bool = True
    ended: bool = False  # there is no more data after these records
    error: RemoteError | None = None  # what happened after these records
    position: Position = None  # a lane's, after these records
    seconds: float = 0.0
    nbytes: int = 0
    counts: Counts = field(default_factory=dict)
    reports: list[tuple[str, int]] = field(default_factory=list)
    paused: bool = False  # the request is far larger than planned, and the worker waits for `go_on`
    lines: dict[Line, float] | None = None  # the seconds on each, if the request was `profiled`


def go_on(job_id: int) -> HeadItems:
    """Lets a paused worker make the next part of its request."""
    return HeadItems((job_id,), [])


class Ready(NamedTuple):
    """The worker has loaded the pipeline, or says why it could not."""

    error: RemoteError | None = None


class Died(NamedTuple):
    """From a backend, not a worker."""

    how: str  # such as "was killed by SIGKILL"
    by_itself: bool  # it exited, as a worker with a broken start-up does
