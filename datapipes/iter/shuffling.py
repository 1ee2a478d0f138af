"""The `shuffle` stage: a permutation of all indices where possible, otherwise windows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from operator import length_hint
from typing import Any, TypeVar

from datapipes._core.cursor import Cursor, Index, Position, checksum
from datapipes._core.errors import Origin, at_least
from datapipes._core.graph import Kind
from datapipes._core.group_stages import changed_data
from datapipes._core.permutation import Permutation, shuffled
from datapipes._core.pipe import Shuffling, Stage, length_of
from datapipes._core.run import Run
from datapipes._core.seeds import derive
from datapipes.iter.batching import UnBatcher

T_co = TypeVar("T_co", covariant=True)

DEFAULT_WINDOW = 10_000
# The next window fills by so many items for so many outputs: no stall, and few swaps of the generators.
_READ_RUN = 64


class Shuffler(Shuffling, Stage[T_co]):
    """Give the items in a new order in each epoch.

    With no `buffer_size`, an indexed input is permuted as a whole, in constant memory. Otherwise the
    items are shuffled within windows of `buffer_size`, by default 10,000.

    >>> sorted(Shuffler(range(5)))
    [0, 1, 2, 3, 4]
    """

    _stage_kind = Kind.GROUP
    _stage_name = "shuffle"
    _after_workers = True

    def __init__(self, datapipe: Any, *, buffer_size: int | None = None, unbatch_level: int = 0) -> None:
        super().__init__(UnBatcher(datapipe, unbatch_level) if unbatch_level else datapipe)
        self.buffer_size = None if buffer_size is None else at_least(1, "buffer_size", buffer_size)

    def _detail(self) -> str:
        return "off" if not self._enabled else "" if self.buffer_size is None else str(self.buffer_size)

    def _settings(self) -> list[Any]:
        return [self._detail()] if self._detail() else []

    def __len__(self) -> int:
        return length_of(self.datapipe)

    def _indexed(self, run: Run) -> Index | None:
        if not self._enabled:
            return run.index(self.datapipe)
        source = run.index(self.datapipe) if self.buffer_size is None else None
        if source is None or source.length is None:
            return None
        return source.through(source.length, Permutation(source.length, run.key(self)))

    def _cursor(self, run: Run, at: Position) -> Cursor:
        if not self._enabled:
            return run.open(self.datapipe, at, holes=True)
        if (index := self._indexed(run)) is not None:
            return run.scan(self, index, at)
        return self._windows(run, at)

    def _windows(self, run: Run, at: Position) -> Cursor:
        """The position: the input's before the window, a checksum of it after, the window and its outputs."""
        start, expected, number, given = at or (None, 0, 0, 0)
        source = run.open(self.datapipe, start, holes=True)
        size, key = self.buffer_size or DEFAULT_WINDOW, run.key(self)
        rest: Iterator[Any] = iter(())  # of the run that is being given; `given` counts all of that run
        order: list[int] = []  # of the window
        origins: list[Origin] = []  # of its items, as they were read

        def read(count: int, items: list[Any], places: list[Origin]) -> None:
            if source.take is not None:
                taken, taken_from = source.take(count)
                items += taken
                places += taken_from
                return
            where = source.origin
            for item in islice(source.items, count):
                items.append(item)
                places.append(where())

        def runs() -> Iterator[Iterator[Any]]:
            nonlocal start, expected, number, given, rest, order, origins
            coming: list[Any] = []
            coming_from: list[Origin] = []
            read(size, coming, coming_from)
            # A window with other contents would repeat some samples and lose others.
            if given and (given > len(coming) or checksum(source.position()) != expected):
                raise changed_data(self)
            while coming:
                end, more = source.position(), len(coming) == size
                expected = checksum(end)
                order, origins = shuffled(len(coming), derive(key, number)).tolist(), coming_from
                window = [coming[place] for place in reversed(order[given:])]
                coming, coming_from = [], []
                while window:  # each item is let go as it is given, so two windows need the memory of one
                    count = min(_READ_RUN, size // 4 + 1, len(window))
                    rest = reversed(window[-count:])
                    del window[-count:]
                    given += count
                    yield rest
                    if more:
                        read(min(count, size - len(coming)), coming, coming_from)
                if more:
                    read(size - len(coming), coming, coming_from)
                start, number, given = end, number + 1, 0

        def position() -> Position:
            return start, expected if given else 0, number, given - length_hint(rest)

        def origin() -> Origin:
            return origins[order[given - length_hint(rest) - 1]] if order else None

        return Cursor.of_runs(runs(), position, origin, source.holes)
