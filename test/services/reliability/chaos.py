"""Reads generated pipelines under random faults, and compares every batch and state with a calm run.

    python test/services/reliability/chaos.py --faults 1000 --seed 1

The seed decides the pipelines and the faults. What a worker is doing when it is killed is left to chance.
With --results, a run goes on where the last one with its seed stopped, and --faults counts those of all
seeds. So it can be cut into pieces with --seconds, and pieces with different seeds can run side by side.
"""

import argparse
import functools
import gc
import json
import math
import os
import random
import signal
import time
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import torch
from chaos_faults import BROKEN, STUCK, STUCK_TAIL, TRAPS, Keeper, Traps, serve_numbers
from chaos_pipelines import generate
from reliability_helpers import in_process, on_processes, on_threads, workers

from datapipes.testing import same
from reading_service._transport import segments

EPOCHS = 3
OUTSIDE, ABANDON, FORKED = "kill from outside", "abandoned pass", "batch handed to a forked child"
RESTORE, ELSEWHERE, ON_ERROR = "restore", "restore on other workers", "resume with on_error added"
FAULTS = (*TRAPS, OUTSIDE, ABANDON, FORKED, RESTORE, ELSEWHERE, ON_ERROR)
# How often each is tried. A trap counts only if it springs, and a stuck call costs a time-out.
WEIGHTS = {**dict.fromkeys(FAULTS, 2), RESTORE: 4, ELSEWHERE: 1, FORKED: 1, ON_ERROR: 1, BROKEN: 24}
IMPATIENT, SHORT_TIMEOUT = 0.15, 0.2  # the share of pipelines whose calls may stick, and their time-out


class Disturbed:
    """One pipeline's epochs under faults."""

    def __init__(self, build, rng, traps, counts):
        self.build, self.rng, self.traps, self.counts = build, rng, traps, counts
        with in_process(build(tidy=True).pipe) as calm:
            self.expected = [[(batch, calm.state_dict()) for batch in calm] for _ in range(EPOCHS)]
        self.made, self.impatient = build(), rng.random() < IMPATIENT
        possible = {STUCK: self.impatient, STUCK_TAIL: self.impatient, BROKEN: self.made.source == "download"}
        self.faults = [fault for fault in FAULTS if possible.get(fault, True)]
        self.kept, self.keepers, self.restores = [], [], 0
        self.loader = self.new_loader()
        self.epoch, self.step, self.batches = 0, 0, iter(self.loader)
        self.saved = self.checkpoint()

    def new_loader(self):
        count, timeout = self.rng.randint(1, 3), SHORT_TIMEOUT if self.impatient else 60
        options = self.rng.choice([{}, {}, {"persistent_workers": True}, {"prefetch_next_epoch": True}])
        if self.made.threads_too and self.rng.random() < 0.1:
            return on_threads(self.made.pipe, count, timeout, **options)
        # Faults come so thick that several may hit one position.
        return on_processes(self.made.pipe, count, timeout, max_restarts=50, **options)

    def end_loader(self):
        self.counts["workers replaced"] += self.loader.stats().restarts
        self.loader.shutdown()

    def checkpoint(self):
        return json.loads(json.dumps(self.loader.state_dict())), self.epoch, self.step

    def restore(self, checkpoint):
        state, self.epoch, self.step = checkpoint
        self.loader.load_state_dict(state)
        self.batches = iter(self.loader)

    def next_batch(self):
        """A busy machine may time out by itself, which must do as little harm."""
        for _ in range(50):
            try:
                return next(self.batches, None)
            except TimeoutError:
                if not self.impatient:
                    raise
                self.traps.release()
                self.counts["time-outs"] += 1
                self.restore(self.checkpoint())
        raise AssertionError("The loader keeps timing out.")

    def run(self):
        try:
            while self.epoch < EPOCHS:
                self.take_step()
        finally:
            self.end_loader()
            intact = [keeper.finish() for keeper in self.keepers]
        assert all(intact), "A batch has changed in a forked child."
        assert all(same(batch, wanted) for batch, wanted in self.kept), "A kept batch has changed."

    def take_step(self):
        batch, expected, rng = self.next_batch(), self.expected[self.epoch], self.rng
        where = f"batch {self.step} of epoch {self.epoch}"
        if batch is None:
            assert self.step == len(expected), f"The data ended at {where}."
            return self.next_epoch()
        assert self.step < len(expected), f"There is no {where}."
        wanted, state = expected[self.step]
        assert same(batch, wanted), f"{where} is {batch}, not {wanted}."
        assert self.loader.state_dict() == state, f"The state after {where} differs."
        self.counts["batches compared"] += 1
        self.step += 1
        if rng.random() < 0.2:
            self.kept.append((batch, wanted))
            self.saved = self.checkpoint()
        if rng.random() < 0.6:
            (fault,) = rng.choices(self.faults, [WEIGHTS[fault] for fault in self.faults])
            self.counts[fault] += bool(self.cause(fault, batch, wanted))

    def next_epoch(self):
        self.epoch, self.step, self.batches = self.epoch + 1, 0, iter(self.loader)

    def cause(self, fault, batch, wanted):
        """Return whether it has happened."""
        if fault in TRAPS:
            return self.traps.arm(fault)
        if fault == OUTSIDE:
            with suppress(ProcessLookupError, ValueError, ZeroDivisionError):  # it has just been replaced
                alive = workers()
                os.kill(alive[self.step % len(alive)].pid, signal.SIGKILL)
                return True
        elif fault == ABANDON and self.rng.random() < 0.3:
            self.next_epoch()
            return True
        elif fault == FORKED:
            self.keepers.append(Keeper(batch, wanted))
            return True
        elif fault == ON_ERROR and not self.impatient:
            self.resume_with_on_error()
            return True
        elif fault in (RESTORE, ELSEWHERE) and self.restores < 24:
            if fault == ELSEWHERE:
                self.end_loader()
                self.loader = self.new_loader()
            self.restore(self.saved)
            self.restores += 1
            return True
        return False

    def resume_with_on_error(self):
        """On a second loader, since later epochs are planned for skips and may differ."""
        pipe = self.build(on_error="skip").pipe
        with on_processes(pipe, int(self.rng.random() < 0.3), 60, max_restarts=50) as loader:
            loader.load_state_dict(self.loader.state_dict())
            rest, wanted = list(loader), [batch for batch, _ in self.expected[self.epoch][self.step :]]
        assert same(rest, wanted), f"With on_error, the rest after {self.step} is {rest}, not {wanted}."
        self.counts["batches compared"] += len(rest)


