"""Whole batches, taken straight from columns.

A *gatherer* is given row numbers, and returns exactly what default collation makes of those rows: the same
values, dtypes and nesting. Where it cannot be sure of that, it returns None, and the rows are loaded one by
one. It may put its tensors into memory from `allocate`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from datapipes._random.permutation import Places
from datapipes._samples.collate import ALLOCATE_FROM, Allocate, stackable

Gatherer = Callable[[Places, Allocate | None], Any]


def groups(numbers: Places) -> Iterator[tuple[int, Places]]:
    """Each distinct number, and where it occurs."""
    order = np.argsort(numbers, kind="stable")
    ordered = numbers[order]
    cuts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(order)]
    return ((int(ordered[a]), order[a:b]) for a, b in pairwise(cuts) if a < b)


def lazily(make: Callable[[], Gatherer]) -> Gatherer:
    """For a gatherer that takes a moment to make: plans ask for many that they never use."""
    made = functools.cache(make)
    return lambda places, allocate: made()(places, allocate)


def empty_batch(shape: tuple[int, ...], dtype: Any, allocate: Allocate | None) -> Any:
    """An array to fill. It is in memory from `allocate` if it is large enough for that to pay."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return (
        np.ndarray(shape, dtype, allocate(size))
        if allocate and size >= ALLOCATE_FROM
        else np.empty(shape, dtype)
    )


def take_rows(array: Any, places: Places, allocate: Allocate | None, dtype: Any = None) -> torch.Tensor:
    """These rows of a NumPy array as a tensor, converted to `dtype` if one is given."""
    out = empty_batch((len(places), *array.shape[1:]), dtype or array.dtype, allocate)
    if out.dtype == array.dtype and array.flags.c_contiguous and array.flags.aligned:
        array.take(places, 0, out, "clip")  # any other mode would go through a second buffer
    else:  # `take` would first copy the whole array
        out[...] = array[places]
    return torch.from_numpy(out)


def array_gatherer(array: Any) -> Gatherer | None:
    """For a tensor, an array or a memory map, whose rows collate to one tensor."""
    if type(array) is torch.Tensor:
        if not array.is_cpu or array.layout is not torch.strided or array.requires_grad:
            return None
        if array.is_nested or array.is_quantized or array.is_conj() or array.is_neg():
            return None
        try:
            array = array.numpy()
        except TypeError:  # a dtype that NumPy lacks
            return lambda places, allocate: array[torch.from_numpy(places)].contiguous()
    if type(array) not in (np.ndarray, np.memmap) or not stackable(array.dtype):
        return None
    return functools.partial(take_rows, np.asarray(array))


def side_by_side(gatherers: Sequence[Gatherer | None], keys: Sequence[Any] | None = None) -> Gatherer | None:
    """For rows that are tuples of the others' rows or, with `keys`, dicts of them."""
    known = [gatherer for gatherer in gatherers if gatherer is not None]

    def gather(places: Places, allocate: Allocate | None) -> Any:
        fields = as_fields([gatherer(places, allocate) for gatherer in known])
        return fields if keys is None or fields is None else dict(zip(keys, fields))

    return gather if known and len(known) == len(gatherers) else None


def as_fields(batches: list[Any]) -> list[Any] | None:
    """The batch of tuples whose fields make these batches."""
    return None if any(batch is None for batch in batches) else batches


def end_to_end(gatherers: Sequence[Gatherer | None], lengths: Sequence[int]) -> Gatherer | None:
    """For the rows of several others, one after another."""
    known, starts = [gatherer for gatherer in gatherers if gatherer is not None], np.cumsum([0, *lengths])

    def gather(places: Places, allocate: Allocate | None) -> Any:
        which = np.searchsorted(starts, places, side="right") - 1
        local = places - starts[which]
        return from_parts(which, lambda part, mine, memory: known[part](local[mine], memory), allocate)

    return gather if len(known) == len(gatherers) else None


def from_parts(
    which: Places, gather: Callable[[int, Places, Allocate | None], Any], allocate: Allocate | None
) -> Any:
    """A batch whose row i comes from the part `which[i]`. `gather` is given a part and its rows."""
    if len(parts := dict(groups(which))) == 1:
        return gather(*parts.popitem(), allocate)
    batches = [gather(part, mine, None) for part, mine in parts.items()]
    return _merged(batches, np.argsort(np.concatenate(list(parts.values()))), allocate)


def _merged(batches: list[Any], order: Places, allocate: Allocate | None) -> Any:
    """The rows of all the batches in this order. None unless they are alike: collation would convert."""
    first = batches[0]
    if first is None or any(type(batch) is not type(first) for batch in batches):
        return None
    if isinstance(first, torch.Tensor):
        if any(batch.dtype != first.dtype or batch.shape[1:] != first.shape[1:] for batch in batches):
            return None
        gatherer = array_gatherer(torch.cat(batches))
        return gatherer and gatherer(order, allocate)
    if isinstance(first, dict):
        if any(list(batch) != list(first) for batch in batches):
            return None
        fields = as_fields([_merged([batch[key] for batch in batches], order, allocate) for key in first])
        return fields and dict(zip(first, fields))
    if not isinstance(first, list | tuple):
        return None
    texts = [bool(batch) and isinstance(batch[0], str | bytes) for batch in batches]
    if all(texts):  # one value for each row
        rows = [row for batch in batches for row in batch]
        return type(first)(rows[place] for place in order.tolist())
    if any(texts) or type(first) is not list or any(len(batch) != len(first) for batch in batches):
        return None
    return as_fields([_merged(list(field), order, allocate) for field in zip(*batches)])
