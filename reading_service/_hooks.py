"""torchdata's `worker_init_fn` and `worker_reset_fn`, which may give each worker another pipeline.

Hooks that leave the pipeline as it is change nothing. If any worker's do change it, each worker runs its own
as one lane. All that this takes is here: the engine only knows that a plan can be `per_worker`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from datapipes._core.base import function_name, kind_of, level_of, plan_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.graph import clone, inputs, walk, walk_all
from datapipes._core.pipe import as_pipe
from datapipes._core.position import Position
from datapipes._core.traits import UNPLANNED, Kind, Level
from datapipes._plan.plan import Plan
from datapipes._plan.sources import contents, forward_epoch
from datapipes._plan.stage_plans import replan_stages
from datapipes._random.global_rng import seed_all
from datapipes._random.seeds import derive
from datapipes._state.digest import digest
from datapipes._torch_shim import IterPipe, TorchIterDataPipe, TorchMapDataPipe
from reading_service._engine.engine import Engine, workers_of
from reading_service._engine.workforce import Workforce
from reading_service._protocol.messages import Job, Setup
from reading_service._ranks.agreement import Terms
from reading_service._ranks.consistency import ConsistencyCheck
from reading_service._ranks.progress import Progress
from reading_service._worker.lanes import BodyReader, read_lane
from reading_service.seed_generator import SeedGenerator

Hook = Callable[..., Any]

_FIRST_OUTPUT = "first output"


@dataclass(frozen=True)
class WorkerInfo:
    """Tells a `worker_init_fn` or `worker_reset_fn` which worker of this rank it runs in."""

    num_workers: int
    worker_id: int


def call_hook(hook: Hook | None, pipe: IterPipe, *args: Any) -> IterPipe:
    """`hook(pipe, *args)`, which must be a pipe; or `pipe` if there is no hook."""
    if hook is None:
        return pipe
    result = hook(pipe, *args)
    if not isinstance(result, TorchIterDataPipe | TorchMapDataPipe):
        name = getattr(hook, "__name__", repr(hook))
        raise TypeError(f"{name} returned {result!r:.100}. It must return the pipe, changed or not.")
    return as_pipe(result)


def check_init_fn(hook: Hook | None) -> Hook | None:
    """Refuse a function that was written for torch's loader."""
    if hook is not None and _takes(hook, 1) and not _takes(hook, 2):
        raise TypeError(
            f"worker_init_fn={function_name(hook)} takes one argument, as torch's worker_init_fn(worker_id) "
            "does. Here it gets (datapipe, worker_info) and returns the pipe; the id is "
            "worker_info.worker_id. If it only seeds, leave it out: the loader seeds every worker. To keep "
            "it as it is, use dataloader2.DataLoader."
        )
    return hook


