"""Reads generated pipelines under random faults, and compares every batch and state with a calm run.

    python test/services/reliability/chaos.py --faults 1000 --seed 1

The seed decides the pipelines and the faults. What a worker is doing when it is killed is left to chance.
"""

import argparse
import json
import os
import random
import signal
import struct
import time
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from unittest import mock

import numpy as np
import torch
from reliability_helpers import Stream, die, in_process, on_processes, on_threads, shared_counts, workers
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from datapipes.iter import IterableWrapper, IterDataPipe
from datapipes.testing import same
from reading_service._transport import segments
from reading_service._transport.slots import SlotWriter

EPOCHS = 3
TRAPS = ("kill in users' code", "kill inside a slot", "kill inside a message", "kill after a message")
ACTIONS = (*TRAPS, "kill from outside", "abandoned pass", "restore", "restore on other workers")


class Traps:
    """The trainer arms one, and the first worker that comes by dies in it."""

    def __init__(self):
        self.armed, self.sprung = shared_counts(len(TRAPS)), shared_counts(len(TRAPS))
        self._trainer = os.getpid()

    def springs(self, trap):
        if not self.armed[trap] or os.getpid() == self._trainer:
            return False
        self.armed[trap] = 0
        self.sprung[trap] += 1
        return True

    def install(self, stack):
        reserve, send = SlotWriter._reserve, Connection.send_bytes

        def half_a_slot(packer, nbytes):
            slot, offset = reserve(packer, nbytes)
            if self.springs(1):
                packer.slots[slot][1][offset : offset + nbytes // 2] = 0xEE
                die()
            return slot, offset

        def half_a_message(connection, data):
            if self.springs(2):
                os.write(connection.fileno(), struct.pack("!i", len(data)) + data[: len(data) // 2])
                die()
            send(connection, data)
            if self.springs(3):  # a new slot's descriptor has yet to follow
                die()

        stack.enter_context(mock.patch.object(SlotWriter, "_reserve", half_a_slot))
        stack.enter_context(mock.patch.object(Connection, "send_bytes", half_a_message))


class Pairs(IterDataPipe):
    """A user's own pipe, which a resume must replay."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        total = 0
        for item in self.source:
            total += item
            yield total % 1009


def fails_sometimes(item):
    if item % 11 == 5:
        raise ValueError(item)
    return item


ITEM_STAGES = {
    "random_map": lambda pipe, rng: pipe.random_map(lambda x, own: 10 * x + int(own.integers(10))),
    "global draws": lambda pipe, rng: pipe.map(lambda x: 7 * x + random.randrange(3) + np.random.randint(3)),
    "filter": lambda pipe, rng: pipe.filter(lambda x: x % 5 != 1),
    "skip": lambda pipe, rng: pipe.map(fails_sometimes, on_error="skip"),
}
LANE_STAGES = {
    "flatmap": lambda pipe, rng: pipe.flatmap(lambda x: [3 * x + k for k in range(x % 4)]),
    "window": lambda pipe, rng: pipe.shuffle(buffer_size=rng.choice([3, 10, 40])),
    "regroup": lambda pipe, rng: pipe.batch(rng.randint(2, 5)).unbatch(),
    "fork": lambda pipe, rng: (lambda a, b: a.zip(b).map(sum))(*pipe.fork(2)),
    "own pipe": lambda pipe, rng: Pairs(pipe),
    "cycle": lambda pipe, rng: pipe.cycle(2),
    "prefetch": lambda pipe, rng: pipe.prefetch(3),
}


def generate(rng, traps):
    """A pipeline whose batches do not depend on the number of workers, and whether threads can run it."""
    count, indexed = rng.choice([0, 7, 40, 90, 90, 200, 200]), rng.random() < 0.5
    pipe = IterableWrapper(list(range(count)) if indexed else Stream(count))
    if rng.random() < 0.7:
        pipe = pipe.shuffle(buffer_size=None if indexed else 16)
    lanes = rng.choice([None, None, 1, 2, 3, 5])
    if rng.random() < 0.35:
        pipe = pipe.sharding_filter(
            SHARDING_PRIORITIES.DISTRIBUTED, lanes=lanes
        ).sharding_round_robin_dispatch()
    else:
        pipe = pipe.sharding_filter(lanes=lanes)
    stages = {**ITEM_STAGES, **LANE_STAGES} if lanes else ITEM_STAGES
    names = rng.sample(sorted(stages), rng.randint(0, 3))
    if "prefetch" in names:  # on its thread, global draws do not repeat
        names = [name for name in names if name != "global draws"]
    for name in names:
        pipe = stages[name](pipe, rng)
    width = rng.choice([1, 500, 5000, 40_000])

    def load(item):
        if traps.springs(0):
            die()
        return {"id": item, "data": torch.full((width,), item, dtype=torch.int32)}

    pipe = pipe.map(load)
    if rng.random() < 0.8:
        pipe = pipe.batch(rng.randint(1, 6), drop_last=rng.random() < 0.3).collate()
    tail = rng.choice([None, None, "enumerate", "prefetch"])
    if tail == "prefetch" and "global draws" not in names:
        pipe = pipe.prefetch(2)
    return pipe.enumerate() if tail == "enumerate" else pipe, "global draws" not in names


def calm_run(pipe):
    """For each epoch, its batches and the state after each."""
    with in_process(pipe) as loader:
        return [[(batch, loader.state_dict()) for batch in loader] for _ in range(EPOCHS)]


def disturb(pipe, threads_too, rng, traps, counts):
    expected = calm_run(pipe)

    def make():
        if threads_too and rng.random() < 0.1:
            return on_threads(pipe, rng.randint(1, 3))
        # Faults come so thick that several may hit one position.
        return on_processes(pipe, rng.randint(1, 3), max_restarts=50)

    def finish(loader):
        counts["workers replaced"] += loader.stats().restarts
        loader.shutdown()

    loader, epoch, step, kept = make(), 0, 0, []
    saved, batches, restores = (loader.state_dict(), 0, 0), iter(loader), 0
    try:
        while epoch < EPOCHS:
            batch = next(batches, None)
            where = f"batch {step} of epoch {epoch}"
            if batch is None:
                assert step == len(expected[epoch]), f"The data ended at {where}."
                epoch, step, batches = epoch + 1, 0, iter(loader)
                continue
            assert step < len(expected[epoch]), f"There is no {where}."
            wanted, state = expected[epoch][step]
            assert same(batch, wanted), f"{where} is {batch}, not {wanted}."
            assert loader.state_dict() == state, f"The state after {where} differs."
            counts["batches compared"] += 1
            step += 1
            if rng.random() < 0.2:
                kept.append((batch, wanted))
                saved = json.loads(json.dumps(loader.state_dict())), epoch, step
            action = rng.choice(ACTIONS) if rng.random() < 0.15 else None
            if action in TRAPS:
                traps.armed[TRAPS.index(action)] = 1
            elif action == "kill from outside" and (alive := workers()):
                with suppress(ProcessLookupError, ValueError):  # a prefetch thread has just replaced it
                    os.kill(alive[step % len(alive)].pid, signal.SIGKILL)
                    counts[action] += 1
            elif action == "abandoned pass" and rng.random() < 0.5:
                epoch, step, batches = epoch + 1, 0, iter(loader)
                counts[action] += 1
            elif action and action.startswith("restore") and restores < 6:
                if action == "restore on other workers":
                    finish(loader)
                    loader = make()
                loader.load_state_dict(saved[0])
                epoch, step, batches, restores = saved[1], saved[2], iter(loader), restores + 1
                counts[action] += 1
    finally:
        finish(loader)
    assert all(same(batch, wanted) for batch, wanted in kept), "A kept batch has changed."


def run(faults, seed, progress=False):
    """Go on until so many faults have happened, and return how many there were of each kind."""
    counts, traps = Counter(), Traps()
    with ExitStack() as stack:
        traps.install(stack)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(mock.patch("datapipes._core.skips._log"))
        while sum(counts[action] for action in ACTIONS) < faults:
            rng = random.Random(f"{seed}/{counts['pipelines']}")
            pipe, threads_too = generate(rng, traps)
            anonymous = segments.has_anonymous_memory() and rng.random() < 0.8
            try:
                with mock.patch.object(segments, "has_anonymous_memory", return_value=anonymous):
                    disturb(pipe, threads_too, rng, traps, counts)
            except Exception as error:
                plan = in_process(pipe).explain()
                raise AssertionError(f"Pipeline {counts['pipelines']} of seed {seed}:\n{plan}") from error
            counts["pipelines"] += 1
            for trap, name in enumerate(TRAPS):
                counts[name] = traps.sprung[trap]
            if progress:
                print(f"{sum(counts[action] for action in ACTIONS)} faults", end="\r", flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options, start = parser.parse_args(), time.monotonic()
    result = run(options.faults, options.seed, progress=True)
    for name, number in sorted(result.items()):
        print(f"{number:>8,}  {name}")
    total = sum(result[action] for action in ACTIONS)
    print(f"{total:,} faults and no difference, in {time.monotonic() - start:.0f} s")
