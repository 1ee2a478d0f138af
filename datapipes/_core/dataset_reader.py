"""Looks up samples in a user's map-style dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import StackDataset, Subset

from datapipes._errors.errors import add_note, blame


def loads_together(dataset: Any) -> bool:
    """Whether to call `__getitems__`. torch allows it to be None, and its own wrappers' may be mere loops."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is Subset.__getitems__:
        return type(dataset).__getitem__ is Subset.__getitem__ and loads_together(dataset.dataset)
    if method is StackDataset.__getitems__:
        parts = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
        return type(dataset).__getitem__ is StackDataset.__getitem__ and any(map(loads_together, parts))
    return method is not None and dataset.__getitems__ is not None


def load_together(dataset: Any, keys: Sequence[Any], stage: str | None = None) -> list[Any]:
    """The samples by `__getitems__`. Errors are blamed on `stage`, if there is one."""
    try:
        items = list(dataset.__getitems__(list(keys)))
        if len(items) != len(keys):
            raise ValueError(f"__getitems__ must return a list of {len(keys)} samples, not {len(items)}.")
    except Exception as error:
        if stage is None:
            raise
        error = blame(error, stage)
        add_note(error, f"__getitems__ was given the indices {keys}.")
        raise error
    return items


def load_singly(dataset: Any, keys: Sequence[Any], stage: str | None = None) -> Iterator[Any]:
    """The samples by `__getitem__`, each when it is asked for."""
    try:
        for key in keys:
            yield dataset[key]
    except Exception as error:
        if stage is None:
            raise
        raise blame(error, stage, (stage, "index", key))  # noqa: B904
