"""`blend`: an indexed mixture of named pipes, whose weights may change along the way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from datapipes._core.base import label, level_of
from datapipes._core.context import ReadContext, Seeds, is_indexed
from datapipes._core.cursor import Cursor
from datapipes._core.graph import clone, walk
from datapipes._core.index import Index, Trace, joined
from datapipes._core.lazy_fetch import preceded
from datapipes._core.pipe import IterDataPipe, as_pipe
from datapipes._core.position import Position
from datapipes._core.scheduled import Scheduled
from datapipes._core.seeded import Seeded
from datapipes._core.traits import Kind, Traits
from datapipes._random.permutation import Places
from datapipes._sources.indexed.chunked import pin_side_by_side
from datapipes._stages.combine.schedule import Finder, Schedule, Weights
from datapipes._store.read_ahead import is_probing
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)
# Of many sources, each gives an item now and then. Its arithmetic is done for so many of its items at once.
_RUN = 128


class Blender(Seeded, Scheduled, IterDataPipe[T_co]):
    """The stage that `blend` returns."""

    _stage_name = "blend"
    _traits = Traits(Kind.GROUP, resumes_in_place=True)
    _input_names = ("sources",)

    def __init__(self, sources: Mapping[str, Any], weights: Weights, length: int | None) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise TypeError(
                f"blend() needs its sources by name, as in {{'web': pipe}}, got {sources!r:.100}."
            )
        self._schedule = Schedule.checked(weights, sources, length)
        self.sources = {name: clone(as_pipe(sources[name])) for name in sorted(sources)}
        for name, pipe in self.sources.items():
            if (point := next(filter(level_of, walk(pipe)), None)) is not None:
                raise ValueError(
                    f"The source {name!r} is divided by {label(point)}. Shard once, after blend(), so that "
                    "all ranks count the same items."
                )

    def _detail(self) -> str:
        return ", ".join(self.sources)

    def __len__(self) -> int:
        if self._schedule.length is None:
            raise TypeError("blend() without length= is endless and has no length. Pass one to end it.")
        return self._schedule.length

    def _named_inputs(self) -> Mapping[str, IterPipe]:
        return self.sources

    def _stored_schedule(self) -> Any:
        return self._schedule.to_json()

    def _follow(self, stored: Any) -> None:
        self._schedule = Schedule.from_json(stored)

    def _inputs_read(self, stored: Any, given: int | None) -> set[str]:
        return {name for phase in Schedule.from_json(stored).phases_before(given) for name in phase.shares}

    def _departure(self, stored: Any, given: int | None) -> tuple[str, str] | None:
        saved, now = Schedule.from_json(stored), self._schedule
        if given is None and saved.length != now.length:
            return f"had length={saved.length}, which is now {now.length}", "Restore it"
        if given is not None and now.length is not None and now.length < given:
            return f"has given {given:,} items, and its length is now {now.length:,}", "Raise length="
        for was, present in zip_longest(saved.phases_before(given), now.phases_before(given)):
            if was is None or present is None or (was.start, was.shares) != (present.start, present.shares):
                item = min(phase.start for phase in (was, present) if phase is not None)
                difference = (
                    f"had the weights {saved.weights_at(item)} at item {item:,}, and now has "
                    f"{now.weights_at(item)}"
                )
                phases = {phase.start: phase.weights for phase in saved.phases_before(given)}
                if given is None:
                    return difference, f"Restore weights={phases}"
                phases[given] = now.weights_at(given)
                phases |= {phase.start: phase.weights for phase in now.phases if phase.start > given}
                return difference, f"To change them from item {given:,} on, pass weights={phases}"
        return None

    def _pin(self) -> None:
        pin_side_by_side(walk(self))

    def _prepare(self, consumers: list[IterPipe]) -> None:
        self._indexed(ReadContext(Seeds(0)))

    def _source_index(self, ctx: ReadContext, name: str, lap: int) -> Index:
        index = ctx.lap(lap, endless=True).index(self.sources[name], holes=True)
        if index is None:
            first = next(stage for stage in walk(self.sources[name]) if not is_indexed(stage))
            raise TypeError(
                f"blend() reads by index, and {label(first)} in the source {name!r} cannot be read so. Use "
                "an indexed source and pack_indexed(), move that stage after blend(), or use mix()."
            )
        if index.length == 0:
            raise ValueError(
                f"The source {name!r} of blend() is empty: {label(self.sources[name])} gives no items. "
                "Check its files, or give it no weight."
            )
        return index

    def _indexed(self, ctx: ReadContext) -> Index:
        names = sorted({name for phase in self._schedule.phases for name in phase.shares})
        firsts = [self._source_index(ctx, name, 0) for name in names]
        lengths = np.array([index.length or np.iinfo(np.int64).max for index in firsts], np.int64)
        finder, count = Finder(self._schedule, names, ctx.key(self)), ctx.meter(self).count

        def locate(items: Places) -> tuple[Places, Places]:
            """A part is one lap of one source."""
            which, given = finder.find(items)
            laps, places = np.divmod(given, lengths[which])
            return laps * len(names) + which, places

        @functools.lru_cache(2 * len(names))
        def part(number: int) -> Index:
            lap, which = divmod(number, len(names))
            index = self._source_index(ctx, names[which], lap) if lap else firsts[which]
            own = ctx.meter(self.sources[names[which]]).count
            before = lap * (index.length or 0)
            return _named(_noting(_in_runs(index), lambda place: own.reach(before + place + 1)), names[which])

        return _noting(
            joined(self._schedule.length, locate, part, firsts), lambda item: count.reach(item + 1)
        )

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)


def _in_runs(index: Index) -> Index:
    """`index`, for a reader that asks for a few places in a row, and next for the following ones."""

    def in_runs(prepare: Callable[[Places], Callable[..., Any]]) -> Callable[[Places], Callable[..., Any]]:
        run, whole = range(0), None

        def prepared(places: Places) -> Callable[..., Any]:
            nonlocal run, whole
            if not 0 < len(places) < _RUN // 4 or is_probing():
                return prepare(places)
            first, count = places.item(0), len(places)
            if count > 1 and places.tolist() != list(range(first, first + count)):
                return prepare(places)
            if whole is None or first not in run or first + count > run.stop:
                run = range(first, min(first + _RUN, index.length or first + _RUN))
                whole = prepare(np.arange(run.start, run.stop, dtype=np.int64))
            fetch, skipped = whole, first - run.start
            return lambda start, stop, *allocate: fetch(
                skipped + start, skipped + min(stop, count), *allocate
            )

        return prepared

    # The fetch of users' code may be lazy, which a plain function would hide.
    if index.user_code:
        return index
    return replace(index, select=in_runs(index.select), gather=index.gather and in_runs(index.gather))


def _noting(index: Index, note: Callable[[int], None]) -> Index:
    """`index`, which tells `note` the furthest place of each load."""

    def noting(prepare: Callable[[Places], Callable[..., Any]]) -> Callable[[Places], Callable[..., Any]]:
        def prepared(places: Places) -> Callable[..., Any]:
            numbers = places.tolist()
            return preceded(prepare(places), lambda start, stop: note(max(numbers[start:stop], default=-1)))

        return prepared

    return replace(index, select=noting(index.select), gather=index.gather and noting(index.gather))


def _named(index: Index, name: str) -> Index:
    def trace(place: int) -> Trace:
        return [[found._replace(source=name) for found in sample] for sample in index.traced(place)]

    return replace(index, trace=trace)


def blend(sources: Mapping[str, Any], weights: Weights, length: int | None = None) -> IterDataPipe[Any]:
    """Mix indexed pipes by weight, in an order that is the same on any number of ranks.

    After every 64 items, each source has given its share to within 2. A source is read to its end before
    any of its items repeats, and each such lap has new shuffles. A saved state loads as long as the weights
    agree on the items already given, so a run can get new phases, new sources and another `length`.

    Args:
        sources: the pipes by name. A source's shuffles follow from its name.
        weights: a dict by name, or a dict of those by the item at which each begins. A source that is left
            out, or has the weight 0, rests and keeps its place.
        length: the number of items, over all ranks. Without it, the blend is endless.

    >>> sorted(blend({"a": "xyz", "b": "12"}, {0: {"a": 1}, 3: {"b": 1}}, length=7))
    ['1', '1', '2', '2', 'x', 'y', 'z']
    """
    return Blender(sources, weights, length)
