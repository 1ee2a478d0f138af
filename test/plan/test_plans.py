"""How pipelines are cut, what is refused, and sources that shard or resume by themselves."""

import os
import random
import warnings

import pytest
import torch
from conformance import check_promises
from expecttest import assert_expected_inline
from ranks import run_ranks

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    ThreadedReadingService,
)
from datapipes.iter import IterableWrapper, pad_collate
from datapipes.utils import to_graph


def on_workers(pipe, count=2):
    return DataLoader2(pipe, reading_service=MultiProcessingReadingService(count), seed=0)


def read(pipe, count=2):
    with on_workers(pipe, count) as loader:
        return list(loader)


def test_explain():
    source = IterableWrapper(range(9))
    pipes = [
        source.shuffle().sharding_filter().map(str).batch(4).collate().prefetch(2),
        source.sharding_filter().filter(bool).batch(4).collate(),
        source.sharding_filter().filter(bool).batch(4).map(sum).header(2),
        IterableWrapper(iter(["a"])).map(ord).shuffle(buffer_size=3).batch(2),
    ]
    assert_expected_inline(
        "\n\n".join(on_workers(pipe).explain() for pipe in pipes),
        """\
item pipeline, tasks of 4; ranks: 1, workers per rank: 2
head (indexed): IterableWrapper(range) -> shuffle() -> sharding_filter()
body (workers): map(str) -> batch(4) -> collate()
tail (training process): prefetch(2)

item pipeline, tasks of 4; ranks: 1, workers per rank: 2
head (indexed): IterableWrapper(range) -> sharding_filter()
body (workers): filter(bool)
tail (training process): batch(4) -> collate()

lane pipeline, L = 2; ranks: 1, workers per rank: 2
head (read by each lane): IterableWrapper(range) -> sharding_filter()
body (workers): filter(bool) -> batch(4) -> map(sum)
tail (training process): header(2)
It runs as lanes because map(sum) follows a batch(4) of items that may be dropped.
Each lane has its own buffers and last batch, so the batches depend on L. An epoch starts with one lane per worker; to fix L, pass sharding_filter(lanes=L). Inside an epoch the batch size stays, and the number of ranks must divide L.

item pipeline, tasks of 1; ranks: 1, workers per rank: 2
head (read once): IterableWrapper(list_iterator) [replayed]
body (workers): map(ord)
tail (training process): shuffle(3) -> batch(2)""",
    )


def test_to_graph_boxes_the_parts():
    source = to_graph(IterableWrapper(range(9)).sharding_filter().map(str).header(2)).source
    order = [
        "cluster_head",
        "sharding_filter()",
        "cluster_body",
        "map(str)",
        "cluster_tail",
        "header(2)",
        "2 -> 3",
    ]
    assert sorted(order, key=source.index) == order


def test_without_a_sharding_point_each_item_comes_once_from_the_workers():
    for source in (range(5), iter(range(5))):
        items, pids = zip(*read(IterableWrapper(source).map(lambda n: (n, os.getpid()))))
        assert items == (0, 1, 2, 3, 4) and len(set(pids) - {os.getpid()}) == 2


@pytest.mark.slow
def test_a_source_that_reuses_its_item_equals_plain_iteration():
    class Reusing:
        def __iter__(self):
            row = {}
            for row["n"] in range(9):
                yield row

    for shard in (lambda p: p, lambda p: p.sharding_filter()):
        pipe = shard(IterableWrapper(Reusing())).map(lambda row: row["n"]).batch(4)
        assert check_promises(lambda: pipe, epochs=1) == [list(pipe)]  # noqa: B023


def test_drop_last_acts_once_per_rank():
    assert [len(batch) for batch in read(IterableWrapper(range(15)).sharding_filter().batch(5, True))] == [
        5
    ] * 3


@pytest.mark.parametrize(("shards", "workers"), [(11, 2), (12, 5), (2, 4)])
def test_uneven_shards_give_every_sample_once(shards, workers):
    pipe = IterableWrapper(range(shards)).sharding_filter().flatmap(lambda n: range(10 * n, 10 * n + 10))
    assert sorted(read(pipe, workers)) == list(range(10 * shards))


def test_counting_stages_act_once_per_rank():
    lanes = IterableWrapper(range(9)).sharding_filter().flatmap(lambda n: [n])
    assert read(lanes.enumerate().header(5)) == [(n, n) for n in range(5)]
    with pytest.warns(UserWarning, match=r"header\(2\) must run once per rank"):
        assert read(lanes.header(2).concat(lanes)) == [0, 1, *range(9)]


