"""The start of a pass on several ranks: they take one seed, and are refused if they differ otherwise."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from zlib import crc32

from datapipes._core.base import affects_data, is_stage, kind_of, label, plan_of
from datapipes._core.scheduled import Scheduled
from datapipes._core.traits import Kind
from datapipes._plan.plan import Plan
from datapipes._plan.record import Record, name_and_settings
from datapipes._plan.sources import contents, disagreement, other_data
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


def decline(control: Control, error: BaseException) -> None:
    """In place of `agree`: tell the other ranks that this one cannot start."""
    control.open({"error": failure_text(error)})
    control.announce(control.serial, 0, failure_text(error))


def agree(
    control: Control, own: Terms, seed_given: bool, plan: Plan, workers: int, saved: Progress | None
) -> Terms:
    """Open a pass together, from each rank's `own` terms."""
    ranks = own.ranks
    try:
        mine = {
            "seed": own.seed,
            "epoch": own.epoch,
            "held": own.held_keys,
            **_describe(own, plan, workers, saved),
        }
    except (Exception, Stuck) as error:
        decline(control, error)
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
    rank_info, stages = own.ranks, list(filter(affects_data, plan.pipes))
    labels = {str(plan_of(stage).number): label(stage) for stage in stages}
    restored: Any = saved and [saved.positions, saved.lanes, saved.layouts, saved.own_data]
    if saved and (
        saved.only is not None or (rank_info.uneven == "keep" and len(saved.positions) == rank_info.count)
    ):
        restored = saved.layouts  # each rank reads only its own position, and may have saved it at any step
    lanes = (saved and saved.lanes) or plan.fixed_lanes or rank_info.ranks * max(1, workers)
    return {
        "contents": contents(plan.output),
        "data": [[labels[number], identity] for number, identity in own.record.data.items()],
        "proposals": [stage._proposal() if is_stage(stage) else None for stage in stages],
        "restored position": "none" if saved is None else f"{crc32(json.dumps(restored).encode()):08x}",
        "pipeline": " -> ".join(map(_spell, stages)) if rank_info.shard else None,
        "number of lanes": lanes if plan.body.lanes else None,
        "distributed settings": [rank_info.uneven, rank_info.shard, rank_info.peers, rank_info.split],
    }


def _spell(stage: IterPipe) -> str:
    if kind_of(stage) is Kind.BATCH:
        return label(stage)
    name, *settings = name_and_settings(stage)
    if isinstance(stage, Scheduled):
        settings.append(stage._stored_schedule())
    return f"{name}({', '.join(map(str, settings))})"


def _first_of_replicas(control: Control, rank_info: RankInfo, records: list[Any], seed_given: bool) -> Any:
    # With a seed given, no peer waits for another: a middle pipeline stage may never fetch.
    ours = records[:1] if rank_info.shard else records
    agreed = control.agree(str(control.serial), ours, leads=seed_given or rank_info.peer == 0)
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
