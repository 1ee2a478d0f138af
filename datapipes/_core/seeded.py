"""The methods by which torch's DataLoader and users seed a stage outside our loader."""

from __future__ import annotations

from typing import Any

from datapipes._random.seeds import derive


class Seeded:
    """For stages that make random choices. A loader seeds them itself."""

    _next_seed: int | None = None
    _last_seed: int | None = None

    def set_seed(self, seed: int) -> Any:
        """Fix the seed of the next plain pass. Otherwise each pass draws one from torch's generator."""
        self._next_seed = seed
        return self

    def _take_seed(self) -> int | None:
        seed, self._next_seed = self._next_seed, None
        return seed

    def _keep_seeded(self) -> None:
        """torch's DataLoader seeds its workers alike for one pass. They must agree on further passes too."""
        if self._next_seed is None and self._last_seed is not None:
            self._next_seed = derive(self._last_seed)
        self._last_seed = self._next_seed


class Shuffling(Seeded):
    """For stages that the `Shuffle` adapter and torch's `DataLoader(shuffle=...)` switch."""

    _enabled = True

    def set_shuffle(self, shuffle: bool = True) -> Any:
        """Switch shuffling on or off."""
        self._enabled = shuffle
        return self
