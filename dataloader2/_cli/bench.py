"""`bench`: how quickly a program's batches come on each service."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from tqdm import tqdm

from dataloader2._cli.programs import Place, close, cores, load
from dataloader2._cli.report import Report, described, table
from datapipes.iter import IterDataPipe

# More workers must gain this much to be proposed, since they take memory and cores from the training.
_GAIN = 1.1


@dataclass(frozen=True)
class Trial:
    place: Place
    rate: float = 0.0  # batches a second, after the first and with the gaps between epochs
    first: float = 0.0  # seconds to the first batch
    stages: tuple[Any, ...] = ()
    error: str | None = None


def _endless(loader: Any) -> Iterator[None]:
    while True:
        empty = True
        for _ in loader:
            empty = False
            yield
        if empty:
            raise ValueError("An epoch gave no batch.")


def _trial(program: str, place: Place, seconds: float) -> Trial:
    loader = place.loader(load(program))
    try:
        asked, batches, count = perf_counter(), _endless(loader), 0
        next(batches)
        started = now = perf_counter()
        while not count or now - started < seconds:
            next(batches)
            count, now = count + 1, perf_counter()
        return Trial(place, count / (now - started), started - asked, loader.stats().stages)
    except Exception as error:
        return Trial(place, error=described(error))
    finally:
        close(loader)


def _places(threads: bool) -> list[Place]:
    """Threads may only be waiting, so more of them are tried than there are cores."""
    counts = sorted({2**power for power in range(cores().bit_length())} | {cores()})
    places = [Place(), *map(Place, counts)]
    return places + [Place(count, "threads") for count in [*counts, 4 * cores()] if threads and count > 1]


def run(options: Namespace) -> Report:
    program = load(options.program)
    places = tqdm(
        _places(isinstance(program, IterDataPipe)), "Timing", unit=" trials", leave=False, disable=None
    )
    trials = [_trial(options.program, place, options.seconds) for place in places]
    if error := trials[0].error:
        return Report({"error": error}, error, fault=True)
    quickest = max(trial.rate for trial in trials)
    best = min(
        (trial for trial in trials if trial.rate * _GAIN >= quickest),
        key=lambda t: (t.place.workers, -t.rate),
    )
    slowest = max(trials[0].stages, key=lambda stage: stage.seconds)
    share = slowest.seconds / (sum(stage.seconds for stage in trials[0].stages) or 1)
    rows = [(t.place, f"{t.rate:,.1f}", f"{t.first * 1000:,.0f} ms") for t in trials if not t.error]
    lines = [
        table([("Where", "Batches a second", "First batch"), *rows]),
        *(f"Cannot run on {trial.place}. {trial.error}" for trial in trials if trial.error),
        f"Slowest stage: {slowest.name}, with {share:.0%} of the work",
        f"Use: {best.place.line(program)}",
    ]
    facts = {
        "trials": [
            {
                "where": str(t.place),
                "batches_per_second": t.rate,
                "first_batch_seconds": t.first,
                "error": t.error,
            }
            for t in trials
        ],
        "slowest_stage": slowest.name,
        "line": best.place.line(program),
    }
    return Report(facts, "\n".join(lines))
