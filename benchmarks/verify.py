"""`dataloader2 verify` beside a loader that reads and decodes the same shards: `python -m benchmarks.verify`.

Both use all cores, and start from the path. They take turns, and a figure is the rounds' median ratio.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import statistics
import tempfile
from collections.abc import Callable
from time import perf_counter

import numpy as np
from PIL import Image

from dataloader2 import DataLoader2, MultiProcessingReadingService
from dataloader2._cli.main import main as command
from datapipes.iter import TarSource, write_tar_shards


def photo(height: int, width: int) -> bytes:
    coarse = np.random.default_rng(0).integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((width, height)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def load(folder: str) -> None:
    pipe = TarSource(folder).sharding_filter().decode().batch(32).collate()
    service = MultiProcessingReadingService(len(os.sched_getaffinity(0)))
    with DataLoader2(pipe, reading_service=service) as loader:
        for _ in loader:
            pass


def verify(folder: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as report:
        if command(["verify", folder]):
            raise ValueError(report.getvalue())


def seconds(function: Callable[[str], None], folder: str) -> float:
    start = perf_counter()
    function(folder)
    return perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| Images | verify, as a ratio to the loader's speed | Spread |\n| --- | ---: | ---: |")
    for height, width, count in (375, 500, 1500), (32, 32, 15_000):
        with tempfile.TemporaryDirectory() as folder:
            image = photo(height, width)
            samples = ({"jpg": image, "cls": number % 10} for number in range(count))
            write_tar_shards(samples, f"{folder}/%d.tar", max_samples=count // 4)
            verify(folder)  # for the imports
            ratios = [seconds(load, folder) / seconds(verify, folder) for _ in range(rounds)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {width} × {height} | {statistics.median(ratios):.2f} | {spread} |")


if __name__ == "__main__":
    main()
