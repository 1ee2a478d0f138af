"""The walk through what users' objects hold, and the seeding of the generators that it finds."""

import dataclasses
import functools
import io
import logging
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch

from datapipes._random.held_generators import GENERATORS, HeldGenerators
from datapipes._samples.holdings import Walk

MAKERS = [
    random.Random,
    np.random.RandomState,
    np.random.default_rng,
    lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    lambda seed: np.random.Generator(np.random.Philox(seed)),
    lambda seed: torch.Generator().manual_seed(seed),
]


@dataclasses.dataclass(slots=True)
class Slotted:
    part: object


class Unpicklable:
    def __init__(self, part):
        self.lock, self.log, self.part = threading.Lock(), logging.getLogger("any"), part

    def __reduce__(self):
        raise AssertionError("The walk must run none of the user's code.")

    __getstate__ = __iter__ = __len__ = __reduce__


def nested(part, depth):
    for _ in range(depth):
        part = types.SimpleNamespace(inner=part)
    return part


@pytest.mark.parametrize(
    "hide",
    [
        lambda rng: [("name", 1)] * 5000 + [{"deep": [Slotted(rng)]}],
        lambda rng: nested(rng, 5000),
        lambda rng: Unpicklable(rng),
        lambda rng: functools.partial(max, key=rng),
        lambda rng: lambda: rng,
        lambda rng: lambda own=rng: own,
        lambda rng: type("Shared", (), {"R": rng})(),
        lambda rng: rng.random,
        lambda rng: rng.choice,
        lambda rng: np.array([None, rng]),
    ],
)
def test_a_generator_is_found_wherever_it_is_held(hide):
    for rng in random.Random(), np.random.default_rng(0):
        walk, root = Walk(GENERATORS), hide(rng)
        assert list(walk.through(root).values()) == list(walk.through(root).values()) == [rng]


CODE = """
import io, random
rng, file = random.Random(0), io.BytesIO()
def draw(): return rng.random()
def idle(): return 0
class Data:
    def __getitem__(self, index): return file.read(1), rng.random()
"""


@pytest.mark.parametrize("imported", [False, True])
def test_a_scripts_code_holds_what_it_names_and_imported_code_its_modules_generators(monkeypatch, imported):
    module = types.ModuleType("some_data" if imported else "__main__")
    exec(compile(CODE, module.__name__, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, "some_data", module)
    walk = Walk((*GENERATORS, io.IOBase))
    assert walk.through(module.draw) == {"draw.rng": module.rng}
    assert set(walk.through(module.idle).values()) == ({module.rng} if imported else set())
    assert set(walk.through(module.Data()).values()) == (
        {module.rng} if imported else {module.rng, module.file}
    )


def draw(rng):
    return torch.rand((), generator=rng).item() if isinstance(rng, torch.Generator) else rng.random()


@pytest.mark.parametrize("make", MAKERS)
def test_seeds_follow_from_the_first_state_and_the_place(make):
    def draws(held, number):
        held.seed(7, number)
        return list(map(draw, held.generators.values()))

    held = HeldGenerators({"image": make(0), "mask": make(0), "other": make(1), "global": random._inst})
    first = held.save()
    image, mask, other = draws(held, 3)
    assert image == mask != other
    assert draws(held, 4)[0] != image == draws(held, 3)[0]
    assert draws(HeldGenerators({"image": make(5)}, held.keys), 3) == [image]
    held.load(first)
    assert draw(held.generators["image"]) == draw(make(0))
