"""Sends items through a row of item stages: each goes through all of them before the next begins.

A user's function may return memory that it writes again later. Within the row that does no harm, and an
output that leaves the row to be kept is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import length_hint
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from datapipes._core.base import holes_of, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import DROP, HOLE, Holes, Marker
from datapipes._core.graph import is_built_in
from datapipes._errors.errors import Origin, add_note, blame
from datapipes._errors.retry import retry
from datapipes._random.rng_streams import RngStream
from datapipes._random.seeds import generator
from datapipes._samples.copying import copies_of, copy_item
from datapipes._torch_shim import DataChunk

if TYPE_CHECKING:
    from datapipes._core.base import Pipe
    from datapipes._core.item_stage import ItemStage

Generators = Callable[[], np.random.Generator]  # makes one sample's generator anew

# Timing a call costs 0.3 µs, so of calls this quick only one in 17 is timed.
_QUICK_SECONDS, _UNTIMED_ITEMS = 5e-6, 16
# The first and the longest pause before a retry: shorter than for a server, since most stages call none.
_PAUSES = 0.05, 5.0


def lends(stage: Pipe[Any]) -> bool:
    """Whether a stage's outputs come from users' code, which may still hold them."""
    return stage._declare().lends or not is_built_in(stage)


class _Call:
    """Calls one item stage with its sample's generator, its retries and its `on_error`."""

    def __init__(self, ctx: ReadContext, stage: ItemStage[Any], origin: Callable[[int], Origin]) -> None:
        self.stage, self._origin = stage, origin
        self.function, self.meter, self.lends = stage._function(ctx), ctx.meter(stage), lends(stage)
        self._generators = ctx.generators(stage) if stage._traits.takes_rng else None
        self.simple = self._generators is None and not stage.retries and stage.on_error == "raise"
        self.seconds = 0.0  # that the last timed call took

    def blamed(self, error: Exception, number: int, item: Any) -> Exception:
        note = "" if self.stage._each else self.stage._batch_note
        if note and isinstance(item, DataChunk) and isinstance(error, TypeError | AttributeError):
            add_note(error, note)
        return blame(error, label(self.stage), self._origin(number), item)

    def __call__(self, item: Any, number: int, rng: Generators | None = None) -> Any:
        """The output for sample `number`, DROP, or HOLE if it failed and is skipped."""
        stage, meter, start = self.stage, self.meter, perf_counter()
        if rng is None and self._generators is not None:
            rng = partial(self._generators, number)
        try:
            output = (
                retry(partial(self._try, item, rng), stage.retries, pauses=_PAUSES)
                if stage.retries
                else self._try(item, rng)
            )
        except Exception as error:
            meter.failed(stage.on_error, self.blamed(error, number, item), None, item)
            output = HOLE
        else:
            if stage.on_error != "raise":
                meter.passed()
            if output is DROP:
                meter.drop(1)
        self.seconds = perf_counter() - start
        meter.charge(self.seconds, type(output) is not Marker)
        return output

    def _try(self, item: Any, rng: Generators | None) -> Any:
        return self.function(item) if rng is None else self.function(item, rng())

    def batch_key(self, number: int) -> int | None:
        """What the generators of the samples of batch `number` follow from, if the stage takes any."""
        return None if self._generators is None else int(self._generators(number).integers(1 << 63))


def _sample_by_sample(calls: list[_Call], item: Any, number: int) -> Any:
    """For stages in a row that take a batch apart. A batch that loses all its samples is lost too."""
    while not calls[0].stage._is_batch(item):
        item, calls = calls[0](item, number), calls[1:]
        if not calls or type(item) is Marker:
            return item
    keys, copies = [call.batch_key(number) for call in calls], any(call.lends for call in calls)
    outputs, lost = [], None
    for place, sample in enumerate(item):
        for call, key in zip(calls, keys):
            sample = call(sample, number, None if key is None else partial(generator, key, place))
            if type(sample) is Marker:
                lost = sample
                break
        else:
            outputs.append(copy_item(sample) if copies else sample)
    if lost is not None and not outputs:
        return lost
    return DataChunk(outputs) if isinstance(item, DataChunk) else outputs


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
        self._steps: list[Callable[[Any, int], Any]] = []
        for each, group in groupby(self._calls, lambda call: call.stage._each):
            calls = list(group)
            self._steps += [partial(_sample_by_sample, calls)] if each else calls
        self.holes = max([holes, *map(holes_of, stages)])
        self.filters = any(stage._traits.filters for stage in stages)
        self.loses = bool(self.holes) or self.filters
        self.idle = not stages
        self._calls_users = any(stage._declare().user_code for stage in stages)
        self._lends = False
        for call in self._calls:
            own = call.lends and not call.stage._each
            self._lends = own or (self._lends and not call.stage._declare().stacks)
        self._simple = all(call.simple and not call.stage._each for call in self._calls)
        self._untimed = 0  # items to come that the last timed one has been charged for

    def lends(self, given_lent: bool = False) -> bool:
        """Whether the outputs of `run` must be copied to be kept."""
        return self._lends or (given_lent and not self._calls_users)

    def run(
        self,
        items: Iterable[Any],
        numbers: Iterable[int],
        lent: bool = False,
        rng: RngStream | None = None,
        interval: int = 0,
    ) -> Iterator[Any]:
        """The outputs, uncopied. Items that a dataset has `lent` are copied if users' code gets them.

        Reading an item may run other code, so `rng` is then entered again, or seeded every `interval`.
        """
        steps = [(call.meter.count, call) for call in self._calls]
        for item, number in zip(map(copy_item, items) if lent and self._calls_users else items, numbers):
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
                        call.meter.drop(1)
                        break
                    count.items += 1
            yield item

    def one(self, item: Any, number: int) -> Any:
        """The output for one item, uncopied."""
        for step in self._steps:
            if type(item) is Marker:
                break
            item = step(item, number)
        return item

    def kept(self, items: list[Any], numbers: Sequence[int]) -> list[Any]:
        """The outputs for a list, as the caller's own."""
        keep = copies_of if self._lends else list
        if len(self._calls) != 1 or not self._simple or self.loses:
            return keep(self.run(items, numbers))
        (call,), left, start = self._calls, iter(items), perf_counter()
        try:  # the same, at half the cost for each line of a text
            if len(outputs := keep(map(call.function, left))) < len(items):
                raise StopIteration  # the function did, and `map` took it for the end
        except Exception as error:
            place = len(items) - 1 - length_hint(left)
            raise call.blamed(error, numbers[place], items[place])  # noqa: B904
        call.meter.charge(perf_counter() - start, len(outputs))
        return outputs

    def _timed(self, item: Any, number: int) -> Any:
        """One item of `run`. If its calls were very quick, their times stand for the next ones."""
        item = self.one(item, number)
        if self._simple and all(call.seconds < _QUICK_SECONDS for call in self._calls):
            self._untimed = _UNTIMED_ITEMS
            for call in self._calls:
                call.meter.charge(call.seconds * _UNTIMED_ITEMS, 0)
                call.seconds = 0.0
        return item
