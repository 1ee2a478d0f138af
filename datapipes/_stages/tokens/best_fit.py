"""Plans rows of whole examples from the histogram of their lengths. Saved states depend on the result.

This is best fit decreasing, one row at a time, with one change: a row takes the longest example that leaves
a gap which others could still fill exactly. Where lengths are all similar, that ends with examples of one
length, which may fit a row badly. So a second plan steers their mean, and the plan with fewer rows wins.

A row's pattern is used as often as the histogram allows, so the work follows the number of distinct lengths,
not the number of examples.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass

import numpy as np

from datapipes._random.permutation import Places
from datapipes._stages.sized.tables import runs

# Examples per row that are this near to a whole number need no correction.
_NEARLY_WHOLE = 0.01


@dataclass(frozen=True)
class BestFit:
    """Rows of slots. A slot is a place in the list of all examples, sorted by length."""

    first_rows: Places  # of each pattern, and last the number of rows
    first_entries: Places  # of each pattern, in the two arrays below, and last their length
    first_slots: Places  # of each entry, in its pattern's first row
    sizes: Places  # of each entry's examples

    @property
    def rows(self) -> int:
        return int(self.first_rows[-1])

    def slots(self, rows: Places) -> tuple[Places, Places, Places]:
        """The slots of these rows one after another, their sizes, and how many each row has."""
        patterns = self.first_rows.searchsorted(rows, "right") - 1
        counts = self.first_entries[patterns + 1] - self.first_entries[patterns]
        entries = runs(self.first_entries[patterns], counts)
        repeats = (rows - self.first_rows[patterns]).repeat(counts)
        return self.first_slots[entries] + repeats, self.sizes[entries], counts


def best_fit(histogram: Places, length: int) -> BestFit:
    """`histogram[n]` is the number of examples of n tokens. Those of 0 get no slot in any row."""
    return min((_plan(histogram, length, each) for each in (False, True)), key=lambda plan: plan.rows)


class _Stock:
    """The examples that have no row yet."""

    def __init__(self, histogram: Places) -> None:
        self.counts = {int(size): int(histogram[size]) for size in np.flatnonzero(histogram) if size}
        self.sizes = list(self.counts)  # of which any are left, ascending
        self._examples = sum(self.counts.values())
        self._tokens = sum(size * count for size, count in self.counts.items())

    def take(self, size: int, count: int) -> None:
        self.counts[size] -= count
        self._examples -= count
        self._tokens -= count * size
        if count and not self.counts[size]:
            del self.sizes[bisect_left(self.sizes, size)]

    def take_row(self, gap: int, balanced: bool) -> list[int]:
        pattern: list[int] = []
        wanted = self._balancing_count(gap) if balanced else 0
        while self.sizes and self.sizes[0] <= gap:
            size = self._next_size(gap, wanted - len(pattern)) if pattern or balanced else self.sizes[-1]
            self.take(size, 1)
            pattern.append(size)
            gap -= size
        return pattern

    def _balancing_count(self, length: int) -> int:
        """So many examples in this row bring the mean of the rest nearer to a whole fraction of a row."""
        per_row = length * self._examples / self._tokens
        off = per_row - round(per_row)
        return round(per_row) + (off > _NEARLY_WHOLE) - (off < -_NEARLY_WHOLE)

    def _next_size(self, gap: int, wanted: int) -> int:
        """The longest example after which the fewest others, but `wanted` in all, could fill the gap."""
        sizes, shortest, longest = self.sizes, self.sizes[0], self.sizes[-1]
        most = gap // shortest
        for others in range(max(-(-gap // longest), min(wanted, most)) - 1, most):
            size = sizes[bisect_right(sizes, gap - others * shortest) - 1]
            if gap - size <= others * longest:
                return size
        return sizes[bisect_right(sizes, gap) - 1]


def _plan(histogram: Places, length: int, balanced: bool) -> BestFit:
    stock = _Stock(histogram)
    free = (np.cumsum(histogram) - histogram).tolist()  # the first unused slot of each size
    first_rows, first_entries, first_slots, sizes = [0], [0], [], []
    while stock.sizes:
        pattern = stock.take_row(length, balanced)
        uses = Counter(pattern)
        again = min(stock.counts[size] // times for size, times in uses.items())
        for size in pattern:
            stock.take(size, again)
            first_slots.append(free[size])
            free[size] += again + 1
        sizes += pattern
        first_rows.append(first_rows[-1] + again + 1)
        first_entries.append(len(sizes))
    return BestFit(*(np.array(each, np.int64) for each in (first_rows, first_entries, first_slots, sizes)))
