"""The pipelines of the chaos run. Their batches do not depend on the number of workers."""

import random
import tempfile
from dataclasses import dataclass

import numpy as np
import torch
from chaos_faults import STUCK_TAIL
from reliability_helpers import Stream
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from datapipes.iter import IterableWrapper, IterDataPipe


class Scratch:
    """Fills and returns one array, unless it is `tidy`."""

    def __init__(self, count, tidy):
        self.count, self.tidy, self.buffer = count, tidy, np.zeros(3, np.int64)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        buffer = self.buffer.copy() if self.tidy else self.buffer
        buffer[:] = index
        return buffer


class OpenFile:
    """Seeks in a file that it has opened once for reading, unless it is `tidy`."""

    def __init__(self, count, tidy):
        self.count, self.tidy = count, tidy
        with tempfile.NamedTemporaryFile(buffering=0) as written:
            written.write(b"".join(b"%8d" % number for number in range(count)))
            self.file = open(written.name, "rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.tidy:
            return index
        self.file.seek(8 * index)
        return int(self.file.read(8))


class Noisy:
    """Draws from a generator of its own."""

    def __init__(self, count, tidy):
        self.count, self.rng = count, np.random.default_rng(5)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return 4 * index + int(self.rng.integers(4))


class CountsPasses:
    """An iterable with another order in each pass."""

    def __init__(self, count, tidy):
        self.count, self.passes = count, 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(self.count), self.count))


class Pairs(IterDataPipe):
    """A user's own pipe, which a resume must replay."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        total = 0
        for item in self.source:
            total += item
            yield total % 1009


def fails_sometimes(item):
    if item % 11 == 5:
        raise ValueError(item)
    return item


ITEM_STAGES = {
    "random_map": lambda pipe, rng: pipe.random_map(lambda x, own: 10 * x + int(own.integers(10))),
    "global draws": lambda pipe, rng: pipe.map(lambda x: 7 * x + random.randrange(3) + np.random.randint(3)),
    "filter": lambda pipe, rng: pipe.filter(lambda x: x % 5 != 1),
    "skip": lambda pipe, rng: pipe.map(fails_sometimes, on_error="skip"),
}
LANE_STAGES = {
    "flatmap": lambda pipe, rng: pipe.flatmap(lambda x: [3 * x + k for k in range(x % 4)]),
    "window": lambda pipe, rng: pipe.shuffle(buffer_size=rng.choice([3, 10, 40])),
    "regroup": lambda pipe, rng: pipe.batch(rng.randint(2, 5)).unbatch(),
    "fork": lambda pipe, rng: (lambda a, b: a.zip(b).map(sum))(*pipe.fork(2)),
    "own pipe": lambda pipe, rng: Pairs(pipe),
    "cycle": lambda pipe, rng: pipe.cycle(2),
    "prefetch": lambda pipe, rng: pipe.prefetch(3),
}


UNTIDY = {
    "scratch buffer": Scratch,
    "open file": OpenFile,
    "own generator": Noisy,
    "counts passes": CountsPasses,
}
SOURCES = ("list", "list", "stream", "stream", "download", *UNTIDY)


@dataclass
class Generated:
    pipe: IterDataPipe
    source: str
    threads_too: bool  # whether threads can run it


def generate(seed, traps, server, tidy=False, on_error="raise"):
    """The same seed gives the same batches. With `tidy`, they come from a source with no bad habits."""
    rng = random.Random(seed)
    count, source = rng.choice([0, 7, 40, 90, 90, 200, 200]), rng.choice(SOURCES)
    lanes = rng.choice([1, 2, 3] if source == "download" else [None, None, 1, 2, 3, 5])
    pipe = IterableWrapper(_data(source, count, server, tidy))
    if rng.random() < 0.7:
        pipe = pipe.shuffle(buffer_size=16 if source in ("stream", "counts passes") else None)
    if rng.random() < 0.35:
        ranks_only = pipe.sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED, lanes=lanes)
        pipe = ranks_only.sharding_round_robin_dispatch()
    else:
        pipe = pipe.sharding_filter(lanes=lanes)
    if source == "scratch buffer":
        pipe = pipe.map(lambda row: int(row[0]))
    elif source == "download":
        pipe = pipe.read_from_http(retries=20).readlines(return_path=False).map(int)
    stages = {**ITEM_STAGES, **LANE_STAGES} if lanes else ITEM_STAGES
    names = rng.sample(sorted(stages), rng.randint(0, 3))
    if "prefetch" in names:  # on its thread, global draws do not repeat
        names = [name for name in names if name != "global draws"]
    # Nor do those of a held generator. And a state has the start of each lap that was read, ahead or not.
    unfit = {"own generator": "prefetch", "counts passes": "cycle"}.get(source)
    names = [name for name in names if name != unfit]
    for name in names:
        pipe = stages[name](pipe, rng)
    width = rng.choice([1, 500, 5000, 40_000])

    def load(item):
        traps.in_body()
        return {"id": item, "data": torch.full((width,), item, dtype=torch.int32)}

    pipe = pipe.map(load, on_error=on_error)
    if rng.random() < 0.8:
        pipe = pipe.batch(rng.randint(1, 6), drop_last=rng.random() < 0.3).collate()
    tail = rng.choice([None, None, "enumerate", "prefetch"])
    if tail == "prefetch" and "global draws" not in names and source != "own generator":
        pipe = pipe.prefetch(2)
    elif tail == "enumerate":
        pipe = pipe.enumerate().map(lambda pair: traps.may_stick(STUCK_TAIL) or pair)
    # Threads share the global generators and the dataset.
    threads_too = "global draws" not in names and source not in (
        "scratch buffer",
        "open file",
        "own generator",
    )
    return Generated(pipe, source, threads_too)


def _data(source, count, server, tidy):
    if source == "download":
        return [f"{server}/{first}-{first + 13}" for first in range(0, count // 2, 13)]
    if source in ("list", "stream"):
        return list(range(count)) if source == "list" else Stream(count)
    return UNTIDY[source](count, tidy)
