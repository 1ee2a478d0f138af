"""The loop that every worker runs, whether it is a thread, a process or an actor."""

from __future__ import annotations

import dataclasses
import threading
from collections import deque
from collections.abc import Iterator
from itertools import islice
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from datapipes._core.digest import digest
from datapipes._core.draws import Turn
from datapipes._core.graph import walk
from datapipes._core.head import level_of
from datapipes._core.run import Run
from reading_service._engine.dispatch import ask_key, supplied
from reading_service._engine.hooks import Hooks, WorkerInfo
from reading_service._engine.protocol import Ask, Cancel, Dealt, Job, Order, Reply, Setup, go_on
from reading_service._engine.reading import Loaded, Tasks, read_lane
from reading_service._plan.sources import contents, disagreement, forward_epoch
from reading_service._transport.errors import Carried
from reading_service._transport.pickling import thaw

# An order is sized from the records before it. If these turn out slow or large, they leave in parts,
# and from so many bytes on, the worker makes each part only when the one before is taken.
_PART_SECONDS, _PART_BYTES = 0.05, 1 << 23
FIRST_OUTPUT = "first output"


class Channel:
    """A worker's side of its link to the training process. A subclass says how records and replies leave."""

    nbytes = 0  # of the records packed since the last reply
    part_seconds = _PART_SECONDS

    def __init__(self) -> None:
        self.orders: SimpleQueue[Order | Cancel | None] = SimpleQueue()
        self.cancelled: set[int] = set()
        self.closed = False
        self._dealt: dict[tuple[Any, ...], deque[Dealt]] = {}  # two readers of a head may ask alike
        self._arrival = threading.Condition()

    def deliver(self, message: Order | Cancel | Dealt | None) -> None:
        """Take a message from the training process, on any thread. None ends the worker."""
        if isinstance(message, Order):
            self.orders.put(message)
            return
        with self._arrival:
            if isinstance(message, Dealt):
                self._dealt.setdefault(message.key, deque()).append(message)
            elif message is None:
                self.closed = True
            else:
                self.cancelled.add(message.job_id)
                self._dealt = {key: dealt for key, dealt in self._dealt.items() if key[0] != message.job_id}
            self._arrival.notify_all()
        if not isinstance(message, Dealt):
            self.orders.put(message)

    def over(self, job_id: int) -> bool:
        return self.closed or job_id in self.cancelled

    def collect(self, ask: Ask) -> Dealt:
        return self.wait_for(ask_key(ask))

    def wait_for(self, key: tuple[Any, ...]) -> Dealt:
        with self._arrival:
            self._arrival.wait_for(lambda: key in self._dealt or self.over(key[0]))
            if key not in self._dealt:
                raise RuntimeError("This pass was closed.")
            return (self._dealt[key] if len(self._dealt[key]) > 1 else self._dealt.pop(key)).popleft()

    def allocate(self, nbytes: int) -> Any:
        """A uint8 array for the last stage to write its output into."""
        raise NotImplementedError

    def pack(self, record: Any) -> Any:
        """A record as it travels. Adds its size to `nbytes`."""
        raise NotImplementedError

    def send(self, message: Reply | Ask) -> None:
        """Send to the training process. An `Ask` may come from a second thread."""
        raise NotImplementedError


