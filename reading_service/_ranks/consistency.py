"""Compares what the readers of one stream say they saw."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

# An endless `cycle` reports anew in each lap. Old laps are forgotten once there are so many entries.
_REMEMBERED = 50_000


class ConsistencyCheck:
    """`shared` says that other ranks read the same stream, and want to hear the `news`."""

    def __init__(self, shared: bool = False) -> None:
        self.listeners: dict[str, Callable[[Any], None]] = {}  # for the reports that are no digests
        self._seen: dict[str, int] = {}
        self._news: deque[tuple[str, int]] = deque(maxlen=_REMEMBERED if shared else 0)

    def __call__(self, key: str, value: int) -> None:
        """Hear a reader of this rank."""
        if key in self.listeners:
            return self.listeners[key](value)
        if key not in self._seen:
            self._news.append((key, value))
        self.compare(key, value, "Two workers or lanes")

    def compare(self, key: str, value: int, who: str) -> None:
        """A key says what was seen, with its place in brackets. One without is the whole message."""
        if len(self._seen) > _REMEMBERED:
            self._seen = {}
        if self._seen.setdefault(key, value) != value:
            if not key.endswith("]"):
                raise ValueError(key)
            raise RuntimeError(
                f"{who} disagree about {key.rpartition(' [')[0]}, so dividing it would repeat some samples "
                "and lose others. Give it one order everywhere, for instance with sorted(...) and a pipe's "
                "shuffle(), or read it once with sharding_round_robin_dispatch()."
            )

    def news(self) -> list[tuple[str, int]]:
        """What was heard since the last call, for the other ranks."""
        return [self._news.popleft() for _ in range(len(self._news))]  # a prefetch thread may add more
