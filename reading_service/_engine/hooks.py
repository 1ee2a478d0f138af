"""`worker_init_fn` and `worker_reset_fn`: runs them in a worker and finds out what they did."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from datapipes._core.facts import annotate
from datapipes._core.global_state import seed_all
from datapipes._core.graph import all_inputs, clone, walk
from datapipes._core.head import level_of
from datapipes._core.pipe import as_pipe
from datapipes._core.seeds import derive
from datapipes._core.torch_shim import TorchIterDataPipe, TorchMapDataPipe
from reading_service._engine.protocol import Job, Setup
from reading_service._plan.sources import contents
from reading_service.seed_generator import SeedGenerator


@dataclass(frozen=True)
class WorkerInfo:
    """Tells a `worker_init_fn` or `worker_reset_fn` which worker of this rank it runs in."""

    num_workers: int
    worker_id: int


def call_hook(hook: Callable[..., Any] | None, pipe: Any, *args: Any) -> Any:
    """`hook(pipe, *args)`, which must be a pipe; or `pipe` if there is no hook."""
    if hook is None:
        return pipe
    result = hook(pipe, *args)
    if not isinstance(result, TorchIterDataPipe | TorchMapDataPipe):
        name = getattr(hook, "__name__", repr(hook))
        raise TypeError(f"{name} returned {result!r:.100}. It must return the pipe, changed or not.")
    return as_pipe(result)


def _attributes(root: Any) -> list[tuple[Any, ...]]:
    pipes = walk(root, all_inputs)
    return [
        (pipe, name, value) for pipe in pipes for name, value in vars(pipe).items() if name != "_next_seed"
    ]


def _shares(root: Any) -> list[Any]:
    counts = [vars(pipe).get("num_of_instances", 1) for pipe in walk(root) if level_of(pipe)]
    return [[count for count in counts if count > 1], contents(root)]


class Hooks:
    """One worker's own pipeline, as its hooks made it."""

    def __init__(self, setup: Setup, info: WorkerInfo) -> None:
        self._setup, self._info = setup, info
        self._initial: Any = None
        self._seed: int | None = None
        self._init_changed = self.changed = False
        self.sharded = False  # the hooks took this worker's share themselves
        self.pipe: Any = None

    def prepare(self, job: Job) -> None:
        if job.seed == self._seed:
            return
        setup, info = self._setup, self._info
        seed_all(derive(job.seed, job.rank, *job.salt), info.worker_id)
        if self._initial is None:
            self._unsharded = _shares(setup.whole)
            self._initial, self._init_changed = self._call(setup.init_fn, setup.whole)
        seeds = SeedGenerator(job.seed).spawn(job.rank).spawn(info.worker_id)
        pipe, changed = self._call(setup.reset_fn, self._initial, seeds)
        self.changed = changed or self._init_changed
        self.sharded = _shares(pipe) != self._unsharded
        self.pipe = clone(pipe)
        # Stages keep the slots that the training process knows; the hooks' own are left out of statistics.
        known = {id(stage): vars(stage).get("_facts") for stage in walk(self.pipe)}
        for stage in annotate(self.pipe):
            facts = stage._facts
            slot = known[id(stage)].slot if known[id(stage)] else -2 - facts.slot
            vars(stage)["_facts"] = type(facts)(slot, facts.number, facts.run_length)
        self._seed = job.seed

    def _call(self, hook: Callable[..., Any] | None, pipe: Any, *args: Any) -> tuple[Any, bool]:
        pipe = clone(pipe)
        before = _attributes(pipe)
        result = call_hook(hook, pipe, self._info, *args)
        after = _attributes(result)
        same = len(before) == len(after) and all(a[0] is b[0] and a[2] is b[2] for a, b in zip(before, after))
        return result, not same
