"""Counts and times each stage, and applies its `on_error`, so that stages need no code for either."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import length_hint
from time import perf_counter
from typing import Any, TypeVar

from datapipes._core.base import label, plan_of
from datapipes._core.cursor import HOLE
from datapipes._core.index import FetchBatch
from datapipes._core.skips import OnError, Skips
from datapipes._core.traits import UNPLANNED
from datapipes._errors.errors import Origin, blame
from datapipes._samples.collate import Allocate
from datapipes._threads.profiling import Profile
from datapipes._torch_shim import IterPipe

T = TypeVar("T")
Counts = dict[int, tuple[int, float, int, int, int, int]]


class Count:
    """What one stage did."""

    __slots__ = ("dropped", "furthest", "items", "seconds", "skipped", "truncated")

    def __init__(self) -> None:
        self.items = 0
        self.seconds = 0.0
        self.skipped = 0
        self.dropped = 0
        self.truncated = 0
        self.furthest = 0

    def reach(self, items: int) -> None:
        """The reading has come so far into the stage's outputs, counting those that others read."""
        self.furthest = max(self.furthest, items)


class Clock:
    """The seconds already charged to stages on one thread; a stage's own time leaves these out."""

    __slots__ = ("charged",)

    def __init__(self) -> None:
        self.charged = 0.0


class Tally(defaultdict[int, Count]):
    """The counts of all stages, by node, and the time on each line of users' code."""

    def __init__(self) -> None:
        super().__init__(Count)
        self.profile = Profile()

    def drain(self) -> Counts:
        """Return what was counted since the last call."""
        counts = {}
        for node, count in list(self.items()):
            counts[node] = (
                count.items,
                count.seconds,
                count.skipped,
                count.dropped,
                count.truncated,
                count.furthest,
            )
            count.items = count.skipped = count.dropped = count.truncated = 0
            count.seconds = 0.0
        return counts

    def add(self, counts: Counts) -> None:
        """Add another tally's drained counts."""
        for node, (items, seconds, skipped, dropped, truncated, furthest) in counts.items():
            count = self[node]
            count.items += items
            count.seconds += seconds
            count.skipped += skipped
            count.dropped += dropped
            count.truncated += truncated
            count.reach(furthest)


class Meter:
    """Measures one stage on one thread."""

    __slots__ = ("_clock", "_key", "_pipe", "_skips", "count")

    def __init__(self, pipe: IterPipe, meters: Meters) -> None:
        plan = plan_of(pipe)
        self._pipe, self._key = pipe, id(pipe) if plan is UNPLANNED else plan.node
        self._clock, self._skips, self.count = meters.clock, meters.skips, meters.tally[self._key]

    def charge(self, seconds: float, outputs: int) -> None:
        self._clock.charged += seconds
        self.count.seconds += seconds
        self.count.items += outputs

    def timed(self, function: Callable[..., T], size: Callable[[T], int]) -> Callable[..., T]:
        """`function`, with its own time and the `size` of its results charged to the stage."""
        clock, count = self._clock, self.count

        def timed(*args: Any) -> T:
            start = perf_counter() - clock.charged
            result = function(*args)
            own = perf_counter() - clock.charged - start
            clock.charged += own  # `charge`, written out: this may run for each item
            count.seconds += own
            count.items += size(result)
            return result

        return timed

    def timed_batches(self, fetch: FetchBatch) -> FetchBatch:
        timed = self.timed(fetch, lambda batch: 0)

        def counted(start: int, stop: int, allocate: Allocate | None) -> Any:
            if (batch := timed(start, stop, allocate)) is not None:
                self.count.items += stop - start
            return batch

        return counted

    def timed_items(self, items: Iterator[Any], in_blocks: bool = False) -> Iterator[Any]:
        """The same for a stream, whose errors also get the stage's name."""
        clock, count = self._clock, self.count
        try:
            start = perf_counter() - clock.charged
            for item in items:
                own = perf_counter() - clock.charged - start
                clock.charged += own  # `charge`, written out: this may run for each line of a text
                count.seconds += own
                count.items += length_hint(item) if in_blocks else item is not HOLE
                yield item
                start = perf_counter() - clock.charged
        except Exception as error:
            blame(error, label(self._pipe))
            raise

    def passed(self) -> None:
        """A stage that may skip has got through a sample."""
        self._skips.passed(self._key)

    def failed(self, on_error: OnError, error: Exception, origin: Origin, item: Any) -> None:
        """Apply `on_error`: raise, or return if the sample is to be skipped."""
        error = blame(error, label(self._pipe), origin, item)
        if on_error == "raise":
            raise error
        if callable(on_error):
            on_error(error)
        self._skips.failed(self._key, error)
        self.count.skipped += 1


@dataclass(frozen=True, slots=True)
class Meters:
    """Where the measurements of one pass go."""

    tally: Tally = field(default_factory=Tally)
    clock: Clock = field(default_factory=Clock)
    skips: Skips = field(default_factory=Skips)
