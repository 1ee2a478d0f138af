"""`python -m benchmarks.photos`, in the environment that `make benchmark-photos` builds.

Each loader runs whole, shuffled epochs on two workers. Its first is timed from its making, with
an empty cache, and the later ones together.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path

import torch

from benchmarks.photos import folders
from benchmarks.photos.loaders import CACHED, LOADERS, SIZE, UNCACHED

# The photos, the batch size, and the batches of an epoch.
WORKLOADS = {"small": (folders.imagenet_sized, 64, 24), "large": (folders.twelve_megapixels, 8, 12)}
TITLES = {"small": "ImageNet's sizes", "large": "12 megapixels"}
_LEAST_SECONDS = 1.0  # of the later epochs


def rates(name: str, root: Path, size: int, steps: int) -> tuple[float, float]:
    """Images a second, in the first epoch and in the later ones."""
    with tempfile.TemporaryDirectory() as cache, closing(LOADERS[name](root, size)) as batches:
        os.environ["DATAPIPES_CACHE_DIR"] = cache
        times = [time.perf_counter()]
        while len(times) < 3 or times[-1] - times[1] < _LEAST_SECONDS:
            count = 0
            for images in islice(batches, steps):
                assert images.shape[1:] == (3, SIZE, SIZE) and images.dtype == torch.uint8
                count += len(images) * bool(images[:, 0, ::16, 0].any())
            assert count == size * steps
            times.append(time.perf_counter())
    return count / (times[1] - times[0]), count * (len(times) - 2) / (times[-1] - times[1])


def _ratio(ours: Iterable[float], theirs: Iterable[float]) -> str:
    ratios = [our / their for our, their in zip(ours, theirs)]
    return f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(title: str, names: list[str], rounds: int, root: Path, size: int, steps: int) -> None:
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            runs[name].append(rates(name, root, size, steps))
    first, later = ({name: [run[n] for run in its] for name, its in runs.items()} for n in (0, 1))
    print(f"{title}, first epoch: with cache() {_ratio(first[CACHED], first[UNCACHED])} our speed without it")
    for name, its in later.items():
        print(
            f"{title}, later epochs, {name}: {statistics.median(its):.0f} images/s; we give "
            f"{_ratio(later[UNCACHED], its)} that, and with cache() {_ratio(later[CACHED], its)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers = [name for name in LOADERS if name not in (CACHED, UNCACHED)]
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--accuracy", action="store_true", help="also compare pixels; downloads a ResNet-18")
    parser.add_argument("--subclasses", action="store_true", help="also time torchvision's tv_tensors")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for key in args.only:
        make, size, steps = WORKLOADS[key]
        with tempfile.TemporaryDirectory() as name:
            title, photos = TITLES[key], make()
            print(f"{title}: {len(photos)} photos of {statistics.mean(map(len, photos)) / 1000:,.0f} KB")
            if args.rounds:
                root = folders.write(Path(name, "train"), photos, size * steps)
                compare(title, [CACHED, UNCACHED, *args.peers], args.rounds, root, size, steps)
            if args.accuracy:
                from benchmarks.photos import accuracy

                accuracy.compare(title, folders.write(Path(name, "validation"), photos, len(photos)))
    if args.subclasses:
        from benchmarks.photos import subclasses

        subclasses.compare(max(args.rounds, 1))


if __name__ == "__main__":
    main()
