"""Runs a pipeline in a set-up, and turns what it gives into plain JSON."""

import functools
import hashlib
import json
import os
import random
import traceback
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from ranks import run_ranks

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from released.inputs import FIXTURES
from released.pipelines import PIPELINES, Parts

SEED = 20
LONGEST = 60  # an output with more characters of JSON is stored as a digest
TIMEOUT = 30


@dataclass(frozen=True)
class Setup:
    lanes: int | None = None
    workers: int = 0
    ranks: int = 1
    start: str | None = None  # the set-up whose pinned state it loads first


SETUPS = {
    "plain": Setup(),  # no loader, and so no state
    "in_process": Setup(),
    "in_process_lanes": Setup(lanes=4),
    "workers": Setup(workers=2),
    "workers_lanes": Setup(lanes=4, workers=2),
    "ranks": Setup(ranks=2),
    "ranks_lanes": Setup(lanes=4, ranks=2),
    "ranks_workers": Setup(workers=2, ranks=2),
    "moved": Setup(start="ranks"),
    "moved_lanes": Setup(lanes=4, start="ranks_lanes"),
}
CASES = [(setup, name) for name, pipeline in PIPELINES.items() for setup in pipeline.setups]


def positions_in(state):
    """The one place that knows a state's encoding."""
    position = json.loads(state["position"].partition(":")[2])
    return position and without_checks(position["positions"])


def without_checks(position):
    """Format 2 ends some positions with a check. All the rest is as in format 1."""
    if isinstance(position, list):
        return [without_checks(part) for part in position if not (isinstance(part, dict) and "check" in part)]
    if isinstance(position, dict):
        return {key: without_checks(part) for key, part in position.items()}
    return position


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def digest(value, length):
    return hashlib.sha256(compact(value).encode()).hexdigest()[:length]


@functools.cache
def fixtures():
    """The stored lines, by set-up and pipeline."""
    lines = [
        json.loads(line)
        for path in sorted(FIXTURES.glob("*.jsonl"))
        for line in path.read_text().splitlines()
    ]
    found = {(line["setup"], line["pipeline"]): line for line in lines}
    assert len(found) == len(lines), "A pipeline has two lines for one set-up."
    return found


@functools.cache
def format_2_states():
    """Each rank's state in format 2, for the lines that have theirs in format 1. It is of the same step."""
    paths = sorted(FIXTURES.glob("format_2/*.jsonl"))
    lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    return {(line["setup"], line["pipeline"]): line["states"] for line in lines}


def _plain(value, place):
    if isinstance(value, torch.Tensor | np.ndarray):
        return {str(value.dtype): value.tolist()}
    if isinstance(value, bytes):
        return "b:" + value.decode("latin-1")
    if isinstance(value, str):
        return value.replace(place.folder, "FOLDER").replace(place.url, "URL")
    if isinstance(value, dict):
        return {key: _plain(each, place) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, place) for each in value]
    if value is None or type(value) in (bool, int, float):
        return value
    raise TypeError(f"An output holds {value!r}, which has no plain form.")


def _shown(output, place, loader=None):
    value = _plain(output, place)
    if len(compact(value)) > LONGEST:
        value = "#" + digest(value, 10)
    return {"padding": value} if loader is not None and loader.is_padding else value


def build(name, place, lanes=None, rank=0):
    return PIPELINES[name].make(Parts(place.folder, place.url, lanes, rank))


def _loader(setup, name, place, rank, seed):
    pipeline, how = PIPELINES[name], SETUPS[setup]
    services = [DistributedReadingService(TIMEOUT, **pipeline.ranks)] if how.ranks > 1 else []
    if how.workers:
        services.append(MultiProcessingReadingService(how.workers, timeout=TIMEOUT, **pipeline.workers))
    service = SequentialReadingService(*services) if len(services) > 1 else next(iter(services), None)
    options = {"reading_service": service, **pipeline.loader()}
    return DataLoader2(build(name, place, how.lanes, rank), seed=seed, **options)


def _plain_loop(name, place):
    kept = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(SEED)
    np.random.seed(SEED)
    torch.manual_seed(SEED)
    try:
        pipe = build(name, place)
        return [[_shown(output, place) for output in pipe] for _ in range(2)]
    finally:
        random.setstate(kept[0])
        np.random.set_state(kept[1])
        torch.set_rng_state(kept[2])


def observe(setup, name, place, rank=0):
    """One rank's length, its outputs in two passes, and its state after each output of epoch 1."""
    if setup == "plain":
        return {"epochs": _plain_loop(name, place)}
    epochs, states = [], []
    with _loader(setup, name, place, rank, SEED) as loader:
        try:
            length = len(loader)
        except TypeError:
            length = None
        if start := SETUPS[setup].start:
            loader.load_state_dict(fixtures()[start, name]["ranks"][0]["state"])
        for _ in range(2):
            epochs.append([])
            wanted = loader.epoch == 1
            for output in loader:
                epochs[-1].append(_shown(output, place, loader))
                if wanted:
                    states.append(loader.state_dict())
    return {"length": length, "epochs": epochs, "states": states}


def resume(setup, name, place, states, rank=0):
    """What a new loader with another seed gives after it has loaded this rank's state."""
    with _loader(setup, name, place, rank, SEED + 1) as loader:
        loader.load_state_dict(states[rank])
        return [_shown(output, place, loader) for output in loader]


def rest_of(setup, pinned):
    """The outputs that follow one rank's pinned state."""
    return pinned["epochs"][0 if SETUPS[setup].start else 1][pinned["step"] :]


def trail(states):
    """A short digest of the positions after each step."""
    return " ".join(digest(positions_in(state), 4) for state in states)


def quietly(function, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*arguments)


def _on_a_rank(rank, folder, calls):
    os.chdir(folder)
    results = {}
    for key, (function, *arguments) in calls.items():
        try:
            results[key] = quietly(function, *arguments, rank)
        except Exception:  # so that one broken pipeline does not hide the others
            results[key] = RuntimeError(f"{key} on rank {rank}:\n{traceback.format_exc()}")
    return results


def on_ranks(place, calls):
    """What each `function(*arguments, rank)` in `calls` gave or raised on two ranks, in one launch."""
    results = run_ranks(_on_a_rank, 2, place.folder, calls, timeout=300) if calls else []
    return {key: [result[key] for result in results] for key in calls}


def checked(results):
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
