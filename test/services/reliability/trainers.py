"""Training scripts that are signalled, killed, measured or left to end by themselves.

Run as a program, this imports torch once, and for each line "name arguments" forks a trainer. That runs in
a session of its own and ends through the interpreter's ordinary exit.
"""

import asyncio
import ctypes
import gc
import json
import multiprocessing
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import namedtuple
from dataclasses import dataclass

import psutil
import torch
from reliability_helpers import (
    SHAPES,
    alone,
    die,
    notes,
    on_processes,
    on_threads,
    shared_counts,
    until_error,
)

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper
from reading_service._transport import segments

Point = namedtuple("Point", "x y")
kept_to_the_end = []


@dataclass
class Sample:
    point: Point
    data: torch.Tensor


class ScriptError(Exception):
    pass


def say(*values):
    os.write(1, f"{json.dumps(values)}\n".encode())


def large(item):
    return torch.full((30_000,), item)


def stuck_from(place, how=time.sleep):
    def load(item):
        if item >= place:
            say("stuck")
            how(100)
        return large(item)

    return load


def forgets_shutdown(kind):
    stuck = shared_counts()

    def hang(seconds):
        stuck[0] = 1
        time.sleep(seconds)

    def source():
        yield from range(40)
        hang(100)

    make = on_threads if kind == "threads" else on_processes
    pipe = SHAPES["items"](99, stuck_from(2, hang))
    if kind in ("stuck-head", "stuck-lane-head"):
        pipe = IterableWrapper(source()).sharding_round_robin_dispatch().map(large)
        pipe = (pipe.flatmap(alone) if kind == "stuck-lane-head" else pipe).prefetch(100)
    batches = iter(make(pipe, 1, timeout=None))
    kept_to_the_end.extend([batches, next(batches)])
    while not stuck[0]:  # the test's time-out ends this
        time.sleep(0.01)


def leaves_calls_stuck():
    async def on_a_thread(item):
        return await asyncio.to_thread(load, item)

    async def blocks_the_loop(item):
        await asyncio.sleep(0.05 * item)
        return load(item)

    load, numbers = stuck_from(1), IterableWrapper(range(2))
    pooled = numbers.threadpool_map(load)
    awaited = [numbers.async_map_batches(fn, 2) for fn in (on_a_thread, blocks_the_loop)]
    for pipe in [pooled, DataLoader2(pooled), *awaited, numbers.map(load).prefetch(2)]:
        kept_to_the_end.append(items := iter(pipe))
        next(items)
    time.sleep(0.2)


def has_grandchildren(end, memory):
    def load(item):
        subprocess.Popen(["sleep", "100"])
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[100]).start()
        return item

    if memory == "named":
        segments.has_anonymous_memory = lambda: False
    kept_to_the_end.append(loader := on_processes(SHAPES["items"](1, load), 1))
    list(loader)
    if end == "killed":
        die()


def forks_by_hand():
    loader = on_processes(SHAPES["items"](9, abs))
    first = list(loader)
    if (pid := os.fork()) == 0:
        sys.exit(list(loader) != first)
    say("result", os.waitpid(pid, 0)[1], list(loader) == first)


def raises_under_prefetch(where):
    pipe = IterableWrapper(range(999)).sharding_filter().prefetch(2).map(large).prefetch(2).prefetch(2)
    for _ in {"plain": pipe, "loader": DataLoader2(pipe), "workers": on_processes(pipe)}[where]:
        raise ScriptError("from the loop")


def waits(how, memory="anonymous"):
    if memory == "named":
        segments.has_anonymous_memory = lambda: False
    sleep = ctypes.PyDLL(None).sleep if how == "holding-the-gil" else time.sleep
    kept_to_the_end.extend(on_processes(SHAPES["items"](99, stuck_from(0, sleep)), timeout=None))


def waits_with_batches(memory):
    if memory == "named":
        segments.has_anonymous_memory = lambda: False
    batches = iter(on_processes(SHAPES["items"](99, large)))
    kept_to_the_end.extend([batches, next(batches), next(batches)])
    say("stuck")
    time.sleep(100)


def saves_on_sigterm(method):
    told = []
    signal.signal(signal.SIGTERM, lambda *_: (told.append(1), say("handler", os.getpid())))
    pipe = SHAPES["lanes"](900, abs)
    loader = DataLoader2(pipe, reading_service=MultiProcessingReadingService(2, method))
    batches = iter(loader)
    got = [next(batches) for _ in range(5)]
    os.killpg(0, signal.SIGTERM)
    while not told:
        time.sleep(0.01)
    got += [next(batches) for _ in range(800)]
    rest = DataLoader2(pipe)
    rest.load_state_dict(loader.state_dict())
    say("saved", got + list(rest) == list(range(900)), loader.stats().restarts)


