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
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np
import torch

from dataloader2._drop_in.draws import ALL, DrawLog, GlobalGenerators
from dataloader2._drop_in.memory import Memory, Snapshot, Unsaved, is_stateful, load_own_state, own_state
from datapipes._core.cursor import END
from datapipes._errors.errors import ChangedDataError
from datapipes._samples.nested import fields
from datapipes._state.digest import digest, next_sample

Place = dict[str, Any]  # plain values, never changed in place
_INDEX = np.dtype("<i8")
_OPENING = -1  # the number of the read that is the call of `iter`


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

    def at_rest(self) -> Place:
        """All that decides the next pass."""
        return {
            "own": own_state(self.items) if self.asked else None,
            "memory": self.memory.snapshot(),
            "globals": self.generators.snapshot(self.draws_from),
        }

    def restore(self, rest: Place) -> None:
        load_own_state(self.items, rest["own"])
        self.memory.restore(rest["memory"])  # second, or the end of one pass might be where the next starts
        self.generators.restore(rest["globals"])


class Stream:
    """`count` reads were made, and `digest` is the checksum of what they gave."""

    def __init__(self, source: StreamSource) -> None:
        self.source = source
        self.count = self.digest = 0
        self.ended = False
        self.iterator: Iterator[Any] | None = None
        self.start: Snapshot | None = None  # the source's memory before `iter`
        self._own_start: str | Unsaved | None = None  # and its own state then
        self._log = DrawLog(source.generators, [], None)
        self._failures: list[int] = []  # the reads that raised, and were passed over
        self._broken = False  # the last one raised
        self._redraws = False  # the next read makes the pass's order again
        self._loaded = False

    def open(self) -> None:
        if not self.source.opens_late:
            self._log.read(_OPENING, self._open)

    def _open(self) -> Iterator[Any]:
        if self.start is None:
            self.start = self.source.memory.snapshot()
            self._own_start = own_state(self.source.items) if self.source.asked else None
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
                item = self._log.read(number, self._read)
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
        items = next(iterator) if self.source.in_batches else list(islice(iterator, size))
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

    def mark(self) -> Place | None:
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

    def place(self, mark: Place | None) -> Place:
        """Where the stream is. `mark` is of this place or an earlier one."""
        return {
            "start": self.start,
            "own_start": self._own_start,
            "draws": self._log.entries,
            "drew": self._log.latest,
            "count": self.count,
            "digest": self.digest,
            "ended": self.ended,
            "failures": self._failures,
            "mark": mark,
        }

    def resume(
        self, place: Place, wanted: Container[int] = (), check: bool = True
    ) -> dict[int, tuple[int, Any, int]]:
        """In place of `open`. Returns the digest before, the items and the digest after each wanted read."""
        if place["start"] is None:
            self.open()
            return {}
        self.start, mark = place["start"], place["mark"]
        self._log = DrawLog(self.source.generators, place["draws"], place["drew"])
        self._own_start = place["own_start"]
        replays = mark is None or any(isinstance(part, Unsaved) for part in mark.values())
        load_own_state(self.source.items, self._own_start if replays else None)
        self.source.memory.restore(place["start"])
        if replays:
            with self._log.replaying():
                self.open()
                found = self._replay(place, wanted)
        else:
            self._ask(mark)
            found = self._replay(place, wanted)
        if (self.count, self.ended) != (place["count"], place["ended"]) or (
            check and self.digest != place["digest"]
        ):
            raise ChangedDataError(
                f"Cannot resume: {type(self.source.items).__name__} does not give what it gave before the "
                "state was saved. Its order must follow from its attributes and from seeded generators, or "
                "it needs state_dict() and load_state_dict(). To leave this epoch, call "
                "loader.set_epoch(loader.epoch + 1)."
            )
        return found

    def skip_to_end(self, place: Place) -> None:
        """In place of `resume`, for a pass that had ended and whose items are not wanted."""
        self.start, self.count, self.digest, self.ended = (
            place["start"],
            place["count"],
            place["digest"],
            True,
        )

    def _ask(self, mark: Place) -> None:
        self._loaded = True
        load_own_state(self.source.items, mark["source"])
        with self._log.replaying():
            load_own_state(self._log.read(_OPENING, self._open), mark["iterator"])
        self.count, self.digest = mark["count"], mark["digest"]
        self._redraws = self._log.latest == 0
        if mark["globals"] is not None:
            self.source.generators.restore(mark["globals"])

    def _replay(self, place: Place, wanted: Container[int]) -> dict[int, tuple[int, Any, int]]:
        found = {}
        while self.count < place["count"] and not self.ended:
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
