"""Runs a pipeline that the reading services have marked: one plan, one set of workers, many passes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from datapipes._core.cursor import END, Cursor, Position
from datapipes._core.draws import Turn
from datapipes._core.errors import warn
from datapipes._core.graph import label, walk
from datapipes._core.head import Level
from datapipes._core.run import Run
from datapipes._core.tally import Tally
from datapipes.iter.sharding import share as share_of
from reading_service._engine.agreement import agree
from reading_service._engine.control import Control, control_for
from reading_service._engine.lockstep import Counted, Evening, Lockstep, Step, withdraw
from reading_service._engine.merging import ITEMS
from reading_service._engine.progress import Progress, carried_over
from reading_service._engine.protocol import Job
from reading_service._engine.reading import RankItems
from reading_service._engine.supply import Remote, epoch_seed, open_here
from reading_service._engine.witness import Witness
from reading_service._plan.explain import advice, explain
from reading_service._plan.lengths import outputs_of, rank_length
from reading_service._plan.placement import Placement, Share, Workers
from reading_service._plan.plan import Plan
from reading_service._plan.sources import forward_epoch
from reading_service._transport.recycling import Recycler


@dataclass
class Pass:
    """One rank's way through one epoch."""

    seed: int  # the one that the ranks agreed on
    steps: Iterator[Step]
    start: Progress  # its `positions` are those before the first step
    release: Callable[[], None]  # gives the global generators back; call it after every step
    close: Callable[[], None]


