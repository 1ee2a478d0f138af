"""The context of one pass: it opens pipes and gives them seeds, timing and error notes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import length_hint
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from datapipes._core.cursor import HOLE, Cursor, Index, Position
from datapipes._core.draws import NO_DRAWS, Draws, Turn
from datapipes._core.errors import Origin, blame
from datapipes._core.graph import Kind, kind_of, label, walk
from datapipes._core.seeds import derive, draw_seed
from datapipes._core.skips import Skips
from datapipes._core.tally import Clock, Count, Tally

T = TypeVar("T")

# Positions whose arithmetic is done together: enough to hide the fixed cost of NumPy's calls.
BLOCK = 4096
# Items of a plain container that are fetched together. Users' code is never run ahead.
_FETCH_RUN = 32


@dataclass
class Run:
    """One pass over a graph, as one lane sees it. `Run()` is a plain `for` loop."""

    seed: int | None = None  # of this epoch; None in a plain loop, where each stage has its own
    epoch: int = 0
    salt: tuple[int, ...] = ()  # tells apart readers whose draws must differ; empty in the head
    laps: tuple[int, ...] = ()
    lane: int = 0
    lanes: int = 1
    rank: int = 0
    ranks: int = 1
    resumed: bool = False  # the pass, or this lane, starts at a saved position
    crowded: bool = False  # several lanes live in this process
    turn: Turn | None = None  # None leaves the global generators alone
    tally: Tally = field(default_factory=Tally)
    clock: Clock = field(default_factory=Clock)
    skips: Skips = field(default_factory=Skips)
    allocate: Callable[[int], Any] | None = None  # reusable bytes for the last stage's output
    witness: Callable[[str, int], None] | None = None  # hears digests that all readers must agree on
    supply: Callable[..., Cursor] | None = None  # opens a stream that is read in another place
    offloaded: bool = False  # reading `supply` runs none of users' code in this process
    shared: dict[Any, Any] = field(default_factory=dict)  # for stages with several consumers; per lane
    closers: set[Callable[[], None]] = field(default_factory=set)  # called when the pass is over

    @property
    def plain(self) -> bool:
        return self.seed is None

    def but(self, **changes: Any) -> Run:
        twin = object.__new__(Run)
        vars(twin).update(vars(self), **changes)
        return twin

    def lap(self, number: int) -> Run:
        """The run for reading an input again, with other shuffles and draws."""
        return self.but(laps=(*self.laps, number))

    @property
    def lap_key(self) -> tuple[int, ...]:
        """The laps as seeds see them. A first lap is like none, so it matches a branch with no cycle."""
        laps = self.laps
        while laps[-1:] == (0,):
            laps = laps[:-1]
        return laps

    def threaded(self) -> Run:
        """The run for a background thread, which must not swap the process's generators."""
        return self.but(turn=None, clock=Clock())

    def close(self) -> None:
        while self.closers:
            self.closers.pop()()

    def key(self, pipe: Any) -> int:
        """The key of a stage's random choices in this epoch, lane and lap."""
        if self.seed is not None:
            return derive(self.seed, pipe._facts.number, len(self.salt), *self.salt, *self.lap_key)
        if ("key", id(pipe)) not in self.shared:
            seed = vars(pipe).pop("_next_seed", None)
            # torch's DataLoader gives every worker the same seed, so the shard has to tell them apart.
            shards = [stage.instance_id for stage in walk(pipe) if kind_of(stage) is Kind.SHARD]
            self.shared["key", id(pipe)] = derive(draw_seed() if seed is None else seed, *shards)
        return derive(self.shared["key", id(pipe)], *self.lap_key)

    def draws(self, pipe: Any, continues: bool = True, purpose: int = 0) -> Draws:
        """Global generators for the users' code that `pipe` calls."""
        return NO_DRAWS if self.turn is None else Draws(self.turn, derive(self.key(pipe), purpose), continues)

    def count(self, pipe: Any) -> Count:
        return self.tally[self._slot(pipe)]

    def _slot(self, pipe: Any) -> int:
        return id(pipe) if self.plain else pipe._facts.slot

    def passed(self, pipe: Any) -> None:
        self.skips.passed(self._slot(pipe))

    def failed(self, pipe: Any, error: Exception, origin: Origin, item: Any) -> None:
        """Apply the stage's `on_error`: raise, or return if the sample is to be skipped."""
        error = blame(error, label(pipe), origin, item)
        if pipe.on_error == "raise":
            raise error
        if pipe.on_error != "skip":
            pipe.on_error(error)
        self.skips.failed(self._slot(pipe), error)
        self.count(pipe).skipped += 1

    def open(self, pipe: Any, at: Position = None, holes: bool = False) -> Cursor:
        """Start reading `pipe` at a position. Pass `holes=True` only if you handle `HOLE` items."""
        kind = kind_of(pipe)
        if kind is Kind.OPAQUE:
            from datapipes._core.opaque import open_opaque

            cursor = open_opaque(self, pipe, at)
        else:
            cursor = pipe._cursor(self, at)
        take = None if cursor.holes else cursor.take
        if kind is not Kind.ITEM and not self.plain:  # item stages time and blame themselves
            if cursor.runs is None:
                items = self._metered(pipe, cursor.items)
            else:
                items = chain.from_iterable(self._metered(pipe, cursor.runs, in_runs=True))
            cursor = Cursor(items, cursor.position, cursor.origin, cursor.holes)
            take = take and self._timed(pipe, take, lambda taken: len(taken[0]))
        items = cursor.items if holes else cursor.without_holes()
        return Cursor(items, cursor.position, cursor.origin, cursor.holes and holes, take=take)

    def _timed(self, pipe: Any, function: Callable[..., T], size: Callable[[T], int]) -> Callable[..., T]:
        count, clock = self.count(pipe), self.clock

        def timed(*args: int) -> T:
            start = perf_counter() - clock.charged
            result = function(*args)
            own = perf_counter() - clock.charged - start
            clock.charged += own
            count.seconds += own
            count.items += size(result)
            return result

        return timed

    def _metered(self, pipe: Any, items: Iterator[Any], in_runs: bool = False) -> Iterator[Any]:
        count, clock = self.count(pipe), self.clock
        try:
            start = perf_counter() - clock.charged
            for item in items:
                own = perf_counter() - clock.charged - start
                clock.charged += own
                count.seconds += own
                count.items += length_hint(item) if in_runs else item is not HOLE
                yield item
                start = perf_counter() - clock.charged
        except Exception as error:
            blame(error, label(pipe))
            raise

    def index(self, pipe: Any) -> Index | None:
        """Random access to `pipe`, or None if it can only be read in order."""
        index: Index | None = None if kind_of(pipe) is Kind.OPAQUE else pipe._indexed(self)
        if index is None or self.plain or index.only_moves or kind_of(pipe) is Kind.ITEM:
            return index
        select = index.select
        return Index(
            index.length,
            lambda positions: self._timed(pipe, select(positions), len),
            index.origin,
            index.user_code,
        )

    def scan(self, pipe: Any, index: Index, at: Position) -> Cursor:
        """A cursor over `index`, for the `_cursor` of a pipe that has one. The position is a count."""
        given = at or 0
        draws = self.draws(pipe, continues=False) if index.user_code else NO_DRAWS
        step = 1 if index.user_code else _FETCH_RUN

        def items() -> Iterator[Any]:
            nonlocal given
            while index.length is None or given < index.length:
                size = BLOCK if index.length is None else min(BLOCK, index.length - given)
                fetch = index.select(np.arange(given, given + size, dtype=np.int64))
                for start in range(0, size, step):
                    draws.seed(given)
                    for item in fetch(start, min(start + step, size)):
                        given += 1
                        yield item

        return Cursor(items(), lambda: given, lambda: index.origin(given - 1) if given else None)
