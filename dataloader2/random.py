"""Seeds for users' own reading services."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from dataloader2._collectives import device_for, made_current
from datapipes._torchdata.old_modules import add_old_modules
from reading_service.seed_generator import SeedGenerator

__all__ = ["SeedGenerator", "dist_share_seed"]


def dist_share_seed(seed: int, process_group: Any = None) -> int:
    """The seed of the group's first rank. All its ranks must call this; without a process group, `seed`.

    >>> dist_share_seed(5)
    5
    """
    if not (dist.is_available() and dist.is_initialized()):
        return seed
    shared = [int(seed)]
    first = 0 if process_group is None else dist.get_global_rank(process_group, 0)
    with made_current(device_for(process_group)):
        dist.broadcast_object_list(shared, first, process_group)
    return shared[0]


add_old_modules(__name__)
