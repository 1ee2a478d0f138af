"""Sharding points: which shard a reader gets, and a forward-only reader of the stream before one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from datapipes._core.base import Pipe, changed_data, label, plan_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, HOLE
from datapipes._core.graph import walk
from datapipes._core.position import Position, checksum, seen_in, split_check, with_check
from datapipes._core.traits import Level
from datapipes._state.digest import digest, next_sample
from datapipes._torch_shim import IterPipe


def shard_size(length: int, index: int, count: int) -> int:
    """How many of `length` items have a number that is `index` modulo `count`."""
    return max(0, -(-(length - index) // count))


def narrow(ctx: ReadContext, level: Level) -> tuple[int, int, ReadContext]:
    """At a sharding point: this lane's shard, the number of shards, and the context for what comes before."""
    reader = ctx.reader
    if level is Level.WORKERS:
        return (
            reader.lane // reader.ranks,
            reader.lanes // reader.ranks,
            ctx.salted((reader.rank, reader.ranks)),
        )
    index, count = (reader.rank, reader.ranks) if level is Level.RANKS else (reader.lane, reader.lanes)
    return index, count, ctx.salted(())


def stride(ctx: ReadContext, point: Pipe[Any]) -> tuple[int, int, ReadContext]:
    """This lane's first item at a point, the step to its next, and the context for the input."""
    traits = point._declare()
    index, count, upstream = narrow(ctx, point._stage_plan.level or traits.level)
    first, step = traits.applied_shard
    return first + index * step, count * step, upstream


def must_be_read_once(head: IterPipe) -> bool:
    """Whether it would be wrong for each worker to read a copy of `head`."""
    return any(traits.read_once or not traits.replicable for traits in map(traits_of, walk(head)))


class Mark(NamedTuple):
    """Where a reader of a head can start."""

    count: int  # type: ignore[assignment]  # of the items before it
    position: Position  # of the head's last stage

    @classmethod
    def of(cls, stored: Position) -> Mark:
        """From its place in a position, where it is None at the start, and may end in a check."""
        return cls(stored[0], stored[1]) if stored else cls(0, None)


class HeadReader:
    """Reads a stream that many readers divide by item number, and reports samples of it for comparison."""

    def __init__(self, ctx: ReadContext, pipe: IterPipe, mark: Position, compare: bool = True) -> None:
        seen = seen_in(mark)
        mark, check = split_check(mark)
        self.count, at = Mark.of(mark)
        self.cursor = ctx.open(pipe, at, holes=True)
        self._pipe, self._clock = pipe, ctx.meters.clock
        self._check_at: int = check[0] if check else -1
        self._check, self._seen = check[1] if check else 0, seen
        self._report = ctx.links.report if compare else None
        place = f"{plan_of(pipe).number}/{ctx.seeds.salt}/{ctx.seeds.laps}"
        self._name = f"{label(pipe)} [{place}]" if self._report else ""
        self._sample = next_sample(self.count - 1) if self._report else -1

    def mark(self) -> Position:
        """Where a new reader can start, to take any item from `count` on."""
        return self.count, self.cursor.position()

    @staticmethod
    def checked(mark: Position, later: Position) -> Position:
        """`mark`, for a new reader that must find the head as it was at a `later` mark."""
        check, seen = checksum(later[1]), checksum(later[1], seen=True)
        return with_check(mark, (later[0], check), None if seen == check else seen)

    def take(self, number: int) -> Any:
        """Move on to item `number` and return it, or END."""
        if (skip := self.cursor.skip) is not None:
            self._pass_over(skip, number)
        # What the head skips or drops on the way to an item counts for the reader whose item that is.
        if self.count < number and self._clock.mutely(self._read_to, number - 1) is END:
            return END
        return self._read_to(number)

    def _read_to(self, number: int) -> Any:
        for item in self.cursor.items:
            count = self.count
            self.count += 1
            if self.count == self._check_at:
                self._verify()
            if count == self._sample and self._report:
                self._sample = next_sample(count)
                if item is not HOLE:
                    self._report(f"item {count} of {self._name}", digest(item))
            if count == number:
                return item
        if self.count < self._check_at:
            raise changed_data(self._pipe)
        if self._report:
            self._report(f"the length of {self._name}", self.count)
        return END

    def _verify(self) -> None:
        position = self.cursor.position()
        if checksum(position) != self._check or self._seen not in (None, checksum(position, seen=True)):
            raise changed_data(self._pipe)

    def _pass_over(self, skip: Callable[[], bool], number: int) -> None:
        """Such a head reads its sources by index, so readers compare those, and only its very first item."""
        if self.count == self._sample == 0 < number:
            self.take(0)
        while self.count < number and skip():
            self.count += 1
            if self.count == self._check_at:
                self._verify()

    def __iter__(self) -> Iterator[Any]:
        while (item := self.take(self.count)) is not END:
            if item is not HOLE:
                yield item
