"""Time to a target accuracy on Fashion-MNIST: the adaptive batch size against a sweep of fixed ones.

    python benchmarks/adaptive_batch.py [--seeds 3] [--target 0.86] [--data DIRECTORY]

Every arm trains the same network from the same seeds, with SGD at a rate tuned for the base size and
scaled by AdaScale. The "plain loop" arm is the base size without AdaptiveBatchSize, so it shows what
measuring costs. Times include loading and every decision, and leave out the evaluations. The arms take
turns within each seed, so that a change in the machine's load falls on all of them.
"""

from __future__ import annotations

import argparse
import math
import os
import platform
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from dataloader2 import DataLoader2
from dataloader2.training import AdaptiveBatchSize
from datapipes.iter import IterableWrapper

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import fashion_data

BASE_SIZE = 8
BASE_RATE = 0.02
MAX_SIZE = 2048
MAX_MICRO = 1024
FIXED_SIZES = (8, 32, 64, 128, 256, 512)
SAMPLES_PER_EVALUATION = 16384

Data = tuple[torch.Tensor, torch.Tensor]


class Result(NamedTuple):
    seconds: float  # Infinite if the target was missed.
    samples: int
    last_size: int


def read(directory: str, split: str) -> Data:
    images, labels = fashion_data.load(directory, split)
    return torch.from_numpy(images).flatten(1) / 127.5 - 1, torch.from_numpy(labels)


def train(arm: str | int, model: nn.Module, data: Data, seed: int) -> Iterator[int]:
    """Train without end, yielding the size of each step."""
    images, labels = data
    # A fixed size gets chunks as large as its micro-batches, as its user would choose.
    chunk = max(BASE_SIZE, arm // 2) if isinstance(arm, int) else BASE_SIZE
    pipe = IterableWrapper(range(len(labels))).shuffle().batch(chunk).collate()
    optimizer = torch.optim.SGD(model.parameters(), lr=BASE_RATE)

    def loss(indices: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(model(images[indices]), labels[indices])

    with DataLoader2(pipe, seed=seed) as loader:
        while arm == "plain loop":
            for batch in loader:
                optimizer.zero_grad()
                loss(batch).backward()
                optimizer.step()
                yield len(batch)
        schedule = {0: arm} if isinstance(arm, int) else None
        adapt = AdaptiveBatchSize(
            model, optimizer, BASE_SIZE, MAX_SIZE, (BASE_SIZE, MAX_MICRO), schedule=schedule
        )
        while True:
            for step in adapt.steps(loader):
                optimizer.zero_grad()
                for batch in step:
                    (loss(batch) * step.weight).backward()
                optimizer.step()
                yield step.batch_size


def run(arm: str | int, seed: int, data: Data, test: Data, target: float, limit: int) -> Result:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    steps = train(arm, model, data, seed)
    seconds, samples, size = 0.0, 0, 0
    while samples < limit:
        goal = (samples // SAMPLES_PER_EVALUATION + 1) * SAMPLES_PER_EVALUATION
        started = time.perf_counter()
        size = 0
        while samples < goal:
            taken = next(steps)
            samples, size = samples + taken, max(size, taken)
        seconds += time.perf_counter() - started
        with torch.no_grad():
            if (model(test[0]).argmax(1) == test[1]).float().mean() >= target:
                return Result(seconds, samples, size)
    return Result(math.inf, samples, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default=fashion_data.DEFAULT_DIRECTORY)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--target", type=float, default=0.86, help="accuracy on the test images")
    parser.add_argument("--limit", type=int, default=720_000, help="samples before a run is given up")
    args = parser.parse_args()
    torch.set_num_threads(1)
    data, test = read(args.data, "train"), read(args.data, "test")
    print(f"{platform.machine()}, {os.cpu_count()} cores, 1 thread, torch {torch.__version__}")

    arms: list[str | int] = ["adaptive", "plain loop", *FIXED_SIZES]
    run("adaptive", 0, data, test, 0.0, args.limit)  # Pays for torch's lazy imports.
    results: dict[str | int, list[Result]] = {arm: [] for arm in arms}
    for seed in range(args.seeds):
        for arm in arms:
            results[arm].append(run(arm, seed, data, test, args.target, args.limit))

    median = {arm: statistics.median(r.seconds for r in runs) for arm, runs in results.items()}
    print(f"Seconds to {args.target:.1%} (inf: not in {args.limit} samples), median of {args.seeds} seeds")
    print(f"{'arm':>10} {'seconds':>8} {'samples':>8} {'last size':>9}  each seed")
    for arm, runs in results.items():
        samples = statistics.median(r.samples for r in runs)
        size = statistics.median(r.last_size for r in runs)
        each = " ".join(f"{r.seconds:.2f}" for r in runs)
        print(f"{arm:>10} {median[arm]:8.2f} {samples:8.0f} {size:9.0f}  {each}")
    best = min(FIXED_SIZES, key=median.__getitem__)
    print(
        f"plain loop at {BASE_SIZE} / adaptive: {median['plain loop'] / median['adaptive']:.2f} (aim: >= 2)"
    )
    print(f"adaptive / best fixed size ({best}): {median['adaptive'] / median[best]:.2f} (aim: <= 1.35)")


if __name__ == "__main__":
    main()
