"""Fills the machine's cache with what a reader needs next.

A `Follower` goes ahead of one reader. It *probes* the reader's index: it selects a run of future places, and
the sources that this reaches *announce* what they were asked for, and load nothing. Each source says which
entries of the cache it *wants* for those items, and background threads make them in that order.

Invariants: nothing here decides what is read, since a reader makes any entry that it misses. So a failure in
the background is dropped, and the reader meets it again. Probes lie at the same positions in all the workers
of a rank, which therefore want the same entries, and the entries' locks divide the work among them.
"""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from datapipes._core.lookahead import FOLLOWER, Lookahead, Reach
from datapipes._errors.errors import warn
from datapipes._random.permutation import Places
from datapipes._store.chunk_cache import SIZE_VARIABLE, ChunkCache, Pieces
from datapipes._store.outages import present_errand
from datapipes._store.side_by_side import ARRIVALS, Crew
from datapipes._threads.daemons import GRACE_SECONDS

# A reader has so many bytes ahead, or twice those that it reads from at a time, if the cache has the room.
AHEAD = 256 << 20
# Of the cache's limit. The rest is for what eviction frees beyond the need.
USABLE = 0.85
_PROBED_ITEMS, _TRIAL = 1024, 16
_PROBES_AT_ONCE = 4  # between two loads, so that none waits long for the arithmetic
# More would take the processor from the reader, while the threads race through many small files.
_REQUESTS_AHEAD = 512
_FURTHEST = 1 << 28  # positions ahead
_FILLS = Crew(16)
_followers: weakref.WeakSet[Follower] = weakref.WeakSet()
_log = logging.getLogger("datapipes")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_FILLS.forget)


class Want(NamedTuple):
    """An entry of the cache."""

    name: str
    size: int  # about
    pieces: Pieces
    forget: Callable[[], None] | None = None  # for an entry of this pass alone, when it is removed
    requests: int = 1


class Demand(NamedTuple):
    """The bytes of the cache that a source takes."""

    at_a_time: int  # for this reader
    in_all: int


class Ranks(NamedTuple):
    here: int  # on this machine, which share its cache
    in_all: int


class Fetcher:
    """What a follower needs of a source."""

    cache: ChunkCache

    def plan(self, asked: Any, room: float, ranks: Ranks, probes: float) -> Demand:
        """Choose how to fetch. A rank's pass is so many `probes` like `asked`."""
        raise NotImplementedError

    def wants(self, asked: Any, known: set[Any]) -> Iterable[tuple[float, Want]]:
        """Each entry whose key is not yet in `known`, after the fraction of `asked` that comes before it."""
        raise NotImplementedError


class _Probing(threading.local):
    announced: list[tuple[Fetcher, Places, Any]] | None = None


_probing = _Probing()


def is_probing() -> bool:
    """Whether what `select` now returns is of no use for loading."""
    return _probing.announced is not None


def announce(fetcher: Fetcher | None, places: Places, asked: Callable[[], Any]) -> bool:
    """Call it in `select`. If it returns True, the places are only probed, and nothing will load them."""
    if _probing.announced is not None and fetcher is not None and len(places):
        _probing.announced.append((fetcher, places, asked()))
    return is_probing()


def never_loaded(*_: Any) -> Any:
    """The `fetch` of a probe."""
    raise RuntimeError("These places were selected only to fetch ahead.")


def follow(ctx: Any) -> None:
    """Have the readers of this pass probe their indexes."""
    ctx.links.shared.setdefault(FOLLOWER, follower)


def follower(way: Lookahead) -> Reach:
    return Follower(way).reach


