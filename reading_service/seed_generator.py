"""The source of seeds that users' own reading services and `worker_reset_fn` are given."""

from __future__ import annotations

from typing import Any

from datapipes._errors.checks import at_least
from datapipes._random.seeds import derive, draw_seed


def check_seed(seed: Any) -> int:
    """Return `seed` as an int, or raise if it is not a 64-bit number."""
    if at_least(-(2**63), "seed", seed) >= 2**64:
        raise ValueError(f"seed must be below 2**64, got {seed}.")
    return int(seed)


class SeedGenerator:
    """Two streams of 64-bit seeds: a shared one, equal in every spawned copy, and a local one.

    >>> first, second = SeedGenerator(0).spawn(0), SeedGenerator(0).spawn(1)
    >>> first.generate_shared_seed() == second.generate_shared_seed()
    True
    >>> first.generate_seed() == second.generate_seed()
    False
    """

    def __init__(self, seed: int | None = None, _rngs: tuple[int, int] | None = None) -> None:
        if _rngs is None:
            self.seed(seed)
        else:
            self._shared, self._local = _rngs

    def seed(self, seed: int | None = None) -> None:
        """Start both streams afresh; without `seed`, from torch's generator."""
        value = draw_seed() if seed is None else check_seed(seed)
        self._shared, self._local = derive(value, 0), derive(value, 1)

    def generate_shared_seed(self) -> int:
        """The next seed of the shared stream."""
        self._shared = derive(self._shared)
        return self._shared

    def generate_seed(self) -> int:
        """The next seed of the local stream."""
        self._local = derive(self._local)
        return self._local

    def spawn(self, worker_id: int, inplace: bool = False) -> SeedGenerator:
        """A generator with the same shared stream and a local stream of that worker's own."""
        local = derive(self._local, at_least(0, "worker_id", worker_id))
        if not inplace:
            return SeedGenerator(_rngs=(self._shared, local))
        self._local = local
        return self
