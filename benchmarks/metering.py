"""The processor time that `stats()` costs on the rows workload: `python -m benchmarks.metering`.

A few percent is lost in the noise of a run with workers. So this reads short epochs in one process, with
and without the engine's metering in turn, and compares the median processor times.
"""

from __future__ import annotations

import statistics
import time

import torch

from benchmarks.loaders.with_ours import remove_metering
from benchmarks.samples import Tensors
from dataloader2 import DataLoader2
from datapipes._core.meters import Meter
from datapipes.iter import IterableWrapper


def main() -> None:
    torch.set_num_threads(1)
    loader = DataLoader2(
        IterableWrapper(Tensors(8192, 4096, (32,))).shuffle().sharding_filter().batch(64).collate()
    )
    names = [(Meter, "timed"), (Meter, "timed_items"), (Meter, "charge")]
    metered = [getattr(*name) for name in names]
    remove_metering()
    unmetered = [getattr(*name) for name in names]

    def epoch(functions: list[object]) -> float:
        for name, function in zip(names, functions):
            setattr(*name, function)
        start = time.thread_time()
        for _ in loader:
            pass
        return time.thread_time() - start

    ratios = [epoch(metered) / epoch(unmetered) for _ in range(200)]
    low, median, high = (ratio - 1 for ratio in statistics.quantiles(ratios))
    print(f"metering costs {median:.1%}; half of 200 pairs lie between {low:.1%} and {high:.1%}")


if __name__ == "__main__":
    main()
