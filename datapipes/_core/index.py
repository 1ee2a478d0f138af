"""Reading a pipe at any place: the arithmetic is done for many items at once, and the loading later."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from datapipes._core.cursor import Holes
from datapipes._core.lazy_fetch import Fetch as Fetch
from datapipes._core.lazy_fetch import combined, is_lent, samples_of
from datapipes._errors.errors import Origin
from datapipes._random.permutation import Places
from datapipes._samples.collate import Allocate
from datapipes._samples.gathering import Gatherer, from_parts, groups

T = TypeVar("T")
FetchBatch = Callable[[int, int, Allocate | None], Any]

# Places whose arithmetic is done together: enough to hide the fixed cost of NumPy's calls.
BLOCK = 4096


class Location(NamedTuple):
    """Where a sample, or a document of a packed row, is stored."""

    source: str  # its name in a blend; otherwise the source as `explain()` shows it
    file: str | None  # None for a list or a dataset
    index: int  # type: ignore[assignment]  # from 0, in that file, list or dataset


Trace = list[list[Location]]  # for each sample of an item, which may be a batch, what it is made of


@dataclass(slots=True)
class Index:
    """Random access to a pipe.

    `select(places)` does the arithmetic for many item numbers at once and returns `fetch`; `fetch(a, b)`
    then loads the items at `places[a:b]`. A `length` of None is endless. `user_code` says that fetching may
    be slow or draw random numbers.

    `gather`, if there is one, is like `select` for whole batches: its `fetch(a, b, allocate)` gives what
    default collation makes of those items, or None if they must be loaded one by one.

    `trace` says what an item is made of. A source without files needs none, since its `origin` tells.
    """

    length: int | None
    select: Callable[[Places], Fetch]
    origin: Callable[[int], Origin]
    user_code: bool
    holes: Holes = Holes.NONE
    only_moves: bool = False  # its `fetch` is another index's, so there is nothing to time
    gather: Callable[[Places], FetchBatch] | None = None
    trace: Callable[[int], Trace] | None = None
    move: Callable[[Places], Places] | None = None  # what `through` was given

    def traced(self, place: int) -> Trace:
        if self.trace is not None:
            return self.trace(place)
        origin = self.origin(place)
        return [[] if origin is None else [Location(origin[0], None, origin[2])]]

    def through(self, length: int | None, move: Callable[[Places], Places]) -> Index:
        """The index whose item p is this one's item `move(p)`."""
        gather = self.gather

        def moved(place: int) -> int:
            return int(move(np.array([place], np.int64))[0])

        return Index(
            length,
            lambda places: self.select(move(places)),
            lambda place: self.origin(moved(place)),
            self.user_code,
            self.holes,
            only_moves=True,
            gather=gather and (lambda places: gather(move(places))),
            trace=lambda place: self.traced(moved(place)),
            move=move,
        )


def gathering(gatherer: Gatherer | None) -> Callable[[Places], FetchBatch] | None:
    """The `gather` of a source's index."""
    if gatherer is None:
        return None
    return lambda places: lambda start, stop, allocate: gatherer(places[start:stop], allocate)


def joined(
    length: int | None,
    locate: Callable[[Places], tuple[Places, Places]],
    part: Callable[[int], Index],
    like: Sequence[Index],
) -> Index:
    """An index made of parts that are `like` these. `locate` gives each item's part and its place in it."""

    def divided(places: Places, prepare: Callable[[Index, Places], T]) -> tuple[Places, Places, dict[int, T]]:
        """Each item's part, its turn among the items of that part, and what each part makes of its own."""
        which, local = locate(places)
        prepared, turns = {}, np.empty(len(places), np.int64)
        for number, mine in groups(which):
            prepared[number] = prepare(part(number), local[mine])
            turns[mine] = np.arange(len(mine))
        return which, turns, prepared

    def gather(places: Places) -> FetchBatch:
        which, turns, fetches = divided(places, lambda index, local: index.gather and index.gather(local))

        def fetch(start: int, stop: int, allocate: Allocate | None) -> Any:
            def of_part(number: int, mine: Places, memory: Allocate | None) -> Any:
                first, own = int(turns[start + mine[0]]), fetches[number]
                return own and own(first, first + len(mine), memory)

            return from_parts(which[start:stop], of_part, allocate)

        return fetch

    def select(places: Places) -> Fetch:
        which, turns, fetches = divided(places, lambda index, local: index.select(local))
        numbers, offsets = which.tolist(), turns.tolist()

        def samples(start: int, stop: int) -> Iterator[Any]:
            spans: dict[int, list[int]] = {}
            for number, offset in zip(numbers[start:stop], offsets[start:stop]):
                spans.setdefault(number, [offset, offset])[1] = offset + 1
            loaded = {number: samples_of(fetches[number], *span) for number, span in spans.items()}
            return map(next, map(loaded.__getitem__, numbers[start:stop]))

        return combined(list(fetches.values()), samples, any(map(is_lent, fetches.values())))

    def found(place: int) -> tuple[Index, int]:
        which, local = locate(np.array([place], np.int64))
        return part(int(which[0])), int(local[0])

    def origin(place: int) -> Origin:
        index, local = found(place)
        return index.origin(local)

    user_code, holes = any(each.user_code for each in like), max(each.holes for each in like)
    return Index(
        length,
        select,
        origin,
        user_code,
        holes,
        gather=gather if all(each.gather for each in like) else None,
        trace=lambda place: Index.traced(*found(place)),
    )
