"""A `Fetch` that calls users' code, and so can also give its samples one at a time, as they are made.

That lets one sample go through all the item stages before the next begins, and lets default collation copy
a sample straight into its batch. Called like any other fetch, it gives a list of samples that are the
caller's own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from datapipes._samples.copying import copies_of

if TYPE_CHECKING:
    from datapipes._core.meters import Meter

S = TypeVar("S", bound=Sized)
Fetch = Callable[[int, int], list[Any]]


@dataclass(slots=True)
class LazyFetch:
    """`lent` says that users' code may still hold the samples, so that whoever keeps one must copy it."""

    samples: Callable[[int, int], Iterator[Any]]
    lent: bool
    meter: Meter | None = None

    def __call__(self, start: int, stop: int) -> list[Any]:
        return self.drained(copies_of if self.lent else list, start, stop)

    def drained(self, consume: Callable[[Iterator[Any]], S], start: int, stop: int) -> S:
        """What `consume` makes of the samples. They are timed together, which is cheaper than one by one."""
        if self.meter is not None:
            consume = self.meter.timed(consume, len)
        return consume(self.samples(start, stop))

    def timed_by(self, meter: Meter) -> LazyFetch:
        return LazyFetch(self.samples if self.meter is None else partial(samples_of, self), self.lent, meter)


def is_lent(fetch: Fetch) -> bool:
    return type(fetch) is LazyFetch and fetch.lent


def samples_of(fetch: Fetch, start: int, stop: int) -> Iterator[Any]:
    """The samples of any fetch, one at a time if it can. They are not copied: ask `is_lent`."""
    if type(fetch) is not LazyFetch:
        return iter(fetch(start, stop))
    samples = fetch.samples(start, stop)
    return samples if fetch.meter is None else fetch.meter.timed_items(samples)


def combined(parts: list[Fetch], samples: Callable[[int, int], Iterator[Any]], lent: bool) -> Fetch:
    """The fetch of a stage whose `samples` come from these parts. It is lazy if one of them is."""
    if LazyFetch in map(type, parts):
        return LazyFetch(samples, lent)
    return lambda start, stop: list(samples(start, stop))


def preceded(fetch: Callable[..., Any], hook: Callable[[int, int], None]) -> Callable[..., Any]:
    """A fetch of samples or batches that calls `hook(start, stop)` first, and is as lazy as it was."""
    load = fetch.samples if type(fetch) is LazyFetch else fetch

    def hooked(start: int, stop: int, *allocate: Any) -> Any:
        hook(start, stop)
        return load(start, stop, *allocate)

    return replace(fetch, samples=hooked) if type(fetch) is LazyFetch else hooked
