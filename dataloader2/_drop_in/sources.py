"""This library's own sources and pipes as the dataset of a `DataLoader`."""

from __future__ import annotations

from typing import Any

from torch.utils.data import Dataset

from datapipes._core.base import label, traits_of, wrapped_by
from datapipes._core.datasets import has_index
from datapipes._core.graph import is_built_in, walk
from datapipes._core.traits import Level
from datapipes._sources.indexed.source import Source
from datapipes._torch_shim import TorchIterDataPipe, pipe_in


class SourceRows(Dataset[Any]):
    """An indexed source, which torch would take for an `IterableDataset`. It has the source's attributes."""

    def __init__(self, source: Source[Any]) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: Any) -> Any:
        return self.source[index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return self.source.__getitems__(indices)

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.source, name)


def as_dataset(dataset: Any) -> Any:
    return SourceRows(dataset) if isinstance(dataset, Source) else dataset


def unwrapped(dataset: Any) -> Any:
    return dataset.source if isinstance(dataset, SourceRows) else dataset


def check_divided(dataset: Any, workers: int, worker_init_fn: Any) -> None:
    """Refuse a pipe of which each worker would give all. A user's stage or iterable may take its share."""
    if workers < 2 or not isinstance(dataset, TorchIterDataPipe):
        return
    pipe = pipe_in(dataset)
    for stage in walk(pipe):
        wrapped = wrapped_by(stage)
        level = traits_of(stage).level  # a point for one level alone is left to `worker_init_fn`
        if level is Level.BOTH or (level and worker_init_fn) or not is_built_in(stage):
            return
        if wrapped is not None and not has_index(wrapped):
            return
    raise ValueError(
        f"Each of the {workers} workers would give all of {label(pipe)}. Add sharding_filter() after "
        "any shuffle(), as the pipe's only sharding point, or read it with DataLoader2."
    )
