"""Lets quick tasks of one item each share a record, since a record costs more than such an item does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

from datapipes._core.guard import HELD_TOGETHER
from datapipes._core.index import Fetch
from datapipes._core.position import Position
from datapipes._samples.columns import as_columns
from reading_service._protocol.remote_error import RemoteError

Outcomes = Sequence[tuple[int, RemoteError | None]]
# A task's outputs, the rank's item count after each of them (None: as after the task), that count after the
# task, where the head stood before it, and the outcomes of the stages that may skip.
Result = tuple[Iterable[Any], Sequence[int] | None, int, Position, Outcomes]

# Requests are sized by the tasks before them, so one with this many shows that they are quick.
QUICK_REQUEST = 32
_LONGEST_SECONDS = 0.005  # of a run whose tasks have turned slow


class Run(NamedTuple):
    """The `Result` of several tasks, which gave one output each."""

    outputs: Iterable[Any]
    ends: range
    stop: int
    mark: Position = None
    outcomes: Outcomes = ()

    @classmethod
    def until(cls, stop: int, outputs: Any) -> Run:
        return cls(outputs, range(stop - len(outputs) + 1, stop + 1), stop)


def fetched_in_runs(fetch: Fetch, start: int, count: int) -> Iterator[Result]:
    """For threads, which seed nothing: `count` items as they are, the first being the rank's item `start`."""
    for first in range(0, count, HELD_TOGETHER):
        stop = min(first + HELD_TOGETHER, count)
        try:
            items = fetch(first, stop)
        except Exception:
            for place in range(first, stop):  # so that the items before the bad one are still delivered
                yield Run.until(start + place + 1, fetch(place, place + 1))
            raise
        yield Run.until(start + stop, items)


def stacked_in_runs(results: Iterator[Result]) -> Iterator[Result]:
    """For processes: the same results, with as many as possible as `Columns`.

    An output waits for its run only if the first was plain, since a guard does not cover other objects.
    """
    if (first := next(results, None)) is None:
        return
    stacks = as_columns(list(first[0])) is not None
    yield first
    while stacks:
        held: list[Any] = []
        deadline = perf_counter() + _LONGEST_SECONDS
        try:
            for result in islice(results, HELD_TOGETHER):
                held.append(result)
                if perf_counter() > deadline:
                    break
        finally:  # the outputs before an error are still delivered
            columns = as_columns([result[0][0] for result in held]) if held else None
            stacks = columns is not None
            yield from [Run.until(held[-1][2], columns)] if stacks else held
    yield from results
