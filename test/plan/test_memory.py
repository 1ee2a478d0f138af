"""A snapshot of what an object remembers makes a new object go on as the old one does."""

import json
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from datapipes._state.memory import Memory


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Untidy:
    passes = 0

    def __init__(self, rank=0):
        self.rank, self.flip, self.late = rank, False, None
        self.names, self.numbers = [f"file{n}" for n in range(9)], np.arange(9)
        self.deep = SimpleNamespace(a=[SimpleNamespace(b={"c": SimpleNamespace(d={"epoch": 0})})])
        self.slotted, self.parts = Slotted(), [Slotted(), Slotted(), Slotted()]
        unseeded = random.Random()
        self.draw, self.generator = lambda: unseeded.random(), torch.Generator()

    def __iter__(self):
        self.passes += 1
        self.flip = not self.flip
        self.late = self.late or np.random.default_rng()
        self.deep.a[0].b["c"].d["epoch"] += 2
        self.slotted.count += 3
        self.late.shuffle(self.numbers)
        for row in self.names, self.parts:
            random.Random(self.passes).shuffle(row)
        self.parts[0].count += self.passes
        yield from (self.passes, self.flip, self.draw(), torch.rand(1, generator=self.generator).item())
        yield from (self.deep.a[0].b["c"].d["epoch"], self.slotted.count, *self.names, *self.numbers)
        yield from (part.count for part in self.parts)


@pytest.mark.parametrize("same_object", [False, True])
def test_a_restored_object_repeats_the_pass(same_object):
    old, new = Untidy(), Untidy(rank=1)
    memory = Memory({"source": old})
    list(old), list(old)
    snapshot = json.loads(json.dumps(memory.snapshot()))
    expected = [list(old), list(old)]
    new, memory = (old, memory) if same_object else (new, Memory({"source": new}))
    memory.restore(snapshot)
    assert [list(new), list(new)] == expected
    assert new.rank == (not same_object) and "file" not in str(snapshot)


def test_a_flag_for_something_opened_is_left_to_the_new_process():
    old, new = (SimpleNamespace(ready=False, rows=None, passes=0) for _ in range(2))
    memory = Memory({"source": old})
    vars(old).update(ready=True, rows=["a"], passes=1)
    pickle.loads(pickle.dumps(memory))
    Memory({"source": new}).restore(memory.snapshot())
    assert vars(new) == {"ready": False, "rows": None, "passes": 1}


def test_a_model_is_left_alone():
    source = SimpleNamespace(model=torch.nn.Linear(1, 1))
    memory = Memory({"source": source})
    source.model.eval()
    memory.restore({})
    assert not source.model.training
