"""Numbers the items that are left of an epoch after the number of ranks has changed.

A layout is one cursor per rank: rank r of R has had the first `cursors[r]` of the items r, r + R, ...
What is left is numbered again in order, and dealt among the new ranks. That can repeat.
"""

from __future__ import annotations

import numpy as np

from datapipes._core.sharding import shard_size
from datapipes._random.permutation import Places


class RankLayouts:
    """The earlier layouts of this epoch, oldest first."""

    def __init__(self, layouts: list[list[int]]) -> None:
        self._layouts = [_Layout(cursors) for cursors in layouts]

    def remaining(self, total: int) -> int:
        """How many of the head's `total` items they left."""
        for layout in self._layouts:
            ranks = len(layout.cursors)
            total -= sum(
                min(had, shard_size(total, rank, ranks)) for rank, had in enumerate(layout.cursors.tolist())
            )
        return total

    def original(self, numbers: Places) -> Places:
        """The positions in the head of the remaining items with these numbers."""
        for layout in reversed(self._layouts):
            numbers = layout.before(numbers)
        return numbers


class _Layout:
    """Seen as a table with a column per rank, what is left comes in bands of rows with the same columns."""

    def __init__(self, cursors: list[int]) -> None:
        self.cursors = np.array(cursors, np.int64)
        self._first_rows, counts = np.unique(self.cursors, return_counts=True)
        widths = np.cumsum(counts)
        self._starts = np.concatenate([[0], np.cumsum(np.diff(self._first_rows) * widths[:-1])])

    def before(self, numbers: Places) -> Places:
        bands = np.searchsorted(self._starts, numbers, side="right") - 1
        result = np.empty_like(numbers)
        for band in np.unique(bands):
            inside = bands == band
            columns = np.flatnonzero(self.cursors <= self._first_rows[band])
            rows, places = np.divmod(numbers[inside] - self._starts[band], len(columns))
            result[inside] = (self._first_rows[band] + rows) * len(self.cursors) + columns[places]
        return result
