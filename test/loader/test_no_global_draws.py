"""Code that is declared free of global draws: nothing changes but the seeding, and a false word is caught."""

import functools
import pickle
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from conformance import SERVICES, assert_same, global_generators, record
from torch.utils.data import ConcatDataset, Subset

from dataloader2 import DataLoader, DataLoader2
from datapipes import ItemStage, no_global_draws
from datapipes._random import global_rng
from datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("error:A global generator")
DRAWS = {"random": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(()).item()}


class Numbers:
    def __init__(self, length=40, draw=int):
        self.length, self.draw = length, draw

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index + self.draw()


@no_global_draws
class DeclaredNumbers(Numbers):
    pass


class Subclass(DeclaredNumbers):
    pass


@no_global_draws
class Negated(ItemStage):
    def process(self, item):
        return -item


@no_global_draws
def double(number):
    return 2 * number


def noisy(number):
    return number + sum(draw() for draw in DRAWS.values())


def undeclared(code):
    return code


def source(declare):
    return IterableWrapper(declare(Numbers())).shuffle().sharding_filter(lanes=2)


PIPELINES = {
    "all declared": lambda declare: source(declare).map(declare(lambda n: n + 1)).batch(4).collate(),
    "unbatched": source,
    "a later function draws": lambda declare: source(declare).map(noisy).batch(4),
    "the dataset draws": lambda declare: (
        IterableWrapper(Numbers(draw=random.random)).sharding_filter().map(declare(abs)).batch(4)
    ),
    "a stream draws": lambda declare: (
        IterableWrapper(range(8)).flatmap(lambda n: map(noisy, range(5))).sharding_filter().map(declare(abs))
    ),
    "lanes": lambda declare: (
        source(declare)
        .flatmap(declare(lambda n: (n for _ in range(2))))
        .map(noisy)
        .shuffle(buffer_size=3)
        .filter(declare(lambda n: n > 3))
        .batch(8)
    ),
}


@pytest.mark.parametrize("service", ["in process", "3 processes"])
@pytest.mark.parametrize("name", PIPELINES)
def test_batches_and_states_are_those_without_the_declaration(name, service):
    before = global_generators()
    wanted, states = record(DataLoader2(PIPELINES[name](undeclared), seed=3), 2)
    pipe = PIPELINES[name](no_global_draws)
    with DataLoader2(pipe, reading_service=SERVICES[service](), seed=3) as loader:
        assert_same(record(loader, 2), (wanted, states), name)
        loader.load_state_dict(states[5][0])
        assert_same(list(loader), wanted[0][5:], "after a resume")
    assert_same(global_generators(), before, "the loop's generators")


def seedings(loader):
    kind = type(global_rng.state_access())
    with mock.patch.object(kind, "seed_each", autospec=True, side_effect=kind.seed_each) as seed:
        list(loader)
    return seed.call_count


@pytest.mark.parametrize("make", [DataLoader2, DataLoader])
@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (Numbers(), 40),
        (Subclass(), 40),
        (ConcatDataset([DeclaredNumbers(20), Numbers(20)]), 40),
        (DeclaredNumbers(), 2),
        (pickle.loads(pickle.dumps(no_global_draws(Numbers()))), 2),
        (Subset(ConcatDataset([DeclaredNumbers(), DeclaredNumbers()]), range(20, 60)), 2),
    ],
)
def test_only_a_declared_dataset_is_spared_the_seeding(make, dataset, expected):
    assert seedings(make(dataset)) == expected


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (lambda pipe: pipe.map(double), 2),
        (lambda pipe: pipe.map(functools.partial(double)), 2),
        (lambda pipe: pipe.map(no_global_draws(float)), 2),
        (lambda pipe: pipe.map(no_global_draws(Numbers().__getitem__)), 2),
        (lambda pipe: pipe.random_map(no_global_draws(lambda n, rng: rng.random())), 2),
        (Negated, 2),
        (lambda pipe: pipe.map(double).map(abs), 40),
        (lambda pipe: pipe.map(functools.wraps(double)(lambda n: noisy(n))), 40),
        (lambda pipe: pipe.map(double, on_error=noisy), 40),
    ],
)
def test_only_declared_functions_are_spared_the_seeding(stage, expected):
    assert seedings(DataLoader2(stage(IterableWrapper(range(40)).sharding_filter()))) == expected


def test_the_drop_in_loader_needs_its_collate_fn_declared_too():
    assert seedings(DataLoader(DeclaredNumbers(), collate_fn=sum)) == 40
    assert seedings(DataLoader(DeclaredNumbers(), collate_fn=no_global_draws(sum))) == 2


@pytest.mark.parametrize("make", [DataLoader2, functools.partial(DataLoader, batch_size=None)])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_false_declaration_warns_and_keeps_the_draws(make, draw):
    torch.manual_seed(0)
    wanted = list(make(Numbers(draw=draw))), global_generators()
    torch.manual_seed(0)
    with pytest.warns(
        UserWarning, match="DeclaredNumbers.? ran, which is declared with no_global_draws"
    ) as caught:
        got = list(make(DeclaredNumbers(draw=draw))), global_generators()
    assert len(caught) == 1
    assert_same(got, wanted, "the samples and the loop's generators")


def test_draws_that_begin_late_are_noticed():
    late = no_global_draws(lambda number: number if number < 50 else noisy(number))
    batches = iter(DataLoader2(IterableWrapper(range(300)).map(late), seed=0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(batches)
    assert ["map(<lambda>) ran" in str(each.message) for each in caught] == [True]


def test_what_cannot_be_marked_is_refused():
    with pytest.raises(TypeError, match="cannot mark this list"):
        no_global_draws([1, 2])
