"""Shuffled batches from tables in memory, beside torch's loader and a loop: `python -m benchmarks.tables`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, TensorDataset

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper

ROWS, BATCH, ROUNDS = 500_000, 1024, 5
_SLOW_BATCHES = 40  # of the loaders that read by row; the others give a whole epoch


def ours(data: Any) -> DataLoader2[Any]:
    return DataLoader2(IterableWrapper(data).shuffle().sharding_filter().batch(BATCH).collate(), seed=0)


def rate(start: Callable[[], Iterable[Any]], batches: int | None = None) -> float:
    """Rows per second of processor time, from the second batch on: the first pays for the shuffle."""
    iterator = iter(start())
    next(iterator)
    before = time.process_time()
    count = sum(1 for _ in islice(iterator, batches))
    return count * BATCH / (time.process_time() - before)


def compare(title: str, contenders: dict[str, Callable[[], float]]) -> None:
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
    reference = next(iter(contenders))
    for name in contenders:
        ratios = [each[name] / each[reference] for each in rounds]
        rows = statistics.median(each[name] for each in rounds)
        spread = f"{min(ratios):.3g} to {max(ratios):.3g}"
        print(f"{title}, {name}: {statistics.median(ratios):.3g} ({spread}), {rows / 1e6:.2f} million rows/s")


def main() -> None:
    torch.set_num_threads(1)
    inputs, labels = torch.randn(ROWS, 32), torch.arange(ROWS)
    tensors = TensorDataset(inputs, labels)
    columns = {f"c{number}": inputs[:, number].double().contiguous().numpy() for number in range(16)}
    hub = datasets.Dataset.from_dict(columns)

    def sliced() -> Iterator[Any]:
        return ((inputs[rows], labels[rows]) for rows in torch.randperm(ROWS).split(BATCH))

    def sliced_columns() -> Iterator[Any]:
        for rows in torch.randperm(ROWS).split(BATCH):
            yield {name: torch.from_numpy(column[rows.numpy()]) for name, column in columns.items()}

    def by_torch(data: Any, batches: int) -> Callable[[], float]:
        return lambda: rate(lambda: DataLoader(data, BATCH, shuffle=True), batches)

    def by_us(data: Any) -> Callable[[], float]:
        loader = ours(data)
        return lambda: rate(lambda: loader)

    compare(
        "TensorDataset",
        {
            "DataLoader": by_torch(tensors, _SLOW_BATCHES),
            "loop": lambda: rate(sliced),
            "ours": by_us(tensors),
        },
    )
    compare(
        "16 columns",
        {
            "DataLoader on Hugging Face": by_torch(hub, _SLOW_BATCHES // 4),
            "loop": lambda: rate(sliced_columns),
            "ours on Hugging Face": by_us(hub),
            "ours on Arrow": by_us(pa.table(columns)),
            "ours on pandas": by_us(pd.DataFrame(columns)),
        },
    )


if __name__ == "__main__":
    main()
