"""The batches of keys, usually indices, that a sampler has given and the loop has not yet received."""

from __future__ import annotations

import copy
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
from dataloader2._drop_in.orders import array_batches, has_array_order
from dataloader2._drop_in.own_state import Unsaved
from dataloader2._drop_in.stream import Stream, StreamPlace, StreamSource, keys_digest
from datapipes._core.cursor import END
from datapipes._state import plain_data
from datapipes._state.memory import Memory

# A batch's number in its pass, the stream's digest before it, its keys, and the digest after it.
Task = tuple[int, int, Any, int]

_TORCHS = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler, DistributedSampler)
_READY_MADE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class KeysPlace(StreamPlace):
    waiting: list[int]  # the numbers of the tasks that were read and not delivered
    tasks: str | Unsaved | None  # those tasks, if the sampler will not give them again
    layout: list[int] | None  # of a `DistributedSampler`: its rank, the ranks, and the batch size
    first_step: int  # the step of task 0
    taken: int  # samples of a `DistributedSampler` that other ranks or batch sizes had, in this epoch


def length_or_none(value: Any) -> int | None:
    """Samplers say that they have none with any kind of error."""
    try:
        return len(value)
    except Exception:
        return None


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


class KeyReader:
    """Reads a sampler. A task stays in `waiting` until its batch is delivered."""

    def __init__(self, source: StreamSource) -> None:
        self.stream = Stream(source)
        self.waiting: dict[int, Task] = {}
        self.first_step = self._taken = 0
        self._sampler = source.items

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
        ready_made = type(self.stream.iterator) in _READY_MADE
        if self.stream.stateful or not (source.draws_once or ready_made or is_distributed(sampler)):
            return 0
        return ((length_or_none(sampler) or 1) - 1) // (source.size or 1)

    def place(self) -> KeysPlace:
        mark, waiting = self.stream.mark(), list(self.waiting.values())
        tasks = _text(waiting) if mark is not None or self.stream.has_gap else None
        if isinstance(tasks, Unsaved) and not self.stream.has_gap:  # then it is replayed to give them again
            mark = tasks = None
        place = self.stream.place(mark)
        if not place["ended"] and place["count"] <= self.readable_early():  # as if it had not been read yet
            while waiting and waiting[-1][0] == place["count"] - 1 > 0:  # but the first read has drawn
                place["count"], place["digest"] = waiting.pop()[:2]
        return {
            **place,
            "waiting": [task[0] for task in waiting],
            "tasks": tasks,
            "layout": self._layout(),
            "first_step": self.first_step,
            "taken": self._taken,
        }

    def _layout(self) -> list[int] | None:
        sampler = self._sampler
        size = self.stream.source.size or 1
        return [sampler.rank, sampler.num_replicas, size] if is_distributed(sampler) else None

    def resume(self, place: KeysPlace) -> None:
        self.first_step, self._taken = place["first_step"], place["taken"]
        layout, saved = self._layout(), place["layout"]
        if layout != saved and place["waiting"] != list(range(_delivered(place), place["count"])):
            raise ValueError(
                "With in_order=False the ranks are at different places, so each needs the state that it "
                "saved itself, and the same number of ranks and batch size."
            )
        if layout is not None and saved is not None and place["start"] is not None:
            if layout[1:] != saved[1:]:
                self._taken += _delivered(place) * saved[1] * saved[2]
                return self._share_the_rest(place).open()
            if self._taken:
                self._share_the_rest(place)
        if not isinstance(tasks := place["tasks"], str):
            found = self.stream.resume(place, set(place["waiting"]), check=layout == saved)
            self.waiting = {number: (number, *task) for number, task in found.items()}
            return
        if place["ended"] and place["mark"] is not None:
            self.stream.skip_to_end(place)
        else:
            self.stream.resume(place)
        self.waiting = {task[0]: task for task in plain_data.loads(tasks)}

    def _share_the_rest(self, place: KeysPlace) -> Stream:
        """Read this rank's share of what the ranks have not had, evened out as the sampler does it."""
        source, sampler = self.stream.source, self._sampler
        source.memory.restore(place["start"] or {})
        alone = copy.copy(sampler)
        alone.rank, alone.num_replicas = 0, 1
        alone.num_samples = alone.total_size = len(sampler.dataset)
        order, ranks = list(DistributedSampler.__iter__(alone)), sampler.num_replicas
        left = max(0, len(order) - self._taken)
        each = left // ranks if sampler.drop_last else -(-left // ranks)
        mine = [order[(self._taken + sampler.rank + turn * ranks) % len(order)] for turn in range(each)]
        self.first_step = source.batches_of(len(sampler)) - source.batches_of(each)
        self.stream = Stream(replace(source, items=mine))
        self.stream.start = place["start"]
        return self.stream


def _delivered(place: KeysPlace) -> int:
    return place["count"] - len(place["waiting"])


def _text(tasks: list[Task]) -> str | Unsaved:
    try:
        return plain_data.dumps(tasks)
    except TypeError:
        return Unsaved(f"The keys {tasks[0][2]!r:.100} that were read ahead are not plain data.")
