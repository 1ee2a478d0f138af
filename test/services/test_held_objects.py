"""Generators and open files that datasets and functions hold."""

import io
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conformance import SERVICES

from dataloader2 import DataLoader2
from datapipes import no_global_draws
from datapipes.iter import IterableWrapper


class Holder(torch.utils.data.Dataset):
    """Sample i is `read(self, i)`."""

    def __init__(self, read, **attributes):
        vars(self).update(read=read, **attributes)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(self, index)


def noisy(seed=0):
    return Holder(lambda self, _: self.rng.random(), rng=np.random.default_rng(seed))


def load(pipe, service="in process", seed=0):
    return DataLoader2(pipe, reading_service=SERVICES[service](), seed=seed)


def jittered(rng):
    return IterableWrapper(range(12)).sharding_filter(lanes=2).map(lambda _: rng.random())


@pytest.mark.parametrize(
    "make",
    [
        lambda: IterableWrapper(noisy()).shuffle().sharding_filter().batch(4),
        lambda: IterableWrapper(no_global_draws(noisy())).sharding_filter().batch(4),
        lambda: jittered(random.Random(0)).batch(3),
        lambda: IterableWrapper(noisy(None)).sharding_filter().batch(4),
    ],
    ids=["dataset", "declared", "function in lanes", "unseeded"],
)
def test_held_generators_differ_between_batches_and_resume(make):
    with load(make()) as first, load(make(), "3 processes", seed=1) as second:
        running = iter(first)
        early, state = [next(running)], first.state_dict()
        rest, following = list(running), list(first)
        assert len(set(np.ravel(early + rest + following))) == 24
        second.load_state_dict(state)
        assert (list(second), list(second)) == (rest, following)


def test_every_service_that_seeds_gives_the_same_draws():
    with load(noisy()) as here, load(noisy(), "3 processes") as there:
        assert [list(here), list(here)] == [list(there), list(there)]


def test_the_users_seed_counts_and_the_generator_is_left_as_it_was():
    dataset = noisy(1)
    assert list(load(dataset)) == list(load(noisy(1))) != list(load(noisy(2)))
    assert dataset.rng.random() == np.random.default_rng(1).random()


def test_generators_that_start_alike_stay_alike():
    paired = Holder(lambda self, _: self.a.random() - self.b.random(), a=random.Random(3), b=random.Random(3))
    with load(paired, "3 processes") as loader:
        assert list(loader) == [0] * 12


def test_a_generator_that_comes_between_epochs_is_seeded_too():
    dataset = Holder(lambda self, index: index)
    with load(IterableWrapper(dataset).sharding_filter(), "3 processes") as loader:
        assert list(loader) == list(range(12))
        dataset.read, dataset.rng = noisy().read, np.random.RandomState(0)
        assert len(set(loader)) == 12


def test_a_dead_worker_changes_no_draw(tmp_path):
    here = os.getpid()

    def read(self, index):
        if index == 9 and os.getpid() != here and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.rng.random()

    pipe = IterableWrapper(Holder(read, rng=random.Random(0))).sharding_filter().batch(2)
    with load(pipe, "1 process") as loader, pytest.warns(RuntimeWarning):
        assert list(loader) == list(load(pipe))


def seek_and_read(dataset, index):
    dataset.file.seek(index)
    return dataset.file.read(1)[0]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(12)))
    return tmp_path / "rows"


@pytest.mark.parametrize(("mode", "service"), [("rb", "2 threads"), ("r+b", "3 processes")])
def test_a_file_whose_position_would_be_shared_is_refused(path, mode, service):
    with open(path, mode) as file:
        dataset = torch.utils.data.Subset(Holder(seek_and_read, file=file), range(12))
        with (
            load(dataset, service) as loader,
            pytest.raises(ValueError, match=r"dataset\.file is an open file"),
        ):
            next(iter(loader))
        assert list(load(dataset)) == list(range(12))


def test_so_is_one_that_threads_open_at_first_use():
    def read(dataset, index):
        dataset.file = dataset.file or io.BytesIO(bytes(12))
        return seek_and_read(dataset, index)

    with load(Holder(read, file=None), "2 threads") as loader, pytest.raises(ValueError, match="open file"):
        next(iter(loader))


def test_a_lock_a_log_and_a_file_for_each_call_are_fine(path, tmp_path):
    def locked(dataset, index):
        with dataset.lock:
            return seek_and_read(dataset, index)

    with open(path, "rb") as file, open(tmp_path / "log", "a") as log:
        for dataset in (
            Holder(locked, file=file, lock=threading.Lock()),
            Holder(lambda self, index: path.read_bytes()[index], log=log),
        ):
            with load(dataset, "2 threads") as loader:
                assert list(loader) == list(range(12))


def test_a_running_pool_of_the_training_process_gets_a_warning():
    with ThreadPoolExecutor(1) as pool, load(Holder(lambda _, n: n, pool=pool), "1 process") as loader:
        pool.submit(int).result()
        with pytest.warns(UserWarning, match="pool is a pool of the training process"):
            list(loader)
