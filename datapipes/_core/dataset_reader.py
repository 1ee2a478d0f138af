"""Looks up samples in a user's map-style dataset."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from datapipes._core.guard import HELD_TOGETHER, Guard
from datapipes._random.global_rng import state_access
from datapipes._samples.buffers import buffers_in, checksum, place_of

_WATCHED_OF_A_BATCH = 8


def loads_together(dataset: Any) -> bool:
    """Whether to call `__getitems__`. torch allows it to be None, and its `Subset`'s may be a mere loop."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is Subset.__getitems__:
        return type(dataset).__getitem__ is Subset.__getitem__ and loads_together(dataset.dataset)
    return method is not None and dataset.__getitems__ is not None


def load_together(dataset: Any, keys: Sequence[Any]) -> list[Any]:
    items = list(dataset.__getitems__(list(keys)))
    if len(items) != len(keys):
        raise ValueError(f"__getitems__ must return a list of {len(keys)} samples, not {len(items)}.")
    return items


class DatasetReader:
    """`make_guard(kind, dataset)` gives the guard for a class of dataset. None takes samples as they come."""

    def __init__(self, dataset: Any, make_guard: Callable[[type, Any], Guard] | None) -> None:
        self._dataset, self.together = dataset, loads_together(dataset)
        # The parts of a `ConcatDataset` may differ, and the first samples may all come from one.
        kinds = {} if make_guard is None else {type(part): part for part in _parts(dataset)}
        if len(kinds) == 1 or (kinds and self.together):
            kinds = {type(dataset): dataset}
        self._guards = {kind: make_guard(kind, part) for kind, part in kinds.items() if make_guard}
        self._idle = not self._guards  # no sample needs a copy

    def one_by_one(self, keys: Iterator[Any]) -> list[Any]:
        """The samples by `__getitem__`. After an error, `keys` stands just behind the bad one."""
        dataset, guards = self._dataset, self._guards
        if self._idle:
            return [dataset[key] for key in keys]
        if len(guards) > 1:
            self._idle = all(guard.idle for guard in guards.values())
            return [guards[type(_part_at(dataset, key))].call(dataset.__getitem__, key) for key in keys]
        (guard,) = guards.values()
        if guard.settled and (copier := guard.copier) is not None:
            if not guard.copies_later:
                return [copier(dataset[key]) for key in keys]
            samples: list[Any] = []
            while run := [dataset[key] for key in islice(keys, HELD_TOGETHER)]:
                samples += guard.copies(run)
            return samples
        self._idle = guard.idle
        return [guard.call(dataset.__getitem__, key) for key in keys]

    def all_at_once(self, keys: Sequence[Any]) -> list[Any]:
        """The samples by `__getitems__`."""
        if not self._guards:
            return load_together(self._dataset, keys)
        (guard,) = self._guards.values()
        lending = guard.lending
        if lending.singly and len(keys) > 1:
            return [sample for key in keys for sample in self.all_at_once([key])]
        watches = guard.watches()
        if lending.singly is None and len(set(keys)) > 1:
            if (samples := self._first_batch(guard, keys)) is None:
                return self.all_at_once(keys)
        else:
            samples = load_together(self._dataset, keys)
        if watches:
            samples = [
                lending.watched(sample, [], n < _WATCHED_OF_A_BATCH) for n, sample in enumerate(samples)
            ]
            lending.forget_fresh_records()
            return samples
        return samples if guard.copier is None else list(map(guard.copier, samples))

    def _first_batch(self, guard: Guard, keys: Sequence[Any]) -> list[Any] | None:
        """The samples, or None if `__getitems__` writes one over another."""
        # The trial must not show in the draws. Other threads draw from generators that are not theirs.
        access = state_access() if threading.current_thread() is threading.main_thread() else None
        before = access and access.save()
        samples = load_together(self._dataset, keys)
        overwrites = False
        if shared := _shared_buffers(samples, keys):
            after, contents = access and access.save(), list(map(checksum, shared))
            for key in keys[:_WATCHED_OF_A_BATCH]:
                load_together(self._dataset, [key])
                overwrites = overwrites or contents != list(map(checksum, shared))
            if access:
                access.load(before if overwrites else after)
        guard.lending.singly = overwrites
        return None if overwrites else samples


def _shared_buffers(samples: list[Any], keys: Sequence[Any]) -> list[Any]:
    """The buffers that the samples at two different keys both have."""
    first_keys: dict[int, Any] = {}
    shared = {}
    for key, sample in zip(keys, samples):
        for buffer in buffers_in(sample):
            if (place := place_of(buffer)) and first_keys.setdefault(place, key) != key:
                shared[place] = buffer
    return list(shared.values())


def _wraps(dataset: Any, kind: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__


def _parts(dataset: Any) -> Iterator[Any]:
    if _wraps(dataset, Subset):
        yield from _parts(dataset.dataset)
    elif _wraps(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _parts(part)
    else:
        yield dataset


def _part_at(dataset: Any, key: int) -> Any:
    if _wraps(dataset, Subset):
        return _part_at(dataset.dataset, dataset.indices[key])
    if not _wraps(dataset, ConcatDataset):
        return dataset
    key = key % len(dataset)
    number = bisect_right(dataset.cumulative_sizes, key)
    return _part_at(dataset.datasets[number], key - (dataset.cumulative_sizes[number - 1] if number else 0))
