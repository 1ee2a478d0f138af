"""One pass over a sampler or an `IterableDataset`, and how a later one gets back to a place in it.

A source with a `state_dict` is asked. Any other is replayed: it gets the memory and the draws that it had,
is read up to the place, and must give what it gave before.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any, TypedDict
from zlib import crc32

from dataloader2._drop_in.arguments import Recipe
from dataloader2._drop_in.draws import ALL, DrawLog, Entries, GlobalGenerators, Latest
from dataloader2._drop_in.source import OrderSource, OwnState, Unsaved, is_stateful, load_own_state, own_state
from datapipes._core.cursor import END
from datapipes._errors.errors import ChangedDataError
from datapipes._state.digest import digest, fingerprint, next_sample
from datapipes._state.memory import Memory, Snapshot

_OPENING = -1  # the number of the read that is the call of `iter`


class Mark(TypedDict):
    """A source's own account of its place after `count` reads."""

    count: int
    digest: int
    source: OwnState
    iterator: OwnState
    globals: Snapshot | None


class StreamPlace(TypedDict):
    """Where a `Stream` is. Its values are never changed in place."""

    start: Snapshot | None  # the source's memory before `iter`, once that was called
    own_start: OwnState  # and its own state then
    draws: Entries
    tail: Latest
    drew: int | None  # the number of the last read that drew
    count: int
    digest: int | None  # None if it is not known
    last: int | None  # the fingerprint of the latest sample, which the digest may have passed over
    ended: bool
    failures: list[int]  # the reads that raised, and were passed over
    mark: Mark | None  # of this place or an earlier one


