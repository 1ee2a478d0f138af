"""Pipelines at the edge of what the loader supports, most of which could give wrong data silently."""

import random
import threading

import numpy as np
import pytest
import torch
from conformance import WITHOUT_THREADS, check_promises
from torch.utils.data import ConcatDataset, DataLoader, Subset

from dataloader2 import DataLoader2, ThreadedReadingService
from datapipes.iter import IterableWrapper, IterDataPipe, Mapper, ShardingFilter, Shuffler
from datapipes.map import SequenceWrapper

SERVICES = {name: WITHOUT_THREADS[name] for name in ("in process", "3 processes")}


def read(pipe, epochs=1):
    with DataLoader2(pipe, seed=0) as loader:
        return [list(loader) for _ in range(epochs)]


def in_two_lanes(count):
    return IterableWrapper(range(count)).sharding_filter(lanes=2)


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


@pytest.mark.parametrize("make", [list, np.array])
def test_a_source_that_shuffles_its_own_list_in_place_resumes(make):
    class InPlace:
        def __init__(self):
            self.items = make(range(6))

        def __iter__(self):
            random.shuffle(self.items)
            return map(int, self.items)

    first, second = check_promises(lambda: IterableWrapper(InPlace()).sharding_filter(), SERVICES)
    assert first != second and sorted(second) == list(range(6))


class Reordered:
    def __init__(self):
        self.items = list(range(8))

    def set_epoch(self, epoch):
        self.items = random.sample(range(8), 8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.items[index]


def test_draws_in_set_epoch_are_equal_in_all_workers():
    first, second = check_promises(lambda: IterableWrapper(Reordered()).sharding_filter(), SERVICES)
    assert first != second and sorted(second) == list(range(8))


def test_a_set_epoch_whose_order_depends_on_earlier_calls_is_refused():
    class Cumulative(Reordered):
        def set_epoch(self, epoch):
            random.Random(epoch).shuffle(self.items)

    with pytest.raises(RuntimeError, match=r"Cumulative.set_epoch\(0\) gives 'items' another order"):
        read(Cumulative())


@pytest.mark.parametrize(
    "wrap", [SequenceWrapper, lambda data: Subset(data, range(8)), lambda data: ConcatDataset([data])]
)
def test_set_epoch_reaches_a_wrapped_dataset(wrap):
    assert read(wrap(Reordered()), epochs=2) == read(Reordered(), epochs=2)


def test_a_collated_list_of_strings_is_not_the_sources_own():
    loader = DataLoader2(IterableWrapper([["a", "b"]]).collate())
    next(iter(loader)).clear()
    assert list(loader) == [["a", "b"]]


@pytest.mark.parametrize("join", ["zip", "zip_longest"])
def test_rows_that_are_sharded_by_row_group_are_not_paired_with_other_shares(tmp_path, join):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def rows(size):
        parquet.write_table(arrow.table({"x": range(8)}), path := tmp_path / f"{size}", row_group_size=size)
        return IterableWrapper([path]).read_parquet()

    for other in (rows(3).sharding_filter(lanes=2), in_two_lanes(8)):
        with pytest.raises(ValueError, match="Parquet row groups"):
            read(getattr(rows(2).sharding_filter(lanes=2), join)(other))
    pairs = [({"x": x}, {"x": x}) for x in range(8)]
    assert read(getattr(rows(2), join)(rows(3)).sharding_filter(lanes=2)) == [pairs]
    (forked,) = read(getattr(IterDataPipe, join)(*rows(2).sharding_filter(lanes=2).fork(2)))
    assert sorted(forked, key=lambda pair: pair[0]["x"]) == pairs


def test_a_cycled_branch_matches_its_sibling_on_the_first_lap():
    left, right = IterableWrapper(range(20)).shuffle().fork(2)
    pairs = list(DataLoader2(left.zip(right.cycle()), seed=0))
    assert sorted(pairs) == [(n, n) for n in range(20)] != pairs


def test_nested_laps_all_differ():
    items = list(DataLoader2(IterableWrapper(range(20)).shuffle().cycle(3).cycle(3), seed=0))
    assert len({tuple(items[start : start + 20]) for start in range(0, 180, 20)}) == 9


def test_threads_deliver_samples_that_hold_a_growing_dict():
    vocabulary = {}
    pipe = (
        IterableWrapper(range(2000))
        .sharding_filter()
        .map(lambda n: (vocabulary.setdefault(n, n), vocabulary))
    )
    with DataLoader2(pipe, reading_service=ThreadedReadingService(2)) as loader:
        assert [number for number, _ in loader] == list(range(2000))


def test_a_class_registered_as_a_pipe_is_one():
    class Registered:
        def __init__(self, pipe):
            self.pipe = pipe

        def __iter__(self):
            yield from self.pipe

    torch.utils.data.IterDataPipe.register(Registered)
    assert list(DataLoader2(IterableWrapper(Registered(IterableWrapper(range(4)))).map(abs))) == [0, 1, 2, 3]


def test_each_lane_has_its_own_position_in_a_source_that_holds_a_lock():
    class Locked:
        def __init__(self):
            self.lock, self.place = threading.Lock(), 0

        def __iter__(self):
            while self.place < 9:
                self.place += 1
                yield self.place

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    with pytest.warns(UserWarning, match=r"Locked.*cannot be copied.*__deepcopy__"):
        (items,) = read(IterableWrapper(Locked(), stateful=True).sharding_filter(lanes=2))
    assert items == list(range(1, 10))
