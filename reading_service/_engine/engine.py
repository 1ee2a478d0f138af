"""Runs a pipeline that the reading services have marked: one set of workers, many passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch.distributed as dist

from datapipes._core.base import label
from datapipes._core.context import Links, ReadContext, Reader, Seeds
from datapipes._core.cursor import Cursor
from datapipes._core.graph import walk
from datapipes._core.meters import Meters, Tally
from datapipes._core.sharding import shard_size
from datapipes._core.traits import Level
from datapipes._errors.errors import warn
from datapipes._plan.decisions import Decisions
from datapipes._plan.explain import advice, explain
from datapipes._plan.hazards import hazards
from datapipes._plan.lengths import outputs_of, rank_length
from datapipes._plan.plan import Plan, Setting
from datapipes._plan.positions import ITEMS
from datapipes._plan.signature import Identities, sign
from datapipes._plan.snapshot import EpochSnapshot
from datapipes._plan.sources import check_not_divided, forward_epoch
from datapipes._random.rng_streams import GlobalRngOwner, surely_followed
from datapipes._state.identity import Identity
from datapipes._threads.watchdog import Stuck
from datapipes._torch_shim import IterPipe
from reading_service._engine.given import items_given
from reading_service._engine.opening import epoch_seed, open_here, open_tail
from reading_service._engine.padding import spare_batch
from reading_service._engine.steps import Steps
from reading_service._engine.workforce import Workforce
from reading_service._protocol.messages import Job, Setup
from reading_service._protocol.placement import RankInfo, RankPlacement, WorkerPlacement, Workers
from reading_service._ranks.agreement import agree
from reading_service._ranks.consistency import ConsistencyCheck
from reading_service._ranks.control import Control, control_for
from reading_service._ranks.lockstep import Counted, Delivery, Lockstep, UnevenStats, withdraw
from reading_service._ranks.progress import Progress, continued
from reading_service._transport.recycling import Recycler
from reading_service._worker.rank_items import RankItems

T = TypeVar("T")


@dataclass
class EpochPass:
    """One rank's way through one epoch."""

    seed: int  # the one that the ranks agreed on
    steps: Iterator[Delivery]
    start: Progress  # its `positions` are those before the first step
    release: Callable[[], None]  # gives the global generators back; call it after every step
    close: Callable[[], None]


