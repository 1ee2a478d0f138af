"""The two kinds of pass that run on workers."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections import deque
from time import perf_counter
from typing import Any

from dataloader2._driver import Start, length_or_none
from dataloader2._drop_in.keys import KeyStream, Task
from dataloader2._drop_in.passes import TorchPass
from dataloader2._drop_in.saved import Place, Saved
from dataloader2._drop_in.stream import Stream
from dataloader2._drop_in.torch_worker import LanePlace, Record, TorchJob
from dataloader2._drop_in.workers import TorchLanes, TorchWorkers
from datapipes._core.cursor import END
from reading_service._protocol.remote_error import RemoteError

# Quick batches must share a message. So the workers may be ahead by as many as the loop took in this time.
_AHEAD_SECONDS = 0.008


class WorkerPass(TorchPass):
    """Its job has each worker's place after the last batch that was delivered.

    So after a time-out or Ctrl-C has ended the workers, new ones are launched from there.
    """

    has_workers = True
    workers: TorchWorkers
    _lanes: TorchLanes

    def __init__(self, start: Start[Saved], stream: Stream, workers: TorchWorkers, job: TorchJob) -> None:
        super().__init__(start, job.seeding, stream)
        self.workers, self._job = workers, job
        self._running = False
        self._undelivered: tuple[int, LanePlace | None, int] | None = None  # the arguments of `_deliver`

    @abstractmethod
    def _arrival(self) -> tuple[int, Record] | None:
        """The next record and its lane, or None at the end."""

    @abstractmethod
    def _move_on(self, lane: int, number: int) -> None:
        """Ask for what takes a batch's place, and count the batch as behind."""

    def launch(self) -> None:
        self._lanes, self._running, self._undelivered = TorchLanes(self.workers, self._job), True, None

    def next(self) -> Any:
        try:
            if not self._running:
                self.launch()
            elif self._undelivered is not None:
                self._deliver(*self._undelivered)
            if (arrival := self._arrival()) is None:
                return END
            lane, (output, changes, number) = arrival
            self._undelivered = lane, changes, number
            if type(output) is RemoteError:
                raise output.error
            self._deliver(lane, changes, number)  # as under torch, a sampler's error takes this batch's place
            return output
        except BaseException as error:
            if self._undelivered is None or not isinstance(error, Exception):
                self._disconnect()
                self.workers.stop()
            raise

    def _deliver(self, lane: int, changes: LanePlace | None, number: int) -> None:
        self._move_on(lane, number)
        if changes is not None:
            self._advance(lane, changes)
        self._undelivered, self.step = None, self.step + 1

    def _advance(self, lane: int, changes: LanePlace) -> None:
        job = self._job
        job.positions[lane] = {**(job.positions[lane] or {}), **changes}
        if "keys" in changes and len(job.chosen) == self.workers.count:
            job.chosen[lane] = job.chosen[lane] or changes["keys"]

    def _workers_place(self) -> Place:
        lanes = list(self._job.positions.values()) if self.workers.have_places else None
        return {"lanes": lanes, "chosen": list(self._job.chosen)}

    def workers_at_rest(self, ends: bool) -> list[LanePlace | None] | None:
        asked = self.workers.have_places and self._running and not self.workers.closed
        return self.workers.at_rest(self._job, ends) if asked else None

    def _disconnect(self) -> None:
        running, self._running = self._running, False
        if running and not self.workers.closed:
            self._lanes.close()

    def close(self) -> None:
        super().close()
        self._disconnect()


