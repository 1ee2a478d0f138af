"""One pass over a sampler or an `IterableDataset`, and how a later one gets back to a place in it.

A source with a `state_dict` is asked. Any other is replayed: it gets the memory and the draws that it had,
is read up to the place, and must give what it gave before.
"""

from __future__ import annotations

import inspect
import struct
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypedDict
from zlib import crc32

import numpy as np
import torch

from dataloader2._drop_in.arguments import Recipe
from dataloader2._drop_in.draws import ALL, DrawLog, Entries, GlobalGenerators, Latest
from dataloader2._drop_in.own_state import OwnState, Unsaved, is_stateful, load_own_state, own_state
from datapipes._core.base import has_method
from datapipes._core.cursor import END
from datapipes._errors.errors import ChangedDataError
from datapipes._samples.nested import fields
from datapipes._state.digest import digest, next_sample
from datapipes._state.memory import Memory, Snapshot

_INDEX = np.dtype("<i8")
_OPENING = -1  # the number of the read that is the call of `iter`


class Rest(TypedDict):
    """All that decides a source's next pass."""

    own: OwnState
    memory: Snapshot
    globals: Snapshot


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
    ended: bool
    failures: list[int]  # the reads that raised, and were passed over
    mark: Mark | None  # of this place or an earlier one


def keys_digest(keys: Any, number: int, running: int) -> int:
    """Continues a checksum with the indices, or other keys, of a batch."""
    if type(keys) is np.ndarray and keys.dtype == _INDEX:
        return crc32(keys.tobytes(), running)
    try:
        data = struct.pack(f"<{len(keys)}q", *keys) if type(keys) is list else struct.pack("<q", keys)
    except (struct.error, TypeError):
        data = repr(_plain(keys)).encode(errors="replace")
    return crc32(data, running)


def _plain(key: Any) -> Any:
    if isinstance(key, torch.Tensor | np.ndarray | np.generic):
        return key.tolist()
    if isinstance(key, int | float | str | bytes | slice | range):
        return key
    parts = fields(key)
    return digest(key) if parts is None else list(map(_plain, parts.values()))


def samples_digest(samples: Any, number: int, running: int) -> int:
    """The same for samples, which are dear to digest: the first batches count, and then ever fewer."""
    if number > 16 and next_sample(number - 1) != number:
        return running
    if type(samples) is list:
        samples = samples[:: max(1, len(samples) - 1)]
    return crc32(b"%d" % digest(samples, numbers=True, moved=True, depth=4), running)


@dataclass
class StreamSource:
    """A sampler or an `IterableDataset`, to be read in lists of `size` items, or singly if that is None."""

    items: Any
    size: int | None
    drop_last: bool
    memory: Memory
    generators: GlobalGenerators
    digest: Callable[[Any, int, int], int]
    opens_late: bool = False  # `iter` is called by the first read, as `BatchSampler` does
    draws_from: Sequence[int] = ALL
    draws_once: bool = False  # from the global generators, in its first read at the latest
    asked: bool = True  # for its `state_dict`, if it has one
    # In place of `iter(items)`, gives them `size` at a time, and ends with a short batch.
    in_batches: Callable[[Any], Iterator[Any]] | None = None
    # Is given each read's items and may draw from the same generators, so a replay calls it too.
    followed_by: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        self.opens_late |= inspect.isgeneratorfunction(getattr(type(self.items), "__iter__", None))

    @property
    def epoch(self) -> int | None:
        """What its `set_epoch` was last given."""
        epoch = getattr(self.items, "epoch", None) if has_method(self.items, "set_epoch") else None
        return epoch if isinstance(epoch, int) else None

    def batches_of(self, items: int) -> int:
        size = self.size or 1
        return items // size if self.drop_last else -(-items // size)

    def own(self) -> OwnState:
        """Its own state outside a pass."""
        return own_state(self.items, in_pass=False) if self.asked else None

    def snapshot(self) -> Snapshot:
        """A persistent worker's copy keeps its epoch, while a new one starts with the training process's."""
        kept = self.generators.private and self.epoch is not None
        return self.memory.snapshot() | ({"source:epoch": str(self.epoch)} if kept else {})

    def at_rest(self) -> Rest:
        return Rest(own=self.own(), memory=self.snapshot(), globals=self.generators.snapshot(self.draws_from))

    def restore(self, rest: Rest) -> None:
        load_own_state(self.items, rest["own"], in_pass=False)
        self.memory.restore(rest["memory"])  # second, or the end of one pass might be where the next starts
        self.generators.restore(rest["globals"])


def samples_source(recipe: Recipe, memory: Memory, generators: GlobalGenerators) -> StreamSource:
    return StreamSource(
        recipe.dataset, recipe.batch_size, recipe.drop_last, memory, generators, samples_digest
    )


