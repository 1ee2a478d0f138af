"""What training code reads of a `DataLoader2`."""

import itertools

import pytest

from dataloader2 import DataLoader2, ThreadedReadingService, statistics
from datapipes.iter import IterableWrapper


def test_it_has_the_dataset_and_batch_size_of_its_pipeline():
    data = list(range(10))
    pipe = IterableWrapper(data).shuffle().sharding_filter().map(abs).batch(4, drop_last=True).collate()
    loader = DataLoader2(pipe, reading_service=ThreadedReadingService(3))
    assert loader.dataset is data
    assert (loader.batch_size, loader.drop_last, loader.num_workers) == (4, True, 3)
    loader.batch_size = 7  # as programs did for trainers that read it
    assert (loader.batch_size, len(next(iter(loader)))) == (7, 4)


def test_where_items_are_taken_apart_the_dataset_is_the_pipe_of_samples():
    samples = IterableWrapper(["ab", "cde"]).flatmap(list)
    assert DataLoader2(samples.batch(2)).dataset is samples
    loader = DataLoader2(IterableWrapper(range(4)).batch(2).unbatch())
    assert (loader.batch_size, loader.drop_last, loader.num_workers) == (None, False, 0)


@pytest.mark.parametrize("pipe", [IterableWrapper(range(20)), IterableWrapper(["ab"] * 10).flatmap(list)])
def test_it_says_its_step_after_a_resume(pipe):
    loader, resumed = (DataLoader2(pipe.batch(2), seed=0) for _ in range(2))
    assert [loader.step for _ in itertools.islice(loader, 7)] == [1, 2, 3, 4, 5, 6, 7]
    resumed.load_state_dict(loader.state_dict())
    assert resumed.step == 7
    assert [resumed.step for _ in resumed] == [8, 9, 10]
    assert (resumed.epoch, resumed.step) == (1, 0)


@pytest.mark.parametrize(
    ("first", "later", "verdict"),
    [
        (0.003, 0.003, "the training loop. The loader keeps up, so it is not the limit."),
        (0.5, 0, "Only the starts of epochs took time: 0.500 s."),
        (0, 0.02, "the loader"),
    ],
)
def test_stats_blame_the_loader_only_if_the_loop_keeps_waiting(monkeypatch, first, later, verdict):
    times, now = statistics.LoopTimes(), 1.0
    monkeypatch.setattr(statistics, "perf_counter", lambda: now)
    for wait in [first] + [later] * 20:
        now += wait
        times.delivered(now - wait)
        now += 0.053
    assert times.verdict(lambda: "the loader").endswith(verdict)
