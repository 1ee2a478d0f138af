"""The start of a pass on several ranks: one seed for all, or a refusal if they would repeat or lose data."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from zlib import crc32

import torch.distributed as dist

from datapipes._core.base import affects_data, is_stage, kind_of, label, plan_of, traits_of
from datapipes._core.scheduled import Scheduled
from datapipes._core.traits import Kind, Level
from datapipes._errors.errors import warn
from datapipes._plan.plan import Plan
from datapipes._plan.record import Record, name_and_settings
from datapipes._plan.sources import contents, disagreement, divided_by_sampler, other_data
from datapipes._random.seeds import derive
from datapipes._ranks.voting import OtherRankFailed, failure_text
from datapipes._state.identity import difference
from datapipes._threads.watchdog import Stuck
from datapipes._torch_shim import IterPipe
from reading_service._protocol.messages import Job
from reading_service._protocol.placement import RankInfo
from reading_service._ranks.control import Control
from reading_service._ranks.lockstep import withdraw
from reading_service._ranks.progress import Progress

_FIXES = {
    "distributed settings": "Give DistributedReadingService the same arguments on every rank.",
    "epoch": "Call set_epoch, and leave loops, alike on all ranks.",
    "restored position": "Load the same state on every rank.",
    "pipeline": "Build the same stages, with the same batch size, on every rank.",
    "number of lanes": "Give all ranks the same num_workers, or pass sharding_filter(lanes=L).",
}


# With no state and no other rank to compare with, the record is taken while the workers make the first batch.
NOT_YET = Record([])


@dataclass(frozen=True)
class Terms:
    """What a pass starts from, once the ranks agree."""

    ranks: RankInfo
    seed: int
    epoch: int
    record: Record  # so far with the outline and the data; or NOT_YET
    held_keys: dict[str, int] = field(default_factory=dict)  # as in `Job`
    control: Control | None = None  # None for a single rank
    own_data: list[list[int]] | None = None  # each rank's source lengths, with shard=False
    proposals: Sequence[str | None] = ()  # the first rank's `Pipe._proposal` for each stage

    def job(self) -> Job:
        """The pass as workers hear of it, if it has one lane for each rank and starts at the beginning."""
        ranks, seed = self.ranks, epoch_seed(self.seed, self.epoch)
        salt = () if ranks.shard else (ranks.index,)
        return Job(seed, self.epoch, ranks.rank, ranks.ranks, ranks.ranks, salt, held_keys=self.held_keys)


def epoch_seed(seed: int, epoch: int) -> int:
    return derive(seed, epoch)


def check_dividable(plan: Plan, ranks: int) -> None:
    """For a pipeline that a service divides among so many ranks."""
    if (source := divided_by_sampler(plan.output, ranks)) is not None:
        raise ValueError(
            f"{label(source)} has a DistributedSampler, which already gives each rank its share. Pass "
            "DistributedReadingService(shard=False), or replace the sampler with "
            "IterableWrapper(dataset).shuffle().sharding_filter()."
        )
    if Level.RANKS not in plan.level:
        raise ValueError(
            "DistributedReadingService needs a sharding point, and never splits ranks by guess. Add "
            "sharding_filter() after shuffle(), or pass shard=False if each rank has its own data."
        )


def check_undivided(plan: Plan, first_pass: bool) -> None:
    """For a loader that has no service for ranks, and was not told that it is `local`."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    by_hand = any(traits_of(point).applied_shard[1] > 1 for point in plan.points)
    if ranks == 1 or by_hand or divided_by_sampler(plan.output, ranks) is not None:
        return
    fix = (
        "Pass reading_service=DistributedReadingService() to give each its share, or "
        "DataLoader2(..., local=True) to read everything on this rank."
    )
    if plan.points:
        raise RuntimeError(
            f"There are {ranks} ranks, and no reading service divides {label(plan.points[0])} among them, so "
            f"each would get the same samples. {fix}"
        )
    if first_pass:
        warn(f"There are {ranks} ranks, and each reads all of this pipeline. Add sharding_filter(). {fix}")


