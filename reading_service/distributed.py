"""The service that divides the data among the ranks of `torch.distributed`."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, Literal

import torch.distributed as dist

from datapipes._errors.checks import at_least
from datapipes._ranks.side_group import has_process_group
from reading_service._protocol.placement import RankInfo, RankPlacement
from reading_service._worker_count import check_timeout
from reading_service.interface import ReadingServiceInterface


class DistributedReadingService(ReadingServiceInterface):
    """Gives each rank its share of the data. Without a process group there is one rank, with all of it.

    Args:
        timeout: seconds that a rank waits for the others.
        uneven: what happens when ranks have different numbers of batches. "drop" ends with the shortest,
            "pad" repeats a batch and sets `loader.is_padding`, and "keep" lets each rank end by itself.
            By default a shuffled pass drops, and any other raises if it would lose a sample.
        shard: False if each rank's pipeline already has its own data. Ranks still end together.
        group: the ranks that share the data; by default all.
        ranks_per_replica: so many ranks in a row, or those of a "node", get the same batches.
        split: each rank of a replica gets only its slice of the replica's batch.
        mesh, data_dims: ranks get different data only along these dimensions of a `DeviceMesh`.

    >>> from dataloader2 import DataLoader2
    >>> from datapipes.iter import IterableWrapper
    >>> pipe = IterableWrapper(range(4)).sharding_filter().batch(2)
    >>> list(DataLoader2(pipe, reading_service=DistributedReadingService()))
    [[0, 1], [2, 3]]
    """

    def __init__(
        self,
        timeout: float = 1800,
        *,
        uneven: Literal["drop", "pad", "keep"] | None = None,
        shard: bool = True,
        group: Any = None,
        ranks_per_replica: int | Literal["node"] = 1,
        split: bool = False,
        mesh: Any = None,
        data_dims: Sequence[str | int] | str | int | None = None,
    ) -> None:
        if uneven not in (None, "drop", "pad", "keep"):
            raise ValueError(f"uneven must be 'drop', 'pad' or 'keep', got {uneven!r}.")
        if (mesh is None) != (data_dims is None):
            raise ValueError("mesh and data_dims go together, as in mesh=mesh, data_dims=('dp',).")
        if mesh is not None and (group is not None or ranks_per_replica != 1):
            raise ValueError("mesh already says who shares the data. Leave group and ranks_per_replica out.")
        if split and uneven not in (None, "drop"):
            raise ValueError(
                f"split=True drops a last batch with fewer samples than ranks, so it cannot be "
                f"uneven={uneven!r}. Evaluate without split."
            )
        if ranks_per_replica != "node":
            at_least(1, 'ranks_per_replica (or "node")', ranks_per_replica)
        self.timeout = check_timeout(timeout) or 10**8
        self.uneven, self.shard, self.group = uneven, shard, group
        self.ranks_per_replica, self.split = ranks_per_replica, split
        self.mesh, self.data_dims = mesh, [data_dims] if isinstance(data_dims, str | int) else data_dims

    def initialize(self, datapipe: Any) -> Any:
        return RankPlacement(datapipe, self._rank_info)

    def _rank_info(self) -> RankInfo:
        """Asked at the start of each pass, so a loader may be built before the process group."""
        if not has_process_group():
            return RankInfo()
        table, rank = self._table(), dist.get_rank()
        index = next((index for index, replica in enumerate(table) if rank in replica), None)
        if index is None:
            raise ValueError(
                f"Rank {rank} is not in the group or mesh of this loader, so it must not use it."
            )
        peer, peers = table[index].index(rank), len(table[index])
        members, everyone = tuple(row[peer] for row in table), tuple(each for row in table for each in row)
        settings = self.split and peers > 1, self.shard, self.uneven or "drop", self.uneven is not None
        return RankInfo(index, len(table), peer, peers, *settings, self.timeout, members, everyone)

    def _table(self) -> list[list[int]]:
        """The global ranks, with a row for each shard and a column for each peer."""
        if self.mesh is not None:
            grid, names = self.mesh.mesh, self.mesh.mesh_dim_names or ()
            for dim in self.data_dims or ():
                if dim not in (*names, *range(grid.ndim)):
                    raise ValueError(f"data_dims names {dim!r}, but the mesh's dimensions are {names}.")
            data = [names.index(dim) if isinstance(dim, str) else dim for dim in self.data_dims or ()]
            others = [dim for dim in range(grid.ndim) if dim not in data]
            return (
                grid.permute(*data, *others).reshape(math.prod(grid.shape[dim] for dim in data), -1).tolist()
            )
        if self.group is not None and dist.get_rank(self.group) < 0:
            return []
        ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        size = _node_size(len(ranks)) if self.ranks_per_replica == "node" else self.ranks_per_replica
        if len(ranks) % size:
            raise ValueError(f"ranks_per_replica={size} does not divide the {len(ranks)} ranks.")
        return [ranks[first : first + size] for first in range(0, len(ranks), size)]


def _node_size(ranks: int) -> int:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise ValueError(
            "ranks_per_replica='node' needs LOCAL_WORLD_SIZE, which torchrun sets. Pass a number."
        )
    size, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), os.environ.get("GROUP_WORLD_SIZE")
    if nodes is not None and ranks == dist.get_world_size() and size * int(nodes) != ranks:
        raise ValueError(
            f"ranks_per_replica='node' needs the same number of ranks on every node, but this one has {size} "
            f"of {ranks} on {nodes} nodes."
        )
    return size
