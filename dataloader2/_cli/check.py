"""`check`: holds users' own code to the loader's promises, and finds the stage that breaks one.

A trial reads the program in two ways that must agree. If they do not, it is repeated on ever longer
beginnings of the pipeline, and the first that fails ends with the stage at fault.
"""

from __future__ import annotations

import functools
import itertools
import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from tqdm import tqdm

from dataloader2 import DataLoader2
from dataloader2._cli.fingerprints import Fingerprint, difference, fingerprint
from dataloader2._cli.programs import Place, close, load, rebuilt, seed_globally
from dataloader2._cli.report import Report, UsageError, described
from dataloader2.adapter import Shuffle
from dataloader2.graph import find_dps, list_dps, traverse_dps
from datapipes.iter import IterDataPipe, ShardingFilter

Batches = dict[tuple[int, int], Fingerprint]  # by epoch and step

_REMEMBERS = "Make each output follow from its input alone: keep no count, list or cache of earlier items."
_UNSEEDED = (
    "Something there draws without the loader's seeds, or reads the clock or a changing file. Draw from "
    "random, numpy.random or torch, from a generator that the object holds, or through random_map."
)
_SHARED = (
    "Threads share what a function holds. Keep a scratch buffer for each thread, and no count of "
    "earlier items; or use MultiProcessingReadingService."
)
_DRAWS = (
    "Threads share the global generators, so draws from them do not repeat there. Those of random_map do."
)
_PARTS = ("the sampler", "the dataset", "collate_fn")


@dataclass(frozen=True)
class Finding:
    trial: str
    result: str  # "same", "differs", "raises" or "not compared"
    stage: str | None = None
    epoch: int | None = None
    batch: int | None = None
    detail: str = ""
    fix: str = ""

    def __str__(self) -> str:
        where = "" if self.batch is None else f" from batch {self.batch} of epoch {self.epoch}"
        lines = [f"{self.trial}: {self.result}{where}", self.stage and f"Stage: {self.stage}", self.detail]
        return "\n    ".join(filter(None, [*lines, self.fix and f"Fix: {self.fix}"]))


class _Indices:
    def __getitem__(self, index: Any) -> Any:
        return index


def _unchanged(batch: Any) -> Any:
    return batch


def _stages(pipe: Any) -> list[Any]:
    return [each for each in reversed(list_dps(traverse_dps(pipe))) if isinstance(each, IterDataPipe)]


