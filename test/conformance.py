"""The conformance suite: holds one pipeline to the loader's promises on real services."""

import json
import os
import random
from contextlib import ExitStack

import numpy as np
import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.testing import same

SERVICES = {
    "in process": lambda: None,
    "2 threads": lambda: ThreadedReadingService(2, timeout=30),
    "1 process": lambda: MultiProcessingReadingService(1, "fork", timeout=30),
    "3 processes": lambda: MultiProcessingReadingService(3, "fork", timeout=30),
}
# Threads share the global generators, so a pipeline that draws from them is not held to these.
WITHOUT_THREADS = {name: make for name, make in SERVICES.items() if "threads" not in name}


def resumed_places(service, count):
    """Which of so many states to resume from. Worker processes get them all only in a full run."""
    if "process" in service and service != "in process" and not os.environ.get("DATAPIPES_TEST_FULL"):
        return {0, 1, count // 2 - 1, count // 2, 3 * count // 4, count - 1}
    return range(count)


def assert_same(got, wanted, what):
    assert same(got, wanted), f"{what}:\n got    {got!r:.2000}\n wanted {wanted!r:.2000}"


def global_generators():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def spoil(value):
    """Change a batch in place, as its owner may."""
    if isinstance(value, torch.Tensor):
        value.zero_()
    elif isinstance(value, np.ndarray):
        value[...] = 0
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            spoil(part)
        if not isinstance(value, tuple):
            value.clear()


def record(loader, epochs):
    """Each epoch's batches, and for every moment its state, epoch and number of batches received."""
    batches, states = [], []
    for epoch in range(epochs):
        batches.append([])
        states.append((loader.state_dict(), epoch, 0))
        for batch in loader:
            batches[-1].append(batch)
            states.append((loader.state_dict(), epoch, len(batches[-1])))
    return batches, states


def check_promises(make_pipe, services=SERVICES, *, seed=7, epochs=2):
    """Check that every service gives the same batches and states, and resumes from every step.

    Returns the batches of each epoch, for the caller to compare with what the pipeline should give.
    """
    with ExitStack() as stack:

        def make(service, seed):
            return stack.enter_context(DataLoader2(make_pipe(), reading_service=service, seed=seed))

        expected, states = record(make(None, seed), epochs + 1)
        states = [json.loads(json.dumps(entry)) for entry in states if entry[1] < epochs]
        for name, make_service in services.items():
            before = global_generators()
            loader = make(make_service(), seed)
            batches, own_states = record(loader, epochs)
            assert_same(batches, expected[:epochs], f"{name} gives other batches")
            assert [entry[0] for entry in own_states] == [entry[0] for entry in states], (
                f"{name}'s states differ"
            )
            assert_same(global_generators(), before, f"{name} moved the caller's generators")
            spoil(batches)
            fresh = make(make_service(), seed + 1)
            for place, (state, epoch, step) in enumerate(states):
                if place not in resumed_places(name, len(states)):
                    continue
                fresh.load_state_dict(state)
                assert (fresh.epoch, fresh.state_dict()) == (epoch, state)
                (rest,), later = record(fresh, 1)
                what = f"{name}, resumed at step {step} of epoch {epoch}"
                assert_same(rest, expected[epoch][step:], what)
                assert [entry[0] for entry in later] == [
                    entry[0] for entry in states[place:][: len(later)]
                ], what
                if step in (1, len(expected[epoch])):
                    assert_same(list(fresh), expected[epoch + 1], f"{what}, the next epoch")
            loader.set_epoch(0)
            assert_same(list(loader), expected[0], f"{name}, after the caller changed its batches")
    return expected[:epochs]
