"""The walk through what users' objects hold, and the seeding of the generators that it finds."""

import dataclasses
import functools
import logging
import random
import threading
import types

import numpy as np
import pytest
import torch

from datapipes._random.held_generators import GENERATORS, HeldGenerators
from datapipes._samples.holdings import Walk

SCRIPTS_OWN = random.Random(0)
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


def test_a_function_holds_the_variables_that_it_names():
    assert Walk(GENERATORS).through(lambda: SCRIPTS_OWN.random(), "draw") == {"draw.SCRIPTS_OWN": SCRIPTS_OWN}
    assert Walk(GENERATORS).through(lambda: 0) == {}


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
