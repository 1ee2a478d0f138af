"""`python -m benchmarks.photos`, in the environment that `make benchmark-photos` builds."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import torch

from benchmarks.photos import accuracy, cached, folders, subclasses
from benchmarks.photos.loaders import LOADERS, SIZE, WORKERS, Batches

# The photos, the batch size, and how many batches are timed.
WORKLOADS = {
    "ImageNet's sizes": (folders.imagenet_sized, 64, 24),
    "12 megapixels": (folders.twelve_megapixels, 8, 12),
}
_UNTIMED = 2 * WORKERS


def rate(batches: Batches, size: int, timed: int) -> float:
    """Images per second, once the workers are running. The loop takes no time, so none is loaded ahead."""
    with closing(batches):
        for images in islice(batches, _UNTIMED):
            assert images.shape == (size, 3, SIZE, SIZE) and images.dtype == torch.uint8 and images.any()
        start = time.perf_counter()
        count = sum(int(images[:, 0, ::16, 0].sum() > 0) * len(images) for images in islice(batches, timed))
        seconds = time.perf_counter() - start
    assert count == size * timed
    return count / seconds


def compare(title: str, root: Path, size: int, timed: int, rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in LOADERS}
    for number in range(rounds):
        for name in list(LOADERS)[:: -1 if number % 2 else 1]:
            rates[name].append(rate(LOADERS[name](root, size), size, timed))
    for name, its in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates["Ours, processes"], its)]
        print(
            f"{title}, {name}: {statistics.median(its):.0f} images/s; our processes give "
            f"{statistics.median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-accuracy", action="store_true", help="which downloads a ResNet-18")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for title, (make, size, timed) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as name:
            photos = make()
            print(f"{title}: {len(photos)} photos of {statistics.mean(map(len, photos)) / 1000:,.0f} KB")
            root = folders.write(Path(name, "train"), photos, 2 * size * (timed + _UNTIMED))
            if args.rounds:
                compare(title, root, size, timed, args.rounds)
            if not args.no_accuracy:
                accuracy.compare(title, folders.write(Path(name, "validation"), photos, len(photos)))
    if args.rounds:
        cached.main([f"--rounds={args.rounds}"])
        subclasses.compare(args.rounds)


if __name__ == "__main__":
    main()
