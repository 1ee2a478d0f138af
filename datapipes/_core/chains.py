"""Long chains of stages, such as a loop over files builds.

A stage calls its input, so a chain needs a few frames for each stage, and Python allows 1,000 in all. The
recursion limit is therefore raised for a long chain, though never so far that the C stack could overflow.
A long chain of `concat`, iterable or map-style, is read as one list of parts, and needs no such room.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

_SHORT = 50  # stages that fit the usual limit, which is then left alone
_USUAL_LIMIT, _FRAMES_PER_STAGE = 1000, 8
# A frame takes up to about 400 bytes of a thread's 8 MiB, and twice that before Python 3.11.
_MOST_FRAMES = 16_000 if sys.version_info >= (3, 11) else 8_000
# A shorter chain of concats is read as it is nested, so that `stats()` counts each.
_NESTED_UP_TO = 256
# Where a part is: its place in the concat that holds it, and that concat's path. None at the top.
Path = tuple[int, Any] | None


def make_room(depth: int) -> None:
    """Let a chain of so many stages be read."""
    frames = min(_USUAL_LIMIT + _FRAMES_PER_STAGE * depth, _MOST_FRAMES)
    if depth > _SHORT and frames > sys.getrecursionlimit():
        sys.setrecursionlimit(frames)


class Chained:
    """A built-in stage, which knows how long the chain behind it is."""

    _depth = 1

    def _follow(self, *inputs: object) -> None:
        """Call it with the inputs when the stage is built."""
        self._depth = 1 + max(each._depth if isinstance(each, Chained) else 1 for each in inputs)
        make_room(self._depth)


class Concatenation:
    """Base of the two `Concater` classes. A user's subclass of one is a part like any other."""

    datapipes: tuple[Any, ...]
    _nesting = 1  # the most concats in a row that end in this one

    def _count_nesting(self) -> None:
        self._nesting = 1 + max(each._nesting if self._joins(each) else 0 for each in self.datapipes)

    def _joins(self, pipe: object) -> bool:
        return type(pipe) is type(self) and type(self).__module__.startswith("datapipes.")

    @property
    def _is_long(self) -> bool:
        return self._nesting > _NESTED_UP_TO

    def _leaves(self, pipes: tuple[Any, ...]) -> list[tuple[Any, Path]]:
        """`pipes`, with each concat replaced by all that it joins."""
        leaves: list[tuple[Any, Path]] = []
        waiting: list[tuple[Any, Path]] = [(pipe, (place, None)) for place, pipe in enumerate(pipes)]
        waiting.reverse()
        while waiting:
            pipe, path = waiting.pop()
            if self._joins(pipe):
                waiting += [(part, (place, path)) for place, part in enumerate(pipe.datapipes)][::-1]
            else:
                leaves.append((pipe, path))
        return leaves

    def _parts(self) -> Sequence[Any]:
        return [pipe for pipe, _ in self._leaves(self.datapipes)] if self._is_long else self.datapipes
