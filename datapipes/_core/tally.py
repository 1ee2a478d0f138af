"""Per-stage counts and times, collected by the engine."""

from __future__ import annotations

from collections import defaultdict

Counts = dict[int, tuple[int, float, int, int]]


class Count:
    """What one stage did."""

    __slots__ = ("dropped", "items", "seconds", "skipped")

    def __init__(self) -> None:
        self.items = 0
        self.seconds = 0.0
        self.skipped = 0
        self.dropped = 0


class Clock:
    """The seconds already charged to stages on one thread; a stage's own time leaves these out."""

    __slots__ = ("charged",)

    def __init__(self) -> None:
        self.charged = 0.0


class Tally(defaultdict[int, Count]):
    """The counts of all stages, by slot."""

    def __init__(self) -> None:
        super().__init__(Count)

    def drain(self) -> Counts:
        """Return what was counted since the last call."""
        counts = {}
        for slot, count in list(self.items()):
            counts[slot] = (count.items, count.seconds, count.skipped, count.dropped)
            count.items = count.skipped = count.dropped = 0
            count.seconds = 0.0
        return counts

    def add(self, counts: Counts) -> None:
        """Add another tally's drained counts."""
        for slot, (items, seconds, skipped, dropped) in counts.items():
            count = self[slot]
            count.items += items
            count.seconds += seconds
            count.skipped += skipped
            count.dropped += dropped
