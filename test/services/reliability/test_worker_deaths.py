"""Workers that die, cannot start or never answer."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
from reliability_helpers import (
    SHAPES,
    Stream,
    alone,
    die,
    dying_once_at,
    in_process,
    on_processes,
    on_threads,
    shared_counts,
    until_error,
    workers,
)
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from datapipes.iter import IterableWrapper
from datapipes.testing import same
from reading_service._transport import worker_process

pytestmark = pytest.mark.filterwarnings("ignore:Worker .* A new one takes over")
WITHOUT_PREFETCH = [name for name in SHAPES if "prefetch" not in name]


def dispatched(source, lanes):
    ranks_only = IterableWrapper(source).sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED, lanes=lanes)
    return ranks_only.sharding_round_robin_dispatch()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_killed_worker_is_replaced_with_a_warning(shape):
    with on_processes(SHAPES[shape](300, dying_once_at(0, 131, 299))) as loader:
        with pytest.warns(RuntimeWarning, match=r"Worker \d was killed by SIGKILL .* A new one takes over"):
            assert list(loader) == list(range(300))
        assert loader.stats().restarts == 3
        assert list(loader) == list(range(300))


@pytest.mark.parametrize("shape", WITHOUT_PREFETCH)
def test_neighbouring_deaths_are_counted_apart(shape):
    with on_processes(SHAPES[shape](600, dying_once_at(*range(400, 406))), 1, max_restarts=1) as loader:
        assert list(loader) == list(range(600))


def test_workers_killed_between_epochs_are_replaced():
    with on_processes(SHAPES["items"](50, abs), persistent_workers=True) as loader:
        for _ in range(5):
            assert list(loader) == list(range(50))
            for worker in workers():
                worker.kill()
        assert loader.stats().restarts >= 4


@pytest.mark.parametrize(
    ("shape", "place"),
    [
        ("items", "items 200 to 200"),
        ("streamed items", "items 200 to 200"),
        ("dispatched items", "items 200 to 200"),
        ("lanes", "output 66 of lane 2"),
        ("dispatched lanes", "output 100 of lane 0"),
    ],
)
def test_work_that_keeps_killing_raises_after_the_earlier_batches(shape, place):
    cured = shared_counts()
    with on_processes(SHAPES[shape](300, lambda x: die() if x == 200 and not cured[0] else x)) as loader:
        batches, error = until_error(loader)
        assert batches == list(range(200))
        assert type(error) is RuntimeError and f"SIGKILL at {place}" in str(error)
        assert "after 3 restarts" in str(error)
        cured[0] = 1
        loader.load_state_dict(loader.state_dict())
        assert list(loader) == list(range(200, 300))


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: os.kill(os.getpid(), signal.SIGVTALRM), "was killed by SIGVTALRM"),
    ],
)
def test_no_restarts_raises_at_the_first_death(end, words):
    with on_processes(SHAPES["items"](9, lambda x: end()), 1, max_restarts=0) as loader:
        assert words in str(until_error(loader)[1])


@pytest.mark.parametrize("lanes", [None, 2, 5])
def test_a_one_shot_source_survives_deaths(lanes):
    pipe = dispatched((number for number in range(500)), lanes).map(dying_once_at(3, 170, 171, 499))
    with on_processes(pipe.flatmap(alone).shuffle(buffer_size=40) if lanes else pipe) as loader:
        assert sorted(loader) == list(range(500))
        assert loader.stats().restarts >= 3


def test_lanes_of_one_worker_read_a_dispatched_head_again_without_gaps():
    pipe = dispatched(Stream(900), 3).map(dying_once_at(300, 301, 650)).flatmap(lambda x: [x] * (x % 3 + 1))
    with on_processes(pipe, 1, prefetch_bytes=1) as loader:  # too little to keep what was sent
        batches = list(loader)
    assert batches == list(in_process(pipe))


def test_two_readers_of_one_dispatched_head():
    source = dispatched(Stream(200), 2)
    pipe = source.zip(source.map(lambda x: -x))
    with on_processes(pipe) as loader:
        assert list(loader) == [(x, -x) for x in range(200)]


def test_lanes_in_process_share_a_dispatched_head_between_their_threads():
    def slow():
        for number in range(200):
            time.sleep(1e-4)
            yield number

    before = torch.get_rng_state()
    assert list(in_process(dispatched(slow(), 4).prefetch(8).flatmap(alone))) == list(range(200))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_hook_may_add_stages_after_collate():
    def add(pipe, info):
        return pipe.batch(3).unbatch().map(lambda batch: batch.T)

    pipe = (
        IterableWrapper(range(40)).sharding_filter().map(lambda x: torch.arange(9000) + x).batch(2).collate()
    )
    with on_processes(pipe, 1, worker_init_fn=add) as loader:
        assert same(list(loader), [batch.T for batch in pipe])


@pytest.mark.parametrize(("end", "starts"), [(lambda: os._exit(3), 1), (die, 4)])
def test_a_worker_that_cannot_start_raises(monkeypatch, end, starts):
    count = shared_counts()

    def start():
        count[0] += 1
        end()

    monkeypatch.setattr(worker_process, "free_generator_locks", start)
    with on_processes(SHAPES["items"](9, abs), 1) as loader, pytest.raises(RuntimeError, match="could start"):
        list(loader)
    assert count[0] == starts


@pytest.mark.parametrize(
    ("make", "shape"), [(on_processes, "items"), (on_processes, "dispatched lanes"), (on_threads, "lanes")]
)
def test_a_timeout_names_the_worker_and_shows_its_stack(make, shape):
    cured = shared_counts()

    def never_returns(item):
        while item == 0 and not cured[0]:
            time.sleep(0.01)
        return item

    with make(SHAPES[shape](20, never_returns), timeout=0.7) as loader:
        with pytest.raises(TimeoutError, match=r"(?s)Worker 0 sent nothing for 0.7 s.*never_returns"):
            list(loader)
        cured[0] = 1
        assert list(loader) == list(range(20))


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_slow_head_in_the_training_process_is_not_a_workers_timeout(lanes):
    def slow():
        for item in range(20):
            time.sleep(0.05)  # longer than the time-out together, and none by itself
            yield item

    with on_processes(dispatched(slow(), lanes).map(abs), timeout=0.7) as loader:
        assert list(loader) == list(range(20))


def test_a_child_of_users_code_does_not_hide_a_death():
    child = shared_counts()

    def load(item):
        if item == 5 and not child[0]:
            if (pid := os.fork()) == 0:
                time.sleep(30)
                os._exit(0)
            child[0] = pid
            die()
        return item

    with on_processes(SHAPES["items"](9, load), timeout=5) as loader:
        try:
            assert list(loader) == list(range(9))
        finally:
            if child[0]:
                os.kill(child[0], signal.SIGKILL)


@pytest.mark.parametrize("draw", [lambda: np.random.rand(500_000), lambda: torch.rand(500_000)])
def test_forking_while_another_thread_draws_does_not_deadlock(draw):
    stop = threading.Event()

    def busy():
        while not stop.is_set():
            draw()

    thread = threading.Thread(target=busy)
    thread.start()
    try:
        for _ in range(3):
            with on_processes(SHAPES["items"](6, abs), timeout=5) as loader:
                assert list(loader) == list(range(6))
    finally:
        stop.set()
        thread.join()


def test_loaders_on_several_threads_fork_and_restart_together():
    results = []

    def read():
        with on_processes(SHAPES["lanes"](60, dying_once_at(7, 40))) as loader:
            results.append(list(loader))

    threads = [threading.Thread(target=read) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [list(range(60))] * 3
