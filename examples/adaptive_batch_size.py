"""Train on Fashion-MNIST with a batch size that grows as the gradients get noisier.

python examples/adaptive_batch_size.py
torchrun --nproc-per-node 2 examples/adaptive_batch_size.py
"""

from __future__ import annotations

import argparse

import fashion_data
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dataloader2 import DataLoader2, DistributedReadingService
from dataloader2.training import AdaptiveBatchSize
from datapipes.iter import IterableWrapper


def read(directory: str, split: str, limit: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = fashion_data.load(directory, split)
    return torch.from_numpy(images[:limit]).flatten(1) / 127.5 - 1, torch.from_numpy(labels[:limit])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default=fashion_data.DEFAULT_DIRECTORY)
    parser.add_argument("--limit", type=int, help="train on only so many images")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    distributed = dist.is_torchelastic_launched()
    if distributed:
        dist.init_process_group("gloo")
    report = print if not distributed or dist.get_rank() == 0 else lambda line: None
    torch.manual_seed(0)

    dataset = torch.utils.data.TensorDataset(*read(args.data, "train", args.limit))
    test_images, test_labels = read(args.data, "test")
    # The pipeline's batches are only chunks. The batches that the model sees are joined from them.
    pipe = IterableWrapper(dataset).shuffle().sharding_filter().batch(8).collate()
    service = DistributedReadingService() if distributed else None

    network = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    model = DistributedDataParallel(network) if distributed else network
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03)  # The rate for base_batch_size.
    adapt = AdaptiveBatchSize(
        model, optimizer, base_batch_size=16, max_batch_size=2048, micro_batch_range=(8, 512)
    )

    plan = None
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        for epoch in range(args.epochs):
            for step in adapt.steps(loader):
                optimizer.zero_grad()
                for images, labels in step:
                    (nn.functional.cross_entropy(model(images), labels) * step.weight).backward()
                optimizer.step()
                if plan is None or adapt.plan.batch_size != plan.batch_size:
                    plan = adapt.plan
                    report(f"  batch size {plan.batch_size}, rate x {plan.lr_factor:.2f}")
            with torch.no_grad():
                accuracy = (network(test_images).argmax(1) == test_labels).float().mean()
            report(f"epoch {epoch}: test accuracy {accuracy:.1%}, noise scale {adapt.noise_scale or 0:.0f}")

    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
