"""Makes the parts of a partitioned graph ready to run: a body for the workers, and a tail that reads it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from datapipes._core.base import (
    UNKNOWN_LENGTH,
    affects_data,
    batching_of,
    kind_of,
    label,
    level_of,
    plan_of,
    plans_for_skips,
    traits_of,
    wrapped_by,
)
from datapipes._core.context import ReadContext, Seeds, is_indexed
from datapipes._core.cursor import Cursor, Holes
from datapipes._core.graph import clone, inputs, replace_inputs, walk, walk_scope
from datapipes._core.item_stage import fused_with
from datapipes._core.pipe import IterDataPipe
from datapipes._core.position import Position
from datapipes._core.sharding import must_be_read_once
from datapipes._core.traits import Kind, Level, StagePlan, Traits
from datapipes._core.user_pipes import may_differ_on_replay
from datapipes._plan.partition import ITEM_KINDS, Partition, acts_per_rank, drops, may_skip, runs_user_code
from datapipes._plan.stage_plans import Decisions, plan_copies, set_plan
from datapipes._samples.copying import shallow_copy
from datapipes._torch_shim import AnyPipe, IterPipe, TorchIterDataPipe


class Outlet(IterDataPipe[Any]):
    """Stands for a stream that is made in another place: the body, as the tail sees it, or a head."""

    _stage_name = "wait"
    _traits = Traits(Kind.SOURCE)
    _stage_plan = StagePlan(node=-1)

    def __init__(self, length: int | None = None, endless: bool = False, replayed: bool = False) -> None:
        self._length, self._traits = length, replace(self._traits, endless=endless, replayed=replayed)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"The length is {UNKNOWN_LENGTH}")
        return self._length

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        assert ctx.links.open_body is not None
        return ctx.links.open_body(ctx, at)


@dataclass(frozen=True)
class Setting:
    """What a plan depends on besides the graph. None of it changes what a position means."""

    workers: bool = False
    threads: bool = False  # the workers share this process
    batch_part: tuple[int, int] = (0, 1)  # this rank among the ranks that split each batch, and their number


@dataclass(frozen=True)
class Body:
    """What a worker needs of a plan."""

    root: IterPipe  # the last stage
    head: IterPipe | None = None  # the rest is for item pipelines
    stages: tuple[IterPipe, ...] = ()
    task_size: int = 1
    itemwise: bool = True  # a task gives its items one by one, not one batch
    drops: bool = False
    shared_head: bool = False  # all ranks read one head, and take turns
    indexed: bool = False
    supplied: bool = False  # the training process reads the head, and sends the items
    first_ranks: int = 0  # as in `Decisions`

    @property
    def lanes(self) -> bool:
        return self.head is None


class Plan(Partition):
    """A partitioned pipeline, with its body and its tail ready to run. Nothing changes it afterwards."""

    def __init__(
        self, pipe: IterPipe, setting: Setting, per_worker: bool = False, kept: Decisions | None = None
    ) -> None:
        super().__init__(pipe, per_worker, kept)
        self.setting = setting
        self.supplied: dict[int, IterPipe] = {}  # the sharding points whose input is read here, by node
        self.blocks_workers: IterPipe | None = None  # a stage that keeps the body in the training process
        self.rank_point: IterPipe | None = None  # of an item pipeline, if one for workers follows it at once
        if setting.batch_part[1] > 1:
            self._split_batches()
        self._hoisted: list[IterPipe] = []
        if self.start is None:
            self.body = self._lane_body(self.trunk[self.end - 1])
        else:
            self.body = self._item_body(self.start, 0 if kept is None else kept.first_ranks)
        if traits_of(self.body.root).collates:
            set_plan(self.body.root, replace(plan_of(self.body.root), is_last=True))
        if not per_worker:  # a hook may add any stage
            sent = setting.workers and not setting.threads and self.blocks_workers is None
            plan_copies(self.body.root, sent)
        self.outlet = Outlet()
        self.reader = self.tail_over(self.outlet)
        self.decisions = self._decisions(kept is not None and kept.old_defaults)

    def _item_body(self, start: int, first_ranks: int) -> Body:
        base, between = self.trunk[start - 1], self.trunk[start : self.end]
        if not self.setting.workers:  # tasks have no place for a `prefetch`, so it reads ahead of all of them
            self._hoisted = [stage for stage in between if traits_of(stage).reads_ahead][-1:]
        head = _before_point(base)
        shared = kind_of(base) is Kind.SHARD and level_of(base) is not Level.WORKERS
        earlier = [stage for stage in self.trunk[: start - 1] if affects_data(stage)][-1:]
        if head is not base and not shared and earlier and _before_point(earlier[0]) is not earlier[0]:
            self.rank_point = earlier[0]
            if first_ranks:
                head, shared = _before_point(earlier[0]), True
        stages = tuple(filter(affects_data, between))
        sizes = [batching_of(stage).size for stage in stages if kind_of(stage) is Kind.BATCH]
        following = [stage for stage in self.tail if kind_of(stage) is not Kind.TRANSPARENT][:1]
        loses = may_skip(head) or any(map(drops, stages))
        if loses and not sizes and following and kind_of(following[0]) is Kind.BATCH:
            task_size = batching_of(following[0]).size
        else:
            task_size = math.prod(sizes)
        dispatches = traits_of(base).dispatches
        indexed = not dispatches and is_indexed(head)
        supplied = not indexed and (dispatches or not self._divided(base) or self._read_once(head))
        return Body(
            root=self.trunk[self.end - 1],
            head=head,
            stages=stages,
            task_size=task_size,
            itemwise=not sizes,
            drops=loses,
            shared_head=shared,
            indexed=indexed,
            supplied=supplied,
            first_ranks=first_ranks,
        )

    def _lane_body(self, root: IterPipe) -> Body:
        for stage in filter(self._divided, walk(root)):
            if acts_per_rank(stage):
                self.blocks_workers = stage  # on a branch, where no tail can reach it
            if kind_of(stage) is Kind.SHARD and not self.per_worker:
                (head,) = inputs(stage)
                dispatches = traits_of(stage).dispatches
                if dispatches or (not is_indexed(head) and self._read_once(head)):
                    self.supplied[plan_of(stage).node] = stage
                    always = dispatches or must_be_read_once(head)
                    holes = Holes.ALL if always else _holes_in(head)
                    plan = replace(plan_of(stage), supplied=True, supplied_always=always)
                    set_plan(stage, replace(plan, supplied_holes=holes))
        return Body(root)

    def _read_once(self, head: IterPipe) -> bool:
        """A wrapped iterable is read on the user's own object. On threads, copies would draw differently."""
        iterables = [stage for stage in walk(head) if wrapped_by(stage) is not None and not level_of(stage)]
        if any(kind_of(stage) is Kind.SOURCE and traits_of(stage).replayed for stage in iterables):
            return True
        return must_be_read_once(head) or (self.setting.threads and runs_user_code(head))

    def _split_batches(self) -> None:
        later = [stage for stage in self.pipes if self._levels[id(stage)] or not self.points]
        batches = [stage for stage in later if kind_of(stage) is Kind.BATCH]
        ranks = self.setting.batch_part[1]
        if len(batches) != 1 or batching_of(batches[0]).size < ranks:
            raise ValueError(
                f"split=True needs one batch() after the sharding point, of at least {ranks} samples. "
                f"This pipeline has: {', '.join(map(label, batches)) or 'none'}."
            )
        set_plan(batches[0], replace(plan_of(batches[0]), batch_part=self.setting.batch_part))

    def tail_over(self, outlet: Outlet) -> IterPipe:
        """A copy of the tail that reads `outlet`. The graph under `output` stays whole."""
        last: IterPipe = outlet
        for stage in [*self._hoisted, *self.tail]:
            traits = traits_of(stage)
            if not (traits.ends_body or traits.evens_ranks):
                twin = shallow_copy(stage)
                # Items that share a seeding would hide the body's position behind an earlier one.
                set_plan(twin, replace(plan_of(stage), seed_interval=1))
                replace_inputs(twin, functools.partial(_in_place_of_stream, last))
                last = twin
        return last

    def _decisions(self, old_defaults: bool) -> Decisions:
        body = self.body
        read_in_order = walk(body.root) if body.head is None else [] if body.indexed else walk(body.head)
        items: list[Any] = [
            each for each in (*read_in_order, *walk(self.reader)) if kind_of(each) is Kind.ITEM
        ]
        items = [stage for stage in items if plan_of(stage).number > 0]  # named inputs are read by index
        return Decisions(
            head=None if self.start is None else plan_of(self.trunk[self.start - 1]).number,
            body=plan_of(body.root).number,
            skips=tuple(plan_of(stage).number for stage in self.pipes if plans_for_skips(stage)),
            fused=tuple(plan_of(stage).number for stage in items if fused_with(stage) is not None),
            first_ranks=body.first_ranks,
            old_defaults=old_defaults,
        )

    def for_workers(self) -> Body:
        """The body, without the heads that are read here and may not even be picklable."""
        body = self.body
        head_node = None if body.head is None else plan_of(body.head).node
        twins: dict[int | None, IterPipe] = {}

        def cut(stage: IterPipe) -> IterPipe:
            plan = plan_of(stage)
            if plan.supplied:
                replace_inputs(stage, _stand_in)
            twins[plan.node] = _stand_in(stage) if body.supplied and plan.node == head_node else stage
            return twins[plan.node]

        root = clone(body.root, cut)
        stages = tuple(twins[plan_of(stage).node] for stage in body.stages)
        return replace(body, root=root, head=twins.get(head_node), stages=stages)

    @property
    def reads_head_here(self) -> bool:
        """Whether the training process reads a head, and supplies its items to the body."""
        return self.body.supplied or bool(self.supplied)

    @property
    def flat_tail(self) -> bool:
        """Whether the tail's position holds the body's present one, so that it can be exchanged."""
        return all(kind_of(stage) in (*ITEM_KINDS, Kind.COUNT, Kind.DEVICE) for stage in self.tail)

    @property
    def arithmetic(self) -> bool:
        """Whether every rank's position follows from the number of steps."""
        body = self.body
        return body.indexed and body.shared_head and not body.drops and not any(map(affects_data, self.tail))

    def fixed_batch_sizes(self) -> list[int]:
        """The batch sizes that a position inside an epoch depends on."""
        free = set(map(id, [*self.body.stages, *self.tail] if self.flat_tail else []))
        batches = [stage for stage in walk_scope(self.output) if kind_of(stage) is Kind.BATCH]
        return [batching_of(stage).size for stage in batches if id(stage) not in free]


def _before_point(stage: IterPipe) -> IterPipe:
    """Tasks do a point's dividing. It stays only for a shard that the user has applied by hand."""
    replaced = kind_of(stage) is Kind.SHARD and traits_of(stage).applied_shard[1] == 1
    return inputs(stage)[0] if replaced else stage


def _holes_in(head: IterPipe) -> Holes:
    return ReadContext(Seeds(0)).open(head, holes=True).holes if may_skip(head) else Holes.NONE


def _in_place_of_stream(stream: IterPipe, found: AnyPipe) -> AnyPipe:
    return stream if isinstance(found, TorchIterDataPipe) else found


def _stand_in(head: Any) -> IterPipe:
    """A stage that replays it must still check its items, if it would have checked those of the head."""
    outlet = Outlet(replayed=any(map(may_differ_on_replay, walk(head))))
    set_plan(outlet, plan_of(head))
    return outlet
