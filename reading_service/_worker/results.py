"""What the tasks of an item pipeline give, and how quick ones share a result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from datapipes._core.position import Position
from datapipes._samples.copying import copy_item
from datapipes._samples.stacking import Stack
from reading_service._protocol.remote_error import RemoteError

# For each stage that may skip, in stream order: its node, and its error or None if it got through a sample.
Outcomes = Sequence[tuple[int, RemoteError | None]]

# Requests are sized by the tasks before them, so one with this many shows that they are quick.
QUICK_REQUEST = 32
RUN_LENGTH = 64
_LONGEST_SECONDS = 0.005  # of a run whose tasks have turned slow


class Result(NamedTuple):
    """What one task gave. Counts are of the rank's items."""

    outputs: Iterable[Any]
    ends: Sequence[int] | None  # the count after each output. None: as after the task
    stop: int  # the count after the task
    mark: Position = None  # where the head stood before it, if it has no index
    outcomes: Outcomes = ()


class Run(Result):
    """The result of several tasks of one item each, since a result costs more than a quick item does."""

    __slots__ = ()
    ends: range


def in_runs(outputs: Iterator[Any], start: int, copies: bool) -> Iterator[Result]:
    """The results of tasks of one item, the first being the rank's item `start`.

    Small outputs that are alike share a `Run`, which copies them. Any other is copied if `copies`.
    """
    stack: Stack | None = None
    stacks, deadline = True, 0.0

    def run() -> list[Result]:
        nonlocal stack, start
        full, stack = stack, None
        if not full:
            return []
        first, start = start, start + len(full)
        return [Run(full, range(first + 1, start + 1), start)]

    try:
        for output in outputs:
            if stacks and stack is None:
                stack, deadline = Stack(output, RUN_LENGTH), perf_counter() + _LONGEST_SECONDS
            if stack is not None and (stacks := stack.is_light and stack.add(output)):
                if len(stack) == RUN_LENGTH or perf_counter() > deadline:
                    yield from run()
                continue
            yield from run()
            start += 1
            yield Result([copy_item(output) if copies else output], None, start)
    except Exception:
        yield from run()  # the outputs before an error are still delivered
        raise
    yield from run()
