"""Pipelines of shaping stages under real loaders."""

import random

import pytest
from conformance import SERVICES, check_promises
from shaping_helpers import Calls, numbers, stream

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper, mix, pad_collate
from datapipes.map import SequenceWrapper

THREADS = {"2 threads": SERVICES["2 threads"]}
PROCESSES = {"3 processes": SERVICES["3 processes"]}
on_services = pytest.mark.parametrize(
    "services", [{"in process": SERVICES["in process"]}, pytest.param(PROCESSES, marks=pytest.mark.full)]
)

pytestmark = pytest.mark.filterwarnings("ignore:This pipeline has no sharding point")


def lanes(pipe):
    return pipe.shuffle().sharding_filter(lanes=2)


def tokens(number):
    return [number] * (1 + number % 4)


def noisy(item):
    return item, random.random()


def packed_mix():
    sources = {lanes(numbers(6)).map(tokens): 2, lanes(IterableWrapper([50, 51])).map(tokens): 1}
    return mix(sources, "never").pack(8, eos_id=99).batch(2).collate().header(4)


def buckets():
    return lanes(numbers(12)).map(tokens).max_token_bucketize(8, buffer_size=4).collate(pad_collate)


def branches():
    keys, values = lanes(numbers(10)).map(lambda n: (n, -n)).unzip(2)
    return keys.threadpool_map(str).zip(values.prefetch(2)).batch(3)


def branches_in_the_head():
    even, odd = stream(10).shuffle().demux(2, lambda n: n % 2)
    return even.mux(odd).sharding_filter().batch(3).in_batch_shuffle()


def map_style():
    names = numbers(9).to_map_datapipe(lambda n: (n, str(n)))
    return SequenceWrapper(range(9)).shuffle().sharding_filter().zip_with_map(names, int).batch(4)


@on_services
@pytest.mark.parametrize("make", [packed_mix, buckets, branches, branches_in_the_head, map_style])
def test_promises(make, services):
    first, second = check_promises(make, services | THREADS if make is branches else services)
    assert len(first) > 2 and repr(first) != repr(second)


@on_services
@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers(6).map(noisy).in_memory_cache().shuffle().sharding_filter().map(noisy).batch(2),
        lambda: stream(6).sharding_filter(lanes=2).map(noisy).in_memory_cache().bucketbatch(2),
        lambda: stream(6).map(noisy).in_memory_cache().shuffle().batch(2),
    ],
)
def test_promises_with_a_cache(make, services):
    assert all(sum(map(len, epoch)) == 6 for epoch in check_promises(make, services))


@pytest.mark.parametrize("source", [numbers, stream])
@pytest.mark.parametrize("shard", [True, False])
def test_a_loader_keeps_its_cache_between_epochs(source, shard):
    calls = Calls()
    pipe = source(8).map(calls).in_memory_cache().shuffle()
    with DataLoader2(pipe.sharding_filter() if shard else pipe) as loader:
        assert sorted(loader) == sorted(loader) == sorted(calls.seen)


def test_a_cache_in_the_training_process_does_not_freeze_the_workers():
    pipe = numbers(20).sharding_filter().map(noisy).header(20).in_memory_cache()
    with DataLoader2(pipe, seed=0) as loader, pytest.warns(UserWarning, match="caches nothing"):
        assert list(loader) != list(loader)


@pytest.mark.parametrize("bad_row", [False, True])
def test_training_on_four_workers_and_validation_on_none_share_no_row(tmp_path, bad_row):
    path = tmp_path / "rows.csv"
    path.write_text("".join(f"{'?' if bad_row and n == 3 else n},x\n" for n in range(60)))
    rows = IterableWrapper([str(path)]).open_files().parse_csv().map(lambda row: int(row[0]), on_error="skip")
    train, valid = rows.random_split({"train": 0.75, "valid": 0.25}, seed=1, total_length=60)
    service = MultiProcessingReadingService(4, "fork")
    with (
        DataLoader2(train.shuffle().sharding_filter(), reading_service=service) as training,
        DataLoader2(valid) as validation,
    ):
        for _ in range(2):
            assert sorted([*training, *validation]) == [n for n in range(60) if n != 3 or not bad_row]