def bytes_at_a_time(chunks: Places, sizes: Places) -> int:
    """The size of the chunks that are in use together, if a probe's items lie in these.

    After Good and Turing, the share of the items that are alone in their chunk is that of the unseen chunks.
    """
    seen, firsts, counts = np.unique(chunks, return_index=True, return_counts=True)
    ends = len(chunks) - np.unique(chunks[::-1], return_index=True)[1]
    changes = np.zeros(len(chunks) + 1, np.int64)
    changes[firsts] += sizes[seen]
    changes[ends] -= sizes[seen]
    alone = np.count_nonzero((counts == 1) & (sizes[seen] > 0))
    unseen = sizes[seen].sum() * alone / max(len(chunks) - alone, 1e-9)
    return int(min(sizes.sum(), changes.cumsum().max() + unseen))


class Filler:
    """Makes entries in the background until the pass is closed."""

    def __init__(self, ctx: Any) -> None:
        self._errand = present_errand()._replace(cancelled=threading.Event())
        self._calls: deque[Future[None]] = deque()
        self._passing: dict[str, tuple[ChunkCache, Want]] = {}
        self._pid = os.getpid()
        ctx.links.closers.add(self.close)

    def note(self, cache: ChunkCache, want: Want) -> None:
        if want.forget is not None:
            self._passing[want.name] = cache, want

    def start(self, cache: ChunkCache, want: Want) -> None:
        while self._calls and self._calls[0].done():
            self._calls.popleft()
        errand = self._errand._replace(turn=next(ARRIVALS))  # so the entry that is needed first is done first
        self._calls.append(_FILLS.submit(errand.run, self._fill, cache, want))

    def _fill(self, cache: ChunkCache, want: Want) -> None:
        try:
            if want.forget is None or want.name in self._passing:
                cache.offer(want.name, want.pieces, self._errand.sleep)
        except Exception as error:
            _log.debug("Fetching ahead has failed: %r", error)

    def drop(self, name: str) -> None:
        """Remove an entry, if it served only this pass."""
        if (found := self._passing.pop(name, None)) is not None and found[1].forget is not None:
            found[1].forget()
            found[0].remove(name)

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        assert self._errand.cancelled is not None
        self._errand.cancelled.set()
        wait([call for call in self._calls if not call.cancel()], GRACE_SECONDS)
        for name in list(self._passing):
            self.drop(name)