def test_advice_is_given_once():
    source, found = IterableWrapper(range(9)), []
    for pipe in (source.sharding_filter().shuffle(), source.sharding_filter().header(4).map(str)):
        with warnings.catch_warnings(record=True) as caught, on_workers(pipe) as loader:
            warnings.simplefilter("always")
            list(loader), list(loader)
        found += [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert_expected_inline(
        "\n".join(found),
        """\
map(str) runs in the training process, not in the workers, because it comes after header(4). Move it before that stage.""",
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_advice_on_a_collate_fn_can_be_followed():
    def batches(**options):
        return IterableWrapper(range(9)).sharding_filter(**options).map(int, on_error="skip").batch(4)

    with pytest.warns(UserWarning, match=r"on_error may drop.*lanes=N"):
        read(batches().collate(sum))
    assert os.getpid() not in read(batches(lanes=2).collate(lambda _: os.getpid()))
    assert len(read(batches().collate(pad_collate))) == 3


@pytest.mark.slow
def test_each_rank_holds_a_stated_length_against_its_own_share():
    def rank(_):
        share = IterableWrapper(range(9)).sharding_filter().set_length(5).map(str)
        try:
            return list(DataLoader2(share, reading_service=DistributedReadingService(uneven="keep")))
        except (ValueError, RuntimeError) as error:
            return str(error)

    assert "an epoch has 5 batches, and this one had 4" in run_ranks(rank, 2)[1]


def test_wrong_sharding_is_refused():
    a, b = IterableWrapper([1]), IterableWrapper("b").map(ord)
    messages = []
    for pipe in (
        a.sharding_filter().concat(b),
        a.sharding_filter().map(str).sharding_filter(),
        a.sharding_filter(lanes=2).zip(b.sharding_filter(lanes=3)),
    ):
        with pytest.raises(ValueError) as raised:
            read(pipe)
        messages.append(str(raised.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
Input 2 of concat(), IterableWrapper(str) -> map(ord), is not sharded as its other inputs are, so every worker would read all of it. Add sharding_filter() to that input, or shard once after concat().
sharding_filter() divides a stream that an earlier stage has divided already, so samples would be lost. Keep one sharding point on each path; one for ranks may precede one for workers.
The sharding points ask for different lanes: [2, 3]. Give them one number.""",
    )


@pytest.mark.parametrize("lanes", [None, 2])
def test_workers_that_see_different_orders_are_caught(lanes):
    head = IterableWrapper([100]).flatmap(lambda n: random.Random(os.getpid()).sample(range(n), n))
    with pytest.raises(RuntimeError, match="disagree about item"):
        read(head.sharding_filter(lanes=lanes).batch(2))
    assert sorted(read(head.sharding_round_robin_dispatch())) == list(range(100))


def test_dispatch_reads_its_head_once_in_the_training_process():
    seen = []
    head = IterableWrapper(range(40)).map(lambda n: seen.append(n) or n)
    assert (
        sorted(read(head.sharding_round_robin_dispatch().flatmap(lambda n: [n]), 3))
        == seen
        == list(range(40))
    )


@pytest.mark.slow
def test_a_one_shot_head_of_lanes_resumes():
    def make():
        pipe = IterableWrapper(iter(range(12))).sharding_filter(lanes=3)
        return pipe.flatmap(lambda n: [n] * (n % 4)).shuffle(buffer_size=3)

    expected, first = list(DataLoader2(make(), seed=0)), DataLoader2(make(), seed=0)
    for step, _ in enumerate(first, 1):
        with on_workers(make(), step % 3) as loader:
            loader.load_state_dict(first.state_dict())
            assert list(loader) == expected[step:]


class SplitsItself(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        yield from range(10) if info is None else range(info.id, 10, info.num_workers)


@pytest.mark.parametrize("service", [None, ThreadedReadingService(3), MultiProcessingReadingService(3)])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_source_that_splits_itself(service, sharded):
    with DataLoader2(IterableWrapper(SplitsItself(), sharded=sharded), reading_service=service) as loader:
        assert list(loader) == list(range(10))
    assert torch.utils.data.get_worker_info() is None


@pytest.mark.slow
def test_a_stateful_source_resumes_from_its_own_state():
    read_items = []

    class Counter:
        next = 0

        def __iter__(self):
            while self.next < 300:
                self.next += 1
                read_items.append(self.next)
                yield self.next

        def state_dict(self):
            return {1: (self.next, b"x", torch.ones(1))}

        def load_state_dict(self, state):
            self.next = state[1][0]

    def make():
        return IterableWrapper(Counter(), stateful=True).sharding_filter().batch(50)

    check_promises(make)
    loader = DataLoader2(make())
    state = [loader.state_dict() for _ in loader][-2]
    read_items.clear()
    loader.load_state_dict(state)
    assert list(loader) == [list(range(251, 301))] and read_items[0] == 193
