"""One pass over an input that several branches read, each at its own pace and maybe on its own thread.

Invariants:
- Only the holder of a hub's lock reads the input or changes which branches are fed.
- A queue gets its branch's items in order and without gaps. A branch that is no longer fed empties its
  queue and then goes on from its own position with a hub of its own.
- A failure is kept, so that every branch meets it and none takes it for the end of the data.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from datapipes._core.base import label, length_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, Cursor
from datapipes._core.pipe import IterDataPipe
from datapipes._core.position import Position, seen_in, with_check
from datapipes._core.stage import Stage
from datapipes._core.trail import not_repeated
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import Origin, blame, warn
from datapipes._random.rng_streams import NO_STREAM
from datapipes._state.digest import folded
from datapipes._torch_shim import IterPipe

Routed = Sequence[tuple[int, Any]]
# An output, how many inputs were read up to it, and the input's position and origin and `Hub.routes` there.
Entry = tuple[Any, int, Position, Origin, int | None]


class Junction(Stage[Any]):
    """The common input of some branches. It is read only through them."""

    _traits = Traits(Kind.GROUP)
    _aligned: ClassVar[bool] = False  # item n of one branch belongs with item n of the others

    def __init__(self, datapipe: Any, branches: Iterable[int], buffer_size: int) -> None:
        super().__init__(datapipe)
        self.buffer_size = at_least(-1, "buffer_size", buffer_size)
        self._present = tuple(branches)
        self._plain_hubs = Hubs()

    @property
    def main_datapipe(self) -> IterDataPipe[Any]:
        """The input, under its name in torchdata."""
        return self.datapipe

    def _route(self, item: Any, number: int, wanted: Collection[int]) -> Routed:
        """The outputs of input `number`, each with its branch. Those not `wanted` may be left out."""
        raise NotImplementedError

    def _length(self, branch: int) -> int:
        return length_of(self.datapipe)

    def _prepare(self, consumers: list[IterPipe]) -> None:
        self._present = tuple(sorted({vars(each)["number"] for each in consumers if "number" in vars(each)}))
        self._plain_hubs = Hubs()


class BranchReader:
    """One branch's place in a pass. Its position is the inputs behind it, and the input's position there."""

    hub: Hub

    def __init__(self, ctx: ReadContext, branch: int, at: Position) -> None:
        self.ctx, self.branch = ctx, branch
        self.count: int = at[0] if at else 0
        self.mark: Position = at[1] if at else None
        self.origin: Origin = None
        self.routes: int | None = seen_in(at) if self.count else 0
        self.queue: deque[Entry] = deque()
        self.started = self.left = False
        self.missed: set[int] = set()  # branches that had come and gone when this one joined

    def cursor(self) -> Cursor:
        self.ctx.links.closers.add(self.leave)
        return Cursor(
            self._items(),
            lambda: with_check((self.count, self.mark), None, self.routes or None),
            lambda: self.origin,
        )

    def _items(self) -> Iterator[Any]:
        self.started = True
        try:
            while self.queue or self.hub.fill(self):
                item, self.count, self.mark, self.origin, self.routes = self.queue.popleft()
                yield item
            if self.hub.count > self.count:
                self.count, self.mark, self.routes = self.hub.count, self.hub.mark, self.hub.routes
        finally:
            self.leave()

    def leave(self) -> None:
        self.left = True  # without the lock, which a thread stuck in users' code may hold
        self.ctx.links.closers.discard(self.leave)


class Hub:
    """Reads the input of `stage` once, and queues each output for its branch."""

    def __init__(self, stage: Junction, ctx: ReadContext, branches: Iterable[int]) -> None:
        self.stage, self.ctx = stage, ctx
        self.readers: dict[int, BranchReader] = {}
        self.count = 0
        self.mark: Position = None
        # A digest of the branches that users' code has chosen. A resume chooses some again, and may differ.
        self.routes: int | None = None
        self._queues: dict[int, deque[Entry]] = {branch: deque() for branch in branches}
        self._lock = threading.RLock()
        self._source: Cursor | None = None
        self._rng = NO_STREAM
        self._first: int | None = None  # the number of the first input read
        self._resumed = ctx.reader.resumed
        self._failure: BaseException | None = None

    @property
    def idle(self) -> bool:
        return all(reader.left for reader in list(self.readers.values()))

    def join(self, reader: BranchReader) -> None:
        with self._lock:
            self._resumed |= reader.count > 0
            queue = self._queues.get(reader.branch)
            if reader.branch in self.readers or reader.count < (self._first or 0):
                if reader.branch not in self.readers:
                    self._queues.pop(reader.branch, None)
                return self._part_with(reader)
            if queue is None:
                if not self._resumed:
                    if self.idle:
                        raise self._overflow(reader.branch)
                    warn(f"{self._overflow(reader.branch)} It now reads the input a second time.")
                return self._part_with(reader)
            while queue and queue[0][1] <= reader.count:
                queue.popleft()
            reader.missed = {branch for branch, other in self.readers.items() if other.left}
            reader.hub, reader.queue, self.readers[reader.branch] = self, queue, reader
            if reader.ctx.seeds.owner is None and self.ctx.seeds.owner is not None:
                # A background thread may now read the input, and must not swap the global generators.
                self.ctx, self._source = self.ctx.threaded(), None

    def _part_with(self, reader: BranchReader) -> None:
        Hub(self.stage, reader.ctx, [reader.branch]).join(reader)

    def fill(self, reader: BranchReader) -> bool:
        """Read on until the reader has an item. False at the end."""
        with self._lock:
            if not reader.queue and reader.branch not in self._queues:
                self._part_with(reader)
                return reader.hub.fill(reader)
            while not reader.queue:
                if self._failure is not None:
                    raise self._failure
                try:
                    if not self._advance(reader):
                        return False
                except BaseException as error:
                    self._failure = error
                    raise
            return True

    def _advance(self, asking: BranchReader) -> bool:
        stage = self.stage
        if self._first is None:
            hindmost = min(self.readers.values(), key=lambda reader: reader.count)
            self._first, self.count, self.mark = hindmost.count, hindmost.count, hindmost.mark
            self.routes = hindmost.routes if stage._traits.user_code else None
        if self._source is None:
            self._source = self.ctx.open(stage.datapipe, self.mark)
            self._rng = self.ctx.rng_stream(stage, continues=False) if stage._traits.user_code else NO_STREAM
        if (item := next(self._source.items, END)) is END:
            return False
        origin = self._source.origin()
        self._rng.seed(self.count)
        try:
            outputs = stage._route(item, self.count, self._queues)
        except Exception as error:
            raise blame(error, label(stage), origin, item)  # noqa: B904
        self.count, self.mark = self.count + 1, self._source.position()
        if self.routes is not None:
            self.routes = folded(self.routes, sum(branch + 1 for branch, _ in outputs))
            if any(
                r.count == self.count and r.routes not in (None, self.routes) for r in self.readers.values()
            ):
                raise not_repeated(stage)
        if not outputs:
            self.ctx.meter(stage).drop(1)
        room = math.inf if stage.buffer_size < 0 else stage.buffer_size
        for branch, output in outputs:
            queue, reader = self._queues.get(branch), self.readers.get(branch)
            if queue is None or (reader and (reader.left or self.count <= reader.count)):
                continue
            if len(queue) < room or reader is asking:
                queue.append((output, self.count, self.mark, origin, self.routes))
            elif self.ctx.plain or (reader and not self._resumed):
                raise self._overflow(branch)
            else:
                # It may never come, as in another lap of a cycle; or later stages are refilling their buffers
                # after a resume, one branch after the other.
                del self._queues[branch]
        return True

    def _overflow(self, branch: int) -> BufferError:
        return BufferError(
            f"Branch {branch} of {label(self.stage)} lags more than buffer_size={self.stage.buffer_size} "
            "items behind. Read the branches in step, or raise buffer_size (-1 for no limit)."
        )


class Hubs:
    """The open passes over one branching stage. Pickling leaves them behind."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Any, Hub] = {}

    def __reduce__(self) -> Any:
        return Hubs, ()

    def join_planned(self, stage: Junction, reader: BranchReader) -> None:
        """Under a loader: branches share a pass if they are read with the same seeds."""
        ctx = reader.ctx
        with self._lock:
            key = (ctx.seeds.seed, ctx.seeds.salt, ctx.seeds.lap_key)
            if key not in self._open:
                self._open = {other: hub for other, hub in self._open.items() if not hub.idle}
                self._open[key] = Hub(stage, ctx, stage._present)
            hub = self._open[key]
        hub.join(reader)

    def join_plain(self, stage: Junction, reader: BranchReader) -> None:
        """In plain loops: a branch joins the latest pass, unless it has been in that one already."""
        with self._lock:
            key = os.getpid()  # a forked worker must not go on with its parent's pass
            hub = self._open.get(key)
            if hub is None or reader.branch in hub.readers:
                others = (
                    [r for r in hub.readers.values() if not r.left and r.branch != reader.branch]
                    if hub
                    else []
                )
                # The pass may outlive the loop that began it, so it closes its input by itself.
                hub = self._open[key] = Hub(
                    stage, replace(reader.ctx, links=replace(reader.ctx.links, closers=set())), stage._present
                )
                weakref.finalize(hub, hub.ctx.close)
                for other in others:
                    if other.started and stage._aligned and reader.branch in other.missed:
                        raise RuntimeError(
                            f"Branch {reader.branch} of {label(stage)} starts a new pass while branch "
                            f"{other.branch} reads what an earlier loop left, so their items may not match. "
                            f"Start branch {reader.branch} first, or join them with the zip() method."
                        )
                for other in others:
                    if not other.started:
                        del other.hub.readers[other.branch], other.hub._queues[other.branch]
                        hub.join(other)
            hub.join(reader)
