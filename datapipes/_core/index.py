"""Reading a pipe at any place: the arithmetic is done for many items at once, and the loading later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datapipes._core.cursor import Holes
from datapipes._util.errors import Origin
from datapipes._util.permutation import Places

Fetch = Callable[[int, int], list[Any]]

# Places whose arithmetic is done together: enough to hide the fixed cost of NumPy's calls.
BLOCK = 4096


@dataclass(slots=True)
class Index:
    """Random access to a pipe.

    `select(places)` does the arithmetic for many item numbers at once and returns `fetch`; `fetch(a, b)`
    then loads the items at `places[a:b]`. A `length` of None is endless. `user_code` says that fetching may
    be slow or draw random numbers.
    """

    length: int | None
    select: Callable[[Places], Fetch]
    origin: Callable[[int], Origin]
    user_code: bool
    holes: Holes = Holes.NONE
    only_moves: bool = False  # its `fetch` is another index's, so there is nothing to time

    def through(self, length: int | None, move: Callable[[Places], Places]) -> Index:
        """The index whose item p is this one's item `move(p)`."""
        return Index(
            length,
            lambda places: self.select(move(places)),
            lambda place: self.origin(int(move(np.array([place], np.int64))[0])),
            self.user_code,
            self.holes,
            only_moves=True,
        )


def joined(
    length: int | None,
    locate: Callable[[Places], tuple[Places, Places]],
    part: Callable[[int], Index],
    like: Sequence[Index],
) -> Index:
    """An index made of parts that are `like` these. `locate` gives each item's part and its place in it."""

    def select(places: Places) -> Fetch:
        which, local = locate(places)
        fetches: dict[int, Fetch] = {}
        turns = np.empty(len(places), np.int64)
        for number in np.unique(which).tolist():
            mine = np.flatnonzero(which == number)
            fetches[number] = part(number).select(local[mine])
            turns[mine] = np.arange(len(mine))
        numbers, offsets = which.tolist(), turns.tolist()

        def fetch(start: int, stop: int) -> list[Any]:
            spans: dict[int, list[int]] = {}
            for number, offset in zip(numbers[start:stop], offsets[start:stop]):
                spans.setdefault(number, [offset, offset])[1] = offset + 1
            loaded = {number: iter(fetches[number](*span)) for number, span in spans.items()}
            return [next(loaded[number]) for number in numbers[start:stop]]

        return fetch

    def origin(place: int) -> Origin:
        which, local = locate(np.array([place], np.int64))
        return part(int(which[0])).origin(int(local[0]))

    return Index(
        length, select, origin, any(each.user_code for each in like), max(each.holes for each in like)
    )
