"""One epoch of a map-style or an iterable dataset, and the two kinds that run in the training process.

A batch that raises is not delivered, so a state that is saved then has it still to come. If the loop asks
for the next batch instead, as torch allows, the failed one is passed over.
"""

from __future__ import annotations

from abc import abstractmethod
from time import perf_counter
from typing import Any

from dataloader2._driver import Pass, Start
from dataloader2._drop_in.fetching import Fetcher
from dataloader2._drop_in.keys import KeyReader
from dataloader2._drop_in.saved import Place, Saved, Settings
from dataloader2._drop_in.seeds import Seeding
from dataloader2._drop_in.stream import Rest, Stream
from dataloader2._drop_in.torch_worker import LanePlace
from datapipes._core.cursor import END
from datapipes._state.identity import Identity


class TorchPass(Pass[Saved]):
    before: Rest | None = None  # the training process's copy of an iterable dataset that workers read
    identity: tuple[Settings, Identity] | None = None  # once a state has needed it
    _last: Place | None = None  # once it is closed

    def __init__(self, start: Start[Saved], seeding: Seeding) -> None:
        super().__init__(start)
        self.seeding = seeding

    @abstractmethod
    def open(self, place: Place | None) -> None:
        """Start at the beginning, or where `place()` was."""

    def launch(self) -> None:
        """After `open`: give the workers their first requests."""

    def place(self) -> Place:
        return self._last or self._place()

    @abstractmethod
    def _place(self) -> Place: ...

    def close(self) -> None:
        if not self.closed:
            self.closed, self._last = True, self._place()
            self._release()

    @abstractmethod
    def _release(self) -> None:
        """Let go of the source's iterator, and of the workers' requests."""

    def workers_at_rest(self, ends: bool) -> list[LanePlace | None] | None:
        """What each worker would start its next pass with, if that matters."""
        return None


class KeysPass(TorchPass):
    def __init__(self, start: Start[Saved], seeding: Seeding, keys: KeyReader) -> None:
        super().__init__(start, seeding)
        self._keys = keys
        self._failed: int | None = None

    def open(self, place: Place | None) -> None:
        keys = self._keys
        if place is not None:
            keys.resume(place["stream"])
            self.step = keys.first_step + keys.stream.count - len(keys.waiting)
        elif keys.stream.start is None:  # else it was opened before the seed was drawn
            keys.stream.open()

    def _done(self, number: int) -> None:
        del self._keys.waiting[number]
        self._failed = None
        self.step += 1

    def _place(self) -> Place:
        return {"stream": self._keys.place()}

    def _release(self) -> None:
        self._keys.stream.close()


class KeysHere(KeysPass):
    def __init__(self, start: Start[Saved], seeding: Seeding, keys: KeyReader, fetcher: Fetcher) -> None:
        super().__init__(start, seeding, keys)
        self._fetch = fetcher.fetch

    def next(self) -> Any:
        if self._failed is not None:
            self._done(self._failed)
        keys = self._keys
        if (task := next(iter(keys.waiting.values())) if keys.waiting else keys.take()) is None:
            return END
        try:
            batch = self._fetch(task)
        except Exception:
            self._failed = task[0]
            raise
        self._done(task[0])
        return batch


class SamplesHere(TorchPass):
    def __init__(self, start: Start[Saved], seeding: Seeding, stream: Stream, fetcher: Fetcher) -> None:
        super().__init__(start, seeding)
        self._stream, self._fetcher = stream, fetcher
        self._before: tuple[int, int] | None = None  # the stream's count and digest before a failed batch

    def open(self, place: Place | None) -> None:
        self._stream.open_at(place and place["stream"])
        self.step = self._stream.count

    def next(self) -> Any:
        stream, start = self._stream, perf_counter()
        self.step += self._before is not None
        self._before = self.step, stream.digest
        samples = stream.read()
        batch = (
            END if samples is END else stream.source.generators.call(self._fetcher.collate, samples, start)
        )
        self._before, self.step = None, stream.count
        return batch

    def _place(self) -> Place:
        if self._before is None:
            return {"stream": self._stream.place(self._stream.mark())}
        count, digest = self._before
        return {"stream": {**self._stream.place(None), "count": count, "digest": digest, "ended": False}}

    def _release(self) -> None:
        self._stream.close()
