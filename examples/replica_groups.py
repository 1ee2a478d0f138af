"""A contrastive loss over a batch that the ranks of one replica split between them.

    torchrun --nproc-per-node 4 examples/replica_groups.py

Each pair of ranks is a replica. A rank augments and encodes only its half of the replica's batch, and the
loss sees the whole batch, so each sample has twice as many negatives.
"""

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, normalize

from dataloader2 import DataLoader2, DistributedReadingService
from dataloader2.training import gather_outputs
from datapipes.iter import IterableWrapper

RANKS_PER_REPLICA = 2


def two_views(point, rng):
    """Half of the features are the sample's own, and the encoder must learn to ignore the others."""
    return [torch.cat([point, torch.from_numpy(rng.normal(size=8)).float()]) for _ in range(2)]


def main():
    dist.init_process_group("gloo")
    replica, _ = dist.new_subgroups(RANKS_PER_REPLICA)
    torch.manual_seed(0)
    points = torch.randn(512, 8)
    encoder = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 8))
    optimizer = torch.optim.Adam(encoder.parameters(), 0.02)

    pipe = IterableWrapper(points).shuffle().sharding_filter().random_map(two_views).batch(32).collate()
    service = DistributedReadingService(ranks_per_replica=RANKS_PER_REPLICA, split=True)
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        for epoch in range(3):
            total = 0.0
            for views in loader:
                halves = normalize(encoder(torch.cat(views))).chunk(2)
                left, right = gather_outputs(halves, replica)
                loss = cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            total /= len(loader)
            if dist.get_rank() == 0:
                print(f"epoch {epoch}: {len(views[0])} of {len(left)} samples here, loss {total:.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
