"""Makes the parts of a cut graph ready to run: a body for the workers, and a tail that reads it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from datapipes._core.cursor import Cursor, Position
from datapipes._core.cut import ITEM_KINDS, Cut, is_indexed, may_skip, replicable, runs_user_code
from datapipes._core.graph import (
    Facts,
    Kind,
    clone,
    inputs,
    kind_of,
    label,
    replace_inputs,
    shallow_copy,
    walk,
)
from datapipes._core.head import Level, is_dispatch, level_of
from datapipes._core.pipe import IterDataPipe
from datapipes._core.run import Run
from datapipes._core.torch_shim import TorchIterDataPipe
from datapipes.iter.batching import Collator, collates_by_default
from datapipes.iter.prefetching import Prefetcher
from reading_service._plan.placement import Placement


class Outlet(IterDataPipe[Any]):
    """Stands for a stream that is made in another place: the body, as the tail sees it, or a head."""

    _stage_kind = Kind.SOURCE
    _stage_name = "wait"
    _facts = Facts(-1, 0, 1)
    length: int | None = None

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The length is unknown until it is read. If you know it, add set_length(n).")
        return self.length

    def _cursor(self, run: Run, at: Position) -> Cursor:
        assert run.supply is not None
        return run.supply(run, at)


@dataclass
class Body:
    """What a worker needs of a plan."""

    root: Any  # the last stage
    head: Any = None  # the rest is for item pipelines
    stages: list[Any] = field(default_factory=list)
    task_size: int = 1
    itemwise: bool = True  # a task gives its items one by one, not one batch
    drops: bool = False
    shared_head: bool = False  # all ranks read one head, and take turns
    indexed: bool = False
    fed: bool = False  # the training process reads the head

    @property
    def lanes(self) -> bool:
        return self.head is None


class Plan(Cut):
    """A cut pipeline, with its body and its tail ready to run.

    `threads` says that workers share this process. `per_worker` forces one lane per worker, for
    pipelines that a `worker_init_fn` rebuilds.
    """

    def __init__(self, pipe: Any, *, workers: bool, threads: bool = False, per_worker: bool = False) -> None:
        super().__init__(pipe, per_worker)
        for stage in self.pipes:
            if isinstance(stage, Placement):
                stage.setting = None  # it stays in this process
        self.feeds = {
            stage._facts.slot: [found._facts.slot for found in inputs(stage)] for stage in self.pipes
        }
        self._threads = threads
        self.supplied: dict[int, Any] = {}  # by slot of a lane's sharding point: the head read for it here
        self.held_back: Any = None  # a stage that keeps the whole body in the training process

        trunk, start, end = self.trunk, self.start, self.end
        hoisted = []
        if start is None:
            self.body = self._lane_body(trunk[end - 1], per_worker)
        else:
            self.body = self._item_body(trunk, start, end)
            if not workers:  # tasks have no place for a `prefetch`, so it reads ahead of all of them
                hoisted = [stage for stage in trunk[start:end] if isinstance(stage, Prefetcher)][-1:]
        if isinstance(self.body.root, Collator):
            self.body.root._is_last = True
        self._attach([*hoisted, *self.tail])

    def _item_body(self, trunk: list[Any], start: int, end: int) -> Body:
        base = trunk[start - 1]
        at_point = kind_of(base) is Kind.SHARD
        # The tasks do the point's dividing. It stays only for a share that the user has applied by hand.
        head = base.datapipe if at_point and base.num_of_instances == 1 else base
        stages = [stage for stage in trunk[start:end] if kind_of(stage) is not Kind.PASS]
        sizes = [stage.batch_size for stage in stages if kind_of(stage) is Kind.BATCH]
        following = [stage for stage in trunk[end:] if kind_of(stage) is not Kind.PASS][:1]
        drops = may_skip(head) or any(kind_of(stage) is Kind.ITEM and stage._drops for stage in stages)
        if drops and not sizes and following and kind_of(following[0]) is Kind.BATCH:
            task_size = following[0].batch_size
        else:
            task_size = math.prod(sizes)
        indexed = not is_dispatch(base) and is_indexed(head)
        fed = not indexed and (is_dispatch(base) or not self._divided(base) or self._read_once(head))
        shared = at_point and level_of(base) is not Level.WORKERS
        body = Body(trunk[end - 1], head, stages, task_size, not sizes, drops, shared, indexed, fed)
        used = walk(body.root)
        if sizes and collates_by_default(body.root) and not any(map(runs_user_code, used)):
            for source in used:
                if kind_of(source) is Kind.SOURCE and "deepcopy" in vars(source):
                    source.deepcopy = False  # collate copies anyway, and nothing before it changes an item
        return body

    def _lane_body(self, root: Any, per_worker: bool) -> Body:
        for stage in walk(root):
            if self._divided(stage) and self._acts_per_rank(stage):
                self.held_back = stage  # on a branch, where no tail can reach it
            if kind_of(stage) is Kind.SHARD and self._divided(stage) and not per_worker:
                head = stage.datapipe
                if is_dispatch(stage) or (not is_indexed(head) and self._read_once(head)):
                    self.supplied[stage._facts.slot] = head
        for stage in self.points:
            if stage._facts.slot in self.supplied:
                stage._supplied = True
        return Body(root)

    def _read_once(self, head: Any) -> bool:
        """Threads share the global generators, so their copies of a head that draws would disagree."""
        return any(
            getattr(stage, "_read_once", False) is True
            or not replicable(stage)
            or kind_of(stage) is Kind.DEVICE
            or (self._threads and runs_user_code(stage))
            for stage in walk(head)
        )

    def _attach(self, tail: list[Any]) -> None:
        """Make `reader`, a copy of the tail on top of `outlet`. The graph under `output` stays whole."""
        self.outlet = Outlet()
        self.reader: Any = self.outlet
        self.tail_copies = []
        for stage in tail:
            twin = shallow_copy(stage)
            # A run of seeded items would hide the body's position behind an earlier one.
            vars(twin)["_facts"] = dataclasses.replace(stage._facts, run_length=1)
            replace_inputs(twin, lambda found: self.reader if isinstance(found, TorchIterDataPipe) else found)
            if not isinstance(twin, Placement):
                self.reader = twin
                self.tail_copies.append(twin)

    def for_workers(self) -> Body:
        """The body, without the heads that are read here and may not even be picklable."""
        body = self.body
        twins: dict[int, Any] = {}

        def cut(stage: Any) -> Any:
            if vars(stage).get("_supplied"):
                stage.datapipe = Outlet()
            if body.fed and stage._facts.slot == body.head._facts.slot:
                stage, facts = Outlet(), stage._facts
                stage._facts = facts
            twins[stage._facts.slot] = stage
            return stage

        root = clone(body.root, cut)
        head = None if body.lanes else twins[body.head._facts.slot]
        stages = [twins[stage._facts.slot] for stage in body.stages]
        return dataclasses.replace(body, root=root, head=head, stages=stages)

    def split_batches(self, peer: int, peers: int) -> None:
        """Give this rank only its part of each batch."""
        later = [stage for stage in self.pipes if self._levels[id(stage)] or not self.points]
        batches = [stage for stage in later if kind_of(stage) is Kind.BATCH]
        if len(batches) != 1 or batches[0].batch_size < peers:
            raise ValueError(
                f"split=True needs one batch() after the sharding point, of at least {peers} samples. "
                f"This pipeline has: {', '.join(map(label, batches)) or 'none'}."
            )
        for stage in [*self.pipes, *self.tail_copies]:
            if stage._facts.slot == batches[0]._facts.slot:
                stage._peer = (peer, peers)

    @property
    def flat_tail(self) -> bool:
        """Whether the tail's position holds the body's present one, so that it can be exchanged."""
        return all(kind_of(stage) in (*ITEM_KINDS, Kind.COUNT, Kind.DEVICE) for stage in self.tail)

    @property
    def arithmetic(self) -> bool:
        """Whether every rank's position follows from the number of steps."""
        plain_tail = all(kind_of(stage) in (Kind.PASS, Kind.DEVICE) for stage in self.tail)
        return self.body.indexed and self.body.shared_head and not self.body.drops and plain_tail

    def fixed_batch_sizes(self) -> list[int]:
        """The batch sizes that a position inside an epoch depends on."""
        free = [*self.body.stages, *self.tail] if self.flat_tail else []
        slots = {stage._facts.slot for stage in free}
        batches = [stage for stage in self.pipes if kind_of(stage) is Kind.BATCH]
        return [stage.batch_size for stage in batches if stage._facts.slot not in slots]
