"""A loader's arguments. Nothing below it holds the loader, so dropping that ends its workers at once."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset


@dataclass(frozen=True)
class Recipe:
    """The arguments that say what a batch is, which workers get too."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    worker_init_fn: Callable[[int], None] | None

    @property
    def iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)


class DefaultPrefetch(int):
    """The `prefetch_factor` of a loader that was given none. It survives a trainer's rebuilding."""


class Arguments:
    """They are read afresh for each call, since subclasses and trainers replace some."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        batching = loader._auto_collation, loader.batch_size, loader.drop_last
        self.recipe = Recipe(self.dataset, loader.collate_fn, *batching, loader.worker_init_fn)
        self.sampler = loader._index_sampler
        self.samplers = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler
        self.generator: torch.Generator | None = loader.generator
        self.num_workers, self.persistent = loader.num_workers, loader.persistent_workers
        self.context, self.timeout = loader.multiprocessing_context, loader.timeout or None
        self.prefetch_factor, self.in_order = loader.prefetch_factor, loader.in_order
        self.promised: int | None = loader._IterableDataset_len_called  # once the loader was asked
        self.snapshot_every: int = getattr(loader, "snapshot_every_n_steps", 1) or 0

    @property
    def processes(self) -> int:
        """None for a context of threads, which would share the generators that each batch must have alone."""
        kind = getattr(self.context, "Process", None)
        return 0 if isinstance(kind, type) and issubclass(kind, threading.Thread) else self.num_workers

    @property
    def roots(self) -> dict[str, Any]:
        """What decides the order."""
        return {"generator": self.generator, "source": self.dataset if self.recipe.iterable else self.sampler}
