"""How each library is set up, one module for each.

A module has `VERSION` and `setups(row, mode)`, which names the ways worth trying on that row. A set-up takes
the dataset and returns something that gives one epoch for each loop; on the resume row it is a `Resumable`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, RandomSampler, default_collate

from benchmarks.rows import Row

CHUNK = 64  # unbatched items that travel together, where a library offers that


@dataclass
class Resumable:
    library: str
    save: Callable[[Any, int], tuple[Any, Any]]  # the state after so many batches, and the next batch
    load: Callable[[Any, Any], Iterator[Any]]
    shrink: int = 1  # divides the samples, for loaders whose cost grows with them


def read_and_save(loader: Any, steps: int) -> tuple[Any, Any]:
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return loader.state_dict(), next(batches)


def restore(loader: Any, state: Any) -> Iterator[Any]:
    loader.load_state_dict(state)
    return iter(loader)


@dataclass
class Fetch:
    """Loads and collates a batch in one call, which costs a peer less than a call for each sample."""

    dataset: Any

    def __call__(self, indices: list[int]) -> Any:
        return default_collate([self.dataset[index] for index in indices])


class Indices:
    """The sampler that DataLoader makes for itself: shuffled indices, or lists of them.

    It runs on through the epochs, so that a peer that would start new workers for each is not charged for
    that in our short ones. The gap row, which is about that cost, gets one epoch at a time.
    """

    def __init__(self, row: Row) -> None:
        self.row, self.endless = row, row.task != "gap"

    def __iter__(self) -> Iterator[Any]:
        sampler: Any = RandomSampler(range(self.row.samples))
        if self.row.batch:
            sampler = BatchSampler(sampler, self.row.batch, drop_last=False)
        indices = itertools.chain.from_iterable(itertools.repeat(sampler) if self.endless else [sampler])
        # Shuffle now. nodes forks while its thread reads this, and a fork in mid-call of torch can deadlock.
        return itertools.chain([next(indices)], indices)

    def epochs(self, loader: Iterable[Any]) -> Iterable[Any]:
        """The epochs of a loader that reads this sampler."""
        return Epochs(iter(loader), self.row.steps) if self.endless else loader


@dataclass
class Epochs:
    """Cuts an endless stream into epochs."""

    stream: Iterator[Any]
    steps: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.stream, self.steps)

    def close(self) -> None:
        if hasattr(self.stream, "close"):
            self.stream.close()
