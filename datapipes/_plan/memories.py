"""What users' objects carry from epoch to epoch, as a part of a saved state.

That is what wrapped iterables remember of earlier passes, and the keys of the generators that datasets and
functions hold.
"""

from __future__ import annotations

import operator
from itertools import repeat
from typing import Any

from datapipes._core.held import Holdings
from datapipes._plan.sources import sources_of
from datapipes._state import plain_data
from datapipes._state.refusal import StateRefused
from datapipes._torch_shim import IterPipe


class Memories:
    """Of a loader's private copy of a pipeline."""

    def __init__(self, pipe: IterPipe) -> None:
        self._sources = [starts for source in sources_of(pipe) if (starts := source._remember()) is not None]
        self.holdings = Holdings()
        self._in_pass = False
        self._latest: tuple[list[Any], dict[str, Any] | None] | None = None

    def begin_pass(self) -> None:
        for starts in self._sources:
            starts.note()
        self._in_pass, self._latest = True, None

    def leave_epoch(self) -> None:
        for starts in self._sources:
            starts.by_lap = {}
        self._in_pass = False

    def stored(self, rank: int | None) -> dict[str, Any] | None:
        """As JSON, or None if there is nothing. Inside a pass it is the same object until a lap begins.

        `rank` is given if the data is that rank's own.
        """
        laps = [starts.by_lap for starts in self._sources]
        if not (self._in_pass and self._latest and all(map(operator.is_, laps, self._latest[0]))):
            sources = [starts.stored() for starts in self._sources]
            stored: dict[str, Any] = {"sources": sources, "rank": rank} if any(sources) else {}
            if self.holdings.keys:
                stored["held"] = dict(self.holdings.keys)
            self._latest = laps, stored or None
        return self._latest[1]

    def check(self, stored: dict[str, Any] | None, rank: int | None) -> None:
        """A count of passes fits any rank. Another rank's generators and orders do not."""
        if stored is None or None in (rank, stored.get("rank")) or rank == stored["rank"]:
            return
        texts = [text for laps in stored["sources"] for each in laps.values() for text in each.values()]
        if not all(isinstance(plain_data.loads(text), int | float) for text in texts if text):
            raise StateRefused(
                f"With shard=False, this state holds the generators or the order of the source of rank "
                f"{stored['rank']}, and this is rank {rank}. Load each rank's own state"
            )

    def load(self, stored: dict[str, Any] | None) -> None:
        stored = stored or {}
        for starts, laps in zip(self._sources, stored.get("sources") or repeat({})):
            starts.load(laps)
        self.holdings.keys, self._in_pass = dict(stored.get("held", {})), False
