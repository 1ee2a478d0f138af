"""Refuses a pipeline that would give ranks the same samples, or divide them twice."""

from __future__ import annotations

import torch.distributed as dist

from datapipes._core.base import label, traits_of
from datapipes._core.traits import Level
from datapipes._errors.errors import warn
from datapipes._plan.plan import Plan
from datapipes._plan.sources import divided_by_sampler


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
