"""The two ways to send items through a row of item stages.

`by_stage` gives all the items to the first stage, then all to the second. It is the quicker, and needs them
all at hand. `by_item` takes each item through all the stages before it reads the next. Functions that draw
from the global generators get their numbers in another order in each, so one can never replace the other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import length_hint
from time import perf_counter
from typing import TYPE_CHECKING, Any

from datapipes._core.base import holes_of, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import DROP, HOLE, Holes, Marker
from datapipes._core.graph import is_built_in
from datapipes._core.guard import Guard
from datapipes._errors.errors import Origin, blame
from datapipes._errors.retry import retry
from datapipes._random.rng_streams import RngStream

if TYPE_CHECKING:
    from datapipes._core.item_stage import ItemStage

# Timing a call costs 0.3 µs, so of calls this quick only one in 17 is timed.
_QUICK_SECONDS, _UNTIMED_ITEMS = 5e-6, 16
# The first and the longest pause before a retry: shorter than for a server, since most stages call none.
_PAUSES = 0.05, 5.0


class _Call:
    """Calls one item stage with its sample's generator, its retries and its `on_error`."""

    def __init__(self, ctx: ReadContext, stage: ItemStage[Any], origin: Callable[[int], Origin]) -> None:
        self._stage, self._origin = stage, origin
        self.function, self.meter = stage._function(ctx), ctx.meter(stage)
        self._generators = ctx.generators(stage) if stage._traits.takes_rng else None
        self.simple = self._generators is None and not stage.retries and stage.on_error == "raise"
        lends = stage._declare().lends or not is_built_in(stage)
        if lends and not (guard := Guard.of(stage, self.function)).idle:
            self.function = functools.partial(self._through_guard, guard, self.function)

    def _through_guard(self, guard: Guard, function: Callable[..., Any], *arguments: Any) -> Any:
        if guard.idle:
            self.function = function
        return guard.call(function, *arguments)

    def blamed(self, error: Exception, number: int, item: Any) -> Exception:
        return blame(error, label(self._stage), self._origin(number), item)

    def attempted(self, item: Any, number: int) -> Any:
        """The output for sample `number`, DROP, or HOLE if it failed and is skipped."""
        stage, generators = self._stage, self._generators
        if type(item) is Marker:
            return item
        try:
            if stage.retries:
                output = self._retried(item, number)
            elif generators is None:
                output = self.function(item)
            else:
                output = self.function(item, generators(number))
        except Exception as error:
            self.meter.failed(stage.on_error, error, self._origin(number), item)
            return HOLE
        if stage.on_error != "raise":
            self.meter.passed()
        return output

    def _retried(self, item: Any, number: int) -> Any:
        """Apart from `guarded`, which a closure would slow. Each try gets the sample's generator anew."""
        function, generators = self.function, self._generators
        return retry(
            lambda: function(item) if generators is None else function(item, generators(number)),
            self._stage.retries,
            pauses=_PAUSES,
        )


class Executor:
    """Runs `stages` on items that may have `holes`. Each input gives its output, DROP or HOLE.

    `origin` says where the sample with a number came from.
    """

    def __init__(
        self,
        ctx: ReadContext,
        stages: Sequence[ItemStage[Any]],
        origin: Callable[[int], Origin],
        holes: Holes = Holes.NONE,
    ) -> None:
        self._calls = [_Call(ctx, stage, origin) for stage in stages]
        self.holes = max([holes, *map(holes_of, stages)])
        self.filters = any(stage._traits.filters for stage in stages)
        self.loses = bool(self.holes) or self.filters
        self._simple = all(call.simple for call in self._calls)
        self._untimed = 0  # items to come that the last timed one has been charged for

    def by_stage(self, items: list[Any], numbers: Sequence[int]) -> list[Any]:
        for call in self._calls:
            start = perf_counter()
            if call.simple and not self.loses:
                function, left = call.function, iter(items)
                try:
                    items = [function(item) for item in left]
                except Exception as error:
                    place = len(items) - 1 - length_hint(left)
                    raise call.blamed(error, numbers[place], items[place])  # noqa: B904
                outputs = len(items)
            else:
                items = [call.attempted(item, number) for item, number in zip(items, numbers)]
                outputs = sum(type(item) is not Marker for item in items)
            call.meter.charge(perf_counter() - start, outputs)
        return items

    def by_item(
        self, items: Iterable[Any], numbers: Iterable[int], rng: RngStream | None = None, interval: int = 0
    ) -> Iterator[Any]:
        """Reading an item may run other code, so `rng` is then entered again, or seeded every `interval`."""
        steps = [(call.meter.count, call) for call in self._calls]
        for item, number in zip(items, numbers):
            if rng is not None:
                if interval and not number % interval:
                    rng.seed(number)
                else:
                    rng.enter()
            if not self._untimed:
                item = self._timed(item, number)
            elif item is not HOLE:
                self._untimed -= 1
                for count, call in steps:
                    try:
                        item = call.function(item)
                    except Exception as error:
                        raise call.blamed(error, number, item)  # noqa: B904
                    if item is DROP:
                        break
                    count.items += 1
            yield item

    def in_item_order(self, items: list[Any], numbers: Sequence[int]) -> list[Any]:
        """`by_item` for a list. With one stage the two orders are the same."""
        if len(self._calls) == 1 and not self.loses:
            return self.by_stage(items, numbers)
        return list(self.by_item(items, numbers))

    def _timed(self, item: Any, number: int) -> Any:
        """One item of `by_item`. If its calls were very quick, their times stand for the next ones."""
        quick, times = self._simple, []
        for call in self._calls:
            if type(item) is Marker:
                break
            start = perf_counter()
            item = call.attempted(item, number)
            own = perf_counter() - start
            call.meter.charge(own, type(item) is not Marker)
            quick = quick and own < _QUICK_SECONDS
            times.append(own)
        if quick and times:
            self._untimed = _UNTIMED_ITEMS
            for call, own in zip(self._calls, times):
                call.meter.charge(own * _UNTIMED_ITEMS, 0)
        return item
