"""Reading a pipe in order, from a position that an earlier pass reported."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from datapipes._core.position import Position
from datapipes._errors.errors import ChangedDataError, Origin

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


class Holes(enum.IntEnum):
    """Which of the items that a stream has lost are still in it, as `HOLE`."""

    NONE = 0
    ERRORS = 1  # those that failed. For an epoch that began without `on_error`, and was resumed with it
    ALL = 2  # also those that a filter has dropped


def _unknown() -> Origin:
    return None


@dataclass(slots=True)
class Cursor:
    """One pass over a pipe.

    Before, between and after the items, `position()` tells where a new cursor must start to give exactly
    the rest. `origin()` tells where the last item came from.
    """

    items: Iterator[Any]
    position: Callable[[], Position]
    origin: Callable[[], Origin] = _unknown
    holes: Holes = Holes.NONE
    blocks: Iterator[Iterator[Any]] | None = None  # what `items` chains, if it was made by `of_blocks`
    # In place of `items`, where it is quicker: the next n items, or all that are left, and their origins.
    take: Take | None = None
    # Where nothing need be loaded for it: pass over the next item, and say whether there was one.
    skip: Callable[[], bool] | None = None

    @classmethod
    def of_blocks(
        cls,
        blocks: Iterator[Iterator[Any]],
        position: Callable[[], Position],
        origin: Callable[[], Origin],
        holes: Holes,
    ) -> Cursor:
        """A cursor over iterators of lists. It blocks no Python code per item, not even for timing."""
        return cls(chain.from_iterable(blocks), position, origin, holes, blocks)

    def __iter__(self) -> Iterator[Any]:
        return self.items

    def without_holes(self) -> Iterator[Any]:
        return (item for item in self.items if item is not HOLE) if self.holes else self.items


def verified(items: Iterator[Any]) -> Iterator[Any]:
    """Read the first item now, so that changed data raises before any is delivered. Other errors wait."""
    try:
        return chain(list(islice(items, 1)), items)
    except ChangedDataError:
        raise
    except Exception as error:
        return _raising(error)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def verify_together(cursors: list[Cursor], marks: Sequence[Position]) -> list[Cursor]:
    """Resumed inputs that take turns. The first to be read has all the others check their data too."""
    streams = [cursor.items for cursor in cursors]
    held: dict[int, Position] = {}  # the positions of those that have read one item ahead
    waiting = [place for place, mark in enumerate(marks) if mark is not None]

    def wrapped(place: int, cursor: Cursor) -> Cursor:
        def items() -> Iterator[Any]:
            while waiting:
                if (other := waiting.pop()) != place:
                    held[other] = cursors[other].position()
                    streams[other] = verified(streams[other])
            held.pop(place, None)
            yield from streams[place]

        return Cursor(items(), lambda: held[place] if place in held else cursor.position(), cursor.origin)

    by_index = all(cursor.skip for cursor in cursors)  # such inputs have nothing to check
    return [wrapped(*pair) for pair in enumerate(cursors)] if waiting and not by_index else cursors
