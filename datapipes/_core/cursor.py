"""The two ways to read a pipe: in order through a `Cursor`, or at any position through an `Index`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any
from zlib import crc32

import numpy as np

from datapipes._core.errors import Origin
from datapipes._core.permutation import Positions

# None (the start), an int, a string, or lists and dicts of these. Never a sample, never changed in place.
Position = Any
Fetch = Callable[[int, int], list[Any]]
Take = Callable[[int], tuple[list[Any], list[Origin]]]


class Marker:
    """A value that cannot be an item, and is still itself after pickling."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return self._name


DROP = Marker("DROP")  # from an item stage: there is no output for this item
HOLE = Marker("HOLE")  # in a stream: a skipped sample, kept so that its neighbours do not shift
END = Marker("END")


def _unknown() -> Origin:
    return None


@dataclass(slots=True)
class Cursor:
    """One pass over a pipe.

    Before, between and after the items, `position()` tells where a new cursor must start to give exactly
    the rest. `origin()` tells where the last item came from. `holes` says that items may be `HOLE`.
    """

    items: Iterator[Any]
    position: Callable[[], Position]
    origin: Callable[[], Origin] = _unknown
    holes: bool = False
    runs: Iterator[Iterator[Any]] | None = None  # what `items` chains, if it was made by `of_runs`
    # In place of `items`, where it is quicker: the next n items, or all that are left, and their origins.
    take: Take | None = None

    @classmethod
    def of_runs(
        cls,
        runs: Iterator[Iterator[Any]],
        position: Callable[[], Position],
        origin: Callable[[], Origin],
        holes: bool,
    ) -> Cursor:
        """A cursor over iterators of lists. It runs no Python code per item, not even for timing."""
        return cls(chain.from_iterable(runs), position, origin, holes, runs)

    def __iter__(self) -> Iterator[Any]:
        return self.items

    def without_holes(self) -> Iterator[Any]:
        return (item for item in self.items if item is not HOLE) if self.holes else self.items


@dataclass(slots=True)
class Index:
    """Random access to a pipe.

    `select(positions)` does the arithmetic for many positions at once and returns `fetch`;
    `fetch(a, b)` then loads the items at `positions[a:b]`. A `length` of None is endless.
    `user_code` says that fetching may be slow or draw random numbers.
    """

    length: int | None
    select: Callable[[Positions], Fetch]
    origin: Callable[[int], Origin]
    user_code: bool
    only_moves: bool = False  # its `fetch` is another index's, so there is nothing to time

    def through(self, length: int | None, move: Callable[[Positions], Positions]) -> Index:
        """The index whose item p is this one's item `move(p)`."""
        return Index(
            length,
            lambda positions: self.select(move(positions)),
            lambda position: self.origin(int(move(np.array([position], np.int64))[0])),
            self.user_code,
            only_moves=True,
        )


def joined(
    length: int | None,
    locate: Callable[[Positions], tuple[Positions, Positions]],
    part: Callable[[int], Index],
    user_code: bool,
) -> Index:
    """An index made of parts. `locate` gives each position's part and its position in that part."""

    def select(positions: Positions) -> Fetch:
        which, local = locate(positions)
        fetches: dict[int, Fetch] = {}
        places = np.empty(len(positions), np.int64)
        for number in np.unique(which).tolist():
            mine = np.flatnonzero(which == number)
            fetches[number] = part(number).select(local[mine])
            places[mine] = np.arange(len(mine))
        numbers, offsets = which.tolist(), places.tolist()

        def fetch(start: int, stop: int) -> list[Any]:
            spans: dict[int, list[int]] = {}
            for number, offset in zip(numbers[start:stop], offsets[start:stop]):
                spans.setdefault(number, [offset, offset])[1] = offset + 1
            loaded = {number: iter(fetches[number](*span)) for number, span in spans.items()}
            return [next(loaded[number]) for number in numbers[start:stop]]

        return fetch

    def origin(position: int) -> Origin:
        which, local = locate(np.array([position], np.int64))
        return part(int(which[0])).origin(int(local[0]))

    return Index(length, select, origin, user_code)


def find_tagged(position: Position, tag: str) -> Iterator[dict[str, Any]]:
    """The outermost dicts with the key `tag` inside a nested position."""
    if isinstance(position, dict) and tag in position:
        yield position
    elif isinstance(position, dict | list | tuple):
        for part in position.values() if isinstance(position, dict) else position:
            yield from find_tagged(part, tag)


def checksum(position: Position) -> int:
    """Equal for one place, however it was reached or stored. A source's own state, a string, is left out."""
    if isinstance(position, dict | list | tuple):
        parts = position.values() if isinstance(position, dict) else position
        return crc32(repr([checksum(part) for part in parts]).encode())
    return position if isinstance(position, int) else 0
