"""Counts and times each stage, and applies its `on_error`, so that stages need no code for either."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter, length_hint
from time import perf_counter
from typing import Any, TypeVar

from datapipes._core.base import label, plan_of, traits_of
from datapipes._core.cursor import HOLE
from datapipes._core.graph import walk
from datapipes._core.index import FetchBatch
from datapipes._core.skips import OnError, Skips, check_skippable
from datapipes._core.traits import UNPLANNED
from datapipes._errors.errors import Origin, add_note, blame
from datapipes._samples.collate import Allocate
from datapipes._threads.profiling import Profile
from datapipes._torch_shim import IterPipe

T = TypeVar("T")
Counts = dict[int, tuple[Any, ...]]  # by node: the sums of a `Count`, and its `furthest`

_sums_of = attrgetter("items", "seconds", "passed", "skipped", "dropped", "truncated", "hits", "furthest")


class Count:
    """What one stage did. `passed` counts the successes of a stage that may skip, and `hits` a cache's."""

    __slots__ = ("dropped", "furthest", "hits", "items", "passed", "seconds", "skipped", "truncated")

    def __init__(self) -> None:
        self.furthest = 0
        self.clear()

    def clear(self) -> None:
        self.items = self.passed = self.skipped = self.dropped = self.truncated = self.hits = 0
        self.seconds = 0.0

    def reach(self, items: int) -> None:
        """The reading has come so far into the stage's outputs, counting those that others read."""
        self.furthest = max(self.furthest, items)


class Clock:
    """The seconds already charged to stages on one thread; a stage's own time leaves these out."""

    __slots__ = ("charged", "muted")

    def __init__(self) -> None:
        self.charged = 0.0
        # The thread is passing over other readers' items, so what is skipped or dropped is theirs to count.
        self.muted = False

    def mutely(self, work: Callable[..., T], *args: Any) -> T:
        before, self.muted = self.muted, True
        try:
            return work(*args)
        finally:
            self.muted = before


class Tally(defaultdict[int, Count]):
    """The counts of all stages, by node, and the time on each line of users' code."""

    def __init__(self) -> None:
        super().__init__(Count)
        self.profile = Profile()

    def drain(self) -> Counts:
        """Return what was counted since the last call."""
        counts = {}
        for node, count in list(self.items()):
            counts[node] = _sums_of(count)
            count.clear()
        return counts

    def add(self, counts: Counts) -> None:
        """Add another tally's drained counts."""
        for node, (items, seconds, passed, skipped, dropped, truncated, hits, furthest) in counts.items():
            count = self[node]
            count.items += items
            count.seconds += seconds
            count.passed += passed
            count.skipped += skipped
            count.dropped += dropped
            count.truncated += truncated
            count.hits += hits
            count.reach(furthest)


def _key_of(pipe: IterPipe) -> int:
    plan = plan_of(pipe)
    return id(pipe) if plan is UNPLANNED else plan.node


class Meter:
    """Measures one stage on one thread."""

    __slots__ = ("_clock", "_key", "_pipe", "_skips", "count")

    def __init__(self, pipe: IterPipe, meters: Meters) -> None:
        self._pipe, self._key = pipe, _key_of(pipe)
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
        self.count.passed += 1

    def drop(self, samples: int) -> None:
        """The stage has left out so many samples on purpose."""
        if not self._clock.muted:
            self.count.dropped += samples

    def failed(self, on_error: OnError, error: Exception, origin: Origin, item: Any) -> None:
        """Apply `on_error`: raise, or return if the sample is to be skipped."""
        error = blame(error, label(self._pipe), origin, item)
        if on_error == "raise":
            raise error
        check_skippable(error, on_error, traits_of(self._pipe).user_code)
        if callable(on_error):
            on_error(error)
        counts = not self._clock.muted
        self._skips.last = error, item
        self._skips.failed(self._key, error, counts)
        self.count.skipped += counts


@dataclass(frozen=True, slots=True)
class Meters:
    """Where the measurements of one pass go."""

    tally: Tally = field(default_factory=Tally)
    clock: Clock = field(default_factory=Clock)
    skips: Skips = field(default_factory=Skips)


def unless_all_failed(items: Iterator[T], root: IterPipe, meters: Meters) -> Iterator[T]:
    """The items of a whole pass over `root`, and then an error if a stage has skipped all that it got."""
    stages = [stage for stage in walk(root) if traits_of(stage).skips]
    return _checked_at_the_end(items, stages, meters) if stages else items


def _checked_at_the_end(items: Iterator[T], stages: list[IterPipe], meters: Meters) -> Iterator[T]:
    counts = [meters.tally[_key_of(stage)] for stage in stages]
    before = [(count.passed, count.skipped) for count in counts]
    yield from items
    for stage, count, (passed, skipped) in zip(stages, counts, before):
        if count.passed == passed and count.skipped > skipped:
            message = (
                f"{label(stage)} failed on everything that it got in this pass, so on_error does not take "
                "that for bad data. Check the stage's arguments and its input."
            )
            if (error := meters.skips.first.get(_key_of(stage))) is None:  # it ran in a worker's lane
                raise RuntimeError(f"{message} With on_error='raise' you get its error.")
            add_note(error, message)
            raise error
