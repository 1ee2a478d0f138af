"""One epoch of a map-style or an iterable dataset, and the two kinds that run in the training process.

A batch that raises is not delivered, so a state that is saved then has it still to come. If the loop asks
for the next batch instead, as torch allows, the failed one is passed over.
"""

from __future__ import annotations

from time import perf_counter
from typing import Any

from dataloader2._driver import Pass, Start
from dataloader2._drop_in.fetching import Fetcher
from dataloader2._drop_in.keys import KeyStream
from dataloader2._drop_in.saved import Place, Saved
from dataloader2._drop_in.seeds import Seeding
from dataloader2._drop_in.source import Rest
from dataloader2._drop_in.stream import SampleStream, Stream
from dataloader2._drop_in.torch_worker import LanePlace
from dataloader2._drop_in.workers import TorchWorkers
from datapipes._core.cursor import END


class TorchPass(Pass[Saved]):
    workers: TorchWorkers | None = None
    before: Rest | None = None  # the training process's copy of an iterable dataset that workers read
    identity: dict[str, Any] | None = None  # once a state has needed it
    _last: Place | None = None  # once it is closed

    def __init__(self, start: Start[Saved], seeding: Seeding, stream: Stream) -> None:
        super().__init__(start)
        self.seeding, self._stream = seeding, stream

    def open(self, place: Place | None) -> None:
        """Start at the beginning, or where `place()` was."""
        if place is None:
            self._stream.open()
        else:
            self._stream.resume(place["stream"])
        self.step = self._stream.step

    def launch(self) -> None:
        """After `open`: give the workers their first requests."""

    def place(self) -> Place:
        return self._last or self._place()

    def _place(self) -> Place:
        return {"stream": self._stream.here()}

    def close(self) -> None:
        if not self.closed:
            self.closed, self._last = True, self._place()
            self._stream.close()

    def shutdown(self) -> None:
        """End the workers too."""
        try:
            self.close()
        finally:
            if self.workers is not None:
                self.workers.close()

    def workers_at_rest(self, ends: bool) -> list[LanePlace | None] | None:
        """What each worker would start its next pass with, if that matters."""
        return None


class PassHere(TorchPass):
    def __init__(self, start: Start[Saved], seeding: Seeding, stream: Stream, fetcher: Fetcher) -> None:
        super().__init__(start, seeding, stream)
        self._fetcher = fetcher


class KeysHere(PassHere):
    _stream: KeyStream
    _failed: int | None = None

    def next(self) -> Any:
        stream, waiting = self._stream, self._stream.waiting
        if self._failed is not None:
            del waiting[self._failed]
            self._failed, self.step = None, self.step + 1
        if waiting:  # after a resume
            number = next(iter(waiting))
        elif stream.read() is END:
            return END
        else:
            number = stream.count - 1
        try:
            batch = self._fetcher.fetch(waiting[number])
        except Exception:
            self._failed = number
            raise
        del waiting[number]
        self.step += 1
        return batch


class SamplesHere(PassHere):
    _stream: SampleStream

    def next(self) -> Any:
        stream, start = self._stream, perf_counter()
        self.step += stream.failed_at is not None
        stream.failed_at = self.step, stream.digest
        if (batch := stream.read()) is not END:
            batch = stream.source.generators.call(self._fetcher.collate, batch, start)
        stream.failed_at, self.step = None, stream.count
        return batch
