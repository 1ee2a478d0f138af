"""Runs a pipeline that the reading services have marked: plans it, and starts each of its passes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch.distributed as dist

from datapipes._core.base import affects_data, is_stage, label
from datapipes._core.context import Links, ReadContext, Reader, Seeds
from datapipes._core.graph import walk
from datapipes._core.meters import Meters
from datapipes._errors.errors import warn
from datapipes._plan.explain import advice, explain
from datapipes._plan.lengths import rank_length
from datapipes._plan.plan import Plan, Setting
from datapipes._plan.record import Identities, Record, with_plan
from datapipes._plan.sources import epoch_takers
from datapipes._plan.stage_plans import Decisions
from datapipes._plan.telling import note_numbers, tell
from datapipes._random.rng_streams import GlobalRngOwner, surely_followed
from datapipes._threads.watchdog import Stuck
from datapipes._torch_shim import IterPipe
from reading_service._engine.body import open_here
from reading_service._engine.epoch_pass import EpochPass, open_steps
from reading_service._engine.lasting import Lasting
from reading_service._engine.resuming import resume
from reading_service._engine.steps import Steps
from reading_service._engine.workforce import Workforce
from reading_service._protocol.placement import RankInfo, RankPlacement, WorkerPlacement, Workers
from reading_service._ranks.agreement import (
    NOT_YET,
    Terms,
    agree,
    check_dividable,
    check_undivided,
    epoch_seed,
)
from reading_service._ranks.consistency import ConsistencyCheck
from reading_service._ranks.control import control_for
from reading_service._ranks.lockstep import Delivery, withdraw
from reading_service._ranks.progress import Progress
from reading_service._transport.recycling import Recycler

T = TypeVar("T")


class Engine:
    """`per_pass` says that a service has changed `pipe` for one pass."""

    hooked = False  # whether worker hooks may change the pipeline

    def __init__(self, pipe: IterPipe, lasting: Lasting, per_pass: bool = False) -> None:
        self._pipe, self._lasting, self._per_pass = pipe, lasting, per_pass
        self.workers, self._ranks = workers_of(pipe), _mark(pipe, RankPlacement, "for ranks")
        if lasting.local and self._ranks is not None:
            raise ValueError(
                "local=True reads everything on this rank, and DistributedReadingService only a share. "
                "Leave one of them out."
            )
        self.tally, self.uneven = lasting.tally, lasting.uneven
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self.plan = self._plan_for(RankInfo())  # of the latest pass
        self._identities, self._holdings = Identities(), lasting.memories.holdings
        self._workforce = self.workers and Workforce(self.workers, self._holdings)
        self._recycler = Recycler()
        self._owner = GlobalRngOwner()  # of the latest pass
        self._passes = 0

    @property
    def worker_count(self) -> int:
        return 0 if self.workers is None or self.plan.blocks_workers is not None else self.workers.count

    @property
    def restarts(self) -> int:
        return self._workforce.restarts if self._workforce else 0

    def _plan_for(self, ranks: RankInfo, kept: Decisions | None = None, per_worker: bool = False) -> Plan:
        """Each plan is made once, so that workers and caches can tell that it is still the same."""
        part = (ranks.peer, ranks.peers) if ranks.split else (0, 1)
        if (key := (part, kept, per_worker)) not in self._plans:
            setting = Setting(self.workers is not None, bool(self.workers and self.workers.threads), part)
            self._plans[key] = Plan(self._pipe, setting, per_worker, kept)
        return self._plans[key]

    def _rank_info(self) -> RankInfo:
        ranks = RankInfo() if self._ranks is None else self._ranks.rank_info()
        if ranks.ranks > 1:
            check_dividable(self.plan, ranks.ranks)
        return ranks

    def _lanes(self, plan: Plan, ranks: int) -> int | None:
        """Of all ranks, in an epoch that begins now. None for an item pipeline."""
        if not plan.body.lanes:
            return None
        lanes, fixed = ranks * max(1, self.worker_count), plan.fixed_lanes
        if fixed is None or fixed == lanes:
            return lanes
        if (blocker := plan.blocks_workers) is not None or plan.per_worker:
            cause = (
                "A worker hook changed the pipeline"
                if blocker is None
                else f"{label(blocker)} is on a branch"
            )
            raise ValueError(f"{cause}, which needs {lanes} lanes, not {fixed}. Leave lanes= out.")
        if fixed % ranks:
            raise ValueError(
                f"{ranks} ranks cannot share sharding_filter(lanes={fixed}). Use a multiple of {ranks}."
            )
        return fixed

    def _describe(self, saved: Progress | None) -> tuple[Plan, RankInfo, int]:
        """The plan, the ranks and the lanes of the present or coming pass."""
        ranks = self._rank_info()
        plan = self._plan_for(ranks, per_worker=self.plan.per_worker)
        if saved and not saved.per_worker and saved.record.decisions not in (None, plan.decisions):
            plan = self._plan_for(ranks, saved.record.decisions)
        return plan, ranks, (saved and saved.lanes) or self._lanes(plan, ranks.ranks) or ranks.ranks

    def explain(self, saved: Progress | None) -> str:
        plan, ranks, lanes = self._describe(saved)
        return explain(plan, self.worker_count, ranks.count, lanes)

    def length(self, saved: Progress | None) -> int:
        """This rank's steps in a whole epoch."""
        plan, ranks, lanes = self._describe(saved)
        if plan.per_worker or (ranks.count > 1 and not ranks.shard and ranks.uneven != "keep"):
            raise TypeError("The loader's length is unknown: it depends on data that only others can see.")
        asked = [ranks.rank] if ranks.uneven == "keep" else range(ranks.ranks)
        lengths = [rank_length(plan, rank, ranks.ranks, lanes) for rank in asked]
        return max(lengths) if ranks.uneven == "pad" else min(lengths)

    def check(self, saved: Progress, seed: int, epoch: int) -> None:
        """Refuse a state at once, if it is already clear that no pass could continue it."""
        if saved.record.per_pass:
            return
        if self._ranks is None or (dist.is_available() and dist.is_initialized()):
            ranks = self._rank_info()
        else:  # the process group may be yet to come, so suppose that it will be as it was
            ranks = RankInfo(saved.only or 0, len(saved.positions), shard=saved.own_data is None)
        self._resume(saved, Terms(ranks, seed, epoch, self._record(ranks, with_epoch=False)))

    def _resume(self, saved: Progress, terms: Terms) -> tuple[Plan, Progress]:
        per_worker = self.hooked and saved.per_worker
        return resume(saved, lambda kept: self._plan_for(terms.ranks, kept, per_worker), terms)

    def _record(self, ranks: RankInfo, with_epoch: bool = True) -> Record:
        """A state is the same on all ranks, so it cannot hold the identity of data that is one rank's own."""
        data = self._identities.of(self.plan, with_epoch) if ranks.shard else {}
        return Record(self._lasting.outline(), data=data, per_pass=self._per_pass)

    def _own_terms(self, ranks: RankInfo, seed: int, epoch: int, compared: bool = True) -> Terms:
        """Tells the sources the epoch first, since their data may follow from it."""
        tell(self.plan.output, epoch)
        record = self._record(ranks) if compared else NOT_YET
        return Terms(ranks, seed, epoch, record, self._holdings.generators(self.plan.output).keys)

    def steps(self, seed: int, epoch: int, saved: Progress | None) -> Steps:
        """The arithmetic of an epoch that has come as far as `saved`. It disturbs no pass."""
        ranks = self._rank_info()
        plan = self._plan_for(ranks, per_worker=self.plan.per_worker)
        note_numbers(epoch_takers(plan.output))  # a pass that is running may have changed them
        terms = self._own_terms(ranks, seed, epoch)
        if saved is not None:
            plan, saved = self._resume(saved, terms)
        else:
            saved = Progress([None] * ranks.count, terms.record, batch_sizes=plan.fixed_batch_sizes())
        return Steps(plan, terms, replace(saved, record=with_plan(terms.record, plan)))

    def begin(self, seed: int, seed_given: bool, epoch: int, saved: Progress | None) -> EpochPass:
        """Agree with the other ranks, if there are any, and start a pass."""
        begin = partial(self._begin, seed, seed_given, epoch, saved)
        return surely_followed(begin, lambda: self._owner.release())  # opening a pass may run users' code

    def _begin(self, seed: int, seed_given: bool, epoch: int, saved: Progress | None) -> EpochPass:
        ranks = self._rank_info()
        self.plan = self._plan_for(ranks)
        self._passes += 1
        if self._ranks is None and not self._lasting.local:
            check_undivided(self.plan, first_pass=self._passes == 1)
        if ranks.count == ranks.peers == 1:
            return self._start(self._own_terms(ranks, seed, epoch, compared=saved is not None), saved)
        control = control_for(ranks.members, ranks.everyone, ranks.timeout)
        own_terms = partial(self._own_terms, ranks, seed, epoch)
        terms = agree(control, own_terms, seed_given, self.plan, self.worker_count, saved)
        try:
            return self._start(terms, saved)
        except (Exception, Stuck) as error:
            withdraw(control, error)
            raise

    def _start(self, terms: Terms, saved: Progress | None) -> EpochPass:
        """Settle the plan, start the workers, and open the tail over the body."""
        ranks, job = terms.ranks, terms.job()
        plan, saved = (self.plan, None) if saved is None else self._resume(saved, terms)
        for stage, value in zip(filter(affects_data, plan.pipes), terms.proposals):
            if value is not None and is_stage(stage):
                stage._adopt(value)
        for message in advice(plan) if self._passes == 1 and self.workers else ():
            warn(message)

        self._owner = GlobalRngOwner(
            self._holdings.generators(plan.output, job.held_keys) if job.held_keys else None
        )
        seeds = Seeds(job.seed, job.epoch, (ranks.index,), owner=self._owner)
        consistency = self._consistency_check(ranks.ranks > 1 or ranks.peers > 1)
        ctx = ReadContext(seeds, Reader(), Meters(self.tally), Links(self._recycler.allocate, consistency))
        workforce = self._workforce if self.worker_count else None
        if workforce:
            plan = self._start_workers(workforce, plan, ctx, terms, saved)
            consistency.listeners = workforce.listeners
        self.plan = plan

        start = self._starting_point(plan, terms, saved)
        job = replace(
            job, lanes=start.lanes or ranks.ranks, layouts=start.layouts, per_worker=plan.per_worker
        )
        open_body = partial(open_here, plan, job)
        if workforce:
            # One pass may be all that the user wants, so only a second shows that more epochs will follow.
            early = workforce.may_work_ahead and self._passes > 1
            open_body = partial(
                workforce.open, plan, job, epoch_seed(terms.seed, terms.epoch + 1) if early else None
            )
        offloaded = bool(workforce) and not plan.reads_head_here
        ctx = replace(ctx, links=replace(ctx.links, open_body=open_body, offloaded=offloaded))

        def close() -> None:
            if workforce:
                workforce.end_pass()
            ctx.close()
            note_numbers(epoch_takers(plan.output))

        try:
            steps = open_steps(plan, job, ctx, terms, start, consistency, self.uneven)
            steps = self._refusing_shared_files(
                steps, plan, job.lanes // ranks.ranks if plan.body.lanes else 0
            )
            record = with_plan(self._record(ranks) if terms.record is NOT_YET else terms.record, plan)
        except BaseException:
            close()
            raise
        return EpochPass(terms.seed, steps, replace(start, record=record), self._owner.release, close)

    def _consistency_check(self, shared: bool) -> ConsistencyCheck:
        return ConsistencyCheck(shared)

    def _start_workers(
        self, workforce: Workforce, plan: Plan, ctx: ReadContext, terms: Terms, saved: Progress | None
    ) -> Plan:
        """Returns the plan that they run, which only worker hooks can make another."""
        workforce.start([plan])
        return plan

    def _starting_point(self, plan: Plan, terms: Terms, saved: Progress | None) -> Progress:
        ranks, own_data = terms.ranks, terms.own_data
        shares_positions = ranks.uneven != "keep" or (plan.arithmetic and ranks.shard)
        only = None if ranks.count == 1 or shares_positions else ranks.index
        if saved is None:
            lanes, sizes = self._lanes(plan, ranks.ranks), plan.fixed_batch_sizes()
            return Progress(
                [None] * ranks.count, terms.record, lanes, [], sizes, only, own_data, plan.per_worker
            )
        if saved.own_data != own_data:
            raise ValueError(f"The ranks' sources had the lengths {saved.own_data}, and now have {own_data}.")
        return replace(saved, only=only)

    def _refusing_shared_files(self, steps: Iterator[Delivery], plan: Plan, lanes: int) -> Iterator[Delivery]:
        """Raises for an open file that this rank's workers or lanes would share."""
        workers, threads = self.worker_count, plan.setting.threads
        if not workers and lanes < 2:
            return steps
        check = partial(self._holdings.check, plan.for_workers().root, workers, threads, lanes, self.hooked)
        check()

        def checked_again() -> Iterator[Delivery]:  # threads also share a file that is opened on first use
            for step in islice(steps, 1):
                check()
                yield step
                del step
            yield from steps

        return checked_again() if threads and workers > 1 else steps

    def close(self) -> None:
        """End the workers. A later pass starts new ones."""
        if self._workforce:
            self._workforce.close()


def workers_of(pipe: IterPipe) -> Workers | None:
    mark = _mark(pipe, WorkerPlacement, "with workers")
    return None if mark is None else mark.workers


def _mark(pipe: IterPipe, kind: type[T], what: str) -> T | None:
    marks = [stage for stage in walk(pipe) if isinstance(stage, kind)]
    if len(marks) > 1:
        raise ValueError(f"A loader can use one reading service {what}, and this one has {len(marks)}.")
    return marks[0] if marks else None
