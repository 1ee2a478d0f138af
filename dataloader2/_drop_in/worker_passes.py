"""The two kinds of pass that run on workers."""

from __future__ import annotations

import math
from collections import deque
from time import perf_counter
from typing import Any

from dataloader2._driver import Start
from dataloader2._drop_in.keys import KeyReader, Task
from dataloader2._drop_in.passes import KeysPass, TorchPass
from dataloader2._drop_in.saved import Place, Saved
from dataloader2._drop_in.torch_worker import LanePlace, Record, TorchJob
from dataloader2._drop_in.workers import TorchLanes, TorchWorkers
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END
from reading_service._protocol.remote_error import RemoteError

# Quick batches must share a message. So the workers may be ahead by as many as the loop took in this time.
_AHEAD_SECONDS = 0.008


class WorkerLink:
    """A pass's link to its workers. The job has each one's place after its last batch that was delivered.

    `have_places` says that the workers' copies of the dataset have states that matter.
    """

    def __init__(self, workers: TorchWorkers, job: TorchJob, ctx: ReadContext, have_places: bool) -> None:
        self.workers, self.job, self.have_places, self._ctx = workers, job, have_places, ctx
        self.lanes: TorchLanes | None = None

    def connect(self) -> TorchLanes:
        """Start at those places, at first or after a time-out or Ctrl-C has ended the workers."""
        self.workers.start()
        self.lanes = TorchLanes(self.workers, self.job, self._ctx)
        return self.lanes

    def next_record(self, lane: int) -> tuple[int, Record]:
        assert self.lanes is not None
        try:
            return self.lanes.next_record(lane)
        except BaseException as error:
            self.disconnect()
            if type(error) is TimeoutError and (timeout := self.workers.pool.settings.timeout):
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds. {error}") from None
            raise

    def disconnect(self) -> None:
        self.close()
        self.workers.stop()

    def advance(self, lane: int, changes: LanePlace | None) -> None:
        if changes is not None:
            job = self.job
            job.positions[lane] = {**(job.positions[lane] or {}), **changes}
            if "keys" in changes and len(job.chosen) == self.workers.count:
                job.chosen[lane] = job.chosen[lane] or changes["keys"]

    def at_rest(self, ends: bool) -> list[LanePlace | None] | None:
        asked = self.have_places and self.lanes is not None and not self.workers.closed
        return self.workers.at_rest(self.job, self._ctx, ends) if asked else None

    def place(self) -> Place:
        lanes = list(self.job.positions.values()) if self.have_places else None
        return {"lanes": lanes, "chosen": list(self.job.chosen)}

    def close(self) -> None:
        lanes, self.lanes = self.lanes, None
        if lanes is not None and not self.workers.closed:
            lanes.close()


