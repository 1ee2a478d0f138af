"""What a loader's `stats()` returns."""

from __future__ import annotations

import itertools
import linecache
import os
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import perf_counter

from datapipes._core.base import kind_of, label, plan_of
from datapipes._core.context import ReadContext, Seeds
from datapipes._core.graph import inputs, walk
from datapipes._core.meters import Count
from datapipes._core.scheduled import named_inputs
from datapipes._core.traits import Kind
from datapipes._plan.explain import parts
from datapipes._stages.combine.mixing import Mixer
from datapipes._stages.transform.mapping import Filter
from datapipes._threads.profiling import OWN_WORK, Profile
from reading_service._engine.engine import Engine

__all__ = ["LineStats", "SourceStats", "StageStats", "Stats"]

# Waiting for less than this share of the loop's time is not worth a change.
_NEGLIGIBLE = 0.1
# Workers that are busy for less of the time than this are not what holds the loop up.
_BUSY = 0.5
_LINES_SHOWN = 8
_HANDING_OVER = (
    "starting workers or handing batches over, not a stage. Try larger batches, as tensors or arrays."
)


@dataclass(slots=True)
class LoopTimes:
    """How long the training loop has waited for batches, and worked between them."""

    batches: int = 0
    waited: float = 0.0
    worked: float = 0.0
    starting: float = 0.0  # the part of `waited` that was for the first batches of passes
    _last: float = 0.0

    def start_pass(self) -> None:
        self._last = 0.0

    def delivered(self, asked_at: float) -> None:
        now = perf_counter()
        if self._last:
            self.worked += asked_at - self._last
        else:
            self.starting += now - asked_at
        self.waited += now - asked_at
        self.batches, self._last = self.batches + 1, now

    def verdict(self, blame: Callable[[], str]) -> str:
        """What holds the loop up. `blame` says which part of the loader, if it is the loader."""
        if not self.batches:
            return "none yet; read some batches."
        steady = self.waited - self.starting
        if steady >= _NEGLIGIBLE * (steady + self.worked):
            return blame()
        keeps_up = "the training loop. The loader keeps up, so it is not the limit."
        if self.starting < _NEGLIGIBLE * self.worked:
            return keeps_up
        return f"{keeps_up} Only the starts of epochs took time: {self.starting:.3f} s."


@dataclass(frozen=True)
class StageStats:
    """One stage, summed over this rank's workers. `seconds` leaves out the stages before it."""

    name: str
    part: str  # "head", "body" or "tail"
    items_in: int
    items_out: int
    seconds: float
    skipped: int
    dropped: int
    hits: int = 0  # the items that a cache had


@dataclass(frozen=True)
class SourceStats:
    """One source of a `blend` or a `mix`. Items that workers have loaded ahead may be counted already."""

    items: int  # that this rank has loaded
    share: float  # of all that it has loaded from that blend or mix
    # How far into the source a blend has come, with all ranks and before any resume: 1.5 is once and a half.
    laps: float | None  # None for a mix, and for a source without a length


@dataclass(frozen=True)
class LineStats:
    """One line of your code, with the libraries that it calls, as `profile()` saw it."""

    file: str
    line: int
    function: str
    seconds: float  # an estimate, summed over this rank's workers
    share: float  # of the time in which they were busy


def _lines(profile: Profile) -> tuple[tuple[LineStats, ...], float]:
    """The costliest first, and all the busy time that was sampled."""
    seconds = profile.read()
    busy = sum(seconds.values())
    rows = [LineStats(*line, spent, spent / busy) for line, spent in seconds.items() if line != OWN_WORK]
    return tuple(sorted(rows, key=lambda row: -row.seconds)), busy


