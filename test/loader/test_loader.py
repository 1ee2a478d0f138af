"""Epochs, seeds, adapters and statistics."""

import copy
import multiprocessing
import time

import pytest
import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from dataloader2.adapter import Shuffle
from datapipes.iter import IterableWrapper
from reading_service import _worker_count


def shuffled(length=20):
    return IterableWrapper(range(length)).shuffle().sharding_filter()


def epochs(count, **arguments):
    with DataLoader2(shuffled(), **arguments) as loader:
        return [tuple(loader) for _ in range(count)]


def test_one_seed_gives_three_orders_that_repeat_with_persistent_workers():
    orders = epochs(4, seed=1, reading_service=MultiProcessingReadingService(2))
    assert len(set(orders)) == 4 and orders == epochs(4, seed=1)


def test_without_a_seed_torchs_generator_decides_and_the_seed_can_be_read():
    def run(seed):
        torch.manual_seed(seed)
        loader = DataLoader2(shuffled())
        return tuple(loader), loader.initial_seed

    assert run(1) == run(1) and run(1)[0] != run(2)[0]
    assert epochs(1, seed=run(1)[1]) == [run(1)[0]]


def test_iter_does_no_work_and_a_new_pass_replaces_a_begun_one():
    expected = epochs(3, seed=0)
    loader = DataLoader2(shuffled(), reading_service=MultiProcessingReadingService(1), seed=0)
    before = set(multiprocessing.active_children())
    iter(loader), iter(loader)
    assert loader.epoch == 0 and set(multiprocessing.active_children()) <= before
    old = iter(loader)
    assert next(old) == expected[0][0]
    assert tuple(loader) == expected[1] and loader.epoch == 2
    with pytest.raises(RuntimeError, match="replaced"):
        next(old)
    loader.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        iter(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_and_seed(workers):
    expected = epochs(6, seed=0)
    with DataLoader2(shuffled(), reading_service=MultiProcessingReadingService(workers), seed=0) as loader:
        for epoch in (3, 4, 1, 1, 5):
            loader.sampler.set_epoch(epoch)
            assert loader.epoch == epoch and tuple(loader) == expected[epoch]
        running = iter(loader)
        next(running)
        loader.set_epoch(loader.epoch)
        next(running)
        loader.seed(9)
        with pytest.raises(RuntimeError, match="replaced"):
            next(running)
        assert [tuple(loader), tuple(loader)] == epochs(2, seed=9)


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_reaches_sources(workers):
    class Growing(torch.utils.data.Dataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 2 + self.epoch

        def __getitem__(self, index):
            return self.epoch

    with DataLoader2(Growing(), reading_service=MultiProcessingReadingService(workers)) as loader:
        assert [list(loader) for _ in range(4)] == [[epoch] * (2 + epoch) for epoch in range(4)]


def test_workers_see_a_list_that_changed_between_epochs():
    items = [1, 2]
    with DataLoader2(
        IterableWrapper(items).sharding_filter(), None, MultiProcessingReadingService(2)
    ) as loader:
        assert list(loader) == list(loader) == [1, 2]
        items.append(3)
        assert list(loader) == [1, 2, 3]
        items += range(1000)
        assert list(loader) == items
        items[4] = -1
        assert list(loader) == items


def test_length():
    assert len(DataLoader2(shuffled(21).batch(4), reading_service=MultiProcessingReadingService(3))) == 6
    lanes = DataLoader2(IterableWrapper(range(21)).sharding_filter(lanes=3).batch(4))
    assert len(lanes) == len(list(lanes)) == 6
    assert len(DataLoader2(shuffled().filter(bool).set_length(19).batch(4))) == 5
    with pytest.raises(TypeError, match="set_length"):
        len(DataLoader2(shuffled().filter(bool).batch(2)))


def test_the_shuffle_adapter_leaves_the_callers_pipe_alone():
    pipe = shuffled()
    assert list(DataLoader2(pipe, Shuffle(False))) == list(range(20)) != list(DataLoader2(pipe, seed=0))
    loader = DataLoader2(IterableWrapper(range(20)).sharding_filter(), [Shuffle()], seed=0)
    assert [tuple(loader)] == epochs(1, seed=0)


def test_a_copy_continues_where_the_loader_is():
    loader = DataLoader2(shuffled(), seed=0)
    running = iter(loader)
    next(running)
    assert list(copy.deepcopy(loader)) == list(running)


@pytest.mark.parametrize("service", [None, ThreadedReadingService(2), MultiProcessingReadingService(2)])
def test_stats_count_every_stage_and_name_the_slow_one(service):
    def slow(n):
        time.sleep(0.005)
        return 1 // (n % 10 > 0) and n

    pipe = shuffled(60).map(slow, on_error="skip").filter(lambda n: n % 2).batch(4, drop_last=True).collate()
    with DataLoader2(pipe, reading_service=service) as loader:
        assert len(list(loader)) == 7
    stats = loader.stats()
    assert [(row.name, row.part, row.items_in, row.items_out) for row in stats.stages] == [
        ("IterableWrapper(range)", "head", 0, 60),
        ("shuffle()", "head", 60, 60),
        ("sharding_filter()", "head", 60, 60),
        ("map(slow)", "body", 60, 54),
        ("filter(<lambda>)", "body", 54, 30),
        ("batch(4, drop_last)", "tail", 30, 7),
        ("collate()", "tail", 7, 7),
    ]
    assert (stats.batches, stats.skipped, stats.dropped, stats.restarts) == (7, 6, 2, 0)
    assert stats.stages[3].seconds >= 60 * 0.005
    assert (
        str(stats).splitlines()[-1].startswith("Bottleneck: map(slow)" if service is None else "Bottleneck")
    )


@pytest.mark.slow
def test_waiting_shows_in_the_profiler():
    with torch.profiler.profile() as profile:
        list(DataLoader2(range(3)))
    assert sum(event.name == "DataLoader2.wait_for_batch" for event in profile.events()) == 4


@pytest.mark.parametrize(
    ("allowed", "quota", "local_ranks", "expected"),
    [(16, 99, 1, 16), (16, 99, 4, 4), (4, 99, 4, 4), (16, 6.5, 2, 3), (16, 0.5, 1, 1)],
)
def test_automatic_worker_count(monkeypatch, allowed, quota, local_ranks, expected):
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(_worker_count, "cgroup_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    assert MultiProcessingReadingService("auto").num_workers == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/task", {"job/cpu.max": "250000 100000", "job/task/cpu.max": "max 100000"}),
        (
            "3:cpu,cpuacct:/job",
            {"cpu,cpuacct/cpu.cfs_quota_us": "250", "cpu,cpuacct/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_cgroup_quota(tmp_path, membership, files):
    for name, text in {**files, "self": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _worker_count.cgroup_quota(tmp_path, tmp_path / "self") == 2.5
