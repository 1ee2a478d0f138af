"""What the tasks of an item pipeline give, and how quick ones share a result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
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
_new = tuple.__new__  # a third of the cost of a named tuple's own constructor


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


def singly(outputs: Iterable[Any], start: int, lent: bool, sent: bool) -> Iterator[Result]:
    """The results of tasks of one item, from the rank's item `start`. Being `sent` is a copy too."""
    copies = lent and not sent
    for stop, output in enumerate(outputs, start + 1):
        yield _new(Result, ([copy_item(output) if copies else output], None, stop, None, ()))


def in_runs(outputs: Iterator[Any], start: int, lent: bool, sent: bool) -> Iterator[Result]:
    """The same in runs. Outputs that must be copied or pickled share one only if they are small and alike."""
    for first in outputs:
        held: Stack | list[Any] = Stack(first, RUN_LENGTH) if lent or sent else []
        unlike, failure = [], None
        try:
            if isinstance(held, list):
                held += _for_a_run(first, outputs)
            else:
                unlike = held.fill(_for_a_run(first, outputs)) if held.is_light else [first]
        except Exception as error:
            failure = error
        if count := len(held):  # also before an error
            yield Run(held, range(start + 1, start + count + 1), start + count)
            start += count
        if failure is not None:
            raise failure
        if unlike:
            yield from singly(chain(unlike, outputs), start, lent, sent)


def _for_a_run(first: Any, outputs: Iterator[Any]) -> Iterator[Any]:
    deadline = perf_counter() + _LONGEST_SECONDS
    yield first
    for output in islice(outputs, RUN_LENGTH - 1):
        yield output
        if perf_counter() > deadline:
            return