class KeysOnWorkers(WorkerPass):
    """In order, batch n goes to worker n modulo their number. The sampler is read when torch would read it.

    One that cannot tell the difference is read further ahead while the loop is quick.
    """

    _stream: KeyStream
    _early: int  # so many batches can be read at any time

    def open(self, place: Place | None) -> None:
        self.workers.start()  # as under torch, before the sampler can change the dataset
        super().open(place)

    def launch(self) -> None:
        super().launch()
        for task in self._stream.waiting.values():
            self._send([task])
        self._early = 0  # until the loop shows its pace again
        self._read_ahead(leaving=0)
        if self.workers.in_order and not self.workers.have_places:
            self._early = self._stream.readable_early()

    def _read_ahead(self, leaving: int) -> None:
        stream, workers = self._stream, self.workers
        ahead = len(stream.waiting) - leaving
        left = self._early - stream.count
        count = min(left, self._room(ahead)) if left > 0 else workers.depth * workers.count - ahead
        tasks: list[Task] = []
        try:
            while len(tasks) < count and stream.read() is not END:
                tasks.append(stream.waiting[stream.count - 1])
        finally:
            if tasks:
                self._send(tasks)

    def _room(self, ahead: int) -> int:
        """How many more batches to ask for now, by the loop's pace and within the engine's budget."""
        times, count, budget = self.workers.taken_at, self.workers.count, self.workers.budget
        each = min(max(self.workers.depth, len(times) // count), budget.depth * budget.size)
        size = min(budget.size, each // 2)
        if size <= 1:
            return each * count - ahead
        return size * count if ahead + size * count <= each * count else 0

    def _send(self, tasks: list[Task]) -> None:
        count = self.workers.count
        for first, task in enumerate(tasks[:count]):
            self._lanes.ask(task[0] % count if self.workers.in_order else None, tasks[first::count])

    def _arrival(self) -> tuple[int, Record] | None:
        waiting = self._stream.waiting
        return self._lanes.next_record(next(iter(waiting)) % self.workers.count) if waiting else None

    def _move_on(self, lane: int, number: int) -> None:
        times = self.workers.taken_at
        times.append(now := perf_counter())
        while times[0] < now - _AHEAD_SECONDS:
            times.popleft()
        self._read_ahead(leaving=1)
        del self._stream.waiting[number]

    def _place(self) -> Place:
        return {**super()._place(), **self._workers_place()}


class SamplesOnWorkers(WorkerPass):
    """The workers take turns, and each is as far ahead as under torch's loader."""

    def open(self, place: Place | None) -> None:
        self.before, self._resumed = self._stream.source.at_rest(), place is not None
        self._turns = deque(range(self.workers.count) if place is None else place["turns"])
        self.step = 0 if place is None else place["step"]
        self._first_digests: dict[int, int | None] = {}

    def launch(self) -> None:
        super().launch()
        for lane in list(self._turns) * self.workers.depth:
            self._lanes.ask(lane)
        self._arrived: deque[tuple[int, Record]] = deque()
        unchecked = list(self._turns) if self._resumed else []
        while unchecked:  # each lane finds its place before any gives a batch
            self._arrived.append(arrival := self._lanes.next_record(unchecked[0]))
            unchecked = [lane for lane in unchecked if lane != arrival[0]]

    def _arrival(self) -> tuple[int, Record] | None:
        while self._turns:
            arrival = self._arrived.popleft() if self._arrived else self._lanes.next_record(self._turns[0])
            lane, (output, changes, _) = arrival
            if output is not END:
                if type(output) is not RemoteError:
                    self._check_shares(lane, changes or {})
                return arrival
            self._advance(lane, changes or {})
            self._turns.remove(lane)
        return None

    @functools.cached_property
    def _most(self) -> float:
        """The batches by the dataset's length, which may be slow to ask for. Each worker may end short."""
        source = self._stream.source
        length = length_or_none(source.items)
        return math.inf if length is None else source.batches_of(length) + self.workers.count

    def _check_shares(self, lane: int, changes: LanePlace) -> None:
        digests = self._first_digests
        digests.setdefault(lane, changes.get("digest", lane))
        if len(digests) > 1 and len(set(digests.values())) == 1 and self.step >= self._most:
            raise ValueError(
                "The IterableDataset gives more than its length, and each worker began with the same "
                "samples. Have each take its own share by get_worker_info(), or use one worker."
            )

    def _move_on(self, lane: int, number: int) -> None:
        self._lanes.ask(lane)
        self._turns.remove(lane)
        self._turns.append(lane)

    def _place(self) -> Place:
        return {**self._workers_place(), "turns": list(self._turns), "step": self.step}
