"""Samples keep their values, whatever the code that made them does with its buffers afterwards."""

import dataclasses
import random
import time
import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import IterableWrapper, IterDataPipe
from datapipes.map import SequenceWrapper

N = 300  # well past the calls that are watched
SERVICES = {
    "in process": lambda: None,
    "thread": lambda: ThreadedReadingService(1, timeout=30),
    "processes": lambda: MultiProcessingReadingService(2, "fork", timeout=30),
}
everywhere = pytest.mark.parametrize("service", SERVICES.values(), ids=SERVICES)
Pair = namedtuple("Pair", "x tag")


@dataclasses.dataclass
class Record:
    x: object


class Scratch(torch.utils.data.Dataset):
    """Sample i is `wrap` of one of its arrays, filled with i."""

    def __init__(self, wrap=lambda array: array, buffers=1):
        self.wrap, self.buffers = wrap, [np.zeros(2) for _ in range(buffers)]

    def __len__(self):
        return N

    def __getitem__(self, index):
        buffer = self.buffers[index % len(self.buffers)]
        buffer[:] = index
        return self.wrap(buffer)


class LoopsOverScratch(Scratch):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class BatchScratch(Scratch):
    def __getitems__(self, indices):
        self.rows = getattr(self, "rows", np.zeros((64, 2)))
        self.rows[: len(indices)] = np.array(indices)[:, None]
        return list(self.rows[: len(indices)])


class OneDict(Scratch):
    def __getitem__(self, index):
        self.sample = getattr(self, "sample", {})
        self.sample["x"] = index
        return self.sample


def number(sample):
    while not isinstance(sample, int | float | np.number) and getattr(sample, "ndim", 1):
        sample = sample["x"] if isinstance(sample, dict) else getattr(sample, "x", sample)
        sample = sample if isinstance(sample, int | dict) else sample[0]
    return int(sample)


def read(pipe, service, epochs=1):
    with DataLoader2(pipe, reading_service=service(), seed=0) as loader:
        return [item for _ in range(epochs) for item in loader]


DATASETS = {
    "array": Scratch,
    "ring": lambda: Scratch(buffers=3),
    "view": lambda: Scratch(lambda array: array[1:]),
    "tensor": lambda: Scratch(torch.from_numpy),
    "nested": lambda: Scratch(lambda array: {"x": (Pair(array, "a"), 1)}),
    "dataclass": lambda: Scratch(Record),
    "dict": OneDict,
    "looping __getitems__": LoopsOverScratch,
    "batch buffer": BatchScratch,
    "Subset": lambda: Subset(Scratch(), range(N)),
    "StackDataset": lambda: StackDataset(x=Scratch()),
    "late in a ConcatDataset": lambda: ConcatDataset([range(200), Subset(Scratch(), range(200, N))]),
    "map-style": lambda: SequenceWrapper(Scratch()).map(np.copy),
    "map-style function": lambda: SequenceWrapper(range(N)).map(Scratch().__getitem__).map(np.copy),
}


@everywhere
def test_a_dataset_that_reuses_its_buffer(service):
    for name, make in DATASETS.items():
        source = IterableWrapper(make()).sharding_filter()
        assert [n for batch in read(source.map(number).batch(4), service) for n in batch] == [*range(N)], name
        assert list(map(number, read(source, service))) == list(range(N)), name


@everywhere
def test_reused_buffers_that_are_only_collated(service):
    pipe = IterableWrapper(Scratch()).sharding_filter().batch(4).collate()
    assert torch.cat(read(pipe, service))[:, 0].tolist() == list(range(N))
    assert torch.cat(list(pipe))[:, 0].tolist() == list(range(N))


