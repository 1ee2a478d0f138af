"""Untidy programs, drawn at random, give under every service what a plain Python loop gives.

Each program is built twice from one seed. One copy runs as a pipeline, and the other as generators that use
nothing of this library.
"""

import random
import threading
from itertools import chain, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import IterableWrapper

EPOCHS = 3
SERVICES = {
    "in process": lambda: None,
    "threads": lambda: ThreadedReadingService(2, timeout=60),
    "processes": lambda: MultiProcessingReadingService(2, "fork", timeout=60),
}


class Record:
    def __init__(self, value):
        self.value = value


# How a sample holds its number: how to make one, read it, and change it in place.
FORMS = [
    (lambda: np.zeros(2), lambda s: int(s[0]), lambda s, n: s.fill(n)),
    (lambda: (torch.zeros(3), "tag"), lambda s: int(s[0][0]), lambda s, n: s[0].fill_(n)),
    (lambda: {"ids": [0]}, lambda s: s["ids"][0], lambda s, n: s["ids"].__setitem__(0, n)),
    (lambda: Record(0), lambda s: s.value, lambda s, n: setattr(s, "value", n)),
    (lambda: Record(np.zeros(1)), lambda s: int(s.value[0]), lambda s, n: s.value.fill(n)),
]


class Maker:
    """Makes samples of one form. From number `reuse_from` on, it writes all into its thread's own."""

    def __init__(self, draw):
        self.new, self.read, self.write = draw.choice(FORMS)
        self.reuse_from, self.own = draw.choice([0, 0, 70, 10**9]), threading.local()

    def __call__(self, number):
        sample = vars(self.own).setdefault("sample", self.new()) if number >= self.reuse_from else self.new()
        self.write(sample, number)
        return sample


class Dataset(torch.utils.data.Dataset):
    def __init__(self, numbers, make):
        self.numbers, self.make = numbers, make

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return self.make(self.numbers[index])


class CountsPasses:
    def __init__(self, numbers, make):
        self.numbers, self.make, self.state = numbers, make, SimpleNamespace(passes=0)

    def _order(self):
        self.state.passes += 1
        return random.Random(self.state.passes).sample(self.numbers, len(self.numbers))

    def __iter__(self):
        return map(self.make, self._order())


class HoldsAGenerator(CountsPasses):
    def __init__(self, numbers, make):
        self.numbers, self.make, self.rng = numbers, make, np.random.default_rng(0)

    def _order(self):
        return self.rng.permutation(self.numbers).tolist()


class ResetsItself(CountsPasses):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == len(self.numbers):
            raise StopIteration
        self.place += 1
        return self.make(self.numbers[self.place - 1])


class Program:
    def __init__(self, seed):
        draw = self.draw = random.Random(seed)
        self.numbers, self.settings = list(range(draw.choice([7, 90]))), SimpleNamespace(offset=1)
        self.make = Maker(draw)
        self.source = draw.choice([Dataset, Dataset, CountsPasses, HoldsAGenerator, ResetsItself])(
            self.numbers, self.make
        )
        kinds = [self._remake, self._in_place, self._noise, self._filter, self._twice, self._hand_over]
        self.steps = [draw.choice(kinds)() for _ in range(draw.randint(1, 4))]
        self.point, self.size = draw.randint(0, len(self.steps)), draw.choice([None, 4, 16])
        self.keeps_order = draw.random() < 0.7

    def _remake(self):
        read, make = self.make.read, Maker(self.draw)
        self.make = make
        return "map", lambda sample: make(read(sample) + self.settings.offset)

    def _in_place(self):
        make = self.make
        return "map", lambda sample: (make.write(sample, make.read(sample) * 2), sample)[1]

    def _noise(self):
        """Seeds are outside the rule, so the draw leaves the value alone."""
        make, rng = self.make, random.Random(0)
        return "map", lambda sample: (make.write(sample, make.read(sample) + int(rng.random())), sample)[1]

    def _hand_over(self):
        """The sample is only a key to what an earlier call has noted."""
        read, make, note = self.make.read, Maker(self.draw), threading.local()
        self.make = make
        return "two maps", (
            lambda sample: setattr(note, "number", read(sample)) or 0,
            lambda _: make(note.number),
        )

    def _filter(self):
        read = self.make.read
        return "filter", lambda sample: read(sample) % 5 != 3

    def _twice(self):
        read, make = self.make.read, Maker(self.draw)
        self.make = make
        return "flatmap", lambda sample: map(make, [read(sample), read(sample) + 100])

    def edit(self):
        self.numbers[self.draw.randrange(len(self.numbers))] += 1000
        self.settings.offset += self.draw.randrange(2)

    def pipe(self):
        pipe, expands = IterableWrapper(self.source), any(kind == "flatmap" for kind, _ in self.steps)
        for place, (kind, fn) in enumerate([*self.steps, (None, None)]):
            if place == self.point:
                pipe = pipe.sharding_filter(lanes=1 if expands or not self.keeps_order else None)
            if kind is not None:
                pipe = pipe.map(fn[0]).map(fn[1]) if kind == "two maps" else getattr(pipe, kind)(fn)
        pipe = pipe if self.keeps_order else pipe.shuffle(buffer_size=10)
        return pipe if self.size is None else pipe.batch(self.size)

    def plain_loop(self):
        source = self.source
        items = map(source.__getitem__, range(len(source))) if isinstance(source, Dataset) else source
        for kind, fn in self.steps:
            items = PLAIN[kind](fn, items)
        return self.arranged([self.make.read(sample) for sample in items])

    def arranged(self, numbers):
        left = iter(numbers if self.keeps_order else sorted(numbers))
        return list(iter(lambda: list(islice(left, self.size or 1)), []))

    def read(self, loader):
        batches = [[item] if self.size is None else item for item in loader]
        numbers = [[self.make.read(sample) for sample in batch] for batch in batches]  # only now, at the end
        return numbers if self.keeps_order else self.arranged(chain(*numbers))


PLAIN = {
    "map": map,
    "two maps": lambda fns, items: map(fns[1], map(fns[0], items)),
    "filter": filter,
    "flatmap": lambda fn, items: (output for item in items for output in fn(item)),
}


@pytest.mark.filterwarnings("ignore:shuffle")
@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(20, 200, 20))])
def test_an_untidy_program_gives_what_a_plain_loop_gives(service, first):
    for seed in range(first, first + 20):
        ours, plain = Program(seed), Program(seed)
        with DataLoader2(ours.pipe(), reading_service=SERVICES[service](), seed=0) as loader:
            for epoch in range(EPOCHS):
                assert ours.read(loader) == plain.plain_loop(), f"program {seed}, epoch {epoch}"
                ours.edit()
                plain.edit()
