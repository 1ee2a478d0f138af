"""RayReadingService beside Ray Data's `iter_torch_batches`, on one local cluster and the same work.

    python benchmarks/ray_data.py [--workers 2] [--rounds 3] [--actor-pool] [workload ...]

Both call the same function once per sample and deliver batches of torch tensors in a fixed order. Ray Data
calls it from `map_batches`, which is quicker than its `map`, with as many tasks at once as we have actors.
Each loader reads one epoch to warm up, and then the loaders take turns. The figures cover whole epochs.
"""

from __future__ import annotations

import argparse
import io
import logging
import os
import secrets
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one into the home folder

import numpy as np
import psutil
import ray
import ray.data
from PIL import Image

from dataloader2 import DataLoader2, RayReadingService
from datapipes.iter import IterableWrapper
from reading_service._transport.ray_cluster import loopback_only

Sample = dict[str, Any]


def _photo() -> bytes:
    coarse = np.random.default_rng(0).integers(0, 256, (47, 63, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((500, 375)).save(file, "JPEG", quality=90)
    return file.getvalue()


PHOTO = _photo()


def images(number: int) -> Sample:
    return {"x": np.full((3, 224, 224), number, np.float32), "y": number}


def tokens(number: int) -> Sample:
    return {"x": np.full(1024, number, np.int64), "y": number}


def rows(number: int) -> Sample:
    return {"x": np.full(16, number, np.float32), "y": number}


def jpeg(number: int) -> Sample:
    pixels = np.asarray(Image.open(io.BytesIO(PHOTO)).resize((224, 224), Image.Resampling.BILINEAR))
    return {"x": pixels.astype(np.float32), "y": number}


# The function, the samples in an epoch and the batch size.
WORKLOADS = {
    "images": (images, 1536, 32),
    "tokens": (tokens, 48_000, 64),
    "rows": (rows, 128_000, 256),
    "jpeg": (jpeg, 768, 32),
}


def ray_data(
    load: Callable[[int], Sample], count: int, size: int, workers: int, actors: bool
) -> Iterable[Sample]:
    def load_block(block: Sample) -> Sample:
        samples = [load(number) for number in block["id"].tolist()]
        return {
            "x": np.stack([each["x"] for each in samples]),
            "y": np.array([each["y"] for each in samples]),
        }

    class Loader:
        def __call__(self, block: Sample) -> Sample:
            return load_block(block)

    compute = (ray.data.ActorPoolStrategy if actors else ray.data.TaskPoolStrategy)(size=workers)
    numbers = ray.data.range(count, override_num_blocks=6 * workers)
    dataset = numbers.map_batches(Loader if actors else load_block, batch_size=None, compute=compute)
    return dataset.iter_torch_batches(batch_size=size, prefetch_batches=2, device="cpu")


def ours(load: Callable[[int], Sample], count: int, size: int, workers: int) -> DataLoader2[Sample]:
    pipe = IterableWrapper(range(count)).sharding_filter().map(load).batch(size).collate()
    # Work on the next epoch would be done outside the timed part, and during a rival's turn.
    return DataLoader2(pipe, reading_service=RayReadingService(workers, prefetch_next_epoch=False))


def processor_times() -> dict[int, float]:
    times = {}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            times[process.pid] = sum(process.cpu_times()[:2])
    return times


def epoch(loader: Iterable[Sample], count: int) -> tuple[float, float]:
    """Samples per second, and the processor seconds of the trainer and the whole cluster."""
    before, start = processor_times(), time.perf_counter()
    total = sum(int(batch["y"].sum()) for batch in loader)
    seconds = time.perf_counter() - start
    assert total == count * (count - 1) // 2, "samples are missing or repeated"
    return count / seconds, sum(used - before.get(pid, 0) for pid, used in processor_times().items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--actor-pool", action="store_true", help="also try Ray Data's actor pool")
    options = parser.parse_args()
    with loopback_only():
        # One processor more than the workers, or Ray Data's actors would leave none to its read tasks.
        ray.init(
            "local",
            num_cpus=options.workers + 1,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_options.preserve_order = True
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    print(f"Ray {ray.__version__}, {options.workers} workers, {os.cpu_count()} processors")
    print("| Workload | Loader | Samples/s, median | Range | Ours over it | CPU seconds per epoch |")
    print("| --- " * 6 + "|")
    for name in options.workloads:
        work = (*WORKLOADS[name], options.workers)
        with ours(*work) as loader:
            loaders = {"RayReadingService": loader, "Ray Data, tasks": ray_data(*work, actors=False)}
            if options.actor_pool:
                loaders["Ray Data, actors"] = ray_data(*work, actors=True)
            turns = [[epoch(each, work[1]) for each in loaders.values()] for _ in range(1 + options.rounds)]
        medians = []
        for who, runs in zip(loaders, zip(*turns[1:])):
            rates, used = zip(*runs)
            medians.append(statistics.median(rates))
            cells = [name, who, f"{medians[-1]:,.0f}", f"{min(rates):,.0f} to {max(rates):,.0f}"]
            cells += [f"{medians[0] / medians[-1]:.2f}", f"{statistics.median(used):.2f}"]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
