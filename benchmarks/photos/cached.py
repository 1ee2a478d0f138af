"""`python -m benchmarks.photos.cached`: whole epochs with `cache()`, beside ours without it and the peers.

Each loader runs three epochs on two workers. The first is timed from the making of the loader, with an empty
cache. The peers are those that are installed; `make benchmark-photos` has them all.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.photos import folders, loaders
from benchmarks.photos.loaders import SIZE, WORKERS
from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import ImageFolderSource

# The photos, the batch size, and the batches of an epoch.
WORKLOADS = {
    "ImageNet's sizes": (folders.imagenet_sized, 64, 32),
    "12 megapixels": (folders.twelve_megapixels, 8, 16),
}
EPOCHS, MAX_SIDE = 3, 512
CACHED, UNCACHED = "Ours, cached", "Ours"
_CROP = {"crop": "random_resized", "flip": True, "input_col": 0}


def _epochs(loader: Iterable[Any]) -> Iterator[torch.Tensor]:
    for _ in range(EPOCHS):
        yield from (images for images, _ in loader)


def ours(cached: bool, root: Path, batch: int) -> Iterator[torch.Tensor]:
    source = ImageFolderSource(root)
    if cached:
        photos = source.decode_image(None, max_side=MAX_SIDE, input_col=0).cache()
        pipe = photos.shuffle().sharding_filter().crop_image(SIZE, **_CROP)
    else:
        pipe = source.shuffle().sharding_filter().decode_image(SIZE, **_CROP)
    service = MultiProcessingReadingService(WORKERS)
    with DataLoader2(pipe.batch(batch).collate(), reading_service=service, seed=0) as loader:
        yield from _epochs(loader)


def with_pillow(root: Path, batch: int) -> Iterator[torch.Tensor]:
    dataset = loaders.pillow_dataset(root)
    return _epochs(
        torch.utils.data.DataLoader(dataset, batch, True, num_workers=WORKERS, persistent_workers=True)
    )


LOADERS: dict[str, Callable[[Path, int], Any]] = {CACHED: partial(ours, True), UNCACHED: partial(ours, False)}
if find_spec("torchvision"):
    LOADERS["DataLoader, Pillow"] = with_pillow
if find_spec("nvidia") and find_spec("nvidia.dali"):
    LOADERS["DALI"] = loaders.dali


def seconds_of(name: str, root: Path, size: int, steps: int) -> tuple[float, float]:
    """The time of the first epoch, and the mean of the later ones."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DATAPIPES_CACHE_DIR"] = cache
        times = [time.perf_counter()]
        with closing(LOADERS[name](root, size)) as batches:
            for _ in range(EPOCHS):
                count = sum(
                    len(images) * bool(images[:, 0, ::16, 0].any()) for images in islice(batches, steps)
                )
                assert count == size * steps
                times.append(time.perf_counter())
    return times[1] - times[0], (times[-1] - times[1]) / (EPOCHS - 1)


def _ratio(ours: Iterable[float], theirs: Iterable[float]) -> str:
    ratios = [their / our for our, their in zip(ours, theirs)]
    return f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(title: str, root: Path, size: int, steps: int, rounds: int) -> None:
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in LOADERS}
    for number in range(rounds):
        for name in list(LOADERS)[:: -1 if number % 2 else 1]:
            runs[name].append(seconds_of(name, root, size, steps))
    first, later = ({name: [run[n] for run in its] for name, its in runs.items()} for n in (0, 1))
    print(f"{title}, first epoch: with cache() {_ratio(first[CACHED], first[UNCACHED])} our speed without it")
    for name, its in later.items():
        beside = "" if name == CACHED else f"; cache() gives {_ratio(later[CACHED], its)} that"
        print(
            f"{title}, later epochs, {name}: {size * steps / statistics.median(its):.0f} images/s{beside}",
            flush=True,
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=WORKLOADS)
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    for title, (make, size, steps) in WORKLOADS.items():
        if args.only in (None, title):
            with tempfile.TemporaryDirectory() as name:
                compare(title, folders.write(Path(name), make(), size * steps), size, steps, args.rounds)


if __name__ == "__main__":
    main()