def total(counts):
    return sum(counts[fault] for fault in FAULTS)


def run(seed, counts, goes_on):
    """Add pipelines of this seed to `counts`, which says how many it has had, while `goes_on()`."""
    traps = Traps()
    with ExitStack() as stack:
        traps.install(stack)
        server = serve_numbers(traps, stack)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(mock.patch("datapipes._core.skips._log"))
        # Only waits are shortened: before a retry, and for a worker that is going to be killed or left.
        stack.enter_context(mock.patch("datapipes._errors.retry.FIRST_PAUSE", 0.002))
        for backend in ("processes", "threads"):
            stack.enter_context(mock.patch(f"reading_service._transport.{backend}._GRACE_SECONDS", 0.05))
        while goes_on():
            name = f"{seed}/{counts['pipelines']}"
            build, rng = functools.partial(generate, name, traps, server), random.Random(f"faults of {name}")
            anonymous = segments.has_anonymous_memory() and rng.random() < 0.8
            try:
                with mock.patch.object(segments, "has_anonymous_memory", return_value=anonymous):
                    (disturbed := Disturbed(build, rng, traps, counts)).run()
                traps.clear(counts)
            except Exception as error:
                counts["FAILURES"] += 1
                raise AssertionError(f"Pipeline {name}:\n{in_process(build().pipe).explain()}") from error
            counts.update(["pipelines", f"pipelines on a source of the kind: {disturbed.made.source}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=math.inf, help="begin no pipeline after so long")
    parser.add_argument("--results", type=Path, help="a folder that keeps the counts of each seed")
    options, start = parser.parse_args(), time.monotonic()
    folder, counts = options.results, Counter()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        own = folder / f"seed-{options.seed}.json"
        counts.update(json.loads(own.read_text()) if own.exists() else {})
    earlier, cpu_start = counts.copy(), sum(os.times()[:4])

    def of_all_seeds():
        counts["seconds"] = earlier["seconds"] + round(time.monotonic() - start)
        counts["CPU seconds"] = earlier["CPU seconds"] + round(sum(os.times()[:4]) - cpu_start)
        if not folder:
            return counts
        own.with_suffix(".part").write_text(json.dumps(counts))
        own.with_suffix(".part").replace(own)
        return sum((Counter(json.loads(path.read_text())) for path in folder.glob("seed-*.json")), Counter())

    def goes_on():
        return total(of_all_seeds()) < options.faults and time.monotonic() - start < options.seconds

    torch.set_num_threads(1)
    gc.freeze()
    try:
        run(options.seed, counts, goes_on)
    finally:
        result = of_all_seeds()
    for name in sorted(result, key=lambda name: (name not in FAULTS, name)):
        print(f"{result[name]:>8,}  {name}")
    if result["FAILURES"]:
        raise SystemExit("An earlier piece has failed.")
    print(f"{total(result):,} of {options.faults:,} faults, and no difference")


if __name__ == "__main__":
    main()
