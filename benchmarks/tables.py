"""Shuffled epochs over tables in memory, beside torch's loader and a loop: `python -m benchmarks.tables`.

Each figure is a whole epoch by the clock, from `iter()` to the last batch, with no workers.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, TensorDataset

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper

TENSOR_ROWS, COLUMN_ROWS, BATCH, ROUNDS = 500_000, 100_000, 1024, 3
_SECONDS = 0.2  # a quick loader repeats its epoch for so long

Start = Callable[[], Iterable[Any]]


def ours(data: Any) -> Start:
    loader = DataLoader2(IterableWrapper(data).shuffle().sharding_filter().batch(BATCH).collate(), seed=0)
    return lambda: loader


def torchs(data: Any) -> Start:
    return lambda: DataLoader(data, BATCH, shuffle=True)


def rate(start: Start, rows: int) -> float:
    """Rows a second."""
    before, epochs = time.perf_counter(), 0
    while time.perf_counter() - before < _SECONDS:
        if sum(1 for _ in start()) != -(-rows // BATCH):
            raise RuntimeError("The epoch has another number of batches.")
        epochs += 1
    return epochs * rows / (time.perf_counter() - before)


def compare(title: str, rows: int, contenders: dict[str, Start]) -> None:
    """Print each one's speed as a ratio to the first's."""
    rounds = [{name: rate(start, rows) for name, start in contenders.items()} for _ in range(ROUNDS)]
    reference = next(iter(contenders))
    for name in contenders:
        ratios = [each[name] / each[reference] for each in rounds]
        speed = statistics.median(each[name] for each in rounds)
        spread = f"{min(ratios):.3g} to {max(ratios):.3g}"
        print(
            f"{title}, {name}: {statistics.median(ratios):.3g} ({spread}), {speed / 1e6:.2f} million rows/s"
        )


def main() -> None:
    torch.set_num_threads(1)
    inputs, labels = torch.randn(TENSOR_ROWS, 32), torch.arange(TENSOR_ROWS)
    tensors = TensorDataset(inputs, labels)
    columns = {f"c{number}": inputs[:COLUMN_ROWS, number].double().numpy() for number in range(16)}
    hub = datasets.Dataset.from_dict(columns)

    def sliced() -> Iterator[Any]:
        for rows in torch.randperm(TENSOR_ROWS).split(BATCH):
            yield inputs.index_select(0, rows), labels.index_select(0, rows)

    def sliced_columns() -> Iterator[Any]:
        for rows in torch.randperm(COLUMN_ROWS).split(BATCH):
            yield {name: torch.from_numpy(column[rows.numpy()]) for name, column in columns.items()}

    compare(
        "TensorDataset", TENSOR_ROWS, {"DataLoader": torchs(tensors), "loop": sliced, "ours": ours(tensors)}
    )
    contenders = {"DataLoader on Hugging Face": torchs(hub), "loop": sliced_columns}
    tables = {"Hugging Face": hub, "Arrow": pa.table(columns), "pandas": pd.DataFrame(columns)}
    compare(
        "16 columns",
        COLUMN_ROWS,
        contenders | {f"ours on {name}": ours(each) for name, each in tables.items()},
    )


if __name__ == "__main__":
    main()
