"""Counting and joining collated batches, which are the chunks that a micro-batch is made of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from datapipes._samples.nested import fields, rebuild

_ARRAYS = (torch.Tensor, np.ndarray)


def count_samples(batch: Any) -> int:
    """Return the length shared by the tensors, arrays and per-sample lists of a collated batch."""
    lengths = _lengths(batch)
    if len(lengths) != 1:
        found = f"its parts have the lengths {sorted(lengths)}" if lengths else "it holds no tensor or list"
        raise ValueError(
            f"Cannot count the samples in a batch of type {type(batch).__name__}: {found}. End the pipeline "
            "with .batch(n).collate(), or call steps(loader, count=..., join=...) with your own functions."
        )
    return lengths.pop()


def join_chunks(chunks: Sequence[Any], path: str = "batch") -> Any:
    """Concatenate collated batches along dimension 0. Values that are not per sample must be equal."""
    first = chunks[0]
    if len(chunks) == 1:
        return first
    if isinstance(first, _ARRAYS) and first.ndim:
        if len(shapes := {chunk.shape[1:] for chunk in chunks}) > 1:
            raise _unjoinable(path, f"its rows have the shapes {sorted(map(tuple, shapes))}")
        return torch.cat(list(chunks)) if isinstance(first, torch.Tensor) else np.concatenate(chunks)
    if _is_per_sample(first):
        return type(first)(sample for chunk in chunks for sample in chunk)
    parts = fields(first)
    if parts is None:
        if not all(chunk == first for chunk in chunks):
            raise _unjoinable(path, f"it is one value per batch, and not always {first!r}")
        return first
    every: list[Mapping[Any, Any]] = [fields(chunk) or {} for chunk in chunks]
    if any(other.keys() != parts.keys() for other in every):
        raise _unjoinable(path, f"its fields are not always {list(parts)}")
    return rebuild(first, {k: join_chunks([other[k] for other in every], f"{path}[{k!r}]") for k in parts})


def _lengths(value: Any) -> set[int]:
    if isinstance(value, _ARRAYS):
        return set(value.shape[:1])
    if _is_per_sample(value):
        return {len(value)}
    return {length for part in (fields(value) or {}).values() for length in _lengths(part)}


def _is_per_sample(value: Any) -> bool:
    """Tell a list with one plain value per sample, as ``collate`` leaves strings, from a list of fields."""
    if type(value) not in (list, tuple) or not value:
        return False
    return not any(part.ndim if isinstance(part, _ARRAYS) else fields(part) is not None for part in value)


def _unjoinable(path: str, reason: str) -> ValueError:
    return ValueError(
        f"Cannot join {path} across the loader's batches: {reason}. Call steps(loader, join=...) with a "
        "function that makes one batch from a list of them."
    )