class Follower:
    """Keeps the entries that one reader needs next on their way, within a bound in bytes."""

    def __init__(self, way: Lookahead) -> None:
        self._way, self._filler = way, Filler(way.ctx)
        self._ranks = Ranks(min(way.ranks, int(os.environ.get("LOCAL_WORLD_SIZE") or way.ranks)), way.ranks)
        self._known: dict[Fetcher, set[Any]] = {}
        self._demand, self._room = Demand(0, 0), float("inf")
        # Each has the position that needs it first. They pass through these three in turn.
        self._waiting: deque[tuple[float, ChunkCache, Want]] = deque()
        self._ahead: deque[tuple[float, Want]] = deque()
        self._behind: deque[Want] = deque()
        self._bytes_ahead = self._bytes_behind = self._bytes_found = self._requests_ahead = 0
        self._next = self._last_find = 0  # positions of probes
        self._has_read = False
        _followers.add(self)
        way.ctx.links.closers.add(lambda: _followers.discard(self))
        # An item of the index may be a batch or a packed row. All workers plan by the same first probe.
        items = sum(len(places) for _, places, _ in self._probe(0, _TRIAL))
        self._size = max(1, min(_PROBED_ITEMS, _PROBED_ITEMS * _TRIAL // max(items, 1)))
        self._plan(self._probe(0, self._size))

    def _probe(self, start: int, stop: int) -> list[tuple[Fetcher, Places, Any]]:
        way = self._way
        announced = _probing.announced = []
        try:
            way.index.select(way.places(start, stop if way.length is None else min(stop, way.length)))
        except Exception as error:  # the reader will meet it, at its own place
            _log.debug("Looking ahead has failed: %r", error)
        finally:
            _probing.announced = None
        return announced

    def _plan(self, announced: list[tuple[Fetcher, Places, Any]]) -> None:
        way, had_room = self._way, self._room > 0
        probes = float("inf") if way.length is None else max(1, way.length / self._size)
        for fetcher, _, asked in announced:
            if fetcher not in self._known:
                self._known[fetcher] = set()
                self._room = min(self._room, USABLE * fetcher.cache.limit)
                demand = fetcher.plan(asked, self._room, self._ranks, probes)
                self._room -= min(demand.in_all, demand.at_a_time * self._ranks.here)
                self._demand = Demand(*(a + b for a, b in zip(self._demand, demand)))
        # For one source, `shuffle` has said it already.
        if had_room and self._room < 0 and len(self._known) > 1:
            limit = next(iter(self._known)).cache.limit
            if self._demand.at_a_time > limit:
                warn(
                    f"{len(self._known):,} sources together read from {self._demand.at_a_time / 1e6:,.1f} MB "
                    f"of fetched or decoded chunks at a time, and the cache holds {limit / 1e6:,.1f} MB, so "
                    "they will be made again and again. Give each shuffle() a small chunks=, or raise "
                    f"{SIZE_VARIABLE}."
                )

    def _budget(self) -> float:
        """Half of the free room, since what has been read stays for a while too."""
        most = max(AHEAD / max(len(_followers), 1), 2 * self._demand.at_a_time)
        fits = 0 < self._demand.in_all <= self._demand.at_a_time + self._room
        return most if fits else min(most, self._room / (2 * self._ranks.here))

    def reach(self, start: int, stop: int) -> int:
        size, budget, length = self._size, self._budget(), self._way.length
        self._next = max(self._next, start - start % size)
        self._last_find = max(self._last_find, start)
        self._retire(start, budget)
        spare = _PROBES_AT_ONCE * self._has_read
        while length is None or self._next < length:
            self._release(start, stop, budget)
            if self._next >= stop and (self._waiting or not spare or self._next > start + _FURTHEST):
                break
            spare -= self._next >= stop
            self._scout()
        self._release(start, stop, budget)
        again, self._has_read = stop + size // 16 * self._has_read, True
        return again

    def _scout(self) -> None:
        """Where a probe finds nothing new, the next may skip an eighth of the way since the last that did."""
        first, size = self._next, self._size
        self._plan(announced := self._probe(first, first + size))
        found = [
            (first + fraction * size, fetcher.cache, want)
            for fetcher, _, asked in announced
            for fraction, want in fetcher.wants(asked, self._known[fetcher])
        ]
        for _, cache, want in found:
            self._filler.note(cache, want)
            self._bytes_found += want.size
        self._waiting += sorted(found, key=lambda each: each[0])
        if found:
            self._last_find = first
        self._next += size * (1 + max(0, first - self._last_find) // (8 * size))
        if found and self._bytes_found > found[0][1].limit:  # the first of them may have been evicted
            self._bytes_found = 0
            for known in self._known.values():
                known.clear()

    def _release(self, start: int, stop: int, budget: float) -> None:
        """Nothing starts before the first load, which so has the connections to itself."""
        while self._waiting and self._has_read:
            due, cache, want = self._waiting[0]
            is_full = self._bytes_ahead + want.size > budget or self._requests_ahead >= _REQUESTS_AHEAD
            if due >= stop and is_full:
                return
            self._waiting.popleft()
            self._ahead.append((due, want))
            self._bytes_ahead += want.size
            self._requests_ahead += want.requests
            if due >= start or want.forget is None:
                self._filler.start(cache, want)

    def _retire(self, start: int, budget: float) -> None:
        while self._ahead and self._ahead[0][0] < start:
            self._behind.append(want := self._ahead.popleft()[1])
            self._bytes_ahead -= want.size
            self._requests_ahead -= want.requests
            self._bytes_behind += want.size
        # Other workers may still read these.
        while len(self._behind) > (4 if self._bytes_behind > budget else 1024):
            self._bytes_behind -= (want := self._behind.popleft()).size
            self._filler.drop(want.name)
