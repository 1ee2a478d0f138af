"""How whoever reads an index in order tells the stages that fetch files which places come next."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from datapipes._core.index import Index
from datapipes._random.permutation import Places

if TYPE_CHECKING:
    from datapipes._torch_shim import IterPipe

# Under this key of `Links.shared`, a stage that fetches leaves a function from a `Lookahead` to its `Reach`.
FOLLOWER = "follower"
# Hears the bounds of the positions that are about to be read, and returns when it must hear again.
Reach = Callable[[int, int], int]


class Lookahead:
    """A reader's way through the index of `pipe`. `places(a, b)` are those of its positions a to b.

    It changes no data: all that follows from it is that files are fetched before they are needed.
    """

    def __init__(
        self,
        ctx: Any,
        pipe: IterPipe,
        index: Index,
        places: Callable[[int, int], Places],
        length: int | None,
        ranks: int | None = None,
    ) -> None:
        self.ctx, self.pipe, self.index, self.places, self.length = ctx, pipe, index, places, length
        self.ranks: int = ranks or ctx.reader.ranks  # that each read so many positions
        self._reach: Reach | None = None
        self._quiet = range(0)

    def reach(self, start: int, stop: int) -> None:
        """Call it before loading the items at these positions."""
        if stop in self._quiet:
            return
        if self._reach is None:
            if (follower := self.ctx.links.shared.get(FOLLOWER)) is None:
                self._quiet = range(1 << 62)
                return
            self._reach = follower(self)
        self._quiet = range(stop, self._reach(start, stop))
