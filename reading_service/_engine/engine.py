"""Runs a pipeline that the reading services have marked: plans it, and starts each of its passes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import torch.distributed as dist

from datapipes._core.base import affects_data, is_stage, label
from datapipes._core.context import Links, ReadContext, Reader, Seeds
from datapipes._core.graph import walk
from datapipes._core.meters import Meters
from datapipes._errors.errors import warn
from datapipes._plan.explain import advice, explain
from datapipes._plan.identities import Identities
from datapipes._plan.lengths import rank_length
from datapipes._plan.plan import Plan
from datapipes._plan.record import Record, with_plan
from datapipes._plan.sources import epoch_takers
from datapipes._plan.telling import note_numbers, tell
from datapipes._random.rng_streams import GlobalRngOwner, surely_followed
from datapipes._threads.watchdog import Stuck
from datapipes._torch_shim import IterPipe
from reading_service._engine.epoch_pass import EpochPass, open_steps
from reading_service._engine.lasting import Lasting
from reading_service._engine.opening import BodyHere, BodySource
from reading_service._engine.planner import Planner
from reading_service._engine.resuming import resume
from reading_service._engine.steps import Steps
from reading_service._engine.workforce import BodyOnWorkers, Workforce
from reading_service._protocol.messages import Job
from reading_service._protocol.placement import RankInfo, RankPlacement, WorkerPlacement, Workers
from reading_service._ranks.agreement import NOT_YET, Terms, agree, decline, epoch_seed
from reading_service._ranks.consistency import ConsistencyCheck
from reading_service._ranks.control import control_for
from reading_service._ranks.dividing import check_dividable, check_undivided
from reading_service._ranks.lockstep import Delivery, withdraw
from reading_service._ranks.progress import Progress
from reading_service._transport.recycling import Recycler

T = TypeVar("T")


class Engine:
    """`per_pass` says that a service has changed `pipe` for one pass."""

    hooked = False  # whether worker hooks may change the pipeline

    def __init__(self, pipe: IterPipe, lasting: Lasting, per_pass: bool = False) -> None:
        self._lasting, self._per_pass = lasting, per_pass
        self.workers = workers_of(pipe)
        self._ranks = _at_most_one(
            [each for each in walk(pipe) if isinstance(each, RankPlacement)], "for ranks"
        )
        if lasting.local and self._ranks is not None:
            raise ValueError(
                "local=True reads everything on this rank, and DistributedReadingService only a share. "
                "Leave one of them out."
            )
        self.tally, self.uneven = lasting.tally, lasting.uneven
        self._planner = Planner(pipe, self.workers)
        self.plan = self._planner.plan(RankInfo())  # of the latest pass
        self._identities, self._holdings = Identities(), lasting.memories.holdings
        self._workforce: Workforce | None = None
        self._recycler = Recycler()
        self._owner = GlobalRngOwner()  # of the latest pass
        self._passes = 0
        self._past_restarts = 0

    @property
    def worker_count(self) -> int:
        return 0 if self.workers is None or self.plan.blocks_workers is not None else self.workers.count

    @property
    def restarts(self) -> int:
        return self._past_restarts + (self._workforce.restarts if self._workforce else 0)

    def _rank_info(self) -> RankInfo:
        rank_info = RankInfo() if self._ranks is None else self._ranks.rank_info()
        if rank_info.ranks > 1:
            check_dividable(self.plan, rank_info.ranks)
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
        plan = self._planner.plan(rank_info, per_worker=self.plan.per_worker)
        if saved is not None and (kept := saved.record.decisions) is not None and not saved.per_worker:
            plan = plan if kept == plan.decisions else self._planner.plan(rank_info, kept)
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
        if saved.record.per_pass:
            return
        if self._ranks is None or (dist.is_available() and dist.is_initialized()):
            rank_info = self._rank_info()
        else:  # the process group may be yet to come, so suppose that it will be as it was
            rank_info = RankInfo(saved.only or 0, len(saved.positions), shard=saved.own_data is None)
        self._resume(saved, Terms(rank_info, seed, epoch, self._record(rank_info, with_epoch=False)))

    def _resume(self, saved: Progress, terms: Terms) -> tuple[Plan, Progress]:
        return resume(saved, self._planner, terms, per_worker=self.hooked and saved.per_worker)

    def _record(self, rank_info: RankInfo, with_epoch: bool = True) -> Record:
        """A state is the same on all ranks, so it cannot hold the identity of data that is one rank's own."""
        data = self._identities.of(self.plan, with_epoch) if rank_info.shard else {}
        return Record(self._lasting.outline(), data=data, per_pass=self._per_pass)

    def _own_terms(self, rank_info: RankInfo, seed: int, epoch: int, compared: bool = True) -> Terms:
        """Tells the sources the epoch first, since their data may follow from it."""
        tell(self.plan.output, epoch)
        record = self._record(rank_info) if compared else NOT_YET
        return Terms(rank_info, seed, epoch, record, self._holdings.generators(self.plan.output).keys)

    def steps(self, seed: int, epoch: int, saved: Progress | None) -> Steps:
        """The arithmetic of an epoch that has come as far as `saved`. It disturbs no pass."""
        rank_info = self._rank_info()
        plan = self._planner.plan(rank_info, per_worker=self.plan.per_worker)
        note_numbers(epoch_takers(plan.output))  # a pass that is running may have changed them
        terms = self._own_terms(rank_info, seed, epoch)
        if saved is not None:
            plan, saved = self._resume(saved, terms)
        else:
            saved = Progress([None] * rank_info.count, terms.record, batch_sizes=plan.fixed_batch_sizes())
        start = replace(saved, record=with_plan(terms.record, plan))
        return Steps(plan, terms, start)

    def begin(self, seed: int, seed_given: bool, epoch: int, saved: Progress | None) -> EpochPass:
        """Agree with the other ranks, if there are any, and start a pass."""
        begin = functools.partial(self._begin, seed, seed_given, epoch, saved)
        return surely_followed(begin, lambda: self._owner.release())  # opening a pass may run users' code

    def _begin(self, seed: int, seed_given: bool, epoch: int, saved: Progress | None) -> EpochPass:
        rank_info = self._rank_info()
        self.plan = self._planner.plan(rank_info)
        self._passes += 1
        if self._ranks is None and not self._lasting.local:
            check_undivided(self.plan, first_pass=self._passes == 1)
        if rank_info.count == rank_info.peers == 1:
            return self._start(self._own_terms(rank_info, seed, epoch, compared=saved is not None), saved)
        control = control_for(rank_info.members, rank_info.everyone, rank_info.timeout)
        try:
            own = self._own_terms(rank_info, seed, epoch)
        except (Exception, Stuck) as error:
            decline(control, error)
            raise
        terms = agree(control, own, seed_given, self.plan, self.worker_count, saved)
        try:
            return self._start(terms, saved)
        except (Exception, Stuck) as error:
            withdraw(control, error)
            raise

    def _start(self, terms: Terms, saved: Progress | None) -> EpochPass:
        """Settle the plan, start the workers, and open the tail over the body."""
        ranks, plan = terms.ranks, self.plan
        if saved is not None:
            plan, saved = self._resume(saved, terms)
        for stage, value in zip(filter(affects_data, plan.pipes), terms.proposals):
            if value is not None and is_stage(stage):
                stage._adopt(value)
        if self._passes == 1:
            for message in advice(plan, self.workers.count if self.workers else 0):
                warn(message)

        job = terms.job()
        consistency = self._consistency_check(shared=ranks.ranks > 1 or ranks.peers > 1)
        ctx = self._context(plan, job, ranks, consistency)
        if self.worker_count:
            plan = self._start_workers(plan, job, ctx, ranks, saved)
            consistency.listeners = self._staff().listeners
        self.plan = plan

        start = self._starting_point(plan, terms, saved)
        job = replace(
            job, lanes=start.lanes or ranks.ranks, layouts=start.layouts, per_worker=plan.per_worker
        )
        body = self._body(plan, job, terms)
        close = functools.partial(_close, body, ctx)
        try:
            steps = open_steps(body, ctx, terms, start, consistency, self.uneven)
            steps = self._refusing_shared_files(steps, plan, job.lanes // ranks.ranks)
            record = with_plan(self._record(ranks) if terms.record is NOT_YET else terms.record, plan)
        except BaseException:
            close()
            raise
        return EpochPass(terms.seed, steps, replace(start, record=record), self._owner.release, close)

    def _context(self, plan: Plan, job: Job, rank_info: RankInfo, report: ConsistencyCheck) -> ReadContext:
        held = self._holdings.generators(plan.output, job.held_keys) if job.held_keys else None
        self._owner = GlobalRngOwner(held)
        seeds = Seeds(job.seed, job.epoch, (rank_info.index,), owner=self._owner)
        return ReadContext(seeds, Reader(), Meters(self.tally), Links(self._recycler.allocate, report))

    def _consistency_check(self, shared: bool) -> ConsistencyCheck:
        return ConsistencyCheck(shared)

    def _refusing_shared_files(self, steps: Iterator[Delivery], plan: Plan, lanes: int) -> Iterator[Delivery]:
        """Raises for an open file that this rank's workers or lanes would share."""
        lanes, workers, threads = lanes if plan.body.lanes else 0, self.worker_count, plan.setting.threads
        if not workers and lanes < 2:
            return steps
        check = functools.partial(
            self._holdings.check, plan.for_workers().root, workers, threads, lanes, self.hooked
        )
        check()

        def checked_again() -> Iterator[Delivery]:  # threads also share a file that is opened on first use
            for step in islice(steps, 1):
                check()
                yield step
                del step
            yield from steps

        return checked_again() if threads and workers > 1 else steps

    def _staff(self) -> Workforce:
        assert self.workers is not None
        self._workforce = self._workforce or Workforce(self.workers, self._holdings)
        return self._workforce

    def _start_workers(
        self, plan: Plan, job: Job, ctx: ReadContext, rank_info: RankInfo, saved: Progress | None
    ) -> Plan:
        """Returns the plan that they run, which only worker hooks can make another."""
        self._staff().start([plan])
        return plan

    def _body(self, plan: Plan, job: Job, terms: Terms) -> BodySource:
        if not self.worker_count:
            return BodyHere(plan, job)
        # One pass may be all that the user wants, so only a second shows that more epochs will follow.
        early = self._staff().may_work_ahead and self._passes > 1
        return BodyOnWorkers(
            plan, job, self._staff(), epoch_seed(terms.seed, terms.epoch + 1) if early else None
        )

    def _starting_point(self, plan: Plan, terms: Terms, saved: Progress | None) -> Progress:
        ranks, own_data = terms.ranks, terms.own_data
        if saved is None:
            lanes = self._lanes(plan, ranks) if plan.body.lanes else None
            saved = Progress(
                [None] * ranks.count,
                terms.record,
                lanes,
                batch_sizes=plan.fixed_batch_sizes(),
                own_data=own_data,
                per_worker=plan.per_worker,
            )
        if saved.own_data != own_data:
            raise ValueError(f"The ranks' sources had the lengths {saved.own_data}, and now have {own_data}.")
        shares_positions = ranks.uneven != "keep" or (plan.arithmetic and ranks.shard)
        only = None if ranks.count == 1 or shares_positions else ranks.index
        return replace(saved, only=only)

    def close(self) -> None:
        """End the workers. A later pass starts new ones."""
        workforce, self._workforce = self._workforce, None
        if workforce is not None:
            self._past_restarts += workforce.restarts
            workforce.close()


def _close(body: BodySource, ctx: ReadContext) -> None:
    body.close()
    ctx.close()
    note_numbers(epoch_takers(body.plan.output))


def workers_of(pipe: IterPipe) -> Workers | None:
    mark = _at_most_one([stage for stage in walk(pipe) if isinstance(stage, WorkerPlacement)], "with workers")
    return None if mark is None else mark.workers


def _at_most_one(marks: list[T], what: str) -> T | None:
    if len(marks) > 1:
        raise ValueError(f"A loader can use one reading service {what}, and this one has {len(marks)}.")
    return marks[0] if marks else None