def starts_by(method):
    context = multiprocessing.get_context(method)
    count, seen, inbox = context.Value("i", 0), context.Array("i", 8), context.Queue()
    shared, offset, trainer = torch.zeros(8).share_memory_(), 10, os.getpid()

    class Local(Exception):
        pass

    def load(item):
        if item == 7:
            raise (ScriptError if seen[7] else Local)(item)
        if item == 6 and not seen[6] and method != "spawn":  # a spawn takes seconds
            seen[6] = 1
            die()
        if item == 0:
            inbox.put([os.getpid() != trainer, torch.get_num_threads()])
        if item == 6 or not seen[item]:
            seen[item], shared[item], count.value = 1, 1, item
        return Sample(Point(item, item + offset), large(item))

    paths = [f"file-{number}" for number in range(200_000)]
    pipe = IterableWrapper(paths).sharding_filter().map(lambda path: int(path[5:])).map(load)
    service = MultiProcessingReadingService(1, method, worker_prefetch_cnt=1, prefetch_next_epoch=False)
    methods, samples = Sample.__eq__, []
    with DataLoader2(pipe, reading_service=service) as loader:
        try:
            samples.extend(loader)
        except Local:
            seen[7] = 1
        assert count.value == 6 and shared.tolist() == [1] * 7 + [0]
        try:
            list(loader)
        except ScriptError:
            say("started", inbox.get(timeout=10))
    assert [(type(s), type(s.point), s.point.y, int(s.data[-1])) for s in samples] == [
        (Sample, Point, 10 + item, item) for item in range(7)
    ]
    assert Sample.__eq__ is methods


def fail_to_load():
    raise ModuleNotFoundError("No module named 'gone'")


class FailsToLoad:
    def __call__(self, item):
        return item

    def __reduce__(self):
        return fail_to_load, ()


def cannot_start(method, fn):
    try:
        list(DataLoader2(SHAPES["items"](9, fn), reading_service=MultiProcessingReadingService(1, method)))
    except Exception as error:
        say("refused", f"{error!r} {notes(error)}")


def uses_start_method(method):
    """Several checks in one script, since a new interpreter takes seconds to import torch."""
    multiprocessing.set_forkserver_preload(["dataloader2", "psutil"])
    starts_by(method)
    if method != "fork":
        pending = queue.SimpleQueue()
        cannot_start(method, lambda item: pending.put(item))
    if method == "forkserver":
        cannot_start(method, FailsToLoad())
    if method != "spawn":
        saves_on_sigterm(method)
    say("result")


def forks_after_a_pass(kind):
    loader = (on_threads if kind == "threads" else on_processes)(SHAPES["items"](99, abs))
    batches = iter(loader)
    first = next(batches)

    def child():
        say("child", str(until_error(batches)[1]), list(loader) == list(range(99)))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    say("result", [first, *batches] == list(range(99)), loader.stats().restarts)


def keeps_thousands(memory):
    if memory == "named":
        segments.has_anonymous_memory = lambda: False
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    loader = on_processes(SHAPES["items"](3000, lambda x: torch.full((5000,), x, dtype=torch.int32)), 4)
    kept = list(loader)
    mapped = [entry.path for entry in psutil.Process().memory_maps() if entry.path.startswith("/dev/shm")]
    say("result", all(batch[0] == batch[-1] == x for x, batch in enumerate(kept)), len(kept), bool(mapped))


def five_million_paths():
    paths = [f"/data/train/{number}.jpg" for number in range(5_000_000)]
    pipe = IterableWrapper(paths).shuffle().sharding_filter().batch(1000).header(200)
    with on_processes(pipe, 4, persistent_workers=True) as loader:
        seen = {path for batch in loader for path in batch}
        private = max(child.memory_full_info().uss for child in psutil.Process().children())
    say("result", len(seen), private >> 20)
    os._exit(0)  # freeing the list takes a while


def allocated_kilobytes(process):
    """Its resident memory without the pages of library files, which the kernel brings and takes at will."""
    with open(f"/proc/{process.pid}/status") as status:
        return sum(int(line.split()[1]) for line in status if line.startswith(("RssAnon", "RssShmem")))


def usage():
    processes = [psutil.Process(), *psutil.Process().children()]
    return {
        "processes": len(processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": threading.active_count() + sum(process.num_threads() for process in processes[1:]),
        "megabytes": sum(map(allocated_kilobytes, processes)) >> 10,
    }


def runs_long(kind, epochs):
    short_file = os.path.join(os.path.dirname(__file__), "test_chaos.py")
    files = IterableWrapper([short_file] * 4).sharding_filter().open_files().readlines()
    pipe = {
        "items": IterableWrapper(range(16)).shuffle().sharding_filter().map(large).batch(2).collate(),
        "lanes": files.map(lambda row: large(len(row[1]))).prefetch(2).batch(2).collate().header(8),
    }[kind.removesuffix("-on-threads")].prefetch(2)
    loader = (on_threads if kind.endswith("threads") else on_processes)(
        pipe, persistent_workers=kind != "lanes"
    )
    calm = on_processes(pipe, persistent_workers=True)
    gc.freeze()
    measured = []
    for number in range(int(epochs)):
        for _ in range(5):
            batches = iter(loader)
            next(batches), next(batches)
        calm.set_epoch(loader.epoch + 1)
        full = [batch[:, 0].tolist() for batch in loader]
        assert len(full) == 8 and (number % 10 or full == [batch[:, 0].tolist() for batch in calm])
        if number in (15, int(epochs) - 1):
            time.sleep(0.2)
            measured.append(usage())
    say("result", *measured)


if __name__ == "__main__":
    for line in sys.stdin:
        log, name, *arguments = line.split()
        if (pid := os.fork()) == 0:
            os.setsid()
            for descriptor in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            gc.freeze()  # which shortens the exit
            globals()[name](*arguments)
            break
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    else:
        os._exit(0)
