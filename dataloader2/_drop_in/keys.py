"""The batches of keys, usually indices, that a sampler has given and the loop has not yet received."""

from __future__ import annotations

import copy
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from dataloader2._driver import length_or_none
from dataloader2._drop_in.arguments import Arguments
from dataloader2._drop_in.draws import ALL, TORCH_ONLY, GlobalGenerators
from dataloader2._drop_in.source import OrderSource, Unsaved
from dataloader2._drop_in.stream import Stream, StreamPlace
from datapipes._random.seeds import draw_seed
from datapipes._samples.nested import fields
from datapipes._state import plain_data
from datapipes._state.digest import digest
from datapipes._state.memory import Memory

# A batch's number in its pass, the stream's digest before it, its keys, and the digest after it.
Task = tuple[int, int, Any, int]

_TORCHS = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler, DistributedSampler)
_TORCHDATAS = "torchdata.stateful_dataloader.sampler", "StatefulDistributedSampler"
_READY_MADE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_INDEX = np.dtype("<i8")


class KeysPlace(StreamPlace):
    waiting: list[int]  # the numbers of the tasks that were read and not delivered
    tasks: str | Unsaved | None  # those tasks, if the sampler will not give them again
    layout: list[int] | None  # of a `DistributedSampler`: its rank, the ranks, and the batch size
    first_step: int  # the step of task 0
    taken: int  # samples of a `DistributedSampler` that other ranks or batch sizes had, in this epoch


def _iterates_as(sampler: object, *kinds: type[Any]) -> bool:
    return any(getattr(type(sampler), "__iter__", None) is kind.__iter__ for kind in kinds)


def is_distributed(sampler: object) -> bool:
    """Whether it is torch's `DistributedSampler`, or torchdata's, which has the same order."""
    kind = type(sampler)
    return (kind.__module__, kind.__name__) == _TORCHDATAS or _iterates_as(sampler, DistributedSampler)


