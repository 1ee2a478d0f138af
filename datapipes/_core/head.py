"""Sharding points: which share a reader gets, and a forward-only reader of the stream before one."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any

from datapipes._core.cursor import END, HOLE, Position
from datapipes._core.digest import digest, next_sample
from datapipes._core.graph import Kind, kind_of, label
from datapipes._core.run import Run
from datapipes._core.torch_shim import SHARDING_PRIORITIES


class Level(enum.Flag):
    """Among whom a sharding point divides its stream."""

    RANKS = 1
    WORKERS = 2
    BOTH = 3


_LEVELS = {SHARDING_PRIORITIES.DISTRIBUTED: Level.RANKS, SHARDING_PRIORITIES.MULTIPROCESSING: Level.WORKERS}


def level_of(pipe: Any) -> Level | None:
    """The level at which `pipe` shards, or None if it is no sharding point."""
    if "_sharding_level" in vars(pipe):
        return vars(pipe)["_sharding_level"]
    if not callable(getattr(type(pipe), "apply_sharding", None)):
        return None
    group: Any = vars(pipe).get("sharding_group_filter")
    return _LEVELS.get(group, Level.BOTH)


def narrow(run: Run, level: Level) -> tuple[int, int, Run]:
    """At a sharding point: this lane's index, the number of shares, and the run for what comes before."""
    if level is Level.WORKERS:
        return run.lane // run.ranks, run.lanes // run.ranks, run.but(salt=(run.rank, run.ranks))
    index, count = (run.rank, run.ranks) if level is Level.RANKS else (run.lane, run.lanes)
    return index, count, run.but(salt=())


def is_dispatch(pipe: Any) -> bool:
    return kind_of(pipe) is Kind.SHARD and pipe._dispatches


class Head:
    """Reads a stream that many readers divide by item number, and reports samples of it for comparison."""

    def __init__(self, run: Run, pipe: Any, mark: Position, compare: bool = True) -> None:
        self.count: int = mark[0] if mark else 0
        self.cursor = run.open(pipe, mark[1] if mark else None, holes=True)
        self._witness = run.witness if compare else None
        self._name = f"{label(pipe)} [{pipe._facts.number}/{run.salt}/{run.laps}]" if self._witness else ""
        self._sample = next_sample(self.count - 1) if self._witness else -1

    def mark(self) -> Position:
        """Where a new `Head` can start, to take any item from `count` on."""
        return self.count, self.cursor.position()

    def take(self, number: int) -> Any:
        """Move on to item `number` and return it, or END."""
        for item in self.cursor.items:
            count = self.count
            self.count += 1
            if count == self._sample and self._witness:
                self._sample = next_sample(count)
                if item is not HOLE:
                    self._witness(f"item {count} of {self._name}", digest(item))
            if count == number:
                return item
        if self._witness:
            self._witness(f"the length of {self._name}", self.count)
        return END

    def __iter__(self) -> Iterator[Any]:
        while (item := self.take(self.count)) is not END:
            if item is not HOLE:
                yield item