def _line_table(lines: tuple[LineStats, ...], busy: float) -> list[str]:
    shown, others = lines[:_LINES_SHOWN], lines[_LINES_SHOWN:]
    places = [f"{_short_path(row.file)}:{row.line} in {row.function}" for row in shown]
    width = max(map(len, places), default=0)
    rows = [
        (row.share, f"{place:<{width}}  {textwrap.shorten(linecache.getline(row.file, row.line), 70)}")
        for row, place in zip(shown, places)
    ]
    if others:
        rows.append((sum(row.share for row in others), f"{len(others)} more in stats().lines"))
    rows.append((max(0.0, 1 - sum(row.share for row in lines)), "the loader's own work"))
    return [f"Of {busy:.3f} s of sampled work:", *(f"{share:6.1%}  {text}".rstrip() for share, text in rows)]


def _short_path(file: str) -> str:
    return file.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def _sources(engine: Engine, out: dict[int, int]) -> dict[str, SourceStats]:
    found: dict[str, SourceStats] = {}
    for stage in reversed(engine.plan.pipes):
        named = named_inputs(stage)
        mixed = inputs(stage) if isinstance(stage, Mixer) else []
        sources = named or {f"{place}: {label(walk(each)[0])}": each for place, each in enumerate(mixed, 1)}
        total = sum(out[plan_of(source).node] for source in sources.values())
        for name, source in sources.items():
            node = plan_of(source).node
            index = ReadContext(Seeds(0)).index(source, holes=True) if named else None
            laps = engine.tally[node].furthest / index.length if index and index.length else None
            names = (name if copy == 1 else f"{name} ({copy})" for copy in itertools.count(1))
            unused = next(each for each in names if each not in found)
            found[unused] = SourceStats(out[node], out[node] / (total or 1), laps)
    return found


@dataclass(frozen=True)
class Stats:
    """This rank's work since the loader was made.

    `skipped` counts `on_error`'s samples, and `padded` the steps that `uneven="pad"` added. `dropped` counts
    what `drop_last`, `uneven="drop"` (a lower bound where lengths are unknown) and any other stage have left
    out; what a `filter` has is only in its own row of `stages`. A packer's `too_long` adds to `dropped` or
    `truncated`. `sources` has those of each `blend` and `mix`, by name. After
    the loader's `profile()`, `lines` has the lines of your code that took the time, the costliest first.

    >>> from dataloader2 import DataLoader2
    >>> from datapipes.iter import IterableWrapper
    >>> loader = DataLoader2(IterableWrapper(range(5)).batch(2, drop_last=True))
    >>> list(loader), loader.stats().dropped
    ([[0, 1], [2, 3]], 1)
    """

    stages: tuple[StageStats, ...]
    batches: int
    wait_seconds: float  # that the loop spent inside `next()`
    loop_seconds: float  # and outside it, between two batches of a pass
    skipped: int
    dropped: int
    padded: int
    restarts: int
    bottleneck: str
    truncated: int = 0
    sources: dict[str, SourceStats] = field(default_factory=dict)
    lines: tuple[LineStats, ...] = ()
    sampled_seconds: float = 0.0  # of work, on those lines and in the loader's own code

    @classmethod
    def of(cls, engine: Engine, batches: int, waited: float, busy: float, starting: float = 0.0) -> Stats:
        plan, out = engine.plan, dict[int, int]()
        for stage in plan.pipes:
            node = plan_of(stage).node
            out[node] = engine.tally[node].items
            never_ran = not out[node] and not engine.tally[node].seconds
            if never_ran and inputs(stage) and kind_of(stage) not in (Kind.ITEM, Kind.BATCH):
                # It was only arithmetic on indices, or the engine did its work.
                taken = engine.tally[plan_of(plan.outlet).node].items if stage in plan.tail else None
                out[node] = taken or out[plan_of(inputs(stage)[0]).node]
        stages, elsewhere, dropped = [], [], engine.uneven.dropped
        for stage, part in parts(plan):
            node = plan_of(stage).node
            count = engine.tally[node]
            seconds = (
                0.0 if kind_of(stage) is Kind.TRANSPARENT else max(0.0, count.seconds)
            )  # a prefetch only waits
            items_in = sum(out[plan_of(source).node] for source in inputs(stage))
            counted = count.skipped, count.dropped, count.hits
            stages.append(StageStats(label(stage), part, items_in, out[node], seconds, *counted))
            dropped += 0 if isinstance(stage, Filter) else count.dropped
            read_here = part == "head" and (plan.body.supplied or bool(plan.supplied))
            elsewhere.append(engine.worker_count > 0 and part != "tail" and not read_here)
        skipped = sum(row.skipped for row in stages)
        times = LoopTimes(batches, waited, busy, starting)
        verdict = times.verdict(lambda: _bottleneck(engine, stages, elsewhere, waited))
        return cls(
            tuple(stages),
            batches,
            waited,
            busy,
            skipped,
            dropped,
            engine.uneven.padded,
            engine.restarts,
            verdict,
            sum(count.truncated for count in list(engine.tally.values())),
            _sources(engine, out),
            *_lines(engine.tally.profile),
        )

    def __str__(self) -> str:
        width = max(len(row.name) for row in self.stages)
        lines = [f"{'stage':<{width}}  part {'in':>11} {'out':>11} {'own time':>11}"]
        lines += [
            f"{row.name:<{width}}  {row.part} {row.items_in:>11,} {row.items_out:>11,} {row.seconds:>9.3f} s"
            + "".join(
                f", {name} {n:,}" for name in ("skipped", "dropped", "hits") if (n := getattr(row, name))
            )
            for row in self.stages
        ]
        lines += [
            f"source {name}: {source.items:,} items, {source.share:.1%}"
            + ("" if source.laps is None else f", {source.laps:.3f} laps")
            for name, source in self.sources.items()
        ]
        if self.sampled_seconds:
            lines += _line_table(self.lines, self.sampled_seconds)
        lines += [
            f"{self.batches:,} batches; the loop waited {self.wait_seconds:.3f} s"
            f" and worked {self.loop_seconds:.3f} s",
            f"skipped {self.skipped:,}, dropped {self.dropped:,}, padded {self.padded:,},"
            f" restarts {self.restarts:,}" + f", truncated {self.truncated:,}" * bool(self.truncated),
            f"Bottleneck: {self.bottleneck}",
        ]
        return "\n".join(lines)


