"""`dataloader2.DataLoader` beside torch's: `python -m benchmarks.drop_in [--only images] [--rounds 5]`.

Both get the same `Dataset` and the same arguments, and must give the same samples in the same order. They
take turns, and each figure is the median over the rounds of ours divided by torch's.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import TensorDataset

from benchmarks import samples
from benchmarks.consumer import Consumer
from benchmarks.rows import ROWS, Row
from dataloader2 import DataLoader
from datapipes import no_global_draws

_WITH_WORKERS = [ROWS[name] for name in ("images", "tokens", "rows")]
_CHEAPEST = [ROWS["ints"], Row("single", "rows", 8192, 1), Row("unbatched", "rows", 8192, None)]
CASES = {
    row.name: row
    for row in [
        *_WITH_WORKERS,
        *(replace(row, name=f"{row.name}-no-workers", workers=0) for row in [*_WITH_WORKERS, *_CHEAPEST]),
        *(replace(row, name=f"{row.name}-declared", workers=0, declared=True) for row in _CHEAPEST),
        Row("tensors", "tensors", 32768, 64, workers=0),
        Row("tensors-workers", "tensors", 32768, 64),
        Row("start", "rows", 512, 64, task="start"),
    ]
}


def _dataset(row: Row, folder: Path) -> Any:
    if row.data == "tensors":
        return TensorDataset(torch.arange(row.samples * 32.0).view(-1, 32), torch.arange(row.samples))
    data = samples.make(row, folder)
    return no_global_draws(data) if row.declared else data


def measure(row: Row, build: Callable[..., Any], data: Any, folder: Path) -> tuple[float, bytes]:
    """Epochs, or starts of epochs, per second, and the labels of the first two epochs."""
    persistent = bool(row.workers) and row.task != "start"
    torch.manual_seed(0)
    loader = build(data, row.batch, shuffle=True, num_workers=row.workers, persistent_workers=persistent)
    consumer, waits = Consumer(row, folder), []
    consumer.epoch(loader)
    consumer.epoch(loader)
    start = perf_counter()
    while not waits or perf_counter() - start < row.seconds:
        began = perf_counter()
        consumer.epoch(loader)
        waits.append(consumer.arrivals[-1] - began)
    seconds = statistics.median(waits) if row.task == "start" else (perf_counter() - start) / len(waits)
    consumer.finish(data)
    return 1 / seconds, (folder / "labels").read_bytes()[: 2 * 8 * row.samples]


def compare(row: Row, rounds: int, folder: Path) -> str:
    data, ratios, rates = _dataset(row, folder), [], []
    for _ in range(rounds):
        theirs, expected = measure(row, torch.utils.data.DataLoader, data, folder)
        ours, labels = measure(row, DataLoader, data, folder)
        if labels != expected:
            raise ValueError(f"{row.name}: the samples differ from torch's")
        ratios.append(ours / theirs)
        rates.append(theirs)
    rate = statistics.median(rates)
    reference = f"{1000 / rate:.0f} ms" if row.task == "start" else f"{rate * row.samples:,.0f} a second"
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"| {row.name} | {reference} | {statistics.median(ratios):.2f} | {spread} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="just enough work to show that it runs")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)  # as in workers
    print("| Workload | torch | Ours, as a ratio | Spread |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            row = CASES[name].sized(1, options.quick)
            print(compare(row, options.rounds, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
