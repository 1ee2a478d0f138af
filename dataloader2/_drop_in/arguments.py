"""A loader's arguments. Nothing below it holds the loader, so dropping that ends its workers at once."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from datapipes._core.base import label, traits_of, wrapped_by
from datapipes._core.datasets import has_index
from datapipes._core.graph import is_built_in, walk
from datapipes._core.traits import Level
from datapipes._sources.lookup import SourceRows
from datapipes._torch_shim import TorchIterDataPipe, pipe_in


class Recipe(NamedTuple):
    """The arguments that say what a batch is, which workers get too."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    worker_init_fn: Callable[[int], None] | None
    iterable: bool


class DefaultPrefetch(int):
    """The `prefetch_factor` of a loader that was given none. It survives a trainer's rebuilding."""


class Arguments:
    """They are read afresh for each call, since subclasses and trainers replace some."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.iterable = isinstance(self.dataset, IterableDataset)
        batching = loader._auto_collation, loader.batch_size, loader.drop_last
        self.recipe = Recipe(self.dataset, loader.collate_fn, *batching, loader.worker_init_fn, self.iterable)
        self.sampler, self.generator = loader._index_sampler, loader.generator
        self.samplers = samplers_of(loader)
        # What decides the order.
        self.roots = {
            "generator": self.generator,
            **roots_of(self.dataset if self.iterable else self.sampler),
        }
        self.num_workers, self.persistent = loader.num_workers, loader.persistent_workers
        self.context, self.timeout = loader.multiprocessing_context, loader.timeout or None
        # Threads would share the generators that each batch must have alone, so they count as no workers.
        kind = getattr(self.context, "Process", None)
        threads = isinstance(kind, type) and issubclass(kind, threading.Thread)
        self.processes = 0 if threads else self.num_workers
        self.prefetch_factor, self.in_order = loader.prefetch_factor, loader.in_order
        self.snapshot_every: int = getattr(loader, "snapshot_every_n_steps", 1) or 0


class Wrapper:
    """A sampler or dataset of this package's around the user's, which is in the attribute named `wraps`."""

    wraps: ClassVar[str]


def roots_of(source: Any) -> dict[str, Any]:
    """For a `Memory`, which does not look into this package's objects."""
    inner = {f"source.{source.wraps}": getattr(source, source.wraps)} if isinstance(source, Wrapper) else {}
    return {"source": source, **inner}


def samplers_of(loader: DataLoader[Any]) -> tuple[Any, ...]:
    return loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler


def unwrapped(dataset: Any) -> Any:
    return dataset.source if isinstance(dataset, SourceRows) else dataset


def check_divided(recipe: Recipe, workers: int) -> None:
    """Refuse a pipe of which each worker would give all. A user's stage or iterable may take its share."""
    if workers < 2 or not isinstance(recipe.dataset, TorchIterDataPipe):
        return
    pipe = pipe_in(recipe.dataset)
    for stage in walk(pipe):
        wrapped = wrapped_by(stage)
        level = traits_of(stage).level  # a point for one level alone is left to `worker_init_fn`
        if level is Level.BOTH or (level and recipe.worker_init_fn) or not is_built_in(stage):
            return
        if wrapped is not None and not has_index(wrapped):
            return
    raise ValueError(
        f"Each of the {workers} workers would give all of {label(pipe)}. Add sharding_filter() after "
        "any shuffle(), as the pipe's only sharding point, or read it with DataLoader2."
    )
