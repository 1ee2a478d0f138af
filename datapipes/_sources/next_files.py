"""Opens remote files for a streaming stage, and fetches the heads of those that it will be given next.

A worker does not know which of the coming batches will be its own. So the heads of a few files in a row wait
together in the machine's cache, under a name that only this pass has, until the pass is well past them.
"""

from __future__ import annotations

import functools
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from datapipes._core.base import kind_of
from datapipes._core.context import ReadContext
from datapipes._core.graph import inputs
from datapipes._core.lookahead import FOLLOWER, Lookahead, Reach
from datapipes._core.meters import Meters
from datapipes._core.traits import Kind
from datapipes._formats.index_file import StoredIndex, index_pieces, map_index
from datapipes._store import read_ahead
from datapipes._store.chunk_cache import ChunkCache, entry_name
from datapipes._store.read_ahead import AHEAD, Filler, Want
from datapipes._store.side_by_side import REQUESTS, in_order
from datapipes._store.store import Head, Status

_TOGETHER = 8  # files in one entry
MOST_FILES_AHEAD = 256
# For each file that has been read, so many are fetched ahead. A lane of large shards never gets far.
_GROWTH = 4


class NextFiles:
    """For a stage that reads the URLs of `pipe`. `fetch` gives an item's head, or None, and tries only once.

    All copies of the stage that serve one loader have the same `token`.
    """

    def __init__(
        self, ctx: ReadContext, pipe: Any, fetch: Callable[[Any], Head | None], token: str | None
    ) -> None:
        self._ctx, self._fetch, self._cache = ctx, fetch, ChunkCache()
        self._pass = token or secrets.token_hex(16), ctx.seeds.seed, ctx.seeds.epoch, ctx.seeds.laps
        self._coming: dict[str, tuple[Want, int]] = {}  # by URL, its entry and its turn there
        self._loaded: tuple[str, StoredIndex | None] = "", None
        self._size = 0.0  # of the latest heads, on average
        readers = [pipe]  # a rank's or a lane's items are read from the input of the sharding point
        while kind_of(readers[-1]) in (Kind.SHARD, Kind.TRANSPARENT):
            readers += inputs(readers[-1])
        others = ctx.links.shared.get(FOLLOWER, read_ahead.follower)

        def follower(way: Lookahead) -> Reach:
            # Users' code is never run early.
            if any(way.pipe is each for each in readers) and way.length != 1 and not way.index.user_code:
                return self._following(way)
            return others(way)

        ctx.links.shared[FOLLOWER] = follower

    def _following(self, way: Lookahead) -> Reach:
        index = replace(way.ctx, meters=Meters()).index(way.pipe, holes=True)  # or it would count them twice
        filler, reader = Filler(self._ctx), way.ctx.reader
        wanted: deque[tuple[int, str]] = deque()
        began = following = -1

        def reach(start: int, stop: int) -> int:
            nonlocal began, following
            assert index is not None
            began = start if began < 0 else began
            following = max(following, start - start % _TOGETHER)
            room = min(AHEAD, self._cache.limit / 4) / (reader.lanes * max(self._size, 1))
            distance = int(min(MOST_FILES_AHEAD, room, _GROWTH * (stop - began)))
            while wanted and wanted[0][0] < start - 2 * max(distance, stop - start, _TOGETHER):
                filler.drop(wanted.popleft()[1])
            end = min(stop, start + MOST_FILES_AHEAD) + distance
            end = min(end + -end % _TOGETHER, 1 << 62 if way.length is None else way.length)
            with suppress(Exception):  # the reader will meet it, at its own place
                urls = index.select(way.places(following, end))(0, end - following) if following < end else []
                for first in range(0, len(urls), _TOGETHER):
                    want = self._want(
                        (reader.rank, reader.lane, following + first), urls[first : first + _TOGETHER]
                    )
                    wanted.append((following + first, want.name))
                    filler.note(self._cache, want)
                    filler.start(self._cache, want)
            following = max(following, end)
            return stop

        return reach

    def _want(self, place: Any, items: list[Any]) -> Want:
        urls = [item for item in items if isinstance(item, str)]

        def forget() -> None:
            for url in urls:
                if url in self._coming and self._coming[url][0] is want:
                    del self._coming[url]

        want = Want(
            entry_name("heads", self._pass, place, urls), 0, functools.partial(self._pieces, urls), forget
        )
        for turn, url in enumerate(urls):
            self._coming.setdefault(url, (want, turn))
        return want

    def _pieces(self, urls: list[str]) -> Iterator[Any]:
        def head(url: str) -> Head | None:
            with suppress(Exception):  # the stage will ask again, with its own retries and `on_error`
                return self._fetch(url)
            return None

        heads = list(in_order(REQUESTS, head, urls, len(urls)))
        arrays = {str(turn): np.frombuffer(each.data, np.uint8) for turn, each in enumerate(heads) if each}
        return index_pieces([each and list(each.status) for each in heads], arrays)

    def take(self, url: Any) -> Head | None:
        """The head of `url`, if it was fetched ahead."""
        if not isinstance(url, str) or (found := self._coming.pop(url, None)) is None:
            return None
        want, turn = found
        if self._loaded[0] != want.name:
            try:
                self._loaded = want.name, self._cache.open(want.name, want.pieces, map_index)
            except OSError:  # streams need no cache
                return None
        if (stored := self._loaded[1]) is None or stored.stamp[turn] is None:
            return None
        data = stored.arrays[str(turn)].tobytes()
        self._size += (len(data) - self._size) / _TOGETHER
        return Head(data, Status(*stored.stamp[turn]))