def agree(
    control: Control,
    own_terms: Callable[[], Terms],
    seed_given: bool,
    plan: Plan,
    workers: int,
    saved: Progress | None,
) -> Terms:
    """Open a pass together, from each rank's own terms."""
    try:
        own = own_terms()
        ranks, mine = own.ranks, _describe(own, plan, workers, saved)
    except (Exception, Stuck) as error:  # the others must hear that this rank cannot start
        control.open({"error": failure_text(error)})
        control.announce(control.serial, 0, failure_text(error))
        raise
    records = control.open(mine)
    for record in records:
        if "error" in record:
            raise OtherRankFailed(record["error"])
    for rank, record in zip(control.members, records):
        _compare(f"Ranks {control.members[0]} and {rank}", records[0], record, ranks.shard)
    first = records[0]
    if ranks.peers > 1:
        try:
            first = _first_of_replicas(control, ranks, records, seed_given)
        except Exception as error:
            withdraw(control, error)
            raise
    # Generators that nobody has seeded differ between ranks, and a state has the keys of only one.
    held_keys = {path: first["held"].get(path, key) for path, key in own.held_keys.items()}
    agreed = replace(own, seed=first["seed"], held_keys=held_keys, control=control)
    if ranks.shard or ranks.count == 1:
        return replace(agreed, proposals=records[0]["proposals"])
    lengths = [[source[1] for source in record["contents"]] for record in records]
    return replace(agreed, own_data=lengths)


def _describe(own: Terms, plan: Plan, workers: int, saved: Progress | None) -> dict[str, Any]:
    ranks, stages = own.ranks, list(filter(affects_data, plan.pipes))
    labels = {str(plan_of(stage).number): label(stage) for stage in stages}
    restored: Any = saved and [saved.positions, saved.lanes, saved.layouts, saved.own_data]
    if saved and (saved.only is not None or (ranks.uneven == "keep" and len(saved.positions) == ranks.count)):
        restored = saved.layouts  # each rank reads only its own position, and may have saved it at any step
    lanes = (saved and saved.lanes) or plan.fixed_lanes or ranks.ranks * max(1, workers)
    return {
        "seed": own.seed,
        "epoch": own.epoch,
        "held": own.held_keys,
        "contents": contents(plan.output),
        "data": [[labels[number], identity] for number, identity in own.record.data.items()],
        "proposals": [stage._proposal() if is_stage(stage) else None for stage in stages],
        "restored position": "none" if saved is None else f"{crc32(json.dumps(restored).encode()):08x}",
        "pipeline": " -> ".join(map(_spell, stages)) if ranks.shard else None,
        "number of lanes": lanes if plan.body.lanes else None,
        "distributed settings": [ranks.uneven, ranks.shard, ranks.peers, ranks.split],
    }


def _spell(stage: IterPipe) -> str:
    if kind_of(stage) is Kind.BATCH:
        return label(stage)
    name, *settings = name_and_settings(stage)
    if isinstance(stage, Scheduled):
        settings.append(stage._stored_schedule())
    return f"{name}({', '.join(map(str, settings))})"


def _first_of_replicas(control: Control, ranks: RankInfo, records: list[Any], seed_given: bool) -> Any:
    # With a seed given, no peer waits for another: a middle pipeline stage may never fetch.
    ours = records[:1] if ranks.shard else records
    agreed = control.agree(str(control.serial), ours, leads=seed_given or ranks.peer == 0)
    for theirs, record in zip(agreed, ours):
        _compare("The ranks of one replica", theirs, record, True)
    if seed_given and agreed[0]["seed"] != ours[0]["seed"]:
        raise RuntimeError(
            f"The ranks of one replica have the seeds {agreed[0]['seed']} and {ours[0]['seed']}, but must "
            "get the same batches. Pass the same seed on every rank."
        )
    return agreed[0]


def _compare(who: str, first: dict[str, Any], other: dict[str, Any], same_data: bool) -> None:
    for name, fix in _FIXES.items():
        if first[name] != other[name]:
            raise RuntimeError(f"{who} disagree about the {name}: {first[name]} against {other[name]}. {fix}")
    if same_data and first["contents"] != other["contents"]:
        raise disagreement(who, first["contents"], other["contents"])
    for (source, ours), (_, theirs) in zip(first["data"], other["data"]):
        if words := difference(ours, theirs):
            raise other_data(who, source, f"on the second, {words}")
