"""The time-out covers the pipeline's code in the training process, and leaves it on its thread."""

import logging
import random
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from reliability_helpers import alone, in_process, on_processes, on_threads

from datapipes.iter import IterableWrapper

LIMIT = 0.15
STUCK = r"(?s)training process made no progress for 0.15 s.*in stick"


class Trap:
    """Blocks in a system call until it is cured."""

    def __init__(self):
        self.cured = threading.Event()

    def stick(self, item=None):
        self.cured.wait(30)
        return item


@pytest.fixture
def trap():
    trap = Trap()
    yield trap
    trap.cured.set()


def source(trap, place):
    class Rows:
        def __iter__(self):
            return (trap.stick(n) if n == 3 else n for n in range(6))

    class Dataset:
        def __getitem__(self, index):
            return range(6)[index]

        def __len__(self):
            return trap.stick(6) if place == "__len__" else 6

        def set_epoch(self, epoch):
            place == "set_epoch" and trap.stick()

    return IterableWrapper(Rows() if place == "__iter__" else Dataset())


def tail(trap):
    return IterableWrapper(range(6)).sharding_filter().header(6)


PLACES = {
    "head": (on_threads, lambda trap: source(trap, "__iter__").sharding_filter().map(abs)),
    "head of lanes": (on_threads, lambda trap: source(trap, "__iter__").sharding_filter().flatmap(alone)),
    "dispatched": (on_processes, lambda trap: source(trap, "__iter__").sharding_round_robin_dispatch()),
    "set_epoch": (on_processes, lambda trap: source(trap, "set_epoch").sharding_filter()),
    "__len__": (on_threads, lambda trap: source(trap, "__len__").sharding_filter()),
    "tail": (on_processes, lambda trap: tail(trap).map(trap.stick)),
    "tail that skips": (on_threads, lambda trap: tail(trap).map(trap.stick, on_error="skip", retries=2)),
    "tail with a pool": (on_threads, lambda trap: tail(trap).threadpool_map(trap.stick)),
    "tail with prefetch": (on_threads, lambda trap: tail(trap).map(trap.stick).prefetch(2)),
    "no workers": (lambda pipe, **options: on_threads(pipe, 0, **options), lambda t: source(t, "__iter__")),
}


@pytest.mark.filterwarnings("ignore:.* runs in the training process")
@pytest.mark.parametrize("place", PLACES)
def test_stuck_code_times_out_with_its_stack_and_the_state_continues(trap, place):
    make, build = PLACES[place]
    got = []
    with make(build(trap), timeout=LIMIT) as loader:
        with pytest.raises(TimeoutError, match=STUCK):
            for item in loader:
                got.append(item)
        trap.cured.set()
        state = loader.state_dict()
    with in_process(build(trap)) as rest:
        rest.load_state_dict(state)
        assert [*got, *rest] == list(range(6))


def test_asking_for_the_length_times_out(trap):
    with on_processes(source(trap, "__len__"), timeout=LIMIT) as loader, pytest.raises(TimeoutError):
        len(loader)


@pytest.mark.parametrize("hook", ["worker_init_fn", "worker_reset_fn"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stuck_hook_times_out(trap, hook, workers):
    hooks = {hook: lambda pipe, *_: trap.stick(pipe)}
    with on_processes(tail(trap), workers, timeout=LIMIT, **hooks) as loader, pytest.raises(TimeoutError):
        list(loader)


def test_code_that_swallows_the_interrupt_delivers_nothing_made_up():
    def rows():
        with suppress(BaseException), silent[0]:
            silent[0].recv(1)
        yield "made up"

    silent = socket.socketpair()
    loader = on_threads(IterableWrapper(rows()), 0, timeout=LIMIT)
    with silent[1], loader, pytest.raises(TimeoutError, match="recv"):
        next(iter(loader))


def test_a_loop_on_another_thread_is_reported_and_raises_when_its_call_returns(trap):
    def rows():
        trap.cured.wait(20)
        yield 0

    class Cures(logging.Handler):
        def emit(self, record):
            assert "in rows" in record.getMessage()
            trap.cured.set()

    logging.getLogger("datapipes").addHandler(handler := Cures())

    with on_threads(IterableWrapper(rows()).map(abs), timeout=LIMIT) as loader, ThreadPoolExecutor() as pool:
        try:
            assert isinstance(pool.submit(list, loader).exception(15), TimeoutError)
        finally:
            logging.getLogger("datapipes").removeHandler(handler)
            trap.cured.set()


def test_the_training_step_does_not_count():
    with on_threads(IterableWrapper(range(2)), 0, timeout=LIMIT) as loader:
        assert [time.sleep(2 * LIMIT) or item for item in loader] == [0, 1]


def test_a_watched_head_keeps_its_thread_and_its_draws():
    database = sqlite3.connect(":memory:")  # refuses any other thread

    class Rows:
        def __iter__(self):
            return (database.execute("select ?", [random.random()]).fetchone() for _ in range(9))

    pipe = IterableWrapper(Rows()).sharding_round_robin_dispatch().map(sum)
    with on_threads(pipe) as watched, in_process(pipe) as plain:
        assert list(watched) == list(plain)
    database.close()


def test_a_lane_that_sticks_right_after_a_resume_times_out(tmp_path):
    def load(item):
        while item == 3 and (tmp_path / "stuck").exists():
            time.sleep(0.05)
        return item

    pipe = IterableWrapper(range(8)).sharding_filter(lanes=2).flatmap(lambda item: [load(item)])
    with on_processes(pipe, 2, 60) as loader:
        batches = iter(loader)
        assert [next(batches) for _ in range(2)] == [0, 1]
        state = loader.state_dict()
    (tmp_path / "stuck").touch()
    with on_processes(pipe, 2, 0.5) as loader, pytest.raises(TimeoutError, match="lane 1"):
        loader.load_state_dict(state)
        list(loader)
