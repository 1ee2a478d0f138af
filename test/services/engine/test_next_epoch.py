"""Workers that start the next epoch early give the same data, and do so only where the docs say."""

import functools
import multiprocessing

import pytest
from conformance import check_promises
from idle_workers import wait_until_idle

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import IterableWrapper

EAGER_THREADS = functools.partial(ThreadedReadingService, 2, timeout=30, prefetch_next_epoch=True)
PROCESSES = functools.partial(MultiProcessingReadingService, 2, "fork", timeout=30, prefetch_next_epoch=True)


class Counted:
    def __init__(self):
        self.loads = multiprocessing.Value("i", 0)
        self.offset = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with self.loads.get_lock():
            self.loads.value += 1
        return index + self.offset


class WithEpochs(Counted):
    def set_epoch(self, epoch):
        self.offset = 100 * epoch


def loader_of(source, service=None):
    pipe = IterableWrapper(source).shuffle().sharding_filter().batch(2)
    return DataLoader2(pipe, reading_service=service, seed=1)


@pytest.mark.parametrize("service", [EAGER_THREADS, PROCESSES])
def test_the_next_epoch_starts_early_from_the_second_pass_on(service):
    source, reference = Counted(), loader_of(Counted())
    with loader_of(source, service()) as loader:
        assert list(loader) == list(reference)
        wait_until_idle(loader)
        assert source.loads.value == 8
        assert list(loader) == list(reference)
        wait_until_idle(loader)
        assert source.loads.value > 16
        assert list(loader) == list(reference)
        for each in loader, reference:
            each.set_epoch(9)
        assert list(loader) == list(reference)
        for each in loader, reference:
            each.seed(5)
            each.set_epoch(10)
        assert list(loader) == list(reference)


@pytest.mark.parametrize("service", [ThreadedReadingService, MultiProcessingReadingService])
def test_nothing_is_loaded_before_its_epoch_by_default(service):
    source = Counted()
    with loader_of(source, service(2, timeout=30)) as loader:
        for source.offset in 0, 100, 200, 300:
            assert sorted(item - source.offset for batch in loader for item in batch) == list(range(8))
            wait_until_idle(loader)
    assert source.loads.value == 32


@pytest.mark.parametrize("service", [EAGER_THREADS, PROCESSES])
def test_a_source_with_set_epoch_is_never_read_early(service):
    source = WithEpochs()
    with loader_of(source, service()) as loader:
        for epoch in range(4):
            assert sorted(item - 100 * epoch for batch in loader for item in batch) == list(range(8))
            wait_until_idle(loader)
    assert source.loads.value == 32


def test_threads_forget_early_work_on_a_list_that_grew():
    source = list(range(8))
    with loader_of(source, EAGER_THREADS()) as loader:
        for _ in range(4):
            assert sorted(item for batch in loader for item in batch) == sorted(source)
            wait_until_idle(loader)
            source[:] = [item + 100 for item in source] + [-1]


class Bookmarked:
    """Goes on where an unfinished pass stopped."""

    place = 0

    def __iter__(self):
        while self.place < 5000:
            self.place += 1
            yield self.place
        self.place = 0


@pytest.mark.parametrize("service", [ThreadedReadingService, MultiProcessingReadingService])
@pytest.mark.slow
def test_a_source_that_keeps_its_place_loses_nothing_when_each_epoch_is_seeded(service):
    pipe = IterableWrapper(Bookmarked(), sharded=True)
    with DataLoader2(pipe, reading_service=service(1, prefetch_next_epoch=True)) as loader:
        for epoch in range(4):
            loader.seed(epoch)
            assert list(loader) == list(range(1, 5001))
            wait_until_idle(loader)


PIPES = {
    "items": lambda pipe: (
        pipe.sharding_filter().random_map(lambda n, rng: n + rng.random()).batch(3).collate()
    ),
    "filtered": lambda pipe: pipe.sharding_filter().filter(lambda n: n % 3).batch(2),
    "lanes": lambda pipe: pipe.sharding_filter(lanes=3).flatmap(range).shuffle(buffer_size=4).batch(8),
}


@pytest.mark.parametrize("shape", PIPES)
@pytest.mark.slow
def test_eager_threads_keep_the_promises(shape):
    def make():
        return PIPES[shape](IterableWrapper(range(10)).shuffle())

    epochs = check_promises(make, {"eager threads": EAGER_THREADS}, epochs=4)
    assert epochs[2] and repr(epochs[2]) != repr(epochs[3])
