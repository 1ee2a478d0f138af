"""One pipeline under every reading service: the checksum of its batches never changes."""

import argparse
import hashlib

import numpy as np

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    RayReadingService,
    SequentialReadingService,
    ThreadedReadingService,
)
from datapipes.iter import IterableWrapper


def load(index: int, rng: np.random.Generator) -> np.ndarray:
    return index + rng.normal(size=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true", help="also on Ray, which needs the ray extra")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    pipe = IterableWrapper(range(1000)).shuffle().sharding_filter().random_map(load).batch(32).collate()
    services = {
        "in process": InProcessReadingService(),
        "threads": ThreadedReadingService(4),
        "processes": MultiProcessingReadingService(3),
        # Without a process group there is one rank, which gets everything.
        "ranks": DistributedReadingService(),
        "ranks, processes": SequentialReadingService(
            DistributedReadingService(), MultiProcessingReadingService(2)
        ),
    }
    if args.ray:
        services["ray"] = RayReadingService(2)

    for name, service in services.items():
        with DataLoader2(pipe, reading_service=service, seed=args.seed) as loader:
            batches = [batch.numpy().tobytes() for epoch in range(2) for batch in loader]
        print(
            f"{name:<18}{len(batches)} batches, checksum {hashlib.sha256(b''.join(batches)).hexdigest()[:16]}"
        )


if __name__ == "__main__":
    main()