def dataset_stats(
    counts: dict[str, Count], times: LoopTimes, workers: int, restarts: int, profile: Profile
) -> Stats:
    """For `DataLoader`, whose stages are its dataset and its `collate_fn`."""
    taken = [0, *(count.items for count in counts.values())]
    stages = [
        StageStats(name, "body", items_in, count.items, count.seconds, 0, 0)
        for (name, count), items_in in zip(counts.items(), taken)
    ]

    def blame() -> str:
        slowest = max(stages, key=lambda stage: stage.seconds).name
        if workers and sum(stage.seconds for stage in stages) < _BUSY * workers * times.waited:
            return _HANDING_OVER
        return f"{slowest}. Try more than num_workers={workers}, or make it cheaper."

    verdict = times.verdict(blame)
    stats = Stats(tuple(stages), times.batches, times.waited, times.worked, 0, 0, 0, restarts, verdict)
    lines, sampled = _lines(profile)
    return replace(stats, lines=lines, sampled_seconds=sampled)


def _bottleneck(engine: Engine, stages: list[StageStats], elsewhere: list[bool], waited: float) -> str:
    workers = max(1, engine.worker_count)
    row, remote = max(zip(stages, elsewhere), key=lambda pair: pair[0].seconds / (workers if pair[1] else 1))
    if not engine.worker_count:
        return (
            f"{row.name}. Try workers: MultiProcessingReadingService, or ThreadedReadingService if it waits."
        )
    if not remote:
        move = "Move it before the first stage of the tail" if row.part == "tail" else "Shard before it"
        return f"{row.name}, in the training process. {move}, so that the workers share it."
    if sum(stage.seconds for stage, far in zip(stages, elsewhere) if far) < _BUSY * workers * waited:
        return _HANDING_OVER
    if row.part == "head" and not engine.plan.body.indexed:
        return f"{row.name}, which every worker repeats. Put sharding_filter() before it."
    return f"{row.name}, in the workers. Try more than {workers} of them, or make it cheaper."
