"""A blend of 10 and of 1,000 sources, in one process: python -m benchmarks.remote.blends"""

from __future__ import annotations

import tempfile
import time
from itertools import islice

import numpy as np

import datapipes.iter as dp
from dataloader2 import DataLoader2

BATCH, STEPS = 32, 2_000


def loader(folder: str, count: int) -> DataLoader2:
    sources = {str(n): dp.TokenSource(f"{folder}/{n}.bin", "uint16", 128).shuffle() for n in range(count)}
    pipe = dp.blend(sources, dict.fromkeys(sources, 1)).sharding_filter().batch(BATCH).collate()
    return DataLoader2(pipe, seed=0)


def main() -> None:
    print("| Sources | Samples a second | Resume |\n| --- | --- | --- |")
    for count in 10, 1_000:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                np.zeros(30_000_000 // count, np.uint16).tofile(f"{folder}/{number}.bin")
            next(batches := iter(first := loader(folder, count)))
            began = time.monotonic()
            rate = BATCH * sum(1 for _ in islice(batches, STEPS)) / (time.monotonic() - began)
            state, began = first.state_dict(), time.monotonic()
            (resumed := loader(folder, count)).load_state_dict(state)
            next(iter(resumed))
            print(f"| {count:,} | {rate:,.0f} | {time.monotonic() - began:.2f} s |")


if __name__ == "__main__":
    main()
