"""Quick unbatched items travel in runs, which must not show in the data."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from conformance import SERVICES, assert_same, spoil

from dataloader2 import DataLoader2
from datapipes._samples.stacking import Stack, stacked
from datapipes.iter import IterableWrapper
from reading_service._engine import schedulers

LENGTH = 500
ROWS = torch.arange(LENGTH * 6.0).view(LENGTH, 2, 3)
LABELS = torch.arange(LENGTH)


class Samples:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.make(index)


@pytest.fixture(autouse=True)
def long_requests(monkeypatch):
    """However slow the machine is."""
    monkeypatch.setattr(schedulers, "_REQUEST_SECONDS", 10.0)


@pytest.fixture(params=["2 threads", pytest.param("1 process", marks=pytest.mark.slow)])
def load(request):
    return lambda pipe: DataLoader2(pipe, reading_service=SERVICES[request.param](), seed=0)


def with_attribute(index):
    row = ROWS[index].clone()
    if index % 3:
        row.note = index
    return row


ALIKE = {
    "tensor": lambda n: ROWS[n],
    "tuple": lambda n: (ROWS[n], n),
    "labels": lambda n: [ROWS[n], LABELS[n], np.int16(n)],
    "dict": lambda n: {"row": ROWS[n].numpy(), "name": str(n), "weight": None if n % 2 else 0.5},
    "constant": lambda n: (ROWS[0], n),
    "nested": lambda n: (ROWS[n], [n, {"deep": ROWS[n].T}]),
    "bfloat16": lambda n: ROWS[n].bfloat16(),
}
UNLIKE = {
    "shapes": lambda n: (ROWS[n][: 1 + n % 2], n),
    "dtypes": lambda n: (LABELS[n] if n % 5 else ROWS[n, 0, 0], n),
    "lengths": lambda n: (ROWS[n], n, n)[: 2 + n % 2],
    "keys": lambda n: {"a": n, "b": -n} if n % 2 else {"b": -n, "a": n},
    "records": lambda n: [ROWS[n], n] if n % 2 else (ROWS[n], n),
    "libraries": lambda n: ROWS[n].numpy() if n % 2 else ROWS[n],
    "empty tensor": lambda n: ROWS[n][:0],
    "sparse": lambda n: ROWS[n].to_sparse() if n % 2 else ROWS[n],
    "negated view": lambda n: torch.complex(ROWS[n], ROWS[n]).conj().imag if n % 2 else ROWS[n],
    "large": lambda n: torch.full((3000,), n),
    "attributes": with_attribute,
    "one object twice": lambda n: (ROWS[n],) * 2,
    "nothing": lambda n: (),
}


@pytest.mark.parametrize("name", ALIKE)
def test_a_stack_gives_the_samples_back(name):
    samples = list(map(ALIKE[name], range(10)))
    stack = Stack(samples[0], 64)
    assert stack.is_light and stack.fill(samples) == []
    assert repr(list(pickle.loads(pickle.dumps(stack)))) == repr(samples)


@pytest.mark.parametrize("name", UNLIKE)
def test_samples_that_stacking_would_change_stay_as_they_are(name):
    samples = list(map(UNLIKE[name], range(10)))
    stack = Stack(samples[0], 64)
    assert not stack.is_light or stack.fill(samples)
    assert repr(list(stacked(10, None, iter(samples)))) == repr(samples)


@pytest.mark.parametrize("name", ["tuple", "labels", "dict", "constant", "shapes", "dtypes", "nested"])
def test_each_item_is_the_datasets_and_the_callers_own(load, name):
    dataset = Samples((ALIKE | UNLIKE)[name])
    wanted = pickle.loads(pickle.dumps([dataset[index] for index in range(LENGTH)]))
    with load(dataset) as loader:
        for _ in range(2):
            for item, expected in zip(loader, wanted, strict=True):
                assert_same(item, expected, name)
                spoil(item)


def test_a_state_from_inside_a_run_continues_there(load):
    pipe = IterableWrapper(Samples(ALIKE["tuple"])).shuffle().sharding_filter()
    here = DataLoader2(pipe, seed=0)
    wanted = [(label, here.state_dict()) for _, label in here]
    with load(pipe) as loader:
        assert [(label, loader.state_dict()) for _, label in loader] == wanted
        loader.load_state_dict(wanted[250][1])
        assert [(label, loader.state_dict()) for _, label in loader] == wanted[251:]
        assert loader.stats().batches == 2 * LENGTH - 251


def test_the_items_before_an_error_are_delivered(load):
    labels = []
    with load(Samples(lambda n: (ROWS[n], n + 0 // (n - 300)))) as loader:
        with pytest.raises(ZeroDivisionError) as caught:
            labels.extend(label for _, label in loader)
        assert labels == list(range(300)) and "index 300" in caught.value.__notes__[0]


def test_each_item_of_a_run_has_its_own_draws():
    pipe = IterableWrapper(Samples(lambda n: random.random())).sharding_filter()
    pipe = pipe.map(lambda draw: (draw, torch.rand(2)))
    with DataLoader2(pipe, reading_service=SERVICES["3 processes"](), seed=0) as loader:
        assert_same(list(loader), list(DataLoader2(pipe, seed=0)), "the draws")


class Box:
    value = 0


@pytest.mark.parametrize(("slots", "deepcopy"), [(1, False), (1, True), (50, True), (64, True), (100, True)])
def test_a_process_sends_an_item_before_its_buffer_is_used_again(slots, deepcopy):
    buffers = itertools.cycle(torch.zeros(slots))
    pipe = IterableWrapper(Samples(lambda n: next(buffers).fill_(n)), deepcopy)
    with DataLoader2(pipe, reading_service=SERVICES["1 process"]()) as loader:
        assert [item.item() for item in loader] == list(range(LENGTH))


def test_a_process_sends_an_object_before_it_is_used_again():
    box = Box()
    dataset = Samples(lambda n: setattr(box, "value", n) or (box, n))
    with DataLoader2(dataset, reading_service=SERVICES["1 process"]()) as loader:
        assert [item.value for item, _ in loader] == list(range(LENGTH))
