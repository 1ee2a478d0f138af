"""One sample goes through all the item stages before the next begins, also inside a batch."""

import random

import numpy as np
import pytest
import torch
from conformance import SERVICES, check_promises

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper, blend
from datapipes.map import SequenceWrapper


class Logged:
    def __init__(self, log, first=0, length=6):
        self.log, self.first, self.length = log, first, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.log.append(("load", self.first + index))
        return self.first + index


def noting(log, name):
    return lambda item: log.append((name, item)) or item


SHAPES = {
    "body": lambda log, f, g: IterableWrapper(Logged(log)).sharding_filter().map(f).map(g).batch(3).collate(),
    "head": lambda log, f, g: IterableWrapper(Logged(log)).map(f).sharding_filter().map(g).batch(3),
    "batches in the head": lambda log, f, g: (
        IterableWrapper(Logged(log)).map(f).map(g).batch(3).sharding_filter()
    ),
    "filter": lambda log, f, g: IterableWrapper(Logged(log)).map(f).filter(lambda n: n >= 0).map(g).batch(3),
    "lanes": lambda log, f, g: IterableWrapper(Logged(log)).sharding_filter(lanes=1).map(f).map(g).batch(3),
    "blend": lambda log, f, g: blend({"a": Logged(log)}, {"a": 1}, 6).map(f).map(g).batch(3),
    "cycle": lambda log, f, g: IterableWrapper(Logged(log)).cycle(1).set_length(6).map(f).map(g).batch(3),
    "map-style": lambda log, f, g: IterableWrapper(SequenceWrapper(Logged(log)).map(f)).map(g).batch(3),
    "concat and header": lambda log, f, g: (
        IterableWrapper(Logged(log, 0, 2))
        .concat(IterableWrapper(Logged(log, 2, 9)))
        .header(6)
        .sharding_filter()
        .map(f)
        .map(g)
        .batch(3)
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_calls_come_in_the_order_of_a_plain_loop(shape):
    log = []
    list(DataLoader2(SHAPES[shape](log, noting(log, "f"), noting(log, "g"))))
    assert log == [(name, n) for n in range(6) for name in ("load", "f", "g")]


def test_getitems_still_loads_a_batch_at_once():
    class Together(Logged):
        def __getitems__(self, indices):
            self.log.append(indices)
            return indices

    log = []
    list(DataLoader2(IterableWrapper(Together(log, length=4)).map(noting(log, "f")).batch(2)))
    assert log == [[0, 1], ("f", 0), ("f", 1), [2, 3], ("f", 2), ("f", 3)]


@pytest.mark.parametrize("service", ["in process", "3 processes"])
def test_a_seed_that_one_stage_sets_holds_in_the_next(service):
    def load(index):
        np.random.seed(index)
        return index

    pipe = IterableWrapper(range(12)).sharding_filter().map(load).map(lambda _: np.random.rand()).batch(4)
    with DataLoader2(pipe, reading_service=SERVICES[service]()) as loader:
        assert np.ravel(list(loader)).tolist() == [np.random.RandomState(index).rand() for index in range(12)]


SOME = {name: SERVICES[name] for name in ("in process", "2 threads")}


def batches():
    return IterableWrapper(range(6)).batch(3).sharding_filter()


def test_each_takes_a_batch_sample_by_sample():
    log = []
    pipe = batches().map(noting(log, "f"), each=True).map(noting(log, "g"), each=True).collate()
    assert torch.stack(list(DataLoader2(pipe))).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert log == [(name, n) for n in range(6) for name in "fg"]


def test_each_sample_has_a_generator_of_its_own():
    epochs = check_promises(lambda: batches().random_map(lambda _, rng: rng.random(), each=True), SOME)
    assert len({draw for epoch in epochs for batch in epoch for draw in batch}) == 12


def test_on_error_skips_the_sample_and_a_batch_that_loses_all():
    loader = DataLoader2(batches().map({0: "a", 2: "c"}.__getitem__, each=True, on_error="skip"))
    assert (list(loader), loader.stats().skipped) == ([["a", "c"]], 4)


def test_each_needs_batches():
    with pytest.raises(TypeError, match="needs lists of samples"):
        list(IterableWrapper(["ab"]).map(str.upper, each=True, on_error="skip"))


def shuffled_rows(shard):
    return random.sample(range(20 * shard, 20 * shard + 20), 20)


def split_at_random(rows):
    rare, common = rows.demux(2, lambda _: random.random() < 0.8)
    return rare.mux_longest(common)


DRAWING = {
    "flatmap": lambda shards: shards.flatmap(shuffled_rows),
    "floats": lambda shards: shards.flatmap(lambda n: np.array(shuffled_rows(n), float)[:, None]),
    "unbatch": lambda shards: shards.map(shuffled_rows).unbatch(),
    "group": lambda shards: shards.flatmap(lambda n: range(20 * n, 20 * n + 20)).map_batches(
        lambda rows: random.sample(rows, 20), 20
    ),
    "demux": lambda shards: split_at_random(shards.flatmap(lambda n: range(20 * n, 20 * n + 20))),
}


@pytest.mark.parametrize("stage", DRAWING)
@pytest.mark.parametrize("where", ["in process", "2 threads", "prefetch"])
def test_a_resume_through_code_that_draws_is_exact_or_refused(stage, where):
    def make():
        pipe = DRAWING[stage](IterableWrapper(range(3)).sharding_filter(lanes=1)).batch(5)
        pipe = pipe.prefetch(2) if where == "prefetch" else pipe
        return DataLoader2(pipe, reading_service=SERVICES.get(where, lambda: None)(), seed=0)

    random.seed(0)
    with make() as first, make() as second:
        running = iter(first)
        seen = [next(running) for _ in range(3)]
        second.load_state_dict(first.state_dict())
        if where == "in process":
            assert sorted(np.ravel([*seen, *second])) == list(range(60))
        else:
            with pytest.raises(RuntimeError, match="draws from the global generators on a thread"):
                list(second)
