"""One epoch of a map-style or an iterable dataset, and the two kinds that run in the training process.

A batch that raises is not delivered, so a state that is saved then has it still to come. If the loop asks
for the next batch instead, as torch allows, the failed one is passed over.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from time import perf_counter
from typing import Any

from dataloader2._drop_in.fetching import Fetcher
from dataloader2._drop_in.keys import Keys
from dataloader2._drop_in.stream import Place, Stream
from datapipes._core.cursor import END


class Pass(ABC):
    """`step` counts the batches that are behind it."""

    step = 0

    @abstractmethod
    def open(self, place: Place | None) -> None:
        """Start at the beginning, or where `place()` was."""

    def start(self) -> None:  # noqa: B027
        """After `open`: give the workers their first requests."""

    @abstractmethod
    def next(self) -> Any:
        """The next batch, or END."""

    @abstractmethod
    def place(self) -> Place:
        """Has "stream" if the training process reads one, and "lanes" if workers have places of their own."""

    @abstractmethod
    def close(self) -> None:
        """Stop reading. `place()` stays as it is."""

    def workers_at_rest(self) -> list[Place | None] | None:
        """Before `close`: what each worker would start its next pass with, if that matters."""
        return None


class KeysPass(Pass):
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._failed: int | None = None
        self._last: Place | None = None  # once it is closed

    def open(self, place: Place | None) -> None:
        if place is None:
            self._keys.stream.open()
        else:
            self._keys.resume(place["stream"])
            self.step = self._keys.first_step + self._keys.stream.count - len(self._keys.waiting)

    def _done(self, number: int) -> None:
        del self._keys.waiting[number]
        self._failed = None
        self.step += 1

    def place(self) -> Place:
        stream = self._keys.stream
        return {"stream": self._last or self._keys.place(stream.mark())}

    def close(self) -> None:
        self._last = self.place()["stream"]
        self._keys.stream.close()


class KeysHere(KeysPass):
    def __init__(self, keys: Keys, fetcher: Fetcher) -> None:
        super().__init__(keys)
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


class SamplesHere(Pass):
    def __init__(self, stream: Stream, fetcher: Fetcher) -> None:
        self._stream, self._fetcher = stream, fetcher
        self._before: tuple[int, int] | None = None  # the stream's count and digest before a failed batch
        self._last: Place | None = None

    def open(self, place: Place | None) -> None:
        if place is None:
            self._stream.open()
        elif place["stream"]["ended"]:
            self._stream.skip_to_end(place["stream"])
        else:
            self._stream.resume(place["stream"])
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

    def place(self) -> Place:
        if self._last is not None:
            return self._last
        if self._before is None:
            return {"stream": self._stream.place(self._stream.mark())}
        count, digest = self._before
        return {"stream": {**self._stream.place(None), "count": count, "digest": digest, "ended": False}}

    def close(self) -> None:
        self._last = self.place()
        self._stream.close()
