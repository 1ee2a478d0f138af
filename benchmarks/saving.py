"""What `state_dict()` costs inside an epoch, by source: `python -m benchmarks.saving`."""

from __future__ import annotations

import tempfile
import timeit
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from dataloader2 import DataLoader2
from datapipes.iter import FileLister, IterableWrapper


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(5000):
            Path(folder, f"{number}.txt").touch()
        sources = {
            "a range of 20 million": IterableWrapper(range(20_000_000)),
            "a list of a million paths": IterableWrapper([f"images/{n}.jpg" for n in range(1_000_000)]),
            "a TensorDataset": IterableWrapper(TensorDataset(torch.arange(500_000))),
            "a folder of 5,000 files": FileLister(folder),
        }
        for name, source in sources.items():
            loader = DataLoader2(source.shuffle().sharding_filter().batch(64), seed=0)
            start = timeit.timeit(lambda: next(iter(loader)), number=1)  # noqa: B023
            each = min(timeit.repeat(loader.state_dict, number=1000, repeat=5)) / 1000
            print(f"{name}: state_dict() {each * 1e6:.1f} µs, first batch {start * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
