"""The batches of keys, usually indices, that a sampler has given and the loop has not yet received."""

from __future__ import annotations

import copy
from collections.abc import Sized
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from dataloader2._drop_in.draws import ALL, TORCH_ONLY, GlobalGenerators
from dataloader2._drop_in.memory import Memory, Unsaved
from dataloader2._drop_in.orders import array_batches, has_array_order
from dataloader2._drop_in.stream import Place, Stream, StreamSource, keys_digest
from datapipes._core.cursor import END
from datapipes._state import plain_data

# A batch's number in its pass, the stream's digest before it, its keys, and the digest after it.
Task = tuple[int, int, Any, int]

_TORCHS = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler, DistributedSampler)
_READY_MADE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


def _iterates_as(sampler: object, *kinds: type[Any]) -> bool:
    return any(getattr(type(sampler), "__iter__", None) is kind.__iter__ for kind in kinds)


def is_distributed(sampler: object) -> bool:
    """Whether it is torch's `DistributedSampler`, or torchdata's, which has the same order."""
    kind = type(sampler)
    torchdatas = (kind.__module__, kind.__name__) == (
        "torchdata.stateful_dataloader.sampler",
        "StatefulDistributedSampler",
    )
    return torchdatas or _iterates_as(sampler, DistributedSampler)


def sampler_source(
    sampler: Any, memory: Memory, generators: GlobalGenerators, as_arrays: bool
) -> StreamSource:
    """torch's `BatchSampler` is taken apart, so that the sampler inside can be asked and understood.

    With `as_arrays`, a batch of keys may be an array where the sampler would give a list.
    """
    size, drop_last = None, False
    if batches := _iterates_as(sampler, BatchSampler) and not hasattr(sampler, "state_dict"):
        sampler, size, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
    known = _iterates_as(sampler, *_TORCHS, list, tuple, range)
    return StreamSource(
        sampler,
        size,
        drop_last,
        memory,
        generators,
        keys_digest,
        opens_late=batches,
        draws_from=TORCH_ONLY if known else ALL,
        draws_once=known,
        asked=not is_distributed(sampler),
        in_batches=partial(array_batches, size) if size and as_arrays and has_array_order(sampler) else None,
    )


class Keys:
    """Reads a sampler. A task stays in `waiting` until its batch is delivered."""

    def __init__(self, source: StreamSource) -> None:
        self.stream = Stream(source)
        self.waiting: dict[int, Task] = {}
        self.first_step = 0  # the step of task 0
        self._sampler = source.items
        self._taken = (
            0  # samples of a `DistributedSampler` that other ranks or batch sizes had, in this epoch
        )

    def take(self) -> Task | None:
        stream = self.stream
        number, before = stream.count, stream.digest
        if (keys := stream.read()) is END:
            return None
        if stream.source.size is None and type(keys) is list:  # a batch sampler may use its list again
            keys = keys.copy()
        task = self.waiting[number] = number, before, keys, stream.digest
        return task

    def readable_early(self) -> int:
        """How many batches can be read at any time, because reading them changes and depends on nothing.

        The last is not among them, since `RandomSampler` draws from its generator once more at its end.
        """
        source, sampler = self.stream.source, self.stream.source.items
        shares_generator = isinstance(sampler, RandomSampler) and sampler.generator is not None
        if shares_generator and (sampler.replacement or sampler.num_samples > len(sampler.data_source)):
            return 0
        ready_made = type(self.stream.iterator) in _READY_MADE and isinstance(sampler, Sized)
        if self.stream.stateful or not (source.draws_once or ready_made or is_distributed(sampler)):
            return 0
        return (len(sampler) - 1) // (source.size or 1)

    def place(self, mark: Place | None) -> Place:
        place, waiting = self.stream.place(mark), list(self.waiting.values())
        if not place["ended"] and place["count"] <= self.readable_early():  # as if it had not been read yet
            while waiting and waiting[-1][0] == place["count"] - 1 > 0:  # but the first read has drawn
                place["count"], place["digest"] = waiting.pop()[:2]
        # A sampler that is asked is past these, and cannot give them again.
        place["waiting"] = [task[0] for task in waiting]
        place["tasks"] = None if mark is None else _text(waiting)
        place["layout"] = self._layout()
        place["first_step"], place["taken"] = self.first_step, self._taken
        return place

    def _layout(self) -> list[int] | None:
        sampler = self._sampler
        size = self.stream.source.size or 1
        return [sampler.rank, sampler.num_replicas, size] if is_distributed(sampler) else None

    def resume(self, place: Place) -> None:
        self.first_step, self._taken = place["first_step"], place["taken"]
        layout, saved = self._layout(), place["layout"]
        if layout != saved and place["waiting"] != list(range(_delivered(place), place["count"])):
            raise ValueError(
                "With in_order=False the ranks are at different places, so each needs the state that it "
                "saved itself, and the same number of ranks and batch size."
            )
        if layout is not None and place["start"] is not None:
            if layout[1:] != saved[1:]:
                self._taken += _delivered(place) * saved[1] * saved[2]
                return self._share_the_rest(place).open()
            if self._taken:
                self._share_the_rest(place)
        if place["tasks"] is None:
            found = self.stream.resume(place, set(place["waiting"]), check=layout == saved)
            self.waiting = {number: (number, *task) for number, task in found.items()}
            return
        if place["ended"]:
            self.stream.skip_to_end(place)
        else:
            self.stream.resume(place)
        self.waiting = {task[0]: task for task in plain_data.loads(place["tasks"])}

    def _share_the_rest(self, place: Place) -> Stream:
        """Read this rank's share of what the ranks have not had, evened out as the sampler does it."""
        source, sampler = self.stream.source, self._sampler
        source.memory.restore(place["start"])
        alone = copy.copy(sampler)
        alone.rank, alone.num_replicas = 0, 1
        alone.num_samples = alone.total_size = len(sampler.dataset)
        order, ranks = list(DistributedSampler.__iter__(alone)), sampler.num_replicas
        left = max(0, len(order) - self._taken)
        each = left // ranks if sampler.drop_last else -(-left // ranks)
        mine = [order[(self._taken + sampler.rank + turn * ranks) % len(order)] for turn in range(each)]
        self.first_step = _batches(len(sampler), source) - _batches(each, source)
        self.stream = Stream(replace(source, items=mine))
        self.stream.start = place["start"]
        return self.stream


def _delivered(place: Place) -> int:
    return place["count"] - len(place["waiting"])


def _batches(samples: int, source: StreamSource) -> int:
    size = source.size or 1
    return samples // size if source.drop_last else -(-samples // size)


def _text(tasks: list[Task]) -> str | Unsaved:
    try:
        return plain_data.dumps(tasks)
    except TypeError:
        return Unsaved(f"The keys {tasks[0][2]!r:.100} of a sampler with a state_dict() are not plain data.")
