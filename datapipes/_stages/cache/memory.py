"""Keeping a pipe's items in memory for later passes.

A cache must not change the stream: a worker that was replaced, or a loader that was restored, starts with
an empty one and has to give what the full ones give. So the input is read in a way that does not depend on
the epoch, and an input that is meant to depend on it is not cached.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from datapipes._core.base import holes_of, is_stage, label, length_of, level_of, plan_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE, Cursor
from datapipes._core.graph import walk
from datapipes._core.index import Fetch, Index
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import UNPLANNED, Kind, Traits
from datapipes._errors.errors import Origin, warn
from datapipes._random.permutation import Places
from datapipes._samples.copying import copy_item
from datapipes._stages.order.stability import varies
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)


def _bytes_in(item: Any, depth: int = 4) -> int:
    if isinstance(item, np.ndarray | torch.Tensor):
        return int(item.nbytes)
    if depth and isinstance(item, Mapping | list | tuple):
        parts = item.values() if isinstance(item, Mapping) else item
        return sys.getsizeof(item) + sum(_bytes_in(part, depth - 1) for part in parts)
    return sys.getsizeof(item)


def _kept(item: Any) -> Any:
    if isinstance(item, tuple) and item and hasattr(item[-1], "read") and hasattr(item[-1], "close"):
        raise TypeError("in_memory_cache() cannot keep an open file, which is read only once. Read it first.")
    return copy_item(item)


class _Store:
    """What one process has cached, for each share of the input.

    Workers that end with the epoch `return` their new entries to the training process, from which the next
    workers get them all. Any other store is empty after pickling.
    """

    def __init__(self) -> None:
        self.by_position: dict[Any, dict[int, Any]] = {}
        self.passes: dict[Any, list[tuple[Any, Position, Origin]] | None] = {}  # None: too large
        self.used = 0
        self.returns = False

    def __reduce__(self) -> Any:
        return _Store, (), vars(self) if self.returns else None


class InMemoryCacheHolder(Stage[T_co]):
    """Keep the items in memory, up to `size` MiB in each process, and give copies of them in later passes.

    An indexed input stays indexed and is cached item by item. Any other is cached by its first whole pass,
    if that fits. After a shuffle, a mix or a `random_map` nothing is cached, with a warning: put them later.

    >>> once = InMemoryCacheHolder(iter("ab"))
    >>> list(once), list(once)
    (['a', 'b'], ['a', 'b'])
    """

    _stage_name = "in_memory_cache"
    _traits = Traits(Kind.GROUP, scans_index=True)
    _warned: str | None = None
    _known_obstacle: str | None = None  # found in the whole graph, of which a worker may have only a part

    def __init__(self, source_dp: Any, size: float | None = None) -> None:
        super().__init__(source_dp)
        if size is not None and not size > 0:
            raise ValueError(f"size must be a positive number of MiB, or None, got {size!r}.")
        self.size = size
        self._store = _Store()

    def __len__(self) -> int:
        try:
            return length_of(self.datapipe)
        except TypeError:
            # A loader's length must not depend on which process has filled its cache.
            filled = self._store.passes.get(self._reader_key(ReadContext()))
            if filled is None or self._stage_plan is not UNPLANNED:
                raise
            return sum(item is not HOLE for item, _, _ in filled)

    def _prepare(self, consumers: list[IterPipe]) -> None:
        self._store = _Store()  # adapters may have changed this copy's input
        self._warned = self._known_obstacle = None
        self._known_obstacle = self._obstacle()
        self._warn_if_idle()

    def _obstacle(self) -> str | None:
        """What keeps the input from being cached, if anything."""
        for stage in walk(self.datapipe):
            plan, traits = plan_of(stage), traits_of(stage)
            if varies(stage) or traits.dispatches or (plan.supplied and plan.supplied_always):
                return f"{label(stage)} runs in every epoch. Put the cache before it"
            if self._stage_plan is not UNPLANNED and plan.node < 0:  # it stands for the workers' output
                return "it runs once per rank. Put it before header(), enumerate() and device stages"
        return self._known_obstacle

    def _warn_if_idle(self) -> None:
        if (obstacle := self._obstacle()) is not None and obstacle != self._warned:
            self._warned = obstacle
            warn(f"in_memory_cache() caches nothing, because {obstacle}.")

    def _reader_key(self, ctx: ReadContext) -> Any:
        """What tells apart the readers in one process that get different items."""
        applied = [traits_of(stage).applied_shard for stage in walk(self.datapipe) if level_of(stage)]
        reader = ctx.reader
        place = (reader.lane, reader.lanes, reader.rank, reader.ranks, *applied) if applied else ()
        return ctx.seeds.salt, *place

    def _is_ready(self, ctx: ReadContext) -> bool:
        """Lanes that are dealt their items must all ask for them, or none: the others' would pile up."""
        if not any(plan_of(stage).supplied for stage in walk(self.datapipe)):
            return True
        reader = ctx.reader
        kept = [key[2:5] for key, entries in list(self._store.passes.items()) if entries is not None]
        return kept.count((reader.lanes, reader.rank, reader.ranks)) >= reader.lanes // reader.ranks

    def _timeless(self, ctx: ReadContext) -> ReadContext:
        return ctx if ctx.plain else replace(ctx, seeds=replace(ctx.seeds, seed=0, laps=()))

    def _fits(self, more: int) -> bool:
        return self.size is None or self._store.used + more <= self.size * 2**20

    def _keep(self, ctx: ReadContext, *entry: Any) -> None:
        self._put(*entry)
        if self._store.returns and ctx.links.report is not None:
            with suppress(Exception):  # what cannot be pickled is made again in the next epoch
                report: Callable[[str, Any], None] = ctx.links.report
                report(self._report_key, pickle.dumps(entry, pickle.HIGHEST_PROTOCOL))

    def _put(self, share: Any, position: int | None, value: Any, size: int) -> None:
        """Store an item at its position, or without one a whole pass."""
        store, fits = self._store, self._fits(size)
        entries: dict[Any, Any] = (
            store.passes if position is None else store.by_position.setdefault(share, {})
        )
        if (key := share if position is None else position) not in entries and (fits or position is None):
            entries[key] = value if fits else None
            store.used += size if fits else 0

    @property
    def _report_key(self) -> str:
        return f"cached by stage {self._stage_plan.node}"

    def _returned_to(self, listeners: dict[str, Callable[[Any], None]]) -> None:
        """In the training process: have workers report their new entries, and `listeners` store them."""
        self._store.returns = True
        listeners[self._report_key] = lambda data: self._put(*pickle.loads(data))

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if self._obstacle() is not None:
            return ctx.index(self.datapipe)
        upstream, store = self._timeless(ctx), self._store
        if (source := upstream.index(self.datapipe)) is None:
            return None
        cached = store.by_position.setdefault(share := self._reader_key(ctx), {})
        owner = ctx.seeds.owner if source.user_code else None
        key = upstream.key(self) if owner else 0

        def load(fetch: Fetch, place: int, position: int) -> Any:
            if position in cached:
                return copy_item(cached[position])
            if owner is None:
                (item,) = fetch(place, place + 1)
            else:  # the draws of later stages must be the same after a miss as after a hit
                state = owner.access.save()
                try:
                    owner.access.seed(key, position)
                    (item,) = fetch(place, place + 1)
                finally:
                    owner.access.load(state)
            if self._fits(size := 0 if self.size is None else _bytes_in(item)):
                self._keep(ctx, share, position, _kept(item), size)
            return item

        def select(positions: Places) -> Fetch:
            fetch, numbers = source.select(positions), positions.tolist()
            return lambda start, stop: [load(fetch, place, numbers[place]) for place in range(start, stop)]

        return Index(source.length, select, source.origin, source.user_code, trace=source.traced)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        if self._obstacle() is not None:
            self._warn_if_idle()
            return ctx.open(self.datapipe, at, holes=True)
        if (index := self._indexed(ctx)) is not None:
            return ctx.scan(self, index, at)
        if at is not None and not (isinstance(at, list | tuple) and len(at) == 2 and type(at[0]) is int):
            # Format 1, saved on threads, has only the input's position. The pass goes on without the cache.
            return self._timeless(ctx).open(self.datapipe, at, holes=True)
        given, mark = at or (0, None)
        store, key = self._store, self._reader_key(ctx)
        origin: Origin = None

        def from_memory(entries: list[tuple[Any, Position, Origin]]) -> Iterator[Any]:
            nonlocal given, mark, origin
            while given < len(entries):
                item, mark, origin = entries[given]
                given += 1
                yield copy_item(item)

        def from_input(source: Cursor) -> Iterator[Any]:
            nonlocal given, mark, origin
            entries: list[Any] | None = None if given or key in store.passes else []
            size = 0
            for item in source.items:
                given, mark, origin = given + 1, source.position(), source.origin()
                if entries is not None:
                    entries.append((_kept(item), mark, origin))
                    if self.size is not None and not self._fits(size := size + _bytes_in(item)):
                        warn(f"in_memory_cache(size={self.size}) is too small for a pass, so it is not used.")
                        entries = None
                        self._keep(ctx, key, None, None, 0)
                yield item
            if entries is not None and key not in store.passes:
                self._keep(ctx, key, None, entries, size)

        if (entries := store.passes.get(key)) is not None and self._is_ready(ctx):
            items = from_memory(entries)
        else:
            items = from_input(self._timeless(ctx).open(self.datapipe, mark, holes=True))
        # Equal for a hit and a miss, because later stages number their items by it.
        earlier = walk(self.datapipe)
        holes = max(
            [*map(holes_of, filter(is_stage, earlier)), *(plan_of(each).supplied_holes for each in earlier)]
        )
        return Cursor(items, lambda: (given, mark), lambda: origin, holes)
