"""Notices that a user's iterable before a `random_split` gives another order on another pass.

No trait can show that, so some of its items are remembered, for all the parts of one split together.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from datapipes._core.base import label, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.graph import inputs, walk
from datapipes._core.position import Position
from datapipes._state.digest import digest, fingerprint
from datapipes._torch_shim import IterPipe

_FIRST = 64  # items, which are all compared. Later the gap between two is a 64th of the way so far


class SeenItems:
    """By a source's turn and an item's number, a digest of its ids and texts, and one of its floats too."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], tuple[int, int]] = {}

    def watching(self, ctx: ReadContext, pipe: IterPipe) -> ReadContext:
        """The context in which to open `pipe` from its start."""
        stages = [each for each in walk(pipe) if not inputs(each) and traits_of(each).user_code]
        watched = {id(stage): (self, turn) for turn, stage in enumerate(stages)}
        watched |= getattr(ctx, "watched", {})
        return _Watching(ctx.seeds, ctx.reader, ctx.meters, ctx.links, watched) if watched else ctx

    def compared(self, source: IterPipe, turn: int, items: Iterator[Any]) -> Iterator[Any]:
        due, ids = 0, set()
        for number, item in enumerate(items):
            if number == due:
                due += 1 + number // _FIRST
                now = fingerprint(item), digest(item, numbers=True)
                before = self._seen.setdefault((turn, number), now)
                ids.add(now[0])
                # Floats may hold harmless noise, so they count only where nothing else tells items apart.
                if before[0] != now[0] or (before != now and len(ids) == 1 and number >= _FIRST // 4):
                    raise ValueError(
                        f"random_split() would put a row in two splits: item {number} of {label(source)} is "
                        "not what it was on an earlier pass. Shuffle and draw after random_split(), on each "
                        "split, or divide a stream by a hash of its ids, with filter()."
                    )
            yield item


@dataclass(frozen=True, slots=True)
class _Watching(ReadContext):
    watched: dict[int, tuple[SeenItems, int]] = field(default_factory=dict)  # by a source's id

    def open(self, pipe: IterPipe, at: Position = None, holes: bool = False) -> Cursor:
        cursor = ReadContext.open(self, pipe, at, holes)
        if at is not None or id(pipe) not in self.watched or cursor.skip is not None:
            return cursor
        seen, turn = self.watched[id(pipe)]
        return replace(cursor, items=seen.compared(pipe, turn, cursor.items), blocks=None, take=None)
