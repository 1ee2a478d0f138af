"""The start of a pass on several ranks: they take one seed, and are refused if they differ otherwise."""

from __future__ import annotations

from typing import Any

from reading_service._engine.control import Control, OtherRankFailed
from reading_service._plan.placement import Share
from reading_service._plan.sources import disagreement

_FIXES = {
    "epoch": "Call set_epoch, and leave loops, alike on all ranks.",
    "restored position": "Load the same state on every rank.",
    "pipeline": "Build the same stages, with the same batch size, on every rank.",
    "number of lanes": "Give all ranks the same num_workers, or pass sharding_filter(lanes=L).",
    "distributed settings": "Give DistributedReadingService the same arguments on every rank.",
}


def agree(control: Control, share: Share, mine: dict[str, Any], seed_given: bool) -> tuple[int, list[Any]]:
    """Return the seed to use and every shard's record. `mine` has the keys above, "seed" and "contents"."""
    records = control.open(mine)
    for rank, record in zip(control.members, records):
        if "error" in record:
            raise OtherRankFailed(f"Rank {rank} could not start its pass: {record['error']}")
    for rank, record in zip(control.members, records):
        _compare(f"Ranks {control.members[0]} and {rank}", records[0], record, share.shard)
    first = records[0]
    if share.peers > 1:
        # With a seed given, no peer waits for another: a middle pipeline stage may never fetch.
        agreed = control.agree(control.serial, first, leads=seed_given or share.peer == 0)
        _compare("The ranks of one replica", agreed, first, True)
        if seed_given and agreed["seed"] != first["seed"]:
            raise RuntimeError(
                f"The ranks of one replica have the seeds {agreed['seed']} and {first['seed']}, but must get "
                "the same batches. Pass the same seed on every rank."
            )
        first = agreed
    return first["seed"], records


def _compare(who: str, first: dict[str, Any], other: dict[str, Any], same_data: bool) -> None:
    for name, fix in _FIXES.items():
        if first[name] != other[name]:
            raise RuntimeError(f"{who} disagree about the {name}: {first[name]} against {other[name]}. {fix}")
    if same_data and first["contents"] != other["contents"]:
        raise disagreement(who, first["contents"], other["contents"])
