"""The two kinds of `Pass` that run on workers."""

from __future__ import annotations

from collections import deque
from typing import Any

from dataloader2._drop_in.keys import Keys, Task
from dataloader2._drop_in.passes import KeysPass, Pass
from dataloader2._drop_in.stream import Place
from dataloader2._drop_in.torch_worker import Record
from dataloader2._drop_in.workers import TorchWorkers, TurnScheduler
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END
from reading_service._protocol.messages import Job
from reading_service._protocol.remote_error import RemoteError


class WorkerLink:
    """A pass's link to its workers. `places` has each one's place after its last batch that was delivered.

    Args:
        depth: torch's `prefetch_factor`.
        have_places: the workers' copies of the dataset have states that matter.
    """

    def __init__(
        self,
        torch_workers: TorchWorkers,
        job: Job,
        ctx: ReadContext,
        depth: int,
        in_order: bool,
        have_places: bool,
    ) -> None:
        self.torch_workers, self.depth, self.in_order, self.have_places = (
            torch_workers,
            depth,
            in_order,
            have_places,
        )
        self._job, self._ctx = job, ctx
        self.places = job.positions
        self.scheduler: TurnScheduler | None = None

    def connect(self) -> TurnScheduler:
        """Start at `places`, at first or after a time-out or Ctrl-C has ended the workers."""
        self.torch_workers.start()
        self.scheduler = TurnScheduler(self.torch_workers, self._job, self._ctx, self.in_order)
        return self.scheduler

    def next_record(self, lane: int) -> tuple[int, Record]:
        assert self.scheduler is not None
        try:
            return self.scheduler.next_record(lane)
        except BaseException as error:
            self.disconnect()
            if type(error) is TimeoutError and (timeout := self.torch_workers.pool.settings.timeout):
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds. {error}") from None
            raise

    def disconnect(self) -> None:
        self.close()
        with self.torch_workers.pool.lock:
            self.torch_workers.pool.stop()

    def advance(self, lane: int, changes: Place | None) -> None:
        if changes is not None:
            self.places[lane] = {**(self.places[lane] or {}), **changes}

    def at_rest(self) -> list[Place | None] | None:
        return (
            self.torch_workers.at_rest(self._job, self._ctx) if self.have_places and self.scheduler else None
        )

    def listed(self) -> list[Place | None] | None:
        return list(self.places.values()) if self.have_places else None

    def close(self) -> None:
        scheduler, self.scheduler = self.scheduler, None
        if scheduler is not None and not self.torch_workers.closed:
            scheduler.close()