class Refills(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from map(Scratch().__getitem__, self.source)


def twice(n, scratch=Scratch()):  # noqa: B008
    yield scratch[2 * n]
    yield scratch[2 * n + 1]


def into_one_batch(batch, out=torch.zeros(1)):  # noqa: B008
    return out.fill_(batch[0])


@everywhere
def test_functions_and_iterables_that_reuse_their_buffers(service):
    numbers = IterableWrapper(range(N)).sharding_filter(lanes=1)
    items = IterableWrapper(range(N)).sharding_filter()
    pipes = {
        "map": items.map(Scratch().__getitem__).map(np.copy).batch(5).unbatch(),
        "random_map": items.random_map(lambda n, rng, scratch=Scratch(): scratch[n]),  # noqa: B008
        "collate_fn": items.batch(1).collate(into_one_batch),
        "flatmap": IterableWrapper(range(N // 2)).sharding_filter(lanes=1).flatmap(twice),
        "generator": IterableWrapper(map(Scratch().__getitem__, range(N))).prefetch(8),
        "own pipe": Refills(numbers),
    }
    for name, pipe in pipes.items():
        assert sorted(map(number, read(pipe, service))) == list(range(N)), name


class Rows:
    def __init__(self):
        self.rows = [{"x": torch.ones(2)} for _ in range(N)]

    def __iter__(self):
        return (row["x"] for row in self.rows)


def lenders():
    tensor, array, rows = torch.ones(N, 2), np.ones((N, 2)), Rows().rows
    return {
        "TensorDataset": IterableWrapper(TensorDataset(torch.ones(N, 2))).map(lambda row: row[0]),
        "tensor": IterableWrapper(range(N)).map(lambda n: tensor[n]),
        "from_numpy": IterableWrapper(range(N)).map(lambda n: torch.from_numpy(array[n])),
        "dicts": IterableWrapper(range(N)).map(lambda n: rows[n]).map(lambda row: row.pop("x")),
        "iterable": IterableWrapper(Rows()),
    }


@everywhere
def test_changing_a_sample_leaves_the_dataset_alone(service):
    for name, pipe in lenders().items():
        with DataLoader2(pipe, reading_service=service()) as loader:
            assert [sum(x.mul_(2).sum() for x in loader) for _ in range(3)] == [4 * N] * 3, name
    for name, pipe in lenders().items():
        assert sum(map(sum, read(pipe.map(lambda x: x.mul_(2)), service, epochs=3))) == 12 * N, name
    with DataLoader2(TensorDataset(torch.ones(4)), reading_service=service()) as loader:
        assert [sum(x.mul_(2) for (x,) in loader) for _ in range(3)] == [8, 8, 8]


def test_what_needs_no_copy_soon_gets_none():
    made, pool = {}, torch.zeros(N, 2)

    def fresh(n):
        sample = {"array": np.zeros(4)[1:], "tensor": torch.from_numpy(np.zeros(2)), "lent": pool[n]}
        made[n] = id(sample["array"]), id(sample["tensor"])
        return sample

    *_, last = DataLoader2(IterableWrapper(range(N)).map(fresh))
    assert (id(last["array"]), id(last["tensor"])) == made[N - 1]
    assert last["lent"].data_ptr() != pool[-1].data_ptr()


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_views_of_one_fresh_array_stay_views_of_one_array(arange):
    def windows(n):
        tokens = arange(n, n + 4)
        return tokens[:-1], tokens[1:]

    def mask(pair):
        pair[1][0] = -1
        return pair[0].tolist()

    pipe = IterableWrapper(range(N)).map(windows).map(mask)
    assert list(DataLoader2(pipe)) == [mask(windows(n)) for n in range(N)]


def test_a_constant_in_every_sample_changes_no_draw():
    class Draws(Scratch):
        def __getitems__(self, indices):
            return [(random.random(), self.wrap(self.buffers[0])) for _ in indices]

    def draws(wrap):
        pipe = IterableWrapper(Draws(wrap)).sharding_filter().batch(4)
        return [sample[0] for batch in DataLoader2(pipe, seed=0) for sample in batch]

    assert draws(lambda array: array) == draws(np.copy)


def test_threads_that_share_a_buffer_get_one_warning_that_names_it():
    dataset = Scratch(lambda array: time.sleep(0.0005) or array)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read(IterableWrapper(dataset).sharding_filter().batch(4), lambda: ThreadedReadingService(2), epochs=2)
    (warning,) = caught
    assert "Scratch.buffers[0]" in str(warning.message) and "MultiProcessing" in str(warning.message)


@pytest.mark.parametrize("wrap", [IterableWrapper, SequenceWrapper, lambda data: Subset(data, range(N))])
def test_getitems_may_be_none(wrap):
    class OnTheClass(Scratch):
        __getitems__ = None

    on_the_object = BatchScratch()
    on_the_object.__getitems__ = None
    for dataset in (OnTheClass(), on_the_object):
        assert list(map(number, DataLoader2(wrap(dataset)))) == list(range(N))