class _Reading:
    """A worker's part in one job."""

    def __init__(
        self, setup: Setup, job_id: int, job: Job, base: Run, channel: Channel, hooks: Hooks | None
    ) -> None:
        witnessed: list[tuple[str, int]] = []
        self.witnessed = witnessed
        self._thaw = thaw if setup.remote else lambda item: item
        self.run = base.but(
            witness=lambda key, value: witnessed.append((key, value)),
            supply=supplied(job_id, channel.send, channel.collect, self._thaw),
            closers=set(),
            tally=type(base.tally)(),
            skips=type(base.skips)(),
        )
        self._setup, self._job, self._hooks = setup, job, hooks
        self._tasks: Tasks | None = None
        self._lanes: dict[int, Iterator[Any]] = {}
        self._prepared = False
        self.pause_bytes = _PART_BYTES * min(job.order_scale, 2)  # `Pace` plans at most _PART_BYTES

    def records(self, order: Order) -> Iterator[Any]:
        if not self._prepared:
            self._prepare()
        if order.size == 0:
            return iter([self._hooks is not None and self._hooks.changed])
        if order.lane is None:
            self._tasks = self._tasks or Tasks(self._setup.body, self._job, self.run)
            return self._tasks.run(
                order.start, order.size, None if order.feed is None else map(self._loaded, order.feed)
            )
        if order.lane not in self._lanes:
            self._lanes[order.lane] = self._lane(order.lane)
        return islice(self._lanes[order.lane], order.size)

    def close(self) -> None:
        """End its threads, and let go of the lanes and so of their open files."""
        try:
            self.run.close()
        finally:
            self._lanes.clear()

    def _prepare(self) -> None:
        job, root = self._job, self._setup.body.root
        if self._hooks is not None:
            self._hooks.prepare(job)
            root = self._hooks.pipe if job.rebuilt else root
        if self._setup.remote:
            forward_epoch(root, job.epoch)
            if not job.rebuilt and job.contents and (found := contents(root)) != job.contents:
                raise disagreement("The training process and a worker", job.contents, found)
        self._prepared = True

    def _loaded(self, task: Any) -> Loaded:
        mark, items, error = task

        def thawed() -> Iterator[Any]:
            for item, origin in items:
                yield self._thaw(item), origin
            if error is not None:
                raise error.error

        return mark, thawed()

    def _lane(self, lane: int) -> Iterator[Any]:
        job, hooks = self._job, self._hooks
        if hooks is None or not job.rebuilt:
            yield from read_lane(self._setup.body.root, job, lane, self.run)
            return
        if not vars(hooks.pipe).get("_is_last"):  # a hook's stage after `collate` may keep or change a batch
            self.run.allocate = None
        unsure = job.positions[lane] is None and not (hooks.sharded or any(map(level_of, walk(hooks.pipe))))
        if hooks.sharded:  # only the ranks are left to divide among
            positions = {job.rank: job.positions[lane]}
            job = dataclasses.replace(job, lanes=job.ranks, positions=positions, salt=(lane, *job.salt))
            lane = job.rank
        for record in read_lane(hooks.pipe, job, lane, self.run):
            if unsure:
                self.witnessed.append((FIRST_OUTPUT, digest(record[0], numbers=True)))
                unsure = False
            yield record


def serve(setup: Setup, index: int, count: int, channel: Channel) -> None:
    """Answer orders until the channel is closed."""
    base = Run(turn=Turn() if setup.remote else None, allocate=channel.allocate)
    hooks = Hooks(setup, WorkerInfo(count, index)) if setup.whole is not None else None
    readings: dict[int, _Reading] = {}
    try:
        while (message := channel.orders.get()) is not None and not channel.closed:
            if isinstance(message, Cancel):
                if message.job_id in readings:
                    readings.pop(message.job_id).close()
                channel.cancelled.discard(message.job_id)  # only now, as its threads look there
                continue
            if message.job is not None:
                readings[message.job_id] = _Reading(setup, message.job_id, message.job, base, channel, hooks)
            _answer(readings[message.job_id], message, channel)
    finally:
        for reading in readings.values():
            reading.close()


def _answer(reading: _Reading, order: Order, channel: Channel) -> None:
    records: list[Any] = []
    start, made, sent, position, error = perf_counter(), 0, 0, None, None

    def reply(final: bool, paused: bool = False) -> None:
        if channel.closed:  # an order that was cut short must not pass for the end of the data
            return
        witnessed = [reading.witnessed.pop(0) for _ in range(len(reading.witnessed))]
        ended = final and error is None and made < order.size
        seconds, counts = perf_counter() - start, reading.run.tally.drain()
        channel.send(
            Reply(
                records,
                len(records),
                final,
                ended,
                error,
                position,
                seconds,
                channel.nbytes,
                counts,
                witnessed,
                paused,
            )
        )
        channel.nbytes = 0

    try:
        for record in () if channel.over(order.job_id) else reading.records(order):
            records.append(channel.pack(record))
            made += 1
            if order.lane is not None:
                position = record[1]
            del record
            if made < order.size:
                if channel.over(order.job_id):
                    break
                large = sent + channel.nbytes > reading.pause_bytes
                if large or order.singly or perf_counter() - start > channel.part_seconds:
                    sent += channel.nbytes
                    reply(final=False, paused=large)
                    records = []
                    if large:
                        channel.wait_for(go_on(order.job_id).key)
                    start = perf_counter()
    except BaseException as failure:
        error = Carried(failure)
    reply(final=True)
