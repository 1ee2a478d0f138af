"""Padding, fullness and mixing of `batch_by_size`, and the time that it takes to plan.

python -m benchmarks.batch_by_size

The durations are generated, in the shapes of LibriSpeech's (mostly cut near 15 s) and Common Voice's.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from itertools import chain
from typing import Any

import numpy as np

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper


def durations(shape: str, count: int) -> Any:
    rng = np.random.default_rng(0)
    if shape == "sentences":
        return rng.lognormal(1.6, 0.35, count).clip(1, 30)
    return np.where(rng.random(count) < 0.72, rng.normal(14.4, 1.3, count), rng.uniform(1.5, 13, count))


def loader_of(sizes: Any, budget: float) -> DataLoader2[list[int]]:
    pipe = IterableWrapper(range(len(sizes))).shuffle().batch_by_size(budget, sizes).sharding_filter()
    return DataLoader2(pipe, seed=0)


def quality(sizes: Any, budget: float) -> str:
    loader = loader_of(sizes, budget)
    first, second = list(loader), list(loader)
    counts, costs = np.array([(len(batch), len(batch) * sizes[batch].max()) for batch in first]).T
    later = np.empty(len(sizes), np.int64)  # each sample's batch in the second epoch
    later[list(chain(*second))] = np.arange(len(second)).repeat(list(map(len, second)))
    met = np.concatenate([np.unique(later[batch], return_counts=True)[1] for batch in first])
    steps = costs[: len(costs) // 8 * 8].reshape(-1, 8)
    shares = {
        "padding": 1 - sizes.sum() / costs.sum(),
        "full": sizes.sum() / (budget * len(first)),
        "pairs meet again": (met * (met - 1)).sum() / (counts * (counts - 1)).sum(),
        "waiting on 8 ranks": 1 - steps.mean() / steps.max(1).mean(),
    }
    return ", ".join(f"{share:.1%} {what}" for what, share in shares.items())


def planning(sizes: Any, budget: float) -> str:
    """With an empty cache. Processor time adds up the threads that share the work."""
    with tempfile.TemporaryDirectory() as os.environ["DATAPIPES_CACHE_DIR"]:
        start, used = time.perf_counter(), time.process_time()
        with loader_of(sizes, budget) as loader:
            len(loader)
            known = time.perf_counter() - start
            next(iter(loader))
        first, used = time.perf_counter() - start, time.process_time() - used
    return f"len() after {known:.2f} s, the first batch after {first:.2f} s, {used:.2f} s of processor time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=200)
    parser.add_argument("--samples", type=int, nargs="*", default=[5_000, 28_000, 280_000])
    parser.add_argument("--planned", type=int, default=10_000_000)
    args = parser.parse_args()
    for shape in ("read speech", "sentences"):
        for count in args.samples:
            print(f"{shape}, {count:,}: {quality(durations(shape, count), args.budget)}")
        print(f"{shape}, {args.planned:,}: {planning(durations(shape, args.planned), args.budget)}")


if __name__ == "__main__":
    main()