@dataclass(frozen=True)
class Subject:
    """The program, or its beginning up to the stage numbered `last`. Each reading builds it afresh."""

    program: str
    steps: int
    last: int | None = None

    def build(self, lanes: int) -> Any:
        """Lanes are fixed, since by default their number follows the workers and decides the batches."""
        built = load(self.program)
        if isinstance(built, IterDataPipe):
            built = built if self.last is None else _stages(built)[self.last]
            if DataLoader2(built).explain().startswith("lane"):
                for point in find_dps(traverse_dps(built), ShardingFilter):
                    point.lanes = lanes
        elif self.last is not None and _PARTS[self.last] != "collate_fn":
            changes = {"dataset": _Indices()} if _PARTS[self.last] == "the sampler" else {}
            if not isinstance(built.dataset, torch.utils.data.IterableDataset) or not changes:
                built = rebuilt(built, torch.utils.data.DataLoader, 0, collate_fn=_unchanged, **changes)
        return built

    def beginnings(self) -> Iterable[tuple[str, Subject]]:
        built = load(self.program)
        if not isinstance(built, IterDataPipe):
            first = isinstance(built.dataset, torch.utils.data.IterableDataset)
            for last in range(first, len(_PARTS)):
                yield _PARTS[last], Subject(self.program, self.steps, last)
            return
        items = self.steps * (DataLoader2(built).batch_size or 1)
        for last, stage in enumerate(_stages(built)):
            yield DataLoader2(stage).stats().stages[-1].name, Subject(self.program, items, last)

    def _read(self, batches: Iterable[Any], epoch: int = 0, start: int = 0) -> Batches:
        steps = range(start, self.steps)
        return {(epoch, step): fingerprint(batch) for step, batch in zip(steps, batches)}

    def plain_loop(self, seed: int = 0, workers: int = 0) -> Batches:
        built = self.build(lanes=1)
        seed_globally(seed)
        if isinstance(built, IterDataPipe):
            return self._read(Shuffle(False)(built))
        context = "fork" if workers else None  # torch's workers could not import the program
        return self._read(
            rebuilt(built, torch.utils.data.DataLoader, workers, multiprocessing_context=context)
        )

    def draws(self) -> bool:
        """Whether the values follow the seeds. The order of a loader's samples does so in any case."""
        built = self.build(lanes=1)
        if isinstance(built, IterDataPipe) or isinstance(built.dataset, torch.utils.data.IterableDataset):
            return self.plain_loop(0) != self.plain_loop(1)

        def values(seed: int) -> Batches:
            fresh = self.build(lanes=1)
            batched = fresh.batch_sampler is not None
            keys = list(itertools.islice(fresh.batch_sampler if batched else fresh.sampler, self.steps))
            seed_globally(seed)
            order = {"batch_sampler" if batched else "sampler": keys}
            return self._read(rebuilt(fresh, torch.utils.data.DataLoader, 0, **order))

        return values(0) != values(1)

    def like_plain_loop(self, workers: int = 0) -> Batches:
        built = self.build(lanes=1)
        seed_globally(0)
        loader = Place(workers).loader(Shuffle(False)(built) if isinstance(built, IterDataPipe) else built)
        return self._read(loader)

    def epochs(self, place: Place, resumed: bool = False) -> Batches:
        """Two epochs. If `resumed`, a fresh program takes over in the middle of the second."""
        loader = place.loader(self.build(lanes=2))
        try:
            batches = self._read(loader)
            loader.set_epoch(1)
            stop = max(1, len(batches) // 2) if resumed else self.steps
            batches |= self._read(itertools.islice(iterator := iter(loader), stop), 1)
            if resumed and (1, stop - 1) in batches:
                state = loader.state_dict()
                del iterator
                close(loader)
                loader = place.loader(self.build(lanes=2))
                loader.load_state_dict(state)
                batches |= self._read(loader, 1, stop)
            return batches
        finally:
            close(loader)


Reading = Callable[[Subject], Batches]


def _trial(subject: Subject, name: str, read: Reading, reference: Reading, fix: str) -> Finding:
    try:
        got, wanted = read(subject), reference(subject)
    except UsageError:
        raise
    except Exception as error:
        return Finding(name, "raises", detail=described(error))
    if got == wanted:
        return Finding(name, "same")
    step = min(step for step in got | wanted if got.get(step) != wanted.get(step))
    stage = None
    for stage, beginning in subject.beginnings() if subject.last is None else ():  # noqa: B007
        if _trial(beginning, name, read, reference, fix).result == "differs":
            break
    return Finding(name, "differs", stage, *step, difference(got.get(step), wanted.get(step)), fix)


def _findings(subject: Subject) -> Iterable[Finding]:
    def on(place: Place, resumed: bool = False) -> Reading:
        return lambda each: each.epochs(place, resumed)

    built, here, processes = load(subject.program), functools.cache(on(Place())), Place(2)
    yield (twice := _trial(subject, "Two runs with one seed", on(Place()), here, _UNSEEDED))
    if twice.result != "same":
        return  # every other trial would only say so again
    draws = subject.draws()
    # Under torch's interface, an IterableDataset's batches follow the number of workers.
    stream = not isinstance(built, IterDataPipe) and isinstance(
        built.dataset, torch.utils.data.IterableDataset
    )
    for workers in (0, 2) if stream and hasattr(os, "fork") else (0,):
        name = "Beside a plain loop" if not workers else f"Beside torch's loader, {processes}"
        if draws:
            yield Finding(
                name, "not compared", detail="It draws random numbers, which a loader seeds itself."
            )
        else:
            ours = functools.partial(Subject.like_plain_loop, workers=workers)
            yield _trial(
                subject, name, ours, functools.partial(Subject.plain_loop, workers=workers), _REMEMBERS
            )
    yield _trial(subject, "Resumed in process", on(Place(), True), here, _REMEMBERS)
    if not stream:
        yield _trial(subject, f"On {processes}", on(processes), here, _REMEMBERS)
    yield _trial(
        subject, f"Resumed on {processes}", on(processes, True), on(processes) if stream else here, _REMEMBERS
    )
    if isinstance(built, IterDataPipe):
        found = _trial(subject, f"On {Place(2, 'threads')}", on(Place(2, "threads")), here, _SHARED)
        yield (
            Finding(found.trial, "not compared", found.stage, detail=_DRAWS)
            if draws and found.result == "differs"
            else found
        )


def run(options: Namespace) -> Report:
    trials = _findings(Subject(options.program, options.batches))
    findings = list(tqdm(trials, "Checking", unit=" trials", delay=2, leave=False, disable=None))
    faults = sum(finding.result in ("differs", "raises") for finding in findings)
    summary = f"{faults} of {len(findings)} trials failed." if faults else "No fault found."
    summary += f" Each compared up to {options.batches} batches of an epoch."
    facts = {"faults": faults, "trials": [asdict(finding) for finding in findings]}
    return Report(facts, "\n".join([*map(str, findings), summary]), bool(faults))