class KeyStream(Stream):
    """Reads a sampler. Each read leaves a task in `waiting`, until its batch is delivered.

    torch's `BatchSampler` is taken apart, so that the sampler inside can be asked and understood.
    """

    def __init__(self, given: Arguments, memory: Memory, generators: GlobalGenerators) -> None:
        sampler, size, drop_last = given.sampler, None, False
        if batches := _iterates_as(sampler, BatchSampler) and not hasattr(sampler, "state_dict"):
            sampler, size, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
        draws = TORCH_ONLY if _iterates_as(sampler, *_TORCHS, list, tuple, range) else ALL
        asked = not is_distributed(sampler)
        super().__init__(OrderSource(sampler, size, drop_last, memory, generators, batches, draws, asked))
        self.waiting: dict[int, Task] = {}
        self._layout = None if asked else [sampler.rank, sampler.num_replicas, size or 1]
        self._as_arrays = bool(size and given.recipe.batch_size) and _has_array_order(sampler)
        self._first_step = self._taken = 0
        self._wanted: set[int] | None = None  # during a replay, the tasks to keep

    def _iterate(self) -> Iterator[Any]:
        source = self.source
        return _array_batches(source.items, source.size or 1) if self._as_arrays else iter(source.items)

    def _next_items(self, iterator: Iterator[Any], size: int) -> Any:
        return next(iterator) if self._as_arrays else super()._next_items(iterator, size)

    def _count(self, items: Any) -> None:
        number, before = self.count, self.digest
        self.count, self.digest = number + 1, crc32(_as_bytes(items), before)
        if self._wanted is None or number in self._wanted:
            reusable = self.source.size is None and type(items) is list  # by a batch sampler
            self.waiting[number] = number, before, items.copy() if reusable else items, self.digest

    @property
    def step(self) -> int:
        return self._first_step + self.count - len(self.waiting)

    def readable_early(self) -> int:
        """How many batches can be read at any time, because reading them changes and depends on nothing.

        The last is not among them, since `RandomSampler` draws from its generator once more at its end.
        """
        source, sampler = self.source, self.source.items
        shares_generator = isinstance(sampler, RandomSampler) and sampler.generator is not None
        if shares_generator and (sampler.replacement or sampler.num_samples > len(sampler.data_source)):
            return 0
        if self.stateful or not (
            source.draws_from is not ALL or type(self.iterator) in _READY_MADE or self._layout
        ):
            return 0
        return ((length_or_none(sampler) or 1) - 1) // (source.size or 1)

    def here(self) -> KeysPlace:
        mark, waiting, has_gap = self.mark(), list(self.waiting.values()), self._log.after_gap is not None
        tasks = _text(waiting) if mark is not None or has_gap else None
        if isinstance(tasks, Unsaved) and not has_gap:  # then it is replayed to give them again
            mark = tasks = None
        place = self.place(mark)
        if not self.ended and self.count <= self.readable_early():  # as if it had not been read yet
            while waiting and waiting[-1][0] == place["count"] - 1 > 0:  # but the first read has drawn
                place["count"], place["digest"] = waiting.pop()[:2]
        return {
            **place,
            "waiting": [task[0] for task in waiting],
            "tasks": tasks,
            "layout": self._layout,
            "first_step": self._first_step,
            "taken": self._taken,
        }

    def resume(self, place: KeysPlace) -> None:
        self._first_step, self._taken = place["first_step"], place["taken"]
        layout, saved, tasks = self._layout, place["layout"], place["tasks"]
        delivered = place["count"] - len(place["waiting"])
        if layout != saved and place["waiting"] != list(range(delivered, place["count"])):
            raise ValueError(
                "With in_order=False the ranks are at different places, so each needs the state that it "
                "saved itself, and the same number of ranks and batch size."
            )
        if layout is not None and saved is not None and place["start"] is not None:
            if layout[1:] != saved[1:]:
                self._taken += delivered * saved[1] * saved[2]
                self._share_the_rest(place)
                return self.open()
            if self._taken:
                self._share_the_rest(place)
        self._wanted = set() if isinstance(tasks, str) else set(place["waiting"])
        if isinstance(tasks, str) and place["ended"] and place["mark"] is not None:
            self._skip_to_end(place)
        else:
            self._return_to(place, check=layout == saved)
        self._wanted = None
        if isinstance(tasks, str):
            self.waiting.update({task[0]: task for task in plain_data.loads(tasks)})

    def _share_the_rest(self, place: KeysPlace) -> None:
        """Read this rank's share of what the ranks have not had, evened out as the sampler does it."""
        source, sampler = self.source, self.source.items
        source.memory.restore(place["start"] or {})
        alone = copy.copy(sampler)
        alone.rank, alone.num_replicas = 0, 1
        alone.num_samples = alone.total_size = len(sampler.dataset)
        order, ranks = list(DistributedSampler.__iter__(alone)), sampler.num_replicas
        left = max(0, len(order) - self._taken)
        each = left // ranks if sampler.drop_last else -(-left // ranks)
        mine = [order[(self._taken + sampler.rank + turn * ranks) % len(order)] for turn in range(each)]
        self._first_step = source.batches_of(len(sampler)) - source.batches_of(each)
        self.source, self.start = replace(source, items=mine), place["start"]


def _as_bytes(keys: Any) -> bytes:
    if type(keys) is np.ndarray and keys.dtype == _INDEX:
        return keys.tobytes()
    try:
        return struct.pack(f"<{len(keys)}q", *keys) if type(keys) is list else struct.pack("<q", keys)
    except (struct.error, TypeError):
        return repr(_plain(keys)).encode(errors="replace")


def _plain(key: Any) -> Any:
    if isinstance(key, torch.Tensor | np.ndarray | np.generic):
        return key.tolist()
    if isinstance(key, int | float | str | bytes | slice | range):
        return key
    parts = fields(key)
    return digest(key) if parts is None else list(map(_plain, parts.values()))


def _text(tasks: list[Task]) -> str | Unsaved:
    try:
        return plain_data.dumps(tasks)
    except TypeError:
        return Unsaved(f"The keys {tasks[0][2]!r:.100} that were read ahead are not plain data.")


def _has_array_order(sampler: Any) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def _array_batches(sampler: Any, size: int) -> Iterator[Any]:
    """The orders of `shuffle=True` and `shuffle=False` as arrays, which spares an object for each index.

    It draws what the sampler draws. The last batch is short, or empty.
    """
    length = len(sampler.data_source)
    shuffles = isinstance(sampler, RandomSampler)
    generator = (sampler.generator or torch.Generator().manual_seed(draw_seed())) if shuffles else None
    order = torch.randperm(length, generator=generator).numpy(force=True) if shuffles else None
    for start in range(0, length + 1, size):
        stop = start + size
        if stop > length and shuffles and sampler.generator is not None:
            torch.randperm(length, generator=generator)  # it draws another at its end, and uses none of it
        yield np.arange(start, min(stop, length), dtype=np.int64) if order is None else order[start:stop]
