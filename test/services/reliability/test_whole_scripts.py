"""Whole training scripts: signals, exits, start methods and resources."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, sessions and /dev/shm")
HERE = Path(__file__).parent
SPAWN = pytest.param("spawn", marks=pytest.mark.full)


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class Trainer:
    """One function of `trainers.py`, running as a script."""

    def __init__(self, server, log, words):
        self._server, self._log, self._code = server, log, None
        log.touch()
        print(log, *words, file=server.stdin, flush=True)
        self.pid = int(server.stdout.readline())

    @property
    def output(self):
        return self._log.read_text()

    def said(self, word):
        return [json.loads(line)[1:] for line in self.output.splitlines() if line.startswith(f'["{word}"')]

    def session(self):
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(pid)
        return found

    def exit_code(self, seconds=15):
        assert eventually(lambda: not psutil.pid_exists(self.pid), seconds), f"It hangs.\n{self.output}"
        assert eventually(lambda: not self.session(), 5), f"It left processes behind.\n{self.output}"
        return self._reap()

    def result(self):
        assert self.exit_code(100) == 0, self.output
        assert "leaked" not in self.output
        (result,) = self.said("result")
        return result

    def _reap(self):
        if self._code is None:
            self._code = int(self._server.stdout.readline())
        return self._code

    def end(self):
        for pid in self.session():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._reap()


@pytest.fixture(scope="module")
def server():
    environment = {**os.environ, "PYTHONPATH": str(HERE.parents[2])}
    command, pipe = [sys.executable, HERE / "trainers.py"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield process


@pytest.fixture
def start(server, tmp_path):
    started = []
    yield lambda *words: started.append(Trainer(server, tmp_path / "log", words)) or started[0]
    started[0].end()


@pytest.mark.parametrize(
    "kind", ["processes", "threads", "stuck-head", pytest.param("stuck-lane-head", marks=pytest.mark.full)]
)
def test_a_script_without_shutdown_exits(start, kind):
    trainer = start("forgets_shutdown", kind)
    assert trainer.exit_code() == 0 and "Traceback" not in trainer.output


def test_a_script_exits_with_calls_stuck_on_every_kind_of_thread(start):
    trainer = start("leaves_calls_stuck")
    assert trainer.exit_code() == 0 and "Traceback" not in trainer.output
    assert len(trainer.said("stuck")) == 5


@pytest.mark.parametrize("words", [("exits", "anonymous"), ("killed", "anonymous"), ("killed", "named")])
def test_the_children_of_workers_do_not_outlive_the_script(start, words):
    assert start("has_grandchildren", *words).exit_code() == (0 if "exits" in words else -signal.SIGKILL)


def test_a_child_of_os_fork_reads_the_loader_and_exits_quietly(start):
    trainer = start("forks_by_hand")
    assert trainer.result() == [0, True] and "Traceback" not in trainer.output


@pytest.mark.parametrize("where", ["plain", "loader", "workers"])
def test_a_script_that_raises_under_nested_prefetch_exits(start, where):
    trainer = start("raises_under_prefetch", where)
    assert trainer.exit_code() == 1
    assert trainer.output.count("Traceback") == 1 and "from the loop" in trainer.output


@pytest.mark.parametrize("words", [("waits", "holding-the-gil"), ("waits_with_batches", "anonymous")])
def test_ctrl_c_gives_one_traceback(start, words):
    trainer = start(*words)
    assert eventually(lambda: trainer.said("stuck"), 20)
    os.killpg(trainer.pid, signal.SIGINT)
    assert trainer.exit_code() == -signal.SIGINT
    assert trainer.output.count("Traceback") == 1 and "KeyboardInterrupt" in trainer.output


@pytest.mark.parametrize(
    "words",
    [
        ("waits", "holding-the-gil"),
        ("waits", "asleep", "named"),
        ("waits_with_batches", "anonymous"),
        ("waits_with_batches", "named"),
    ],
)
def test_kill_9_leaves_nothing_behind(start, words):
    trainer = start(*words)
    assert eventually(lambda: trainer.said("stuck") and len(trainer.session()) >= 3, 20)
    maps = [entry.path for pid in trainer.session() for entry in psutil.Process(pid).memory_maps()]
    named = [path for path in maps if path.startswith("/dev/shm")]
    assert bool(named) == (words == ("waits_with_batches", "named"))
    os.kill(trainer.pid, signal.SIGKILL)
    assert trainer.exit_code() == -signal.SIGKILL
    assert not any(map(os.path.exists, named))


@pytest.fixture(scope="module")
def under(server, tmp_path_factory):
    """The finished script for a start method."""

    @functools.cache
    def run(method):
        trainer = Trainer(server, tmp_path_factory.mktemp(method) / "log", ["uses_start_method", method])
        try:
            trainer.result()
        finally:
            trainer.end()
        return trainer

    return run


@pytest.mark.parametrize("method", ["fork", "forkserver", SPAWN])
def test_closures_main_classes_and_shared_values_reach_a_worker_with_one_thread(under, method):
    assert under(method).said("started") == [[[True, 1]]]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_after_sigterm_to_the_group_the_trainer_fetches_and_saves(under, method):
    assert under(method).said("saved") == [[True, 0]]
    assert under(method).said("handler") == [[under(method).pid]]


@pytest.mark.parametrize("method", ["forkserver", SPAWN])
def test_what_cannot_be_pickled_is_named_with_its_stage(under, method):
    (text,) = under(method).said("refused")[0]
    assert all(word in text for word in ["TypeError", "map(", "cannot be sent to a worker", "SimpleQueue"])


def test_a_worker_that_fails_while_importing_raises_its_error(under):
    (text,) = under("forkserver").said("refused")[1]
    assert all(word in text for word in ["ModuleNotFoundError", "gone", "Worker 0 could not start"])


@pytest.mark.parametrize("kind", ["processes", "threads"])
def test_a_forked_copy_of_a_loader_gets_workers_of_its_own(start, kind):
    trainer = start("forks_after_a_pass", kind)
    assert trainer.result() == [True, 0]
    ((error, full_pass),) = trainer.said("child")
    assert "before a fork" in error and full_pass


@pytest.mark.parametrize("memory", ["anonymous", pytest.param("named", marks=pytest.mark.full)])
def test_thousands_of_kept_batches_need_few_descriptors(start, memory):
    """Anonymous memory maps nothing in /dev/shm, so the size of that cannot matter."""
    assert start("keeps_thousands", memory).result() == [True, 3000, memory == "named"]


@pytest.mark.full
def test_workers_do_not_copy_five_million_paths(start):
    seen, private_megabytes = start("five_million_paths").result()
    assert seen == 200_000 and private_megabytes < 60  # the list takes 400


@pytest.mark.full
@pytest.mark.parametrize(("kind", "epochs"), [("items", 200), ("lanes", 50), ("items-on-threads", 50)])
def test_resources_stay_flat_with_five_abandoned_iterators_for_each_epoch(start, kind, epochs):
    early, late = start("runs_long", kind, epochs).result()
    assert late.pop("megabytes") - early.pop("megabytes") < 40
    assert all(late[name] <= early[name] for name in early), (early, late)
