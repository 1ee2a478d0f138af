"""A whole training loop. Add --workers 2, or run it with torchrun --nproc-per-node 2."""

import argparse
import os

import torch
import torch.distributed as dist

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from datapipes.iter import IterableWrapper


def load(index: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(8, generator=torch.Generator().manual_seed(index))
    return x, x.sum(0, keepdim=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    workers = parser.parse_args().workers

    torch.manual_seed(0)
    model: torch.nn.Module = torch.nn.Linear(8, 1)
    if "RANK" in os.environ:  # under torchrun
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    pipe = IterableWrapper(range(1024)).shuffle().sharding_filter().map(load).batch(32).collate()
    service = SequentialReadingService(DistributedReadingService(), MultiProcessingReadingService(workers))
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        for epoch in range(5):
            total = 0.0
            for x, y in loader:
                loss = torch.nn.functional.mse_loss(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            if os.environ.get("RANK", "0") == "0":
                print(f"epoch {epoch} loss {total / len(loader):.4f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