class KeysOnWorkers(KeysPass):
    """In order, batch n goes to worker n modulo their number. The sampler is read when torch would read it.

    One that cannot tell the difference is read as far ahead as the engine's budget allows, so that a request
    can hold many small batches.
    """

    def __init__(self, keys: Keys, lanes: WorkerLink) -> None:
        super().__init__(keys)
        self._lanes, self._adapts = lanes, lanes.in_order and not lanes.have_places
        self._early = 0
        self._lane_of: dict[int, int] = {}
        self._changes: Place | None = None  # of the failed batch

    def start(self) -> None:
        self._lanes.connect()
        self._lane_of.clear()
        for task in self._keys.waiting.values():
            self._send([task])
        self._read_ahead(leaving=0)
        self._early = self._keys.readable_early() if self._adapts else 0

    def _read_ahead(self, leaving: int) -> None:
        keys, workers, budget = self._keys, self._lanes.torch_workers.count, self._lanes.torch_workers.budget
        ahead = len(keys.waiting) - leaving
        if (left := self._early - keys.stream.count) > 0:
            round_ = budget.size * workers
            if ahead + round_ > budget.depth * round_:
                return
            count = min(round_, left)
        else:
            count = self._lanes.depth * workers - ahead
        tasks: list[Task] = []
        try:
            while len(tasks) < count and (task := keys.take()) is not None:
                tasks.append(task)
        finally:
            if tasks:
                self._send(tasks)

    def _send(self, tasks: list[Task]) -> None:
        scheduler, workers = self._lanes.scheduler, self._lanes.torch_workers.count
        assert scheduler is not None
        if self._lanes.in_order:
            for first, task in enumerate(tasks[:workers]):
                scheduler.request(task[0] % workers, tasks[first::workers])
            return
        for task in tasks:
            lane = self._lane_of[task[0]] = min(range(workers), key=list(self._lane_of.values()).count)
            scheduler.request(lane, [task])

    def next(self) -> Any:
        lanes, waiting = self._lanes, self._keys.waiting
        if lanes.scheduler is None:
            self._failed = None
            self.start()
        if self._failed is not None:
            self._deliver(self._failed, self._changes)
        if not waiting:
            return END
        output, changes, number = lanes.next_record(self._lane(next(iter(waiting))))[1]
        if type(output) is RemoteError:
            self._failed, self._changes = number, changes
            raise output.error
        self._deliver(number, changes)
        return output

    def _lane(self, number: int) -> int:
        return self._lane_of.get(number, number % self._lanes.torch_workers.count)

    def _deliver(self, number: int, changes: Place | None) -> None:
        lane = self._lane(number)
        self._lane_of.pop(number, None)
        try:
            self._read_ahead(leaving=1)
        except Exception:  # the sampler's. As under torch's loader, it takes this batch's place
            self._failed, self._changes, self._lane_of[number] = number, changes, lane
            raise
        except BaseException:  # such as Ctrl-C, between reading keys and sending them
            self._lanes.disconnect()
            raise
        if changes is not None:
            self._lanes.advance(lane, changes)
        self._done(number)

    def place(self) -> Place:
        return {**super().place(), "lanes": self._lanes.listed()}

    def workers_at_rest(self) -> list[Place | None] | None:
        return self._lanes.at_rest()

    def close(self) -> None:
        super().close()
        self._lanes.close()


class SamplesOnWorkers(Pass):
    """The workers take turns, and each is as far ahead as under torch's loader."""

    def __init__(self, lanes: WorkerLink) -> None:
        self._lanes = lanes
        self._turns = deque(
            range(lanes.torch_workers.count)
        )  # the lanes that have not ended, the next one first
        self._failed: tuple[int, Place | None] | None = None
        self._arrived: deque[tuple[int, Record]] = deque()
        self._resumed = False

    def open(self, place: Place | None) -> None:
        if place is not None:
            self._turns, self.step = deque(place["turns"]), place["step"]
        self._resumed = place is not None

    def start(self) -> None:
        scheduler = self._lanes.connect()
        self._arrived.clear()
        for lane in list(self._turns) * self._lanes.depth:
            scheduler.request(lane)
        unchecked = list(self._turns) if self._resumed else []
        while unchecked:  # each lane finds its place before any gives a batch
            self._arrived.append(arrival := self._lanes.next_record(unchecked[0]))
            unchecked = [lane for lane in unchecked if lane != arrival[0]]

    def next(self) -> Any:
        if self._failed is not None:
            self._deliver(*self._failed)
        if self._lanes.scheduler is None:
            self.start()
        while self._turns:
            lane, (output, changes, _) = (
                self._arrived.popleft() if self._arrived else self._lanes.next_record(self._turns[0])
            )
            if output is END:
                self._lanes.advance(lane, changes)
                self._turns.remove(lane)
            elif type(output) is RemoteError:
                self._failed = lane, changes
                raise output.error
            else:
                self._deliver(lane, changes)
                return output
        return END

    def _deliver(self, lane: int, changes: Place | None) -> None:
        assert self._lanes.scheduler is not None
        self._lanes.advance(lane, changes)
        self._turns.remove(lane)
        self._turns.append(lane)
        self._failed, self.step = None, self.step + 1
        self._lanes.scheduler.request(lane)

    def place(self) -> Place:
        return {"lanes": self._lanes.listed(), "turns": list(self._turns), "step": self.step}

    def workers_at_rest(self) -> list[Place | None] | None:
        return self._lanes.at_rest()

    def close(self) -> None:
        self._lanes.close()