class Engine:
    def __init__(self, pipe: Any, tally: Tally | None = None, evening: Evening | None = None) -> None:
        marks = [stage for stage in walk(pipe) if isinstance(stage, Placement)]
        self.workers: Workers | None = _at_most_one(
            [mark for mark in marks if mark.has_workers], "with workers"
        )
        self._find_share = _at_most_one([mark for mark in marks if not mark.has_workers], "for ranks")
        workers = self.workers
        options = {"workers": workers is not None, "threads": workers is not None and workers.threads}
        self.plan = self._regular = Plan(pipe, **options)
        hooked = workers is not None and (workers.init_fn is not None or workers.reset_fn is not None)
        self._rebuilt = Plan(pipe, per_worker=True, **options) if hooked else None
        self.tally = Tally() if tally is None else tally
        self.evening = evening or Evening()
        self._remote: Remote | None = None
        self._recycler = Recycler()
        self._passes = 0
        self._past_restarts = 0

    @property
    def worker_count(self) -> int:
        return 0 if self.workers is None or self.plan.held_back is not None else self.workers.count

    @property
    def restarts(self) -> int:
        return self._past_restarts + (self._remote.pool.restarts if self._remote else 0)

    def share(self) -> Share:
        share: Share = Share() if self._find_share is None else self._find_share()
        if share.ranks > 1 and Level.RANKS not in self._regular.level:
            raise ValueError(
                "DistributedReadingService needs a sharding point, and never splits ranks by guess. Add "
                "sharding_filter() after shuffle(), or pass shard=False if each rank has its own data."
            )
        if share.split:
            for plan in filter(None, (self._regular, self._rebuilt)):
                plan.split_batches(share.peer, share.peers)
        return share

    def _lanes(self, share: Share) -> int:
        plan, ranks = self.plan, share.ranks
        lanes = ranks * max(1, self.worker_count)
        if not plan.body.lanes:
            return ranks
        if plan.fixed_lanes is None or plan.fixed_lanes == lanes:
            return lanes
        if plan.held_back is not None or plan is self._rebuilt:
            cause = (
                "A worker hook changed the pipeline"
                if plan.held_back is None
                else f"{label(plan.held_back)} is on a branch"
            )
            raise ValueError(f"{cause}, which needs {lanes} lanes, not {plan.fixed_lanes}. Leave lanes= out.")
        if plan.fixed_lanes % ranks:
            raise ValueError(
                f"{ranks} ranks cannot share sharding_filter(lanes={plan.fixed_lanes}). "
                f"Use a multiple of {ranks}."
            )
        return plan.fixed_lanes

    def explain(self, saved: Progress | None) -> str:
        share = self.share()
        return explain(
            self.plan, self.worker_count, share.count, (saved and saved.lanes) or self._lanes(share)
        )

    def length(self, saved: Progress | None) -> int:
        """This rank's steps in a whole epoch."""
        share = self.share()
        lanes = (saved and saved.lanes) or self._lanes(share)
        if self.plan is self._rebuilt or (share.count > 1 and not share.shard and share.uneven != "keep"):
            raise TypeError("The loader's length is unknown: it depends on data that only others can see.")
        ranks = [share.rank] if share.uneven == "keep" else range(share.ranks)
        lengths = [rank_length(self.plan, rank, share.ranks, lanes) for rank in ranks]
        return max(lengths) if share.uneven == "pad" else min(lengths)

    def check(self, saved: Progress) -> None:
        """Refuse a state at once, if it is already clear that no pass could continue it."""
        if self._find_share is None or (dist.is_available() and dist.is_initialized()):
            carried_over(
                saved, self._rebuilt if saved.rebuilt and self._rebuilt else self._regular, self.share()
            )

    def begin(self, seed: int, seed_given: bool, epoch: int, saved: Progress | None) -> Pass:
        share = self.share()
        if not self._passes:
            self._warn_once()
        self._passes += 1
        if share.count == share.peers == 1:
            forward_epoch(self._regular.output, epoch)
            return self._start(share, seed, epoch, saved, None, None)
        control = control_for(share.members, share.everyone, share.timeout)
        seed, own_data = agree(
            control, share, self._regular, self.worker_count, seed, seed_given, epoch, saved
        )
        try:
            return self._start(share, seed, epoch, saved, control, own_data)
        except Exception as error:
            withdraw(control, error)
            raise

    def _start(
        self,
        share: Share,
        seed: int,
        epoch: int,
        saved: Progress | None,
        control: Control | None,
        own_data: Any,
    ) -> Pass:
        salt = () if share.shard else (share.index,)
        job = Job(epoch_seed(seed, epoch), epoch, share.rank, share.ranks, share.ranks, salt)
        witness = Witness(self.worker_count, shared=share.ranks > 1 or share.peers > 1)
        turn = Turn()
        run = Run(job.seed, epoch, salt=(share.index,), turn=turn, tally=self.tally, witness=witness)
        run.allocate = self._recycler.allocate
        remote = self._start_workers(job, run)
        start = self._starting_point(saved, share, own_data)
        job = dataclasses.replace(
            job, lanes=start.lanes or share.ranks, layouts=start.layouts, rebuilt=start.rebuilt
        )
        if remote is None:
            run.supply = functools.partial(open_here, self.plan, job)
        else:
            # One pass may be all that the user wants, so only a second shows that more epochs will follow.
            goes_on = remote.may_work_ahead and self._passes > 1
            run.offloaded = not (self.plan.body.fed or self.plan.supplied)
            run.supply = functools.partial(
                remote.open, self.plan, job, epoch_seed(seed, epoch + 1) if goes_on else None
            )

        def close() -> None:
            if remote is not None:
                remote.close_pass()
            run.close()

        cursor = self._open(run, start.positions[share.index])
        if control is None:
            return Pass(seed, _alone(cursor), start, turn.release, close)
        spare = functools.partial(self._spare_batch, job, run)
        lockstep = Lockstep(control, share, cursor, self.evening, witness, spare, fresh=saved is None)
        return Pass(seed, self._together(lockstep, share, job, start), start, turn.release, close)

    def _open(self, run: Run, at: Position) -> Cursor:
        if self.plan.reader is self.plan.outlet:  # spares the fast path a layer
            return self.plan.outlet._cursor(run, at)
        return run.open(self.plan.reader, at)

    def _warn_once(self) -> None:
        for message in advice(self._regular, self.workers.count if self.workers else 0):
            warn(message)
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if several and self._find_share is None:
            warn(
                "This loader has no DistributedReadingService, so every rank that uses it reads the same "
                "data. Add one, unless this loader is meant for one rank or its data is already divided."
            )

    def _start_workers(self, job: Job, run: Run) -> Remote | None:
        self.plan = self._regular
        if not self.worker_count:
            return None
        assert self.workers is not None
        # Workers hold a copy of the sources, which is out of date if the user has changed them since.
        if self._remote is not None and self._remote.out_of_date():
            self.close()
        self._remote = self._remote or Remote(self.plan, self._rebuilt, self.workers)
        with self._remote.pool.lock:
            self._remote.pool.start()
        if self._rebuilt is not None and self._remote.hooks_change(job, run):
            self.plan = self._rebuilt
        return self._remote

    def _starting_point(self, saved: Progress | None, share: Share, own_data: Any) -> Progress:
        plan, rebuilt = self.plan, self.plan is self._rebuilt
        if saved is None:
            lanes = self._lanes(share) if plan.body.lanes else None
            saved = Progress(
                [None] * share.count, lanes, [], plan.fixed_batch_sizes(), None, own_data, rebuilt
            )
        start = carried_over(saved, plan, share)
        if start.rebuilt != rebuilt or (rebuilt and start.lanes != self._lanes(share)):
            raise ValueError(
                "A worker hook gives each worker its own pipeline, so inside an epoch the state needs the "
                "hooks and the number of workers that it was saved with. Restore them, or call set_epoch."
            )
        if start.own_data != own_data:
            raise ValueError(f"The ranks' sources had the lengths {start.own_data}, and now have {own_data}.")
        one_rank_only = share.count > 1 and share.uneven == "keep" and not (plan.arithmetic and share.shard)
        return dataclasses.replace(start, only=share.index if one_rank_only else None)

    def _together(self, lockstep: Lockstep, share: Share, job: Job, start: Progress) -> Iterator[Step]:
        plan = self.plan
        if not plan.arithmetic or not share.shard:
            return lockstep.kept() if share.uneven == "keep" else lockstep.voted()
        starts = [position[ITEMS][0] if position else 0 for position in start.positions]
        total = RankItems(plan.body, job, Run()).total
        if total is None:
            return lockstep.counted(Counted(starts, None, None, plan.body.task_size))
        lengths = [share_of(total, rank, share.count) for rank in range(share.count)]
        steps = [outputs_of(plan, length - had) for length, had in zip(lengths, starts)]
        return lockstep.counted(Counted(starts, lengths, steps, plan.body.task_size))

    def _spare_batch(self, job: Job, base: Run) -> Any:
        """This rank's first batch of the epoch, or else another rank's, made here."""
        for rank in range(job.rank, job.rank + job.ranks):
            first = dataclasses.replace(job, rank=rank % job.ranks, layouts=[])
            run = base.but(tally=Tally(), witness=None, closers=set(), shared={}, offloaded=False)
            run.supply = functools.partial(open_here, self.plan, first)
            try:
                if (batch := next(self._open(run, None).items, END)) is not END:
                    return batch
            finally:
                run.close()
        raise ValueError("uneven='pad' has no batch to repeat, because this rank has no data. Give it some.")

    def close(self) -> None:
        """End the workers. A later pass starts new ones."""
        remote, self._remote = self._remote, None
        if remote is not None:
            self._past_restarts += remote.pool.restarts
            remote.close()


def _alone(cursor: Cursor) -> Iterator[Step]:
    position = cursor.position
    for output in cursor.items:
        yield output, [position()].copy, False


def _at_most_one(marks: list[Placement], what: str) -> Any:
    if len(marks) > 1:
        raise ValueError(f"A loader can use one reading service {what}, and this one has {len(marks)}.")
    return marks[0].setting if marks else None
