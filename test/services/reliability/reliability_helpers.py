"""Pipelines of every class, and ways to make their workers fail."""

import mmap
import multiprocessing
import os
import signal
import time

import psutil

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import IterableWrapper


class Stream:
    """A source that can be read again, but only in order."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def alone(item):
    return [item]


# Each applies `fn` to 0, 1, ... and gives the results in that order, on any number of workers.
SHAPES = {
    "items": lambda n, fn: IterableWrapper(range(n)).sharding_filter().map(fn),
    "streamed items": lambda n, fn: IterableWrapper(Stream(n)).sharding_filter().map(fn),
    "dispatched items": lambda n, fn: IterableWrapper(Stream(n)).sharding_round_robin_dispatch().map(fn),
    "lanes": lambda n, fn: IterableWrapper(range(n)).sharding_filter(lanes=3).map(fn).flatmap(alone),
    "dispatched lanes": lambda n, fn: (
        IterableWrapper(Stream(n)).sharding_round_robin_dispatch().map(fn).flatmap(alone)
    ),
    "prefetching lanes": lambda n, fn: (
        IterableWrapper(range(n)).sharding_filter().map(fn).prefetch(2).flatmap(alone).prefetch(2)
    ),
}


def on_processes(pipe, workers=2, timeout=20, **options):
    service = MultiProcessingReadingService(workers, "fork", timeout=timeout, **options)
    return DataLoader2(pipe, reading_service=service, seed=0)


def on_threads(pipe, workers=2, timeout=20, **options):
    service = ThreadedReadingService(workers, timeout=timeout, **options)
    return DataLoader2(pipe, reading_service=service, seed=0)


def in_process(pipe):
    return DataLoader2(pipe, seed=0)


def shared_counts(size=1):
    """Integers that forked processes share, with no lock for a killed one to keep."""
    return memoryview(mmap.mmap(-1, 8 * size)).cast("q")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dying_once_at(*places):
    done = shared_counts(len(places))

    def load(item):
        if item in places and not done[places.index(item)]:
            done[places.index(item)] = 1
            die()
        return item

    return load


def workers():
    children = multiprocessing.active_children()
    return sorted(
        (child for child in children if child.name.startswith("dataloader2-")), key=lambda c: c.name
    )


def has_ended(pid):
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def until_error(loader):
    """The batches before the error, and the error."""
    batches = []
    try:
        for batch in loader:
            batches.append(batch)
    except BaseException as error:
        return batches, error
    raise AssertionError(f"No error, after {len(batches)} batches.")


def notes(error):
    return " ".join(getattr(error, "__notes__", ()))
