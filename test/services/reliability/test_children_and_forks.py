"""Workers that start processes, and loaders that are read in processes of the user's."""

import gc
import multiprocessing
import subprocess
import sys
import time
import weakref

import psutil
import pytest
from reliability_helpers import SHAPES, die, has_ended, on_processes, on_threads, shared_counts, until_error

from datapipes.iter import IterableWrapper

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
FORK = multiprocessing.get_context("fork")


def in_child(work, daemon=False):
    """What `work` returns in a forked process, which must then exit by itself."""
    ours, theirs = FORK.Pipe()
    child = FORK.Process(target=lambda: theirs.send(work()), daemon=daemon)
    child.start()
    try:
        child.join(20)
        assert child.exitcode == 0
        return ours.recv()
    finally:
        child.kill()


@pytest.mark.parametrize("busy", [False, True])
def test_a_pool_works_inside_a_worker(busy):
    def load(item):
        with FORK.Pool(2) as pool:
            if busy:  # only SIGTERM ends that one
                pool.apply_async(time.sleep, [60])
            return pool.apply(abs, [-item])

    with on_processes(SHAPES["items"](3, load), 1) as loader:
        assert list(loader) == [0, 1, 2]


def test_a_child_that_is_terminated_at_once_ends():
    def load(item):
        child = FORK.Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join(5)
        return child.exitcode

    with on_processes(SHAPES["items"](4, load), 1) as loader:
        assert list(loader) == [-15] * 4


@pytest.mark.filterwarnings("ignore:Worker .* A new one takes over")
def test_children_end_with_their_worker_whether_it_dies_or_is_shut_down():
    pids = shared_counts(2)

    def load(item):
        first = not pids[0]
        pids[not first] = subprocess.Popen(["sleep", "30"]).pid
        return die() if first else item

    with on_processes(SHAPES["items"](1, load), 1, persistent_workers=True) as loader:
        assert list(loader) == [0]
        assert has_ended(pids[0]) and psutil.Process(pids[1]).status() != psutil.STATUS_ZOMBIE
    assert has_ended(pids[1])


@pytest.mark.parametrize("before", [len, list, lambda loader: None, lambda loader: next(iter(loader))])
def test_a_forked_child_reads_the_parents_loader_and_exits(before):
    with on_processes(SHAPES["items"](300, abs).prefetch(2)) as loader:
        before(loader)
        assert in_child(lambda: list(loader)) == list(range(300)) == list(loader)


def test_shutdown_in_a_forked_child_ends_only_its_workers():
    def read():
        with loader:
            return list(loader)

    with on_processes(SHAPES["items"](9, abs)) as loader:
        first = list(loader)
        assert in_child(lambda: (read(), multiprocessing.active_children())) == (first, [])
        assert list(loader) == first and loader.stats().restarts == 0


@pytest.mark.parametrize(
    "ahead", [lambda p: p.prefetch(2), lambda p: p.threadpool_map(abs, scheduled_tasks=2)]
)
def test_a_pass_with_threads_says_that_it_cannot_go_on_after_a_fork(ahead):
    items = iter(ahead(IterableWrapper(range(99))))
    first = next(items)
    assert "before a fork" in in_child(lambda: str(until_error(items)[1]))
    assert [first, *items] == list(range(99))


def test_a_daemonic_process_is_told_to_use_threads():
    def read():
        pipe = SHAPES["items"](5, abs)
        return str(until_error(on_processes(pipe))[1]), list(on_threads(pipe))

    text, items = in_child(read, daemon=True)
    assert "daemonic" in text and "ThreadedReadingService" in text and items == list(range(5))


def test_a_loader_keeps_no_class_alive_and_tells_namesakes_apart():
    def make(tag):
        class Box:
            label = tag

        return Box

    kinds, unused = [make(0), make(1)], make("unused")
    with on_processes(SHAPES["items"](3, lambda n: (kinds[n] if n < 2 else make(n))()), 1) as loader:
        boxes = list(loader)
        gone = weakref.ref(unused)
        del unused
        gc.collect()
        assert gone() is None
    assert [type(box) for box in boxes[:2]] == kinds and [box.label for box in boxes] == [0, 1, 2]