class Stream:
    """`count` reads were made, and `digest` is the checksum of what they gave."""

    def __init__(self, source: StreamSource) -> None:
        self.source = source
        self.count = self.digest = 0
        self.ended = False
        self.iterator: Iterator[Any] | None = None
        self.start: Snapshot | None = None
        self._own_start: OwnState = None
        self._log = DrawLog(source.generators, [], [], None)
        self._failures: list[int] = []
        self._broken = False  # the last one raised
        self._redraws = False  # the next read makes the pass's order again
        self._loaded = False

    def open(self) -> None:
        if not self.source.opens_late:
            self._log.read(_OPENING, self._open)

    def open_at(self, place: StreamPlace | None) -> None:
        """For samples. A pass that had ended is not read again."""
        if place is None:
            self.open()
        elif place["ended"]:
            self.skip_to_end(place)
        else:
            self.resume(place)

    def _open(self) -> Iterator[Any]:
        if self.start is None:
            self.start, self._own_start = self.source.snapshot(), self.source.own()
        self.iterator = (self.source.in_batches or iter)(self.source.items)
        return self.iterator

    def read(self) -> Any:
        """The next list or item, or END."""
        if self.ended:
            return END
        if self._broken:
            self._pass_over()
        number, source = self.count, self.source
        try:
            if number and source.draws_once:
                item = self._read()
            elif self._redraws:
                item = self._read_as_first()
            else:
                item = self._log.read(
                    number, self._read, self.digest if source.digest is keys_digest else None
                )
        except BaseException:
            self._broken = True
            raise
        if item is not END:
            self.count, self.digest = number + 1, source.digest(item, number, self.digest)
        return item

    def _pass_over(self) -> None:
        self._failures, self._broken = [*self._failures, self.count], False
        self.count += 1

    def _read(self) -> Any:
        iterator, size = self._open() if self.iterator is None else self.iterator, self.source.size
        if size is None:
            item = next(iterator, END)
            self.ended = item is END
            return item
        # `islice` would call `iter` again, at which a source that is its own iterator starts afresh.
        items = next(iterator) if self.source.in_batches else list(map(next, repeat(iterator, size)))
        if len(items) < size:
            self.ended = True
            return END if not len(items) or self.source.drop_last else items
        return items

    def _read_as_first(self) -> Any:
        self._redraws = False
        with self._log.replaying():
            return self._log.read(0, self._read)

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
        goes_on_drawing = (self._log.latest or 0) > 0 or self.source.followed_by is not None
        return {
            "count": self.count,
            "digest": self.digest,
            "source": None if self.iterator is self.source.items else own_state(self.source.items),
            "iterator": own_state(self.iterator),
            "globals": self.source.generators.snapshot(ALL) if goes_on_drawing else None,
        }

    @property
    def has_gap(self) -> bool:
        """Whether a replay gives only the latest reads as they were."""
        return self._log.after_gap is not None

    def place(self, mark: Mark | None) -> StreamPlace:
        return {
            "start": self.start,
            "own_start": self._own_start,
            "draws": self._log.entries,
            "tail": self._log.tail,
            "drew": self._log.latest,
            "count": self.count,
            "digest": self.digest,
            "ended": self.ended,
            "failures": self._failures,
            "mark": mark,
        }

    def resume(
        self, place: StreamPlace, wanted: Container[int] = (), check: bool = True
    ) -> dict[int, tuple[int, Any, int]]:
        """In place of `open`. Returns the digest before, the items and the digest after each wanted read."""
        if place["start"] is None:
            self.open()
            return {}
        self.start, mark = place["start"], place["mark"]
        self._log = DrawLog(self.source.generators, place["draws"], place.get("tail", []), place["drew"])
        self._own_start = place["own_start"]
        if mark is not None and any(isinstance(part, Unsaved) for part in mark.values()):
            mark = None
        load_own_state(self.source.items, self._own_start if mark is None else None, in_pass=False)
        self.source.memory.restore(place["start"])
        if mark is None:
            with self._log.replaying():
                self.open()
                found = self._replay(place, wanted)
        else:
            self._ask(mark)
            found = self._replay(place, wanted)
        if (self.count, self.ended) != (place["count"], place["ended"]) or (
            check and place["digest"] not in (None, self.digest)
        ):
            raise ChangedDataError(
                f"Cannot resume: {type(self.source.items).__name__} does not give what it gave before the "
                "state was saved. Its order must follow from its attributes and from seeded generators, or "
                "it needs state_dict() and load_state_dict(). To leave this epoch, call "
                "loader.set_epoch(loader.epoch + 1)."
            )
        return found

    def skip_to_end(self, place: StreamPlace) -> None:
        """In place of `resume`, for a pass that had ended and whose items are not wanted."""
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

    def _replay(self, place: StreamPlace, wanted: Container[int]) -> dict[int, tuple[int, Any, int]]:
        found, after_gap = {}, self._log.after_gap
        while self.count < place["count"] and not self.ended:
            if after_gap is not None and self.count == after_gap[0]:
                self.digest = after_gap[2]
            number, before = self.count, self.digest
            try:
                items = self.read()
            except Exception:
                if number not in place["failures"]:
                    raise
                self._pass_over()
            else:
                if number in wanted:
                    found[number] = before, items.copy() if type(items) is list else items, self.digest
                if self.source.followed_by is not None and items is not END:
                    with suppress(Exception):  # it was raised in that batch's place
                        self.source.followed_by(items)
        if place["ended"]:
            self.read()
        return found
