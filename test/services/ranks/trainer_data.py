"""Datasets and pipes for the tests of trainers. A sample is its number, or what `shape` makes of that."""

import os

import torch
from torch.utils.data import IterableDataset, get_worker_info

from datapipes.iter import IterableWrapper


def same(number):
    return number


def always(_):
    return True


def join_as_under_torchrun():
    os.environ.update(MASTER_ADDR="127.0.0.1", GROUP_RANK="0", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")


def shuffled_pipe(count, sized=True, shape=same):
    pipe = IterableWrapper(range(count)).shuffle().sharding_filter().map(shape)
    return pipe if sized else pipe.filter(always)


class Counting(IterableDataset):
    """Has no length, and starts one further on in each epoch that it is told of."""

    def __init__(self, count, shape=same):
        self.count, self.shape, self.epoch = count, shape, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = get_worker_info()
        assert worker is None or worker.dataset is self
        own = range(self.count) if worker is None else range(worker.id, self.count, worker.num_workers)
        return (self.shape((number + self.epoch) % self.count) for number in own)


class CountingPasses(Counting):
    """Starts one further on in each pass, without being told."""

    set_epoch = None

    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


class Remembering(IterableDataset):
    """Saves its own place, which is back at the start once it has ended."""

    def __init__(self, count):
        self.count, self.given = count, 0

    def __iter__(self):
        while self.given < self.count:
            self.given += 1
            yield self.given - 1
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Drawing(IterableDataset):
    """Draws each sample from the generator that the model's dropout uses too."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (int(torch.randint(1000, ())) for _ in range(self.count))
