"""Datasets and functions that are ordinary and ill-behaved. Each sample stands for a number."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, get_worker_info

LONGEST = 200


class Reads(torch.utils.data.Dataset):
    def __init__(self, length, read):
        self.length, self.read = length, read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


class ReadsBatches(Reads):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Iterates:
    def __init__(self, length, read):
        self.length, self.read = length, read

    def __iter__(self):
        return map(self.read, range(self.length))


def scratch(wrap=lambda array: array):
    """A function that writes each number into the same array."""
    array = np.zeros(1, np.int64)

    def fill(number):
        array[0] = number
        return wrap(array)

    return fill


def one_dict():
    sample = {}
    return lambda number: sample.update(x=[number]) or sample


def seeks_in(file):
    def read(index):
        file.seek(8 * index)
        return np.frombuffer(file.read(8), np.int64).copy()

    return read


def rows_of(table):
    return lambda index: table[index]


def reseeds(rng):
    return lambda index: rng.seed(index) or [rng.randint(1000)]


def starts_a_process(index):
    if index == 1:
        child = multiprocessing.get_context("fork").Process(target=os.getpid)
        child.start()
        child.join()
    return [index]


def asks_for_the_worker(index):
    with ThreadPoolExecutor(1) as pool:
        return [index if get_worker_info() is None and pool.submit(get_worker_info).result() is None else -1]


def column():
    return np.arange(LONGEST).reshape(-1, 1)


# Each makes a function from an index to a sample, given an open file that holds `column()`.
READERS = {
    "scratch array": lambda file: scratch(),
    "scratch tensor in a tuple": lambda file: scratch(lambda array: (torch.from_numpy(array), "label")),
    "scratch view in a dict": lambda file: scratch(lambda array: {"x": array[:1]}),
    "one dict": lambda file: one_dict(),
    "rows of an array": lambda file: rows_of(column()),
    "rows of a list": lambda file: rows_of([{"x": [n]} for n in range(LONGEST)]),
    "rows of a TensorDataset": lambda file: rows_of(TensorDataset(torch.from_numpy(column()))),
    "memory map": lambda file: rows_of(np.memmap(file.name, np.int64, "c", shape=(LONGEST, 1))),
    "open file": seeks_in,
    "own generator": lambda file: reseeds(np.random.RandomState()),
    "starts a process": lambda file: starts_a_process,
    "asks for the worker": lambda file: asks_for_the_worker,
}
HOLDERS = {
    "dataset": Reads,
    "__getitems__": ReadsBatches,
    "Subset": lambda length, read: Subset(Reads(LONGEST, read), range(length)),
    "iterable": Iterates,
}


def cell(sample):
    """The array, tensor or list that holds a sample's number."""
    while isinstance(sample, dict | tuple):
        sample = sample["x"] if isinstance(sample, dict) else sample[0]
    return sample


def value(sample):
    return int(cell(sample)[0])


def doubles_in_place(sample):
    cell(sample)[0] *= 2
    return sample


def into_scratch():
    fill = scratch(lambda array: {"x": array})
    return lambda sample: fill(value(sample) + 1)


# Each makes a function for `map`.
FUNCTIONS = {
    "changes its input": lambda: doubles_in_place,
    "reuses its output": into_scratch,
    "passes it on": lambda: lambda sample: sample,
    "copies": lambda: lambda sample: [value(sample)],
}
