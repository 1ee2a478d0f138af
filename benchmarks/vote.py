"""What the ranks' vote costs each step: `python benchmarks/vote.py [--ranks 2] [--steps 500]`.

Gloo ranks on loopback read one pipeline of unknown length twice: with `uneven="keep"`, which does not
vote, and with `"drop"`, which does. The figure is the time in `next()`, averaged over steps and ranks, and
the median of the repeats. A training step is a sleep and an all-reduce, as when a device does the work.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from dataloader2 import DataLoader2, DistributedReadingService
from datapipes.iter import IterableWrapper


def wait_per_step(pipe, uneven: str, step_seconds: float) -> float:
    with DataLoader2(pipe, reading_service=DistributedReadingService(uneven=uneven), seed=0) as loader:
        batches = iter(loader)
        next(batches)  # the start of a pass is not a step's cost
        before, gradient = loader.stats().wait_seconds, torch.zeros(1)
        for _ in batches:
            if step_seconds:
                time.sleep(step_seconds)
                dist.all_reduce(gradient)
        stats = loader.stats()
    waited = torch.tensor((stats.wait_seconds - before) / (stats.batches - 1))
    dist.all_reduce(waited)
    return waited.item() / dist.get_world_size()


def run(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=options.ranks)
    pipe = IterableWrapper(range(options.steps * options.ranks)).sharding_filter().filter(lambda _: True)
    if rank == 0:
        print(f"{options.ranks} ranks on {os.cpu_count()} cores; microseconds in next() per step")
        print("| Training step | No vote | Vote | Cost |\n| --- | --- | --- | --- |")
    for name, seconds in (("none", 0.0), ("2 ms", 0.002)):
        pairs = [
            [wait_per_step(pipe, uneven, seconds) for uneven in ("keep", "drop")]
            for _ in range(options.repeats)
        ]
        without, voted = (statistics.median(column) * 1e6 for column in zip(*pairs))
        if rank == 0:
            print(f"| {name} | {without:.0f} | {voted:.0f} | {voted - without:.0f} |")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (arguments, Path(folder, "store").as_uri()), arguments.ranks)
