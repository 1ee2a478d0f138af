"""Train on Fashion-MNIST under DDP, with Adam's state divided among the ranks.

torchrun --nproc-per-node 2 examples/sharded_optimizer.py --checkpoint checkpoints/sharded

Run it again with more --epochs, under torchrun with any number of ranks, and it continues.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import fashion_data
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dataloader2 import DataLoader2, DistributedReadingService
from dataloader2.training import ShardedOptimizer
from datapipes.iter import IterableWrapper


def read(directory: str, split: str, limit: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = fashion_data.load(directory, split)
    return torch.from_numpy(images[:limit]).flatten(1) / 127.5 - 1, torch.from_numpy(labels[:limit])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default=fashion_data.DEFAULT_DIRECTORY)
    parser.add_argument("--limit", type=int, help="train on only so many images")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, help="a directory to save to and resume from")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)

    dataset = torch.utils.data.TensorDataset(*read(args.data, "train", args.limit))
    test_images, test_labels = read(args.data, "test")
    pipe = IterableWrapper(dataset).shuffle().sharding_filter().batch(128).collate()

    # Whole tensors are dealt out, so the shares are even only if no one tensor dominates.
    network = nn.Sequential(
        nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 784), nn.ReLU(), nn.Linear(784, 10)
    )
    model = DistributedDataParallel(network)
    optimizer = ShardedOptimizer(model.parameters(), torch.optim.Adam, lr=1e-3)

    with DataLoader2(pipe, reading_service=DistributedReadingService(), seed=0) as loader:
        state = {"model": network, "optimizer": optimizer.shards(), "loader": loader}
        if args.checkpoint and (args.checkpoint / ".metadata").exists():
            dcp.load(state, checkpoint_id=args.checkpoint)
        for epoch in range(loader.epoch, args.epochs):
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            if args.checkpoint:
                dcp.save(state, checkpoint_id=args.checkpoint)
            if dist.get_rank() == 0:
                with torch.no_grad():
                    accuracy = (network(test_images).argmax(1) == test_labels).float().mean()
                print(f"epoch {epoch}: test accuracy {accuracy:.1%}")

    owned = sum(param.numel() for param in optimizer.state)
    share = owned / sum(param.numel() for param in model.parameters())
    print(f"rank {dist.get_rank()} keeps {share:.0%} of Adam's state\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
