"""Users' own pipes and subclasses, written in ways that could give wrong data silently."""

import pytest
import torch
from conformance import WITHOUT_THREADS, check_promises
from shaping_helpers import in_two_lanes, read
from torch.utils.data import DataLoader

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper, IterDataPipe, Mapper, ShardingFilter, Shuffler

SERVICES = {name: WITHOUT_THREADS[name] for name in ("in process", "3 processes")}


@pytest.mark.slow
def test_a_stored_method_of_a_users_pipe_reads_its_lanes_share():
    class Chosen(IterDataPipe):
        def __init__(self, source):
            self.source, self.read = source, self.forwards

        def forwards(self):
            yield from self.source

        def __iter__(self):
            return self.read()

    assert check_promises(lambda: Chosen(in_two_lanes(4)), SERVICES)[0] == [0, 1, 2, 3]


def test_a_sharded_input_that_is_read_through_a_closure_is_refused():
    class Hidden(IterDataPipe):
        def __init__(self, source):
            self.source, self.read = source, lambda: iter(source)

        def __iter__(self):
            yield from self.read()

    with pytest.raises(RuntimeError, match=r"Hidden.*closure"):
        read(Hidden(in_two_lanes(4)))


def test_a_subclass_of_the_sharding_filter_shards_once():
    class Logged(ShardingFilter):
        def __iter__(self):
            yield from super().__iter__()

    assert read(Logged(range(8), lanes=2)) == [list(range(8))]


def test_an_iter_method_from_a_mixin_is_used():
    class Negating:
        def __iter__(self):
            return (-item for item in super().__iter__())

    class NegatingMapper(Negating, Mapper):
        pass

    assert read(NegatingMapper(range(3), abs)) == [[0, -1, -2]]


def test_each_pass_of_a_subclass_over_its_base_has_its_own_shuffle():
    class Twice(Shuffler):
        def __iter__(self):
            for _ in range(2):
                yield from super().__iter__()

    (items,) = read(Twice(range(20)))
    assert items[:20] != items[20:] and sorted(items) == sorted([*range(20)] * 2)


def test_workers_of_torchs_loader_agree_on_a_second_pass_over_a_shuffle():
    class Twice(IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            for _ in range(2):
                yield from self.source

    pipe = Twice(IterableWrapper(range(40)).shuffle().sharding_filter())
    items = list(DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork"))
    assert items[:40] != items[40:] and sorted(items) == sorted([*range(40)] * 2)


def test_nested_buffers_of_an_abandoned_pass_do_not_reach_the_next():
    class Buckets(IterDataPipe):
        def __init__(self, source):
            self.source, self.buckets = source, {0: [], 1: []}

        def __iter__(self):
            for item in self.source:
                bucket = self.buckets[item % 2]
                bucket.append(item)
                if len(bucket) == 2:
                    yield bucket.pop(0), bucket.pop()

    loader = DataLoader2(Buckets(IterableWrapper(range(4))))
    next(iter(loader))
    assert list(loader) == [(0, 2), (1, 3)]


def test_a_class_registered_as_a_pipe_is_one():
    class Registered:
        def __init__(self, pipe):
            self.pipe = pipe

        def __iter__(self):
            yield from self.pipe

    torch.utils.data.IterDataPipe.register(Registered)
    assert list(DataLoader2(IterableWrapper(Registered(IterableWrapper(range(4)))).map(abs))) == [0, 1, 2, 3]
