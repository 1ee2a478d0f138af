"""The `shuffle` stage: a permutation of all indices where possible, otherwise windows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

from datapipes._core.cursor import Cursor, Index, Position, counts_in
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
_READ_RUN = 32


class Shuffler(Shuffling, Stage[T_co]):
    """Give the items in a new order in each epoch.

    With no `buffer_size`, an indexed input is permuted as a whole, in constant memory. Otherwise the
    items are shuffled within windows of `buffer_size`, by default 10,000.

    >>> sorted(Shuffler(range(5)))
    [0, 1, 2, 3, 4]
    """

    _stage_kind = Kind.GROUP
    _stage_name = "shuffle"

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
        """The position: the input's at both ends of the window, its number, and its outputs so far."""
        start, end, number, given = at or (None, None, 0, 0)
        source = run.open(self.datapipe, start, holes=True)
        size, key = self.buffer_size or DEFAULT_WINDOW, run.key(self)
        origin: Origin = None

        def read(count: int) -> list[tuple[Any, Origin]]:
            where = source.origin
            return [(item, where()) for item in islice(source.items, count)]

        def items() -> Iterator[Any]:
            nonlocal start, end, number, given, origin
            window = read(size)
            # A window with other contents would repeat some samples and lose others.
            if given and (given > len(window) or counts_in(source.position()) != counts_in(end)):
                raise changed_data(self)
            while window:
                end = source.position()
                more = len(window) == size
                # Reversed, so that each item is let go as it is given.
                window = [
                    window[place]
                    for place in shuffled(len(window), derive(key, number))[given:][::-1].tolist()
                ]
                coming: list[tuple[Any, Origin]] = []
                while window:
                    for _ in range(min(_READ_RUN, len(window))):
                        item, origin = window.pop()
                        given += 1
                        yield item
                    if more:
                        coming += read(min(_READ_RUN, size - len(coming)))
                if more:
                    coming += read(size - len(coming))
                window, start, number, given = coming, end, number + 1, 0

        return Cursor(
            items(), lambda: (start, end if given else None, number, given), lambda: origin, source.holes
        )
