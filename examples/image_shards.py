"""Write Fashion-MNIST as tar shards, train from them on two ranks, stop, and finish on one.

torchrun --nproc-per-node 2 examples/image_shards.py runs/images --steps 100
python examples/image_shards.py runs/images
"""

import argparse
import os
from collections import Counter
from pathlib import Path

import fashion_data
import torch
import torch.distributed as dist
from torch import nn

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from datapipes.iter import TarSource, write_tar_shards

SHARDS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the shards and the checkpoint")
    parser.add_argument("--data", default=fashion_data.DEFAULT_DIRECTORY, metavar="DIR")
    parser.add_argument("--limit", type=int, help="use only so many images")
    parser.add_argument("--steps", type=int, help="save and stop after so many steps")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    distributed, first = "RANK" in os.environ, os.environ.get("RANK", "0") == "0"
    shards, checkpoint = args.folder / "shards", args.folder / "checkpoint.pt"

    images, labels = (array[: args.limit] for array in fashion_data.load(args.data, "train"))
    if first and not checkpoint.exists():
        samples = ({"png": images[n], "cls": int(labels[n]), "id": n} for n in range(len(images)))
        write_tar_shards(samples, shards / "%02d.tar", max_samples=-(-len(images) // SHARDS))

    torch.manual_seed(0)
    model = network = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    if distributed:
        dist.init_process_group("gloo")
        dist.barrier()  # the shards are written
        model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)

    pipe = TarSource(shards).shuffle().sharding_filter().decode(mode="L").batch(50).collate()
    service = SequentialReadingService(
        DistributedReadingService(), MultiProcessingReadingService(args.workers)
    )
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        parts = {"model": network, "optimizer": optimizer, "loader": loader}
        saved = torch.load(checkpoint) if checkpoint.exists() else {}
        for name in parts.keys() & saved:
            parts[name].load_state_dict(saved[name])

        visits = torch.zeros(len(images), dtype=torch.int32)  # only to show that no image is lost or repeated
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch[".png"] / 127.5 - 1), batch[".cls"]).backward()
            optimizer.step()
            visits += batch[".id"].bincount(minlength=len(visits))
            if step == args.steps:
                break

    if distributed:
        dist.all_reduce(visits)
        dist.destroy_process_group()
    if first:  # one rank's state restores them all
        visits += saved.get("visits", 0)
        torch.save({"visits": visits} | {name: part.state_dict() for name, part in parts.items()}, checkpoint)
        images, labels = map(torch.from_numpy, fashion_data.load(args.data, "test"))
        accuracy = (network(images / 127.5 - 1).argmax(1) == labels).float().mean()
        print(f"images by times seen: {dict(sorted(Counter(visits.tolist()).items()))}")
        print(f"test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
