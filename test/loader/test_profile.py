"""`profile()`, against datasets whose split of time is known."""

import hashlib
import linecache
import random
import sys
import threading
import time
from fractions import Fraction

import numpy as np
import pytest
import torch

from dataloader2 import DataLoader, DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import IterableWrapper


def _per_second(work, amount):
    """So that the split is the same on any machine."""
    times = []
    for _ in range(5):
        start = time.thread_time()
        work(amount)
        times.append(time.thread_time() - start)
    return amount / min(times)


def _hash(rounds):
    return hashlib.pbkdf2_hmac("sha256", b"key", b"salt", rounds)


class Split(torch.utils.data.Dataset):
    """Each of `holds`, `releases`, `sleeps` and `library` takes as many milliseconds as it is given."""

    def __init__(self, length, holds=0, releases=0, sleeps=0, library=0):
        self.length, self.pause = length, sleeps / 1000
        self.terms = int(holds / 1000 * _per_second(lambda count: sum(range(count)), 50_000))
        self.rounds = 1 + int(releases / 1000 * _per_second(_hash, 2000))
        self.parts = [Fraction(1, 3)] * int(
            library / 1000 * _per_second(lambda count: sum([Fraction(1, 3)] * count), 1000)
        )

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sum(range(self.terms))  # holds
        hashlib.pbkdf2_hmac("sha256", b"key", b"salt", self.rounds)  # releases
        time.sleep(self.pause)  # sleeps
        sum(self.parts)  # library
        return index


def ranking(loader):
    texts = [linecache.getline(row.file, row.line) for row in loader.stats().lines]
    return [text.partition("# ")[2].strip() for text in texts]


def piped(service):
    def make(dataset):
        pipe = IterableWrapper(dataset).sharding_filter().batch(2).collate()
        return DataLoader2(pipe, reading_service=service and service(), seed=0)

    return make


LOADERS = {
    "in process": piped(None),
    "threads": piped(lambda: ThreadedReadingService(1)),
    "processes": piped(lambda: MultiProcessingReadingService(2)),
    "drop-in": lambda dataset: DataLoader(dataset, 2, generator=torch.Generator().manual_seed(0)),
    "drop-in workers": lambda dataset: DataLoader(
        dataset, 2, num_workers=2, generator=torch.Generator().manual_seed(0)
    ),
}


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("in process", "holds", "sleeps"),
        ("threads", "releases", "holds"),
        ("processes", "library", "releases"),
        ("drop-in", "sleeps", "library"),
        ("drop-in workers", "holds", "releases"),
    ],
)
@pytest.mark.slow
def test_lines_are_ranked_by_their_time(name, first, second):
    # The cheaper line sleeps or computes, so only a wide margin holds on a busy machine.
    # Beside a sleep, the computing must outlast a time slice, or the sampler gets a core only in the sleep.
    split = {first: 80, second: 10} if first == "sleeps" else {first: 18, second: 3}
    loader = LOADERS[name](Split(24, **split))
    for step, _ in enumerate(loader):
        if step == 0:
            loader.profile()
    stats = loader.stats()
    assert ranking(loader)[0] == first and second in ranking(loader)[1:3]
    assert (stats.lines[0].file, stats.lines[0].function) == (__file__, "__getitem__")
    assert f"test_profile.py:{stats.lines[0].line} in __getitem__" in str(stats)
    assert str(stats).splitlines()[-1].startswith("Bottleneck")


@pytest.mark.parametrize("name", LOADERS)
def test_the_batches_and_the_loops_generators_stay_the_same(name):
    class Drawing(Split):
        def __getitem__(self, index):
            time.sleep(0.002)
            if name == "threads":  # where global draws do not repeat
                return index
            return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])

    plain, profiled = LOADERS[name](Drawing(20)), LOADERS[name](Drawing(20))
    expected, before = list(plain), random.getstate()
    profiled.profile()
    torch.testing.assert_close(list(profiled), expected, rtol=0, atol=0)
    assert random.getstate() == before
    assert plain.stats().lines == () and "sampled" not in str(plain.stats())


@pytest.mark.parametrize("name", ["in process", "threads", "drop-in workers"])
@pytest.mark.slow
def test_idle_workers_and_the_loop_are_not_counted(name):
    loader = LOADERS[name](Split(12, sleeps=15))
    loader.profile()
    for _ in loader:
        time.sleep(0.08)  # the loop
    assert "the loop" not in ranking(loader)
    assert ranking(loader)[0] == "sleeps" and loader.stats().lines[0].share > 0.5


@pytest.mark.filterwarnings("ignore:map.finish. runs in the training process")
def test_the_threads_of_a_stage_and_the_tail_are_sampled():
    def fetch(item):
        time.sleep(0.04)  # pooled
        return item

    def finish(item):
        time.sleep(0.008)  # tail
        return item

    pipe = IterableWrapper(range(12)).sharding_filter().threadpool_map(fetch, max_workers=1)
    with DataLoader2(pipe.fullsync().map(finish), reading_service=MultiProcessingReadingService(1)) as loader:
        loader.profile()
        assert list(loader) == list(range(12))
        assert ranking(loader)[:2] == ["pooled", "tail"]


def test_a_dataset_from_an_installed_package_shows_its_own_lines():
    source = "import time\ndef load(item):\n    return read(item)\ndef read(item):\n    time.sleep(0.02)"
    module = {"__name__": "photos.folder"}
    exec(compile(source, "/env/site-packages/photos/folder.py", "exec"), module)
    loader = DataLoader2(IterableWrapper(range(8)).map(module["load"]))
    loader.profile()
    list(loader)
    assert "%  photos/folder.py:5 in read\n" in str(loader.stats())


@pytest.mark.slow
def test_switching_it_off_ends_the_thread_and_restores_the_switch_interval():
    def wait_for_the_sampler():
        for thread in threading.enumerate():
            if thread.name == "dataloader2-profile":
                thread.join()

    wait_for_the_sampler()
    loader, interval = LOADERS["threads"](Split(8, sleeps=10)), sys.getswitchinterval()
    loader.profile()
    list(loader)
    loader.profile(False)
    sampled = loader.stats().lines
    list(loader)
    wait_for_the_sampler()
    assert sampled and loader.stats().lines == sampled
    assert sys.getswitchinterval() == interval
