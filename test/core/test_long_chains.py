"""Pipelines that a loop has built, too long for Python's usual recursion limit."""

import sys
from functools import reduce
from itertools import islice

import pytest

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes._core import chains
from datapipes._core.context import ReadContext
from datapipes.iter import Concater, IterableWrapper
from datapipes.map import SequenceWrapper

LONG = 600
pytestmark = pytest.mark.filterwarnings("ignore:This pipeline has no sharding point")


@pytest.fixture(autouse=True)
def usual_recursion_limit():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)


def chain(first, step, count=LONG):
    return reduce(step, range(1, count), first)


def in_order(items):
    return IterableWrapper(dict.fromkeys(items))


def depth(item):
    count = 0
    while isinstance(item, tuple):
        item, count = item[0], count + 1
    return item + count


ALL, SHIFTED = list(range(LONG)), list(range(LONG - 1, LONG + 3))
CHAINS = {
    "concat": (lambda: chain(IterableWrapper([0]), lambda p, n: p.concat([n])), ALL),
    "concat in order": (lambda: chain(in_order([0]), lambda p, n: in_order([n]).concat(p)), ALL[::-1]),
    "map-style concat": (lambda: chain(SequenceWrapper([0]), lambda p, n: p.concat([n])), ALL),
    "map": (lambda: chain(IterableWrapper(range(4)), lambda p, _: p.map((1).__add__)), SHIFTED),
    "map-style map": (lambda: chain(SequenceWrapper(range(4)), lambda p, _: p.map((1).__add__)), SHIFTED),
    "zip": (lambda: chain(in_order(range(4)), lambda p, _: p.zip(range(9))).map(depth), SHIFTED),
    "flatmap": (lambda: chain(in_order(range(4)), lambda p, _: p.flatmap(lambda x: [x + 1])), SHIFTED),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_is_read_saved_and_resumed(name):
    build, expected = CHAINS[name]
    pipe = build()
    assert list(pipe) == expected
    with DataLoader2(pipe) as loader:
        first = list(islice(loader, 2))
        state = loader.state_dict()
    with DataLoader2(pipe, reading_service=ThreadedReadingService(1)) as rest:
        rest.load_state_dict(state)
        assert [*first, *rest] == expected


@pytest.mark.full
def test_long_chains_reach_a_spawned_worker():
    pipe = Concater(CHAINS["map-style concat"][0](), CHAINS["map"][0]()).sharding_filter()
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(1, "spawn")) as loader:
        assert list(loader) == ALL + SHIFTED


def test_a_short_chain_leaves_the_recursion_limit_alone():
    assert list(DataLoader2(chain(IterableWrapper([0]), lambda p, _: p.map(abs), 40))) == [0]
    assert sys.getrecursionlimit() == 1000


def test_a_chain_past_the_limit_raises_and_does_not_crash():
    with pytest.raises(RecursionError):
        len(chain(IterableWrapper([0]), lambda p, _: p.map(abs), 20_000))


def tree(wrap):
    parts = [wrap(range(10 * n, 10 * n + n % 3)).shuffle() for n in range(8)]
    return parts[0].concat(parts[1]).concat(parts[2], parts[3].concat(parts[4], parts[5])).concat(*parts[6:])


@pytest.mark.parametrize("wrap", [IterableWrapper, in_order])
def test_concats_that_are_read_as_one_keep_their_order_and_positions(monkeypatch, wrap):
    pipe = tree(wrap).sharding_filter()
    with DataLoader2(pipe, seed=3) as loader:
        steps = [(item, loader.state_dict()) for item in loader]
    expected = [item for item, _ in steps]
    monkeypatch.setattr(chains, "_NESTED_UP_TO", 1)
    with DataLoader2(pipe, seed=3) as loader:
        assert [(item, loader.state_dict()) for item in loader] == steps
        for step, (_, state) in enumerate(steps, 1):
            loader.load_state_dict(state)
            assert list(loader) == expected[step:]


def test_a_nested_position_at_the_end_gives_nothing_more(monkeypatch):
    pipe = tree(in_order)
    cursor = ReadContext().open(pipe)
    assert len(list(cursor)) == 7
    monkeypatch.setattr(chains, "_NESTED_UP_TO", 1)
    assert list(ReadContext().open(pipe, cursor.position())) == []
