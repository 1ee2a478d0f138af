"""Graphs with a dispatch and further sharding points, which torchdata 0.9 accepted."""

import json
from itertools import islice

import pytest
from conformance import SERVICES, check_promises
from ranks import run_ranks
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES, ShardingFilterIterDataPipe

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
    ThreadedReadingService,
)
from dataloader2.utils import WorkerInfo, process_init_fn
from datapipes.iter import IterableWrapper

SIZE = 12


def numbers():
    return IterableWrapper(range(SIZE))


def dispatched():
    return numbers().shuffle().sharding_round_robin_dispatch()


def paired(pair):
    assert pair[0] == pair[1]
    return pair[0]


def forked():
    left, right = dispatched().fork(2)
    return left.sharding_filter().zip(right).map(paired)


ITEMS = {
    "filter": lambda: dispatched().sharding_filter().map(abs),
    "later filter": lambda: dispatched().map(abs).sharding_filter(),
    "filter for ranks": lambda: dispatched().sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED),
    "two dispatches": lambda: dispatched().map(abs).sharding_round_robin_dispatch().sharding_filter(),
    "on both sides": lambda: numbers().sharding_filter().sharding_round_robin_dispatch().sharding_filter(),
}
LANES = {
    "zip": lambda: numbers().sharding_round_robin_dispatch().zip(numbers().sharding_filter()).map(paired),
    "concat": lambda: (
        IterableWrapper(range(6, SIZE))
        .sharding_filter()
        .concat(numbers().header(6).sharding_round_robin_dispatch())
    ),
    "buffer": lambda: dispatched().shuffle(buffer_size=3).sharding_filter(),
    "fork": forked,
    "torch's filter": lambda: ShardingFilterIterDataPipe(dispatched()),
    "fixed lanes": lambda: dispatched().flatmap(lambda n: [n]).sharding_filter(lanes=6),
}
GRAPHS = {**ITEMS, **LANES}


def epoch_and_rests(make, service):
    """One epoch, after checking that it continues from some of its steps."""
    with DataLoader2(make(), reading_service=service, seed=0) as loader:
        items, states = zip(*((item, json.dumps(loader.state_dict())) for item in loader))
        for step in (0, len(items) // 2):
            loader.load_state_dict(json.loads(states[step]))
            assert tuple(loader) == items[step + 1 :]
    return list(items)


@pytest.mark.parametrize("name", ["later filter", "fixed lanes"])
@pytest.mark.slow
def test_the_promises_hold(name):
    services = {key: SERVICES[key] for key in ("in process", "2 threads", "3 processes")}
    assert sorted(check_promises(GRAPHS[name], services, epochs=1)[0]) == list(range(SIZE))


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.slow
def test_each_item_comes_once_on_any_workers(name):
    for service in (None, ThreadedReadingService(3), MultiProcessingReadingService(2, "fork")):
        assert sorted(epoch_and_rests(GRAPHS[name], service)) == list(range(SIZE))


@pytest.mark.slow
def test_each_item_comes_once_on_ranks_and_after_their_number_changes():
    def job(rank):
        def service(workers):
            return SequentialReadingService(DistributedReadingService(), ThreadedReadingService(workers))

        shares = [epoch_and_rests(make, service(workers)) for make in GRAPHS.values() for workers in (0, 3)]
        begun = {}
        for name in ("later filter", "zip", "fixed lanes"):
            with DataLoader2(GRAPHS[name](), reading_service=service(2), seed=0) as loader:
                begun[name] = list(islice(loader, 2)), loader.state_dict()
        return shares, begun

    (first, begun), (second, also_begun) = run_ranks(job, 2)
    assert [sorted(a + b) for a, b in zip(first, second)] == [list(range(SIZE))] * 2 * len(GRAPHS)
    for name, (items, state) in begun.items():
        rest = list(DataLoader2.from_state(state, None, datapipe=GRAPHS[name]()))
        assert sorted(items + also_begun[name][0] + rest) == list(range(SIZE))


def test_a_one_shot_source_is_read_once():
    pipe = IterableWrapper(iter(range(SIZE))).sharding_round_robin_dispatch().sharding_filter().map(abs)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2, "fork")) as loader:
        assert list(loader) == list(range(SIZE))
        assert "idle(sharding_filter())" in loader.explain()


def test_workers_of_a_users_own_service_divide_it_once():
    pipe = numbers().sharding_round_robin_dispatch().map(abs).sharding_filter()
    shares = [list(process_init_fn(pipe, WorkerInfo(3, worker))) for worker in range(3)]
    assert shares == [list(range(worker, SIZE, 3)) for worker in range(3)]


def test_what_would_repeat_or_lose_samples_is_still_refused():
    by_hand = dispatched().sharding_filter()
    by_hand.apply_sharding(2, 0)
    for pipe, words in (
        (dispatched().zip(numbers()).sharding_filter(), "not sharded as its other inputs"),
        (by_hand, "divided already"),
    ):
        with pytest.raises(ValueError, match=words):
            list(DataLoader2(pipe))
