"""Generated pipelines, held to the promises and compared with a model in plain Python."""

import random
from collections import Counter
from itertools import chain, zip_longest

import numpy as np
import pytest
import torch
from conformance import SERVICES, WITHOUT_THREADS, check_promises
from generated import generated
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ill_behaved import FUNCTIONS, HOLDERS, LONGEST, READERS, cell, column, value

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import IterableWrapper, IterDataPipe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Stream:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        yield from range(self.length)


class Squares(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index * index


class Doubled(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for item in self.source:
            yield from (item, item + 1000)


def fails_on_fives(n):
    if n % 5 == 0:
        raise ValueError(n)
    return n


def chunks(items, size, drop_last=False):
    parts = [items[start : start + size] for start in range(0, len(items), size)]
    return [part for part in parts if len(part) == size or not drop_last]


SOURCES = {
    "list": (lambda n: IterableWrapper(list(range(n))), lambda n: list(range(n))),
    "dataset": (lambda n: IterableWrapper(Squares(n)), lambda n: [i * i for i in range(n)]),
    "stream": (lambda n: IterableWrapper(Stream(n)), lambda n: list(range(n))),
}
# For each stage: how to add it, and what it does to a list. A shuffle's order is not modelled.
ITEM = {
    "map": (lambda p: p.map(lambda n: 3 * n + 1), lambda xs: [3 * n + 1 for n in xs]),
    "random_map": (lambda p: p.random_map(lambda n, rng: n + int(rng.random())), list),
    "filter": (lambda p: p.filter(lambda n: n % 3 > 0), lambda xs: [n for n in xs if n % 3]),
    "skip": (lambda p: p.map(fails_on_fives, on_error="skip"), lambda xs: [n for n in xs if n % 5]),
    "prefetch": (lambda p: p.prefetch(2), list),
}
STREAM = {
    "flatmap": (
        lambda p: p.flatmap(lambda n: [n] * (n % 3)),
        lambda xs: [n for n in xs for _ in range(n % 3)],
    ),
    "rebatch": (lambda p: p.batch(2).unbatch(), list),
    "cycle": (lambda p: p.cycle(2), lambda xs: xs * 2),
    "own pipe": (Doubled, lambda xs: [m for n in xs for m in (n, n + 1000)]),
    "shuffle": (lambda p: p.shuffle(), list),
    "window": (lambda p: p.shuffle(buffer_size=3), list),
}
HEAD = {
    "concat": (lambda p: p.concat(range(50, 53)), lambda xs: [*xs, 50, 51, 52]),
    "zip": (lambda p: p.zip(range(10**6)).map(lambda pair: pair[0]), list),
    "enumerate": (lambda p: p.enumerate().map(lambda pair: pair[1]), list),
    "header": (lambda p: p.header(1000), list),
}
STAGES = {**ITEM, **STREAM, **HEAD}


def names(*groups, most):
    return st.lists(st.sampled_from([name for group in groups for name in group]), max_size=most)


def apply(side, stages, value):
    for name in stages:
        value = STAGES[name][side](value)
    return value


def compare(epochs, expected, stages):
    for batches in epochs:
        if {"shuffle", "window"} & set(stages):
            assert Counter(chain(*batches)) == Counter(chain(*expected))
        else:
            assert batches == expected


@generated(
    4,
    40,
    st.sampled_from(list(SOURCES)),
    st.integers(0, 11),
    names(ITEM, STREAM, HEAD, most=3),
    st.sampled_from(["sharding_filter", "sharding_round_robin_dispatch", None]),
    names(ITEM, most=3),
    st.integers(1, 5),
)
def test_item_pipelines(source, length, head, point, body, size):
    def make():
        pipe = apply(0, head, SOURCES[source][0](length))
        return apply(0, body, getattr(pipe, point)() if point else pipe).batch(size)

    items = apply(1, head + body, SOURCES[source][1](length))
    epochs = check_promises(make, epochs=1)
    compare(epochs, chunks(items, size), head)
    assert [len(batch) for batch in epochs[0]] == [len(batch) for batch in chunks(items, size)]


@generated(
    4,
    40,
    st.sampled_from(list(SOURCES)),
    st.integers(0, 9),
    names(ITEM, STREAM, HEAD, most=2),
    st.integers(1, 4),
    names(ITEM, STREAM, most=3),
    st.integers(2, 5),
)
def test_lane_pipelines(source, length, head, lanes, body, size):
    def make():
        return apply(0, body, apply(0, head, SOURCES[source][0](length)).sharding_filter(lanes=lanes)).batch(
            size
        )

    items = apply(1, head, SOURCES[source][1](length))
    made = [chunks(apply(1, body, items[lane::lanes]), size) for lane in range(lanes)]
    expected = [batch for turn in zip_longest(*made) for batch in turn if batch is not None]
    # A skipped sample keeps its number, so which lane gets what is not modelled then.
    compare(check_promises(make, epochs=1), expected, head + body + ["shuffle"] * ("skip" in head))


@pytest.mark.slow
@pytest.mark.parametrize(
    "reader",
    [next(iter(READERS)), *(pytest.param(name, marks=pytest.mark.full) for name in list(READERS)[1:])],
)
@settings(max_examples=4)
@given(
    st.sampled_from(list(HOLDERS)),
    st.sampled_from([LONGEST, 7]),
    names(FUNCTIONS, most=3),
    st.sampled_from([None, 1]),
    st.sampled_from([8, None, 3]),
)
def test_ill_behaved_code_gives_the_values_of_a_plain_loop(
    tmp_path_factory, reader, holder, length, functions, lanes, size
):
    # One call of `__getitems__` that returns one buffer several times has lost the samples by itself.
    assume(holder != "__getitems__" or not reader.startswith(("scratch", "one dict")))
    column().tofile(path := tmp_path_factory.mktemp("rows") / "rows")
    with open(path, "rb") as file:
        read, steps, expected = READERS[reader](file), [FUNCTIONS[name]() for name in functions], []
        for index in range(length):
            sample = read(index)
            for step in steps:
                sample = step(sample)
            expected.append(value(sample))

        # One thread, since several would share the buffers and the file.
        for service in (None, ThreadedReadingService(1), MultiProcessingReadingService(2, "fork")):
            pipe = IterableWrapper(HOLDERS[holder](length, READERS[reader](file)))
            pipe = pipe.sharding_filter(lanes=lanes)
            for name in functions:
                pipe = pipe.map(FUNCTIONS[name]())
            with DataLoader2(pipe.batch(size) if size else pipe, reading_service=service) as loader:
                for _ in range(2):
                    found = []
                    for sample in chain.from_iterable(loader) if size else loader:
                        found.append(value(sample))
                        cell(sample)[0] = -1  # as the training loop may
                    assert found == expected, service


def noisy(n):
    return n, random.random(), np.random.rand(), torch.rand(()).item()


class Reshuffled:
    def __iter__(self):
        yield from random.sample(range(13), 13)


def coin(_):
    return np.random.rand() < 0.7


DRAWING = {
    "batches": lambda: IterableWrapper(range(13)).shuffle().sharding_filter().map(noisy).batch(4).collate(),
    "unbatched": lambda: IterableWrapper(range(6)).map(noisy).shuffle().sharding_filter(),
    "random filter": lambda: IterableWrapper(range(25)).sharding_filter().filter(coin).map(noisy).batch(3),
    "drawing head": lambda: IterableWrapper(Reshuffled()).sharding_filter().map(noisy).batch(4),
    "no sharding point": lambda: IterableWrapper(Reshuffled()).filter(coin).map(noisy).shuffle(buffer_size=4),
    "random filter, then a buffer": lambda: (
        IterableWrapper(Reshuffled())
        .sharding_filter(lanes=2)
        .flatmap(lambda n: (n + random.random() for _ in range(12)))
        .filter(coin)
        .shuffle(buffer_size=20)
        .map(noisy)
        .batch(9)
    ),
    "own pipe between draws": lambda: (
        Doubled(IterableWrapper(range(9)).shuffle().sharding_filter(lanes=3).filter(coin)).map(noisy).batch(3)
    ),
}


HERE = {"in process": SERVICES["in process"]}
HERE_OR_EVERYWHERE = pytest.mark.parametrize(
    "services", [HERE, pytest.param(WITHOUT_THREADS, marks=pytest.mark.full)]
)


@HERE_OR_EVERYWHERE
@pytest.mark.parametrize("name", DRAWING)
def test_global_draws_repeat_and_resume(name, services):
    first, second = check_promises(DRAWING[name], services)
    assert len(first) > 2 and str(first) != str(second)


@pytest.mark.slow
def test_threads_read_a_head_that_draws_once():
    for lanes in (None, 3):
        check_promises(lambda: IterableWrapper(Reshuffled()).sharding_filter(lanes=lanes).batch(4), SERVICES)  # noqa: B023


@pytest.mark.full
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(method):
    def make():
        return DRAWING["batches"]().map(lambda batch: [*batch, offset])

    offset = 5
    with DataLoader2(make(), reading_service=MultiProcessingReadingService(2, method), seed=1) as loader:
        here = DataLoader2(make(), seed=1)
        assert [str(list(loader)) for _ in range(3)] == [str(list(here)) for _ in range(3)]


@pytest.mark.parametrize("consumer", [lambda p: p, lambda p: p.shuffle(buffer_size=50)])
@HERE_OR_EVERYWHERE
def test_lines_taken_in_bulk_equal_lines_taken_one_by_one(tmp_path, consumer, services):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_text("".join(f"{n}\n" for n in range(150)))

    def make(last=lambda pipe: pipe.batch(45)):
        lines = IterableWrapper(paths).sharding_filter(lanes=1).open_files().readlines(return_path=False)
        return last(consumer(lines.map(noisy).filter(coin).map(noisy)))

    (batches,) = check_promises(make, services, epochs=1)
    one_by_one = DataLoader2(make(lambda pipe: pipe), seed=7)
    assert list(chain(*batches)) == list(one_by_one)
    loader = DataLoader2(make(), seed=7)
    list(loader)
    assert [row.items_out for row in loader.stats().stages[:-1]] == [
        row.items_out for row in one_by_one.stats().stages
    ]

    paths[1].write_text("1\n" * 99 + "x\n")
    lines = IterableWrapper(paths).open_files().readlines(return_path=False).map(str.strip).map(int)
    with pytest.raises(ValueError) as raised:
        list(DataLoader2(consumer(lines).batch(45)))
    assert f"map(int), on line 100 of {paths[1]}" in raised.value.__notes__[0]