class KeysOnWorkers(KeysPass):
    """In order, batch n goes to worker n modulo their number. The sampler is read when torch would read it.

    One that cannot tell the difference is read further ahead while the loop is quick.
    """

    has_workers = True

    def __init__(self, start: Start[Saved], keys: KeyReader, link: WorkerLink) -> None:
        super().__init__(start, link.job.seeding, keys)
        self._link, self._workers = link, link.workers
        self._early = 0
        self._taken_at: deque[float] = deque()
        self._lane_of: dict[int, int] = {}
        self._changes: LanePlace | None = None  # of the failed batch

    def launch(self) -> None:
        self._link.connect()
        self._lane_of.clear()
        for task in self._keys.waiting.values():
            self._send([task])
        self._read_ahead(leaving=0)
        adapts = self._workers.in_order and not self._link.have_places
        self._early = self._keys.readable_early() if adapts else 0

    def _read_ahead(self, leaving: int) -> None:
        keys, workers = self._keys, self._workers
        ahead = len(keys.waiting) - leaving
        left = self._early - keys.stream.count
        count = min(left, self._room(ahead)) if left > 0 else workers.depth * workers.count - ahead
        tasks: list[Task] = []
        try:
            while len(tasks) < count and (task := keys.take()) is not None:
                tasks.append(task)
        finally:
            if tasks:
                self._send(tasks)

    def _room(self, ahead: int) -> int:
        """How many more batches to ask for now, by the loop's pace and within the engine's budget."""
        times, count, budget = self._taken_at, self._workers.count, self._workers.budget
        times.append(now := perf_counter())
        while times[0] < now - _AHEAD_SECONDS:
            times.popleft()
        each = min(max(self._workers.depth, len(times) // count), budget.depth * budget.size)
        size = min(budget.size, each // 2)
        if size <= 1:
            return each * count - ahead
        return size * count if ahead + size * count <= each * count else 0

    def _send(self, tasks: list[Task]) -> None:
        lanes, count = self._link.lanes, self._workers.count
        assert lanes is not None
        if self._workers.in_order:
            for first, task in enumerate(tasks[:count]):
                lanes.ask(task[0] % count, tasks[first::count])
            return
        for task in tasks:
            lane = self._lane_of[task[0]] = min(range(count), key=list(self._lane_of.values()).count)
            lanes.ask(lane, [task])

    def next(self) -> Any:
        link, waiting = self._link, self._keys.waiting
        if link.lanes is None:
            self._failed = None
            self.launch()
        if self._failed is not None:
            self._deliver(self._failed, self._changes)
        if not waiting:
            return END
        output, changes, number = link.next_record(self._lane(next(iter(waiting))))[1]
        if type(output) is RemoteError:
            self._failed, self._changes = number, changes
            raise output.error
        self._deliver(number, changes)
        return output

    def _lane(self, number: int) -> int:
        return self._lane_of.get(number, number % self._workers.count)

    def _deliver(self, number: int, changes: LanePlace | None) -> None:
        lane = self._lane(number)
        self._lane_of.pop(number, None)
        try:
            self._read_ahead(leaving=1)
        except Exception:  # the sampler's. As under torch's loader, it takes this batch's place
            self._failed, self._changes, self._lane_of[number] = number, changes, lane
            raise
        except BaseException:  # such as Ctrl-C, between reading keys and sending them
            self._link.disconnect()
            raise
        if changes is not None:
            self._link.advance(lane, changes)
        self._done(number)

    def _place(self) -> Place:
        return {**super()._place(), **self._link.place()}

    def workers_at_rest(self, ends: bool) -> list[LanePlace | None] | None:
        return self._link.at_rest(ends)

    def _release(self) -> None:
        super()._release()
        self._link.close()


class SamplesOnWorkers(TorchPass):
    """The workers take turns, and each is as far ahead as under torch's loader.

    `promised` is the number of batches by the dataset's length.
    """

    has_workers = True

    def __init__(self, start: Start[Saved], link: WorkerLink, promised: int | None) -> None:
        super().__init__(start, link.job.seeding)
        self._link = link
        self._turns = deque(range(link.workers.count))
        self._failed: tuple[int, LanePlace | None] | None = None
        self._arrived: deque[tuple[int, Record]] = deque()
        self._resumed = False
        self._most = math.inf if promised is None else promised + link.workers.count  # each may end short
        self._first_digests: dict[int, int | None] = {}

    def open(self, place: Place | None) -> None:
        if place is not None:
            self._turns, self.step = deque(place["turns"]), place["step"]
        self._resumed = place is not None

    def launch(self) -> None:
        lanes = self._link.connect()
        self._arrived.clear()
        for lane in list(self._turns) * self._link.workers.depth:
            lanes.ask(lane)
        unchecked = list(self._turns) if self._resumed else []
        while unchecked:  # each lane finds its place before any gives a batch
            self._arrived.append(arrival := self._link.next_record(unchecked[0]))
            unchecked = [lane for lane in unchecked if lane != arrival[0]]

    def next(self) -> Any:
        if self._failed is not None:
            self._deliver(*self._failed)
        if self._link.lanes is None:
            self.launch()
        while self._turns:
            lane, (output, changes, _) = (
                self._arrived.popleft() if self._arrived else self._link.next_record(self._turns[0])
            )
            if output is END:
                self._link.advance(lane, changes)
                self._turns.remove(lane)
            elif type(output) is RemoteError:
                self._failed = lane, changes
                raise output.error
            else:
                self._check_shares(lane, changes or {})
                self._deliver(lane, changes)
                return output
        return END

    def _check_shares(self, lane: int, changes: LanePlace) -> None:
        digests = self._first_digests
        digests.setdefault(lane, changes.get("digest"))
        if self.step >= self._most and len(digests) > 1 and len(set(digests.values())) == 1:
            raise ValueError(
                "The IterableDataset gives more than its length, and each worker began with the same "
                "samples. Have each take its own share by get_worker_info(), or use one worker."
            )

    def _deliver(self, lane: int, changes: LanePlace | None) -> None:
        assert self._link.lanes is not None
        self._link.advance(lane, changes)
        self._turns.remove(lane)
        self._turns.append(lane)
        self._failed, self.step = None, self.step + 1
        self._link.lanes.ask(lane)

    def _place(self) -> Place:
        return {**self._link.place(), "turns": list(self._turns), "step": self.step}

    def workers_at_rest(self, ends: bool) -> list[LanePlace | None] | None:
        return self._link.at_rest(ends)

    def _release(self) -> None:
        self._link.close()