class Engine:
    """`per_pass` says that a service has changed `pipe` for one pass."""

    hooked = False  # whether worker hooks may change the pipeline

    def __init__(self, pipe: IterPipe, tally: Tally, uneven: UnevenStats, per_pass: bool = False) -> None:
        self._pipe, self._per_pass = pipe, per_pass
        self.workers = workers_of(pipe)
        self._ranks = _at_most_one(
            [each for each in walk(pipe) if isinstance(each, RankPlacement)], "for ranks"
        )
        self.tally, self.uneven = tally, uneven
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self.plan = self._plan_for(RankInfo())  # of the latest pass
        self._identities, self._epochs = Identities(), EpochSnapshot(self.plan.output)
        self._workforce: Workforce | None = None
        self._recycler = Recycler()
        self._owner = GlobalRngOwner()  # of the latest pass
        self._passes = 0
        self._past_restarts = 0

    def _plan_for(self, rank_info: RankInfo, kept: Decisions | None = None, per_worker: bool = False) -> Plan:
        part = (rank_info.peer, rank_info.peers) if rank_info.split else (0, 1)
        key = (part, kept, per_worker)
        if key not in self._plans:
            setting = Setting(
                self.workers is not None, self.workers is not None and self.workers.threads, part
            )
            self._plans[key] = Plan(self._pipe, setting, per_worker, kept)
        return self._plans[key]

    @property
    def worker_count(self) -> int:
        return 0 if self.workers is None or self.plan.blocks_workers is not None else self.workers.count

    @property
    def restarts(self) -> int:
        return self._past_restarts + (self._workforce.pool.restarts if self._workforce else 0)

    def _rank_info(self) -> RankInfo:
        rank_info = RankInfo() if self._ranks is None else self._ranks.rank_info()
        if rank_info.ranks > 1:
            check_not_divided(self.plan.output, rank_info.ranks)
        if rank_info.ranks > 1 and Level.RANKS not in self.plan.level:
            raise ValueError(
                "DistributedReadingService needs a sharding point, and never splits ranks by guess. Add "
                "sharding_filter() after shuffle(), or pass shard=False if each rank has its own data."
            )
        return rank_info

    def _lanes(self, plan: Plan, rank_info: RankInfo) -> int:
        ranks = rank_info.ranks
        lanes = ranks * max(1, self.worker_count)
        if not plan.body.lanes:
            return ranks
        if plan.fixed_lanes is None or plan.fixed_lanes == lanes:
            return lanes
        if plan.blocks_workers is not None or plan.per_worker:
            blocker = plan.blocks_workers
            cause = (
                "A worker hook changed the pipeline"
                if blocker is None
                else f"{label(blocker)} is on a branch"
            )
            raise ValueError(f"{cause}, which needs {lanes} lanes, not {plan.fixed_lanes}. Leave lanes= out.")
        if plan.fixed_lanes % ranks:
            raise ValueError(
                f"{ranks} ranks cannot share sharding_filter(lanes={plan.fixed_lanes}). "
                f"Use a multiple of {ranks}."
            )
        return plan.fixed_lanes

    def _describe(self, saved: Progress | None) -> tuple[Plan, RankInfo, int]:
        """The plan, the ranks and the lanes of the present or coming pass."""
        rank_info = self._rank_info()
        plan = self._plan_for(rank_info, per_worker=self.plan.per_worker)
        if saved is not None and saved.signature is not None and not saved.per_worker:
            kept = saved.signature.decisions
            plan = plan if kept == plan.decisions else self._plan_for(rank_info, kept)
        return plan, rank_info, (saved and saved.lanes) or self._lanes(plan, rank_info)

    def explain(self, saved: Progress | None) -> str:
        plan, rank_info, lanes = self._describe(saved)
        return explain(plan, self.worker_count, rank_info.count, lanes)

    def length(self, saved: Progress | None) -> int:
        """This rank's steps in a whole epoch."""
        plan, rank_info, lanes = self._describe(saved)
        own_data = rank_info.count > 1 and not rank_info.shard
        if plan.per_worker or (own_data and rank_info.uneven != "keep"):
            raise TypeError("The loader's length is unknown: it depends on data that only others can see.")
        ranks = [rank_info.rank] if rank_info.uneven == "keep" else range(rank_info.ranks)
        lengths = [rank_length(plan, rank, rank_info.ranks, lanes) for rank in ranks]
        return max(lengths) if rank_info.uneven == "pad" else min(lengths)

    def check(self, saved: Progress, seed: int, epoch: int) -> None:
        """Refuse a state at once, if it is already clear that no pass could continue it."""
        if saved.signature is not None and saved.signature.per_pass:
            return
        if self._ranks is None or (dist.is_available() and dist.is_initialized()):
            rank_info = self._rank_info()
        else:  # the process group may be yet to come, so suppose that it will be as it was
            rank_info = RankInfo(saved.only or 0, len(saved.positions), shard=saved.own_data is None)
        self._continued(saved, rank_info, seed, epoch, epoch_is_set=False)

    def _continued(
        self, saved: Progress, rank_info: RankInfo, seed: int, epoch: int, epoch_is_set: bool
    ) -> tuple[Plan, Progress]:
        plan_with = functools.partial(
            self._plan_for, rank_info, per_worker=self._may_continue_per_worker(saved)
        )
        given = functools.partial(items_given, epoch_seed(seed, epoch), epoch)
        return continued(saved, plan_with, self._data(rank_info, epoch_is_set), rank_info, given)

    def _may_continue_per_worker(self, saved: Progress) -> bool:
        return False

    def _data(self, rank_info: RankInfo, epoch_is_set: bool) -> dict[str, Identity]:
        """A state is the same on all ranks, so it cannot hold the identity of data that is one rank's own."""
        return self._identities.of(self.plan, epoch_is_set) if rank_info.shard else {}

    def steps(self, seed: int, epoch: int, saved: Progress | None) -> Steps:
        """The arithmetic of an epoch that has come as far as `saved`. It disturbs no pass."""
        rank_info = self._rank_info()
        plan = self._plan_for(rank_info, per_worker=self.plan.per_worker)
        forward_epoch(plan.output, epoch)
        if saved is not None:
            plan, saved = self._continued(saved, rank_info, seed, epoch, epoch_is_set=True)
        else:
            saved = Progress([None] * rank_info.count, batch_sizes=plan.fixed_batch_sizes())
        signature = sign(plan, self._data(rank_info, True), self._per_pass)
        return Steps(plan, rank_info, epoch_seed(seed, epoch), epoch, replace(saved, signature=signature))

    def begin(self, seed: int, seed_given: bool, epoch: int, saved: Progress | None) -> EpochPass:
        begin = functools.partial(self._begin, seed, seed_given, epoch, saved)
        before = self._epochs.read()
        this = surely_followed(begin, lambda: self._owner.release())  # opening a pass may run users' code
        for message in self._epochs.overruled(before):
            warn(message)
        return this

    def _begin(self, seed: int, seed_given: bool, epoch: int, saved: Progress | None) -> EpochPass:
        rank_info = self._rank_info()
        self.plan = self._plan_for(rank_info)
        self._passes += 1
        if self._workforce is not None and self._workforce.attributes_changed():
            self.close()
        if rank_info.count == rank_info.peers == 1:
            forward_epoch(self.plan.output, epoch)
            return self._start(rank_info, seed, epoch, saved, None, None)
        control = control_for(rank_info.members, rank_info.everyone, rank_info.timeout)
        seed, own_data = agree(
            control, rank_info, self.plan, self.worker_count, seed, seed_given, epoch, saved
        )
        try:
            return self._start(rank_info, seed, epoch, saved, control, own_data)
        except (Exception, Stuck) as error:
            withdraw(control, error)
            raise

    def _start(
        self,
        rank_info: RankInfo,
        seed: int,
        epoch: int,
        saved: Progress | None,
        control: Control | None,
        own_data: list[list[int]] | None,
    ) -> EpochPass:
        if saved is not None:
            self.plan, saved = self._continued(saved, rank_info, seed, epoch, epoch_is_set=True)
        if self._passes == 1:
            self._warn(rank_info, (saved and saved.lanes) or self._lanes(self.plan, rank_info))
        salt = () if rank_info.shard else (rank_info.index,)
        job = Job(epoch_seed(seed, epoch), epoch, rank_info.rank, rank_info.ranks, rank_info.ranks, salt)
        consistency = self._consistency_check(shared=rank_info.ranks > 1 or rank_info.peers > 1)
        owner = self._owner = GlobalRngOwner()
        links = Links(allocate=self._recycler.allocate, report=consistency)
        ctx = ReadContext(
            Seeds(job.seed, epoch, (rank_info.index,), owner=owner), Reader(), Meters(self.tally), links
        )
        workforce = self._start_workers(job, ctx, rank_info, saved) if self.worker_count else None
        plan, start = self.plan, self._starting_point(saved, rank_info, own_data)
        job = replace(
            job, lanes=start.lanes or rank_info.ranks, layouts=start.layouts, per_worker=plan.per_worker
        )
        if workforce is None:
            links = replace(links, open_body=functools.partial(open_here, plan, job))
        else:
            # One pass may be all that the user wants, so only a second shows that more epochs will follow.
            next_seed = epoch_seed(seed, epoch + 1) if workforce.may_work_ahead and self._passes > 1 else None
            open_body = functools.partial(workforce.open, plan, job, next_seed)
            links = replace(links, open_body=open_body, offloaded=not (plan.body.supplied or plan.supplied))
        ctx = replace(ctx, links=links)

        def close() -> None:
            if workforce is not None:
                workforce.close_pass()
            ctx.close()

        if control is None:
            cursor = open_tail(plan, ctx, start.positions[rank_info.index])
            return EpochPass(seed, _alone(cursor), start, owner.release, close)
        spare = spare_batch(plan, job, ctx, now=saved is not None and rank_info.uneven == "pad")
        cursor = open_tail(plan, ctx, start.positions[rank_info.index])
        lockstep = Lockstep(control, rank_info, cursor, self.uneven, consistency, spare, fresh=saved is None)
        return EpochPass(seed, self._together(lockstep, rank_info, job, start), start, owner.release, close)

    def _consistency_check(self, shared: bool) -> ConsistencyCheck:
        return ConsistencyCheck(shared)

    def _warn(self, rank_info: RankInfo, all_lanes: int) -> None:
        workers = self.workers
        hooked = workers is not None and (workers.init_fn or workers.reset_fn) is not None
        lanes = (self.plan.fixed_lanes or 0) // rank_info.ranks or self.worker_count
        risks = hazards(self.plan, self.worker_count, lanes, hooked)
        for message in advice(self.plan, workers.count if workers else 0, all_lanes) + risks:
            warn(message)
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if several and self._ranks is None:
            warn(
                "This loader has no DistributedReadingService, so every rank that uses it reads the same "
                "data. Add one, unless this loader is meant for one rank or its data is already divided."
            )

    def _start_workers(
        self, job: Job, ctx: ReadContext, rank_info: RankInfo, saved: Progress | None
    ) -> Workforce:
        return self._workforce_for([self.plan])

    def _workforce_for(self, plans: list[Plan], **more: Any) -> Workforce:
        """Running workers for the body of the first plan. `more` goes into their `Setup`."""
        assert self.workers is not None
        # Workers hold a copy of the sources, which is out of date if the user has changed them since.
        if self._workforce is not None and (self._workforce.plans != plans or self._workforce.out_of_date()):
            self.close()
        if self._workforce is None:
            setup = Setup(plans[0].for_workers(), not self.workers.threads, **more)
            self._workforce = Workforce(plans, setup, self.workers)
        with self._workforce.pool.lock:
            self._workforce.pool.start()
        self._workforce.note_attributes()
        return self._workforce

    def _starting_point(
        self, saved: Progress | None, rank_info: RankInfo, own_data: list[list[int]] | None
    ) -> Progress:
        plan = self.plan
        if saved is None:
            lanes = self._lanes(plan, rank_info) if plan.body.lanes else None
            saved = Progress(
                [None] * rank_info.count, lanes, [], plan.fixed_batch_sizes(), None, own_data, plan.per_worker
            )
        if saved.own_data != own_data:
            raise ValueError(f"The ranks' sources had the lengths {saved.own_data}, and now have {own_data}.")
        shares_positions = rank_info.uneven != "keep" or (plan.arithmetic and rank_info.shard)
        only = None if rank_info.count == 1 or shares_positions else rank_info.index
        return replace(saved, only=only, signature=sign(plan, self._data(rank_info, True), self._per_pass))

    def _together(
        self, lockstep: Lockstep, rank_info: RankInfo, job: Job, start: Progress
    ) -> Iterator[Delivery]:
        plan = self.plan
        if not plan.arithmetic or not rank_info.shard:
            return lockstep.kept() if rank_info.uneven == "keep" else lockstep.voted()
        starts = [position[ITEMS][0] if position else 0 for position in start.positions]
        total = RankItems(plan.body, job, ReadContext()).total
        if total is None:
            return lockstep.counted(Counted(starts, None, None, plan.body.task_size))
        lengths = [shard_size(total, rank, rank_info.count) for rank in range(rank_info.count)]
        steps = [outputs_of(plan, length - had) for length, had in zip(lengths, starts)]
        return lockstep.counted(Counted(starts, lengths, steps, plan.body.task_size))

    def close(self) -> None:
        """End the workers. A later pass starts new ones."""
        workforce, self._workforce = self._workforce, None
        if workforce is not None:
            self._past_restarts += workforce.pool.restarts
            workforce.close()


def _alone(cursor: Cursor) -> Iterator[Delivery]:
    position = cursor.position
    for output in cursor.items:
        yield output, [position()].copy, False


def workers_of(pipe: IterPipe) -> Workers | None:
    mark = _at_most_one([stage for stage in walk(pipe) if isinstance(stage, WorkerPlacement)], "with workers")
    return None if mark is None else mark.workers


def _at_most_one(marks: list[T], what: str) -> T | None:
    if len(marks) > 1:
        raise ValueError(f"A loader can use one reading service {what}, and this one has {len(marks)}.")
    return marks[0] if marks else None