class Stream(ABC):
    """`count` reads were made, and `digest` is the checksum of what they gave."""

    # Is given each read's items and may draw from the same generators, so a replay calls it too.
    followed_by: Callable[[Any], Any] | None = None

    def __init__(self, source: OrderSource) -> None:
        self.source = source
        self.count = self.digest = 0
        self.last: int | None = None
        self.ended = False
        self.iterator: Iterator[Any] | None = None
        self.start: Snapshot | None = None
        self._own_start: OwnState = None
        self._log = DrawLog(source.generators, [], [], None)
        self._failures: list[int] = []
        self._broken = False  # the last read raised
        self._redraws = False  # the next read makes the pass's order again
        self._loaded = False

    @abstractmethod
    def _count(self, items: Any) -> None:
        """Take a read's items into the count and the digest."""

    @abstractmethod
    def resume(self, place: Any) -> None:
        """In place of `open`: go to what `here` gave."""

    @abstractmethod
    def here(self) -> StreamPlace:
        """The place after the batches that the loop has received."""

    @property
    def step(self) -> int:
        return self.count

    def open(self) -> None:
        if not self.source.opens_late and self.iterator is None:
            self._log.read(_OPENING, self._open)

    def _open(self) -> Iterator[Any]:
        if self.start is None:
            self.start, self._own_start = self.source.snapshot(), self.source.own()
        self.iterator = self._iterate()
        return self.iterator

    def _iterate(self) -> Iterator[Any]:
        return iter(self.source.items)

    def _next_items(self, iterator: Iterator[Any], size: int) -> Any:
        # `islice` would call `iter` again, at which a source that is its own iterator starts afresh.
        return list(map(next, repeat(iterator, size)))

    def read(self) -> Any:
        """The next list or item, or END."""
        if self.ended:
            return END
        if self._broken:
            self._pass_over()
        try:
            if self.count and self.source.draws_from is not ALL:
                items = self._read()
            elif self._redraws:
                self._redraws = False
                with self._log.replaying():
                    items = self._log.read(0, self._read)
            else:
                items = self._log.read(self.count, self._read, self.digest)
        except BaseException:
            self._broken = True
            raise
        if items is not END:
            self._count(items)
        return items

    def _pass_over(self) -> None:
        self._failures, self._broken = [*self._failures, self.count], False
        self.count += 1

    def _read(self) -> Any:
        iterator, size = self._open() if self.iterator is None else self.iterator, self.source.size
        if size is None:
            item = next(iterator, END)
            self.ended = item is END
            return item
        items = self._next_items(iterator, size)
        if len(items) < size:
            self.ended = True
            return END if not len(items) or self.source.drop_last else items
        return items

    def close(self) -> None:
        """Let go of the iterator, so that a generator's files are closed."""
        self.iterator = None
        if self._loaded and getattr(self.source.items, "_starting_state_dict", None) is not None:
            self.source.items._starting_state_dict = None  # Hugging Face's would start every pass there

    @property
    def stateful(self) -> bool:
        return self.source.asked and (is_stateful(self.source.items) or is_stateful(self.iterator))

    def mark(self) -> Mark | None:
        """The source's own account of this place, if it gives one."""
        drew = self._log.latest is not None
        # After one read, nothing tells whether draws make the order or change the samples.
        if not self.stateful or self.start is None or self._broken or (drew and self.count == 1):
            return None
        goes_on_drawing = (self._log.latest or 0) > 0 or self.followed_by is not None
        return {
            "count": self.count,
            "digest": self.digest,
            "source": None if self.iterator is self.source.items else own_state(self.source.items),
            "iterator": own_state(self.iterator),
            "globals": self.source.generators.snapshot(ALL) if goes_on_drawing else None,
        }

    def place(self, mark: Mark | None) -> StreamPlace:
        return {
            "start": self.start,
            "own_start": self._own_start,
            "draws": self._log.entries,
            "tail": self._log.tail,
            "drew": self._log.latest,
            "count": self.count,
            "digest": self.digest,
            "last": self.last,
            "ended": self.ended,
            "failures": self._failures,
            "mark": mark,
        }

    def _return_to(self, place: StreamPlace, check: bool = True) -> None:
        if place["start"] is None:
            return self.open()
        self.start, self._own_start, mark = place["start"], place["own_start"], place["mark"]
        self._log = DrawLog(self.source.generators, place["draws"], place.get("tail", []), place["drew"])
        self.last = last = place.get("last")  # format 1 has neither
        if mark is not None and any(isinstance(part, Unsaved) for part in mark.values()):
            mark = None
        load_own_state(self.source.items, self._own_start if mark is None else None, in_pass=False)
        self.source.memory.restore(place["start"])
        if mark is None:
            with self._log.replaying():
                self.open()
                self._replay(place)
        else:
            self._ask(mark)
            self._replay(place)
        same = place["digest"] in (None, self.digest) and last in (None, self.last)
        if (self.count, self.ended) != (place["count"], place["ended"]) or (check and not same):
            raise ChangedDataError(
                f"Cannot resume: {type(self.source.items).__name__} does not give what it gave before the "
                "state was saved. Its order must follow from its attributes and from seeded generators, or "
                "it needs state_dict() and load_state_dict(). To leave this epoch, call "
                "loader.set_epoch(loader.epoch + 1)."
            )

    def _skip_to_end(self, place: StreamPlace) -> None:
        self.start, self.count, self.digest = place["start"], place["count"], place["digest"] or 0
        self.ended = True

    def _ask(self, mark: Mark) -> None:
        self._loaded = True
        load_own_state(self.source.items, mark["source"])
        with self._log.replaying():
            load_own_state(self._log.read(_OPENING, self._open), mark["iterator"])
        self.count, self.digest = mark["count"], mark["digest"]
        self._redraws = self._log.latest == 0
        if mark["globals"] is not None:
            self.source.generators.restore(mark["globals"])

    def _replay(self, place: StreamPlace) -> None:
        after_gap = self._log.after_gap
        while self.count < place["count"] and not self.ended:
            if after_gap is not None and self.count == after_gap[0]:
                self.digest = after_gap[2]
            try:
                items = self.read()
            except Exception:
                if self.count not in place["failures"]:
                    raise
                self._pass_over()
            else:
                if self.followed_by is not None and items is not END:
                    with suppress(Exception):  # it was raised in that batch's place
                        self.followed_by(items)
        if place["ended"]:
            self.read()


class SampleStream(Stream):
    """Reads an `IterableDataset`."""

    failed_at: tuple[int, int] | None = None  # the count and the digest before a batch that is not delivered

    def __init__(self, recipe: Recipe, memory: Memory, generators: GlobalGenerators) -> None:
        super().__init__(OrderSource(recipe.dataset, recipe.batch_size, recipe.drop_last, memory, generators))

    def _count(self, items: Any) -> None:
        """Samples are dear to digest. The first batches count, then ever fewer, and those after a gap."""
        number, tail = self.count, self._log.tail
        if number <= 16 or next_sample(number - 1) == number or (tail and number >= tail[0][0]):
            self.digest = samples_digest(items, self.digest)
        self.count, self.last = number + 1, fingerprint(items[-1] if self.source.size else items)

    def resume(self, place: StreamPlace) -> None:
        (self._skip_to_end if place["ended"] else self._return_to)(place)

    def here(self) -> StreamPlace:
        if self.failed_at is None:
            return self.place(self.mark())
        count, checksum = self.failed_at
        return {**self.place(None), "count": count, "digest": checksum, "last": None, "ended": False}


def samples_digest(samples: Any, running: int) -> int:
    """Continues a checksum with the first and the last sample of a batch."""
    if type(samples) is list:
        samples = samples[:: max(1, len(samples) - 1)]
    return crc32(b"%d" % digest(samples, numbers=True, moved=True, depth=4), running)
