"""Datasets and samplers as users write them, for comparing `dataloader2.DataLoader` with torch's."""

import collections
import random
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

Pair = collections.namedtuple("Pair", "x y")


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def global_draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def plain(value):
    """A batch as nested lists that compare equal only if types, dtypes and values do."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return [type(value).__name__, str(value.dtype), value.tolist()]
    if isinstance(value, Mapping):
        return [type(value).__name__, [(key, plain(part)) for key, part in value.items()]]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    return [type(value).__name__, value]


def worker():
    info = get_worker_info()
    return (-1, 0, 0) if info is None else (info.id, info.num_workers, info.seed)


SAMPLES = {
    "int": lambda n: n,
    "tuple": lambda n: (torch.full((2,), n), float(n), str(n)),
    "dict": lambda n: {"x": np.full(3, n, np.float32), "flag": n % 2 == 0, "more": [n, np.int16(n)]},
    "named": lambda n: Pair(torch.tensor(n), b"bytes"),
    "worker": lambda n: (n, *worker()),
    "ragged": lambda n: torch.zeros(n % 2),
    "failing": lambda n: 12 // (n % 5 - 3),
    "drawing": lambda n: (n, *global_draws()),
}


class Numbers(Dataset):
    def __init__(self, length, sample="int"):
        self.length, self.sample = length, sample

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return SAMPLES[self.sample](range(self.length)[index])


class Columns(Numbers):
    def __getitems__(self, indices):
        return {0: torch.as_tensor(indices), "count": len(indices)}


class Shards(IterableDataset):
    """Each worker gives its share, shuffled by the global generator."""

    def __init__(self, length, sample="int"):
        self.length, self.sample = length, sample

    def __iter__(self):
        index, count, _ = worker()
        mine = list(range(self.length)[max(index, 0) :: count or 1])
        random.shuffle(mine)
        yield from map(SAMPLES[self.sample], mine + mine[: 3 * (index == 1)])


class SizedShards(Shards):
    def __len__(self):
        return self.length


class Buckets:
    """A batch sampler that shuffles one pool at a time, as it comes to it."""

    def __init__(self, length, rng=random):
        self.length, self.rng = length, rng

    def __iter__(self):
        for start in range(0, self.length, 6):
            pool = list(range(start, min(start + 6, self.length)))
            self.rng.shuffle(pool)
            yield from filter(None, [pool[:1], pool[1:4], pool[4:]])


class ShufflesInPlace:
    def __init__(self, length):
        self.order = list(range(length))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        np.random.shuffle(self.order)
        return iter(self.order)


class CountsItsEpochs:
    _passes = 0

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        self._passes += 1
        return iter(torch.randperm(self.length, generator=seeded(self._passes)))


class MakesItsGenerators:
    def __init__(self, length):
        self.length, self.numpys = length, None

    def __iter__(self):
        if self.numpys is None:
            self.numpys, self.old = np.random.default_rng(0), np.random.RandomState(0)
            self.pythons, self.torchs = random.Random(0), seeded(0)
        order = self.old.permutation(self.numpys.permutation(self.length))
        yield from self.pythons.sample(
            order[torch.randperm(self.length, generator=self.torchs).numpy()].tolist(), self.length
        )


# Each gives the loader's arguments that decide the order of n samples.
ORDERS = {
    "sequential": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "shuffle by generator": lambda n: {"shuffle": True, "generator": seeded(random.getrandbits(30))},
    "replacement": lambda n: {"sampler": RandomSampler(range(n), True, 70, seeded(random.getrandbits(30)))},
    "weighted": lambda n: {"sampler": WeightedRandomSampler(range(1, n + 1), n + 3)},
    "weighted by generator": lambda n: {
        "sampler": WeightedRandomSampler(range(1, n + 1), n, False, seeded(random.getrandbits(30)))
    },
    "subset": lambda n: {"sampler": SubsetRandomSampler(range(0, n, 2))},
    "list": lambda n: {"sampler": list(range(n))[::-1]},
    "distributed": lambda n: {"sampler": DistributedSampler(range(n), 2, 1)},
    "in place": lambda n: {"sampler": ShufflesInPlace(n)},
    "counting": lambda n: {"sampler": CountsItsEpochs(n)},
    "late generators": lambda n: {"sampler": MakesItsGenerators(n)},
    "batches": lambda n: {"batch_sampler": BatchSampler(RandomSampler(range(n)), 4, True)},
    "buckets": lambda n: {"batch_sampler": Buckets(n)},
    "buckets by generator": lambda n: {
        "batch_sampler": Buckets(n, np.random.default_rng(random.getrandbits(30)))
    },
}