def _takes(function: Hook, count: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def call_hook_here(hook: Hook | None, pipe: IterPipe, *args: Any) -> IterPipe:
    """Run a worker's hook in the training process, which is then the only worker."""
    return call_hook(hook, pipe, WorkerInfo(1, 0), *args)


def _attributes(root: IterPipe) -> list[tuple[object, object]]:
    """Every pipe with each of its attributes: a hook may set any. The loader overrules seeds."""
    seeding = ("_next_seed", "_last_seed")
    return [
        (pipe, value) for pipe in walk_all(root) for name, value in vars(pipe).items() if name not in seeding
    ]


def _shards(root: IterPipe) -> list[Any]:
    counts = [traits_of(pipe).applied_shard[1] for pipe in walk(root) if level_of(pipe)]
    return [[count for count in counts if count > 1], contents(root)]


def _without_second_point(stage: IterPipe) -> IterPipe:
    """A `sharding_filter()` that a hook adds to a worker's own shard divides nothing, as in torchdata."""
    added = kind_of(stage) is Kind.SHARD and plan_of(stage) is UNPLANNED
    idle = added and traits_of(stage).applied_shard[1] == 1
    divided = idle and any(Level.WORKERS in level_of(earlier) for earlier in walk(stage)[:-1])
    return inputs(stage)[0] if divided else stage


class _HookedReader(BodyReader):
    """In a worker: runs the hooks on `setup.whole`, and reads what they return if the job says so."""

    def __init__(
        self, init_fn: Hook | None, reset_fn: Hook | None, setup: Setup, index: int, count: int
    ) -> None:
        super().__init__(setup, index, count)
        assert setup.whole is not None
        self._init_fn, self._reset_fn, self._info = init_fn, reset_fn, WorkerInfo(count, index)
        self._pipe = self._initial = setup.whole
        self._seed: int | None = None  # of the epoch that the hooks last ran for
        self._unsharded: list[Any] | None = None  # the shards before `init_fn`, once it has run
        self._init_changed = self._changed = False
        self._sharded = False  # the hooks took this worker's shard themselves

    def prepare(self, job: Job) -> None:
        if job.seed != self._seed:
            self._run_hooks(job)
        if job.per_worker:
            forward_epoch(self._pipe, job.epoch)
        else:
            super().prepare(job)

    def _run_hooks(self, job: Job) -> None:
        seed_all(derive(job.seed, job.rank, *job.salt), self._info.worker_id)
        if self._unsharded is None:
            before = _shards(self._initial)
            self._initial, self._init_changed = self._call(self._init_fn, self._initial)
            self._unsharded = before
        seeds = SeedGenerator(job.seed).spawn(job.rank).spawn(self._info.worker_id)
        pipe, changed = self._call(self._reset_fn, self._initial, seeds)
        self._changed, self._sharded = changed or self._init_changed, _shards(pipe) != self._unsharded
        self._pipe = clone(pipe, _without_second_point)
        replan_stages(self._pipe)
        self._seed = job.seed

    def _call(self, hook: Hook | None, pipe: IterPipe, *args: Any) -> tuple[IterPipe, bool]:
        pipe = clone(pipe)
        before = _attributes(pipe)
        result = call_hook(hook, pipe, self._info, *args)
        after = _attributes(result)
        same = len(before) == len(after) and all(a[0] is b[0] and a[1] is b[1] for a, b in zip(before, after))
        return result, not same

    def probe(self) -> bool:
        return self._changed

    def lane(self, job: Job, lane: int, ctx: ReadContext) -> Iterator[tuple[Any, Position]]:
        if not job.per_worker:
            yield from super().lane(job, lane, ctx)
            return
        if not plan_of(self._pipe).is_last:  # a hook's stage after `collate` may keep or change a batch
            ctx = replace(ctx, links=replace(ctx.links, allocate=None))
        unsure = job.positions[lane] is None and not (self._sharded or any(map(level_of, walk(self._pipe))))
        if self._sharded:  # only the ranks are left to divide among
            job = replace(
                job, lanes=job.ranks, positions={job.rank: job.positions[lane]}, salt=(lane, *job.salt)
            )
            lane = job.rank
        for record in read_lane(self._pipe, job, lane, ctx):
            if unsure and ctx.links.report is not None:
                ctx.links.report(_FIRST_OUTPUT, digest(record[0], numbers=True))
                unsure = False
            yield record


class _FirstOutputs(ConsistencyCheck):
    """Also notices workers that all give the same data."""

    def __init__(self, shared: bool, workers: int) -> None:
        super().__init__(shared)
        self._workers = workers
        self._firsts: list[int] = []

    def __call__(self, key: str, value: int) -> None:
        if key != _FIRST_OUTPUT:
            return super().__call__(key, value)
        self._firsts.append(value)
        if value and self._workers > 1 and self._firsts == [value] * self._workers:
            raise RuntimeError(
                "worker_init_fn or worker_reset_fn changed a pipeline that has no sharding point, and all "
                "workers begin with the same output, so each would give every sample. Add sharding_filter()."
            )


class _HookedEngine(Engine):
    """Gives its workers both plans, and learns from them before each pass which one holds."""

    hooked = True

    def _consistency_check(self, shared: bool) -> ConsistencyCheck:
        return _FirstOutputs(shared, self.worker_count)

    def _start_workers(
        self, workforce: Workforce, plan: Plan, ctx: ReadContext, terms: Terms, saved: Progress | None
    ) -> Plan:
        assert self.workers is not None
        usual = self._plan_for(terms.ranks) if plan.per_worker else plan
        own = plan if plan.per_worker else self._plan_for(terms.ranks, per_worker=True)
        make_reader = functools.partial(_HookedReader, self.workers.init_fn, self.workers.reset_fn)
        workforce.start([usual, own], make_reader=make_reader, whole=own.body.root)
        changed = any(workforce.probe(terms.job(), ctx))
        lanes = self._lanes(own, terms.ranks.ranks) if changed else saved and saved.lanes
        if saved and (saved.per_worker, saved.lanes) != (changed, lanes):
            raise ValueError(
                "A worker hook gives each worker its own pipeline, so inside an epoch the state needs the "
                "hooks and the number of workers that it was saved with. Restore them, or call set_epoch."
            )
        return own if changed else usual


def engine_class(pipe: IterPipe) -> type[Engine]:
    """The engine for a pipeline that the reading services have marked."""
    workers = workers_of(pipe)
    hooked = workers is not None and (workers.init_fn is not None or workers.reset_fn is not None)
    return _HookedEngine if hooked else Engine
