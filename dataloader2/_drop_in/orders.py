"""The orders of `shuffle=True` and `shuffle=False` as arrays, which spares a Python object for each index."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler

from datapipes._random.permutation import Places
from datapipes._random.seeds import draw_seed


def has_array_order(sampler: Any) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def array_batches(size: int, sampler: Any) -> Iterator[Places]:
    """The sampler's indices, `size` at a time, with the draws that it makes. The last is short, or empty."""
    length = len(sampler.data_source)
    shuffles = isinstance(sampler, RandomSampler)
    generator = (sampler.generator or torch.Generator().manual_seed(draw_seed())) if shuffles else None
    order = torch.randperm(length, generator=generator).numpy(force=True) if shuffles else None
    for start in range(0, length + 1, size):
        stop = start + size
        if stop > length and shuffles and sampler.generator is not None:
            torch.randperm(length, generator=generator)  # it draws another at its end, and uses none of it
        yield np.arange(start, min(stop, length), dtype=np.int64) if order is None else order[start:stop]
