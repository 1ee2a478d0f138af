"""Room on Python's stack for long chains of stages, such as a loop over files builds.

A stage calls its input, so a chain needs a few frames for each stage, and Python allows 1,000 in all. The
recursion limit is therefore raised for a long chain, though never so far that the C stack could overflow.
"""

from __future__ import annotations

import sys

_SHORT = 50  # stages that fit the usual limit, which is then left alone
_USUAL_LIMIT, _FRAMES_PER_STAGE = 1000, 8
# A frame takes up to about 400 bytes of a thread's 8 MiB, and twice that before Python 3.11.
_MOST_FRAMES = 16_000 if sys.version_info >= (3, 11) else 8_000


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
