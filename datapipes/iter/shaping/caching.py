"""Keeping a pipe's items in memory for later passes.

A cache must not change the stream: a worker that was replaced, or a loader that was restored, starts with
an empty one and has to give what the full ones give. So the input is read in a way that does not depend on
the epoch, and an input that is meant to depend on it is not cached.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from datapipes._core.copying import copy_item
from datapipes._core.cursor import Cursor, Fetch, Index, Position
from datapipes._core.errors import Origin, warn
from datapipes._core.graph import Kind, kind_of, label, walk
from datapipes._core.head import level_of
from datapipes._core.permutation import Positions
from datapipes._core.pipe import Stage, length_of
from datapipes._core.run import Run
from datapipes.iter.shaping._stability import varies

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
    """What one process has cached, for each share of the input. It is empty after pickling."""

    def __init__(self) -> None:
        self.by_position: dict[Any, dict[int, Any]] = {}
        self.passes: dict[Any, list[tuple[Any, Position, Origin]] | None] = {}  # None: too large
        self.used = 0

    def __reduce__(self) -> Any:
        return _Store, ()


class InMemoryCacheHolder(Stage[T_co]):
    """Keep the items in memory, up to `size` MiB in each process, and give copies of them in later passes.

    An indexed input stays indexed and is cached item by item. Any other is cached by its first whole pass,
    if that fits. After a shuffle, a mix or a `random_map` nothing is cached, with a warning: put them later.

    >>> once = InMemoryCacheHolder(iter("ab"))
    >>> list(once), list(once)
    (['a', 'b'], ['a', 'b'])
    """

    _stage_kind = Kind.GROUP
    _stage_name = "in_memory_cache"
    _warned: str | None = None

    def __init__(self, source_dp: Any, size: float | None = None) -> None:
        super().__init__(source_dp)
        if size is not None and not size > 0:
            raise ValueError(f"size must be a positive number of MiB, or None, got {size!r}.")
        self.size = size
        self._store = _Store()

    def __len__(self) -> int:
        return length_of(self.datapipe)

    def _planned(self, consumers: list[Any]) -> None:
        self._store = _Store()  # adapters may have changed this copy's input
        self._warned = None
        self._warn_if_idle()

    def _obstacle(self) -> str | None:
        """What keeps the input from being cached, if anything."""
        for stage in walk(self.datapipe):
            if varies(stage) or (kind_of(stage) is Kind.SHARD and (stage._supplied or stage._dispatches)):
                return f"{label(stage)} runs in every epoch. Put the cache before it"
            if "_facts" in vars(self) and stage._facts.slot < 0:  # it stands for the workers' output
                return "it runs once per rank. Put it before header(), enumerate() and device stages"
        return None

    def _warn_if_idle(self) -> None:
        if (obstacle := self._obstacle()) is not None and obstacle != self._warned:
            self._warned = obstacle
            warn(f"in_memory_cache() caches nothing, because {obstacle}.")

    def _share(self, run: Run) -> Any:
        """What tells apart the readers in one process that get different items."""
        shards = [stage for stage in walk(self.datapipe) if level_of(stage) is not None]
        applied = [(vars(stage).get("num_of_instances"), vars(stage).get("instance_id")) for stage in shards]
        return (run.salt, run.lane, run.lanes, run.rank, run.ranks, *applied) if shards else run.salt

    def _timeless(self, run: Run) -> Run:
        return run if run.plain else run.but(seed=0, laps=())

    def _fits(self, more: int) -> bool:
        return self.size is None or self._store.used + more <= self.size * 2**20

    def _indexed(self, run: Run) -> Index | None:
        if self._obstacle() is not None:
            return run.index(self.datapipe)
        upstream, store = self._timeless(run), self._store
        if (source := upstream.index(self.datapipe)) is None:
            return None
        cached = store.by_position.setdefault(self._share(run), {})
        turn = run.turn if source.user_code else None
        key = upstream.key(self) if turn else 0

        def load(fetch: Fetch, place: int, position: int) -> Any:
            if position in cached:
                return copy_item(cached[position])
            if turn is None:
                (item,) = fetch(place, place + 1)
            else:  # the draws of later stages must be the same after a miss as after a hit
                state = turn.access.save()
                try:
                    turn.access.seed(key, position)
                    (item,) = fetch(place, place + 1)
                finally:
                    turn.access.load(state)
            if self._fits(size := 0 if self.size is None else _bytes_in(item)):
                cached[position] = _kept(item)
                store.used += size
            return item

        def select(positions: Positions) -> Fetch:
            fetch, numbers = source.select(positions), positions.tolist()
            return lambda start, stop: [load(fetch, place, numbers[place]) for place in range(start, stop)]

        return Index(source.length, select, source.origin, source.user_code)

    def _cursor(self, run: Run, at: Position) -> Cursor:
        if self._obstacle() is not None:
            self._warn_if_idle()
            return run.open(self.datapipe, at, holes=True)
        if (index := self._indexed(run)) is not None:
            return run.scan(self, index, at)
        given, mark = at or (0, None)
        store, share = self._store, self._share(run)
        origin: Origin = None

        def from_memory(entries: list[tuple[Any, Position, Origin]]) -> Iterator[Any]:
            nonlocal given, mark, origin
            while given < len(entries):
                item, mark, origin = entries[given]
                given += 1
                yield copy_item(item)

        def from_input(source: Cursor) -> Iterator[Any]:
            nonlocal given, mark, origin
            entries: list[Any] | None = None if given or share in store.passes else []
            size = 0
            for item in source.items:
                given, mark, origin = given + 1, source.position(), source.origin()
                if entries is not None:
                    entries.append((_kept(item), mark, origin))
                    if self.size is not None and not self._fits(size := size + _bytes_in(item)):
                        warn(f"in_memory_cache(size={self.size}) is too small for a pass, so it is not used.")
                        entries = store.passes[share] = None
                yield item
            if entries is not None and share not in store.passes:
                store.passes[share] = entries if self._fits(size) else None
                store.used += size if self._fits(size) else 0

        if (entries := store.passes.get(share)) is not None:
            items = from_memory(entries)
        else:
            items = from_input(self._timeless(run).open(self.datapipe, mark, holes=True))
        # Equal for a hit and a miss, because later stages number their items by it.
        holes = any(getattr(stage, "on_error", "raise") != "raise" for stage in walk(self.datapipe))
        return Cursor(items, lambda: (given, mark), lambda: origin, holes)
