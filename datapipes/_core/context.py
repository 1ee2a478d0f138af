"""The context of one pass. A stage opens its inputs through it, and gets its seeds from it.

A context is never changed. A stage that reads its input in another way, such as for a second lap or on a
thread, makes a new one.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from datapipes._core.base import is_stage, kind_of, plan_of, traits_of
from datapipes._core.cursor import HOLE, Cursor
from datapipes._core.declared import declared_names
from datapipes._core.graph import inputs, walk
from datapipes._core.index import BLOCK, Fetch, Index
from datapipes._core.lazy_fetch import LazyFetch
from datapipes._core.lookahead import Lookahead
from datapipes._core.meters import Clock, Meter, Meters
from datapipes._core.position import Position
from datapipes._core.replay import replay
from datapipes._core.seeded import Seeded
from datapipes._core.traits import Kind
from datapipes._random.permutation import Places
from datapipes._random.rng_streams import NO_STREAM, DeclaredStream, GlobalRngOwner, RngStream
from datapipes._random.seeds import derive, draw_seed, generator
from datapipes._torch_shim import IterPipe

# Items of a plain container that are fetched together. Users' code is never run ahead.
_FETCHED_TOGETHER = 32


@dataclass(frozen=True, slots=True)
class Seeds:
    """What decides the random choices."""

    seed: int | None = None  # of this epoch; None in a plain loop, where each stage has its own
    epoch: int = 0
    salt: tuple[int, ...] = ()  # tells apart readers whose draws must differ; empty in the head
    laps: tuple[int, ...] = ()  # how often each enclosing `cycle` has started again
    owner: GlobalRngOwner | None = None  # None leaves the global generators alone
    first_ranks: int = 0  # if set, each sample draws as on the one of so many ranks that first had it
    endless: bool = False  # some enclosing stage starts its input again for ever

    @property
    def lap_key(self) -> tuple[int, ...]:
        """The laps as keys see them. A first lap is like none, so it matches a branch with no cycle."""
        laps = self.laps
        while laps[-1:] == (0,):
            laps = laps[:-1]
        return laps


@dataclass(frozen=True, slots=True)
class Reader:
    """Who reads: one lane, among those of all ranks."""

    lane: int = 0
    lanes: int = 1
    rank: int = 0
    ranks: int = 1
    resumed: bool = False  # the pass, or this lane, starts at a saved position
    lanes_share_process: bool = False
    previews: bool = False  # reads only the start, and the real pass follows


@dataclass(frozen=True, slots=True)
class Links:
    """What the engine lends to a pass, and what the pass holds until it is closed."""

    allocate: Callable[[int], Any] | None = None  # reusable bytes for the last stage's output
    report: Callable[[str, Any], None] | None = None  # hears digests to compare, and what caches return
    open_body: Callable[[ReadContext, Position], Cursor] | None = None  # for the tail
    # For a lane: the items `first`, `first + step`, ... of the input of a sharding point, from a mark on.
    open_head: Callable[[ReadContext, IterPipe, int, int, Position], Cursor] | None = None
    offloaded: bool = False  # reading the body runs none of users' code in this process
    shared: dict[Any, Any] = field(default_factory=dict)  # for stages with several consumers; per lane
    closers: set[Callable[[], None]] = field(default_factory=set)  # called when the pass is over


@dataclass(frozen=True, slots=True)
class ReadContext:
    """One pass over a graph, as one lane sees it. `ReadContext()` is a plain `for` loop."""

    seeds: Seeds = Seeds()
    reader: Reader = Reader()
    meters: Meters = field(default_factory=Meters)
    links: Links = field(default_factory=Links)

    @property
    def plain(self) -> bool:
        return self.seeds.seed is None

    def salted(self, salt: tuple[int, ...]) -> ReadContext:
        return replace(self, seeds=replace(self.seeds, salt=salt))

    def lap(self, number: int, endless: bool = False) -> ReadContext:
        """The context for reading an input again, with other shuffles and draws."""
        seeds = self.seeds
        return replace(
            self, seeds=replace(seeds, laps=(*seeds.laps, number), endless=seeds.endless or endless)
        )

    def threaded(self) -> ReadContext:
        """The context for a background thread, which must not swap the process's generators."""
        return replace(
            self, seeds=replace(self.seeds, owner=None), meters=replace(self.meters, clock=Clock())
        )

    def close(self) -> None:
        while self.links.closers:
            self.links.closers.pop()()

    def meter(self, pipe: IterPipe) -> Meter:
        return Meter(pipe, self.meters)

    def key(self, pipe: IterPipe) -> int:
        """The key of a stage's random choices in this epoch, lane and lap."""
        seeds, shared = self.seeds, self.links.shared
        if seeds.seed is not None:
            return derive(seeds.seed, plan_of(pipe).number, len(seeds.salt), *seeds.salt, *seeds.lap_key)
        if ("key", id(pipe)) not in shared:
            seed = pipe._take_seed() if isinstance(pipe, Seeded) else None
            # torch's DataLoader gives every worker the same seed, so the shard has to tell them apart.
            shards = _applied_shards(pipe, shared.setdefault("applied shards", {}))
            shared["key", id(pipe)] = derive(draw_seed() if seed is None else seed, *shards)
        return derive(shared["key", id(pipe)], *seeds.lap_key)

    def generators(self, pipe: IterPipe) -> Callable[[int], np.random.Generator]:
        """For a sample's number, the NumPy generator of that sample's own at this stage."""
        if not (ranks := self.seeds.first_ranks):
            return functools.partial(generator, self.key(pipe))
        keys = [self.salted((rank, ranks)).key(pipe) for rank in range(ranks)]
        return lambda number: generator(keys[number % ranks], number // ranks)

    def rng_stream(
        self, pipe: IterPipe, continues: bool = True, purpose: int = 0, runs: Iterable[IterPipe] = ()
    ) -> RngStream:
        """Global generators for the users' code that `pipe` calls.

        `runs` has all the stages that run on them. If their code is declared free of draws, it is not seeded.
        """
        owner = self.seeds.owner
        names = None if owner is None or owner.held else declared_names(runs)
        if owner is None or names == "":
            return NO_STREAM
        key = derive(self.key(pipe), purpose)
        return DeclaredStream(owner, key, names) if names else RngStream(owner, key, continues)

    def open(self, pipe: IterPipe, at: Position = None, holes: bool = False) -> Cursor:
        """Start reading `pipe` at a position. Pass `holes=True` only if you handle `HOLE` items."""
        if is_stage(pipe):
            cursor = pipe._cursor(self, at)
        elif self.plain or (open_copy := plan_of(pipe).open_copy) is None:
            cursor = replay(pipe, pipe.__iter__, NO_STREAM, at, digests=False)
        else:
            cursor = open_copy(self, pipe, at)
        take, skip = (None, None) if cursor.holes else (cursor.take, cursor.skip)
        if kind_of(pipe) is not Kind.ITEM and not self.plain:  # item stages time and blame themselves
            meter = self.meter(pipe)
            if cursor.blocks is None:
                items = meter.timed_items(cursor.items)
            else:
                items = chain.from_iterable(meter.timed_items(cursor.blocks, in_blocks=True))
            cursor = Cursor(items, cursor.position, cursor.origin, cursor.holes)
            take = take and meter.timed(take, lambda taken: len(taken[0]))
        if holes:
            return Cursor(cursor.items, cursor.position, cursor.origin, cursor.holes, take=take, skip=skip)
        return Cursor(cursor.without_holes(), cursor.position, cursor.origin, take=take, skip=skip)

    def index(self, pipe: IterPipe, holes: bool = False) -> Index | None:
        """Random access to `pipe`, or None if it can only be read in order. `holes` is as in `open`."""
        index = pipe._indexed(self) if is_stage(pipe) else None
        if index is None or (index.holes and not holes):
            return None
        if self.plain or index.only_moves or kind_of(pipe) is Kind.ITEM:
            return index
        meter, select, gather = self.meter(pipe), index.select, index.gather
        size = (lambda items: sum(item is not HOLE for item in items)) if index.holes else len

        def timed(places: Places) -> Fetch:
            fetch = select(places)
            return fetch.timed_by(meter) if type(fetch) is LazyFetch else meter.timed(fetch, size)

        return replace(
            index,
            select=timed,
            gather=gather and (lambda places: meter.timed_batches(gather(places))),
        )

    def scan(self, pipe: IterPipe, index: Index, at: Position) -> Cursor:
        """A cursor over `index`, for the `_cursor` of a pipe that has one. The position is a count."""
        given = operator.index(at or 0)
        rng = self.rng_stream(pipe, continues=False, runs=walk(pipe)) if index.user_code else NO_STREAM
        step = 1 if index.user_code else _FETCHED_TOGETHER

        def items() -> Iterator[Any]:
            nonlocal given
            ahead = Lookahead(self, pipe, index, functools.partial(np.arange, dtype=np.int64), index.length)
            while index.length is None or given < index.length:
                size = BLOCK if index.length is None else min(BLOCK, index.length - given)
                fetch = index.select(np.arange(given, given + size, dtype=np.int64))
                first = given
                while (start := given - first) < size:
                    ahead.reach(given, given + step)
                    rng.seed(given)
                    for item in fetch(start, min(start + step, size)):
                        given += 1
                        yield item
                        if step == 1:  # since a `skip`, the rest may be out of date
                            break

        def skip() -> bool:
            nonlocal given, step
            if index.length is not None and given >= index.length:
                return False
            given, step = given + 1, 1
            return True

        return Cursor(
            items(), lambda: given, lambda: index.origin(given - 1) if given else None, index.holes, skip=skip
        )


def _applied_shards(pipe: IterPipe, known: dict[int, list[int]]) -> list[int]:
    """The shard of each sharding point up to `pipe`. `known` spares a long chain a walk for each stage."""
    passed = []
    while id(pipe) not in known and kind_of(pipe) is not Kind.SHARD and len(found := inputs(pipe)) == 1:
        passed.append(id(pipe))
        pipe = found[0]
    if id(pipe) not in known:
        points = [each for each in walk(pipe) if kind_of(each) is Kind.SHARD]
        known[id(pipe)] = [traits_of(point).applied_shard[0] for point in points]
    known.update(dict.fromkeys(passed, known[id(pipe)]))
    return known[id(pipe)]


def is_indexed(pipe: IterPipe) -> bool:
    """Whether a planned pipe has random access."""
    return ReadContext(Seeds(0)).index(pipe, holes=True) is not None
