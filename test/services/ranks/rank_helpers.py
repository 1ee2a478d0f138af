"""Pipelines and small tools for the tests that run on several ranks."""

from __future__ import annotations

import random
import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
    ThreadedReadingService,
)
from datapipes.iter import IterableWrapper

SIZE = 41


class Stream:
    """A source with neither index nor length."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def load(pipe, workers=0, seed=0, threads=False, timeout=20, uneven="drop", **options):
    service = DistributedReadingService(timeout, uneven=uneven, **options)
    if workers:
        local = ThreadedReadingService(workers) if threads else MultiProcessingReadingService(workers, "fork")
        service = SequentialReadingService(service, local)
    return DataLoader2(pipe, reading_service=service, seed=seed)


def numbers(count):
    return IterableWrapper(range(count)).sharding_filter()


def with_draw(number, rng):
    return number, int(rng.integers(1 << 40))


def with_global_draw(number):
    return number, random.getrandbits(40)


def wanted(pair):
    return pair[0] % 3 != 0


def shuffled():
    return IterableWrapper(range(SIZE)).shuffle()


def files():
    return IterableWrapper([range(SIZE)[first::7] for first in range(7)]).shuffle()


# Each gives batches of (number, draw), and comes with the numbers of a whole epoch.
ALL, FILTERED = list(range(SIZE)), [number for number in range(SIZE) if number % 3]
ITEM_PIPES = {
    "indexed": (lambda size=4: shuffled().sharding_filter().random_map(with_draw).batch(size), ALL),
    "filtered": (
        lambda size=4: shuffled().sharding_filter().random_map(with_draw).filter(wanted).batch(size),
        FILTERED,
    ),
    "streamed": (
        lambda size=4: (
            IterableWrapper(Stream(ALL))
            .shuffle(buffer_size=8)
            .sharding_filter()
            .random_map(with_draw)
            .batch(size)
        ),
        ALL,
    ),
    "prefetched": (
        lambda size=4: shuffled().sharding_filter().random_map(with_draw).batch(size).prefetch(2).fullsync(),
        ALL,
    ),
}
PIPES = {
    **ITEM_PIPES,
    "global draws": (lambda: shuffled().sharding_filter().map(with_global_draw).batch(4), ALL),
    "lanes": (
        lambda: (
            files().sharding_filter(lanes=6).flatmap().shuffle(buffer_size=4).random_map(with_draw).batch(3)
        ),
        ALL,
    ),
    "lanes of known length": (
        lambda: shuffled().sharding_filter(lanes=6).random_map(with_draw).batch(3),
        ALL,
    ),
}


def steps(loader):
    """A pass as (batch, is_padding), in plain lists."""
    return [(list(batch), loader.is_padding) for batch in loader]


def samples(*passes):
    return [sample for taken in passes for batch, padding in taken if not padding for sample in batch]


def train_step():
    """Stands for DDP: no rank gets past it until all have come."""
    dist.all_reduce(torch.zeros(1))


def trained(loader):
    taken = []
    for batch in loader:
        train_step()
        taken.append((list(batch), loader.is_padding))
    return taken


def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


@contextmanager
def heard():
    """Gives a list, which holds the texts of the block's `UserWarning`s once it is left."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is UserWarning]
