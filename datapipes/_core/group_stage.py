"""Stages that turn a run of items, a group, into outputs.

The position is the input's before the current group, the group's number, and how many of its outputs were
given. A resume makes that group again and skips those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from datapipes._core.base import changed_data, confirmed, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, Cursor
from datapipes._core.executor import lends
from datapipes._core.position import Position, checksum, seen_in, split_check, with_check
from datapipes._core.stage import Stage
from datapipes._core.trail import Trail
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import blame
from datapipes._random.rng_streams import NO_STREAM, RngStream
from datapipes._random.seeds import derive, generator
from datapipes._samples.copying import copy_item
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)


class Feed:
    """The input of a `GroupStage`: an iterator that can also look one item ahead."""

    def __init__(self, ctx: ReadContext, stage: IterPipe, source: Cursor, rng_stream: RngStream) -> None:
        self._ctx, self._stage, self._source, self._rng_stream = ctx, stage, source, rng_stream
        self._ahead: list[tuple[Any, Position]] = []  # the peeked item and the position before it
        self._meter = ctx.meter(stage)
        self._taken = 0
        self._number = 0
        self._rng: np.random.Generator | None = None

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Any:
        item = self._ahead.pop()[0] if self._ahead else next(self._source.items, END)
        self._rng_stream.enter()
        if item is END:
            raise StopIteration
        self._taken += 1
        return item

    def take(self, count: int) -> list[Any]:
        """The next `count` items, or all that are left."""
        return list(islice(self, count))

    def peek(self, default: Any = None) -> Any:
        """The next item without taking it, or `default` at the end."""
        if not self._ahead:
            before = self._source.position()
            self._ahead.append((next(self._source.items, END), before))
            self._rng_stream.enter()
        item = self._ahead[0][0]
        return default if item is END else item

    def drop(self, samples: int) -> None:
        """Count samples that the stage leaves out, for `stats().dropped`."""
        self._meter.drop(samples)

    @property
    def rng(self) -> np.random.Generator:
        """A generator of this group's own."""
        if self._rng is None:
            self._rng = generator(self._ctx.key(self._stage), self._number)
        return self._rng

    @property
    def _key(self) -> int:
        """A key of this group's own, for the pinned `shuffled` order."""
        return derive(self._ctx.key(self._stage), self._number)

    def _begin(self, number: int) -> None:
        self._taken, self._number, self._rng = 0, number, None
        self._rng_stream.seed(number)

    def _position(self) -> Position:
        return self._ahead[0][1] if self._ahead else self._source.position()


class GroupStage(Stage[T_co]):
    """Base of stages that turn a run of items into outputs: define `group(feed)`.

    `group` takes some items from `feed` and yields their outputs. It is called until the input is spent,
    and must carry nothing from one call to the next. `feed` is an iterator with `take(n)`, `peek(default)`
    and a NumPy generator `rng`.

    >>> class SortRuns(GroupStage):
    ...     def group(self, feed):
    ...         yield from sorted(feed.take(3))
    >>> list(SortRuns([3, 1, 2, 9, 8]))
    [1, 2, 3, 8, 9]
    """

    _traits = Traits(Kind.GROUP, user_code=True)

    def group(self, feed: Feed) -> Iterable[T_co]:
        """Take at least one item from `feed`, and return or yield the outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define group(feed).")

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        trail = Trail.of(ctx, self, seen_in(at))
        at, check = split_check(at)
        mark, number, given = at or (None, 0, 0)
        source = ctx.open(self.datapipe, mark)
        rng_stream = ctx.rng_stream(self) if self._declare().user_code else NO_STREAM
        feed, copies = Feed(ctx, self, source, rng_stream), lends(self)

        def items() -> Iterator[Any]:
            nonlocal mark, number, given
            while True:
                feed._begin(number)
                if feed.peek(END) is END:
                    break
                try:
                    group = map(copy_item, self.group(feed)) if copies else iter(self.group(feed))
                    if trail is not None:
                        group = trail.following(group)
                    if given:
                        if sum(1 for _ in islice(group, given)) < given:
                            raise changed_data(self)
                        confirmed(self, check, checksum(feed._position()))
                        if trail is not None:
                            trail.confirm()
                    for output in group:
                        given += 1
                        yield output
                        rng_stream.enter()
                except Exception as error:
                    raise blame(error, label(self), source.origin())  # noqa: B904
                if not feed._taken:
                    raise RuntimeError(f"{label(self)} took no item. group() must take one on every call.")
                mark, number, given = feed._position(), number + 1, 0
            if given:
                raise changed_data(self)

        def position() -> Position:
            if not given:
                return mark, number, given
            read = None if number else checksum(feed._position()) if feed._taken else check
            return with_check((mark, number, given), read, None if trail is None else trail.seen)

        return Cursor(items(), position)
