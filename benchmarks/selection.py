"""Filtered Parquet, CSV and MDS beside `datasets` and Mosaic's reader: `python -m benchmarks.selection`.

Whole shuffled epochs, with no workers. Both sides convert their files first, which only `first` counts.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, default_collate

from benchmarks.sources import Row, measure, ours, permuted
from datapipes.iter import CsvSource, MdsSource, ParquetSource

BATCH, FILES = 256, 8
GOOD = [("lang", "==", "en"), ("score", ">", 4)]  # a tenth of the rows
Clock = Callable[[], float]


def table_of(ids: np.ndarray, letters: int) -> Any:
    rng = np.random.default_rng(ids[0])
    texts = pa.array(rng.integers(97, 123, (len(ids), letters), np.uint8).view(f"S{letters}").ravel())
    lang, score = rng.choice(["en", "de"], len(ids)), rng.uniform(0, 5, len(ids))
    return pa.table({"id": ids, "lang": lang, "score": score, "text": texts.cast(pa.string())})


def write_corpus(folder: Path, scale: float) -> list[str]:
    """With row groups of 1,000, as on the Hub."""
    paths = [str(folder / f"data/{number}.parquet") for number in range(FILES)]
    for path, ids in zip(paths, np.array_split(np.arange(int(400_000 * scale)), FILES)):
        pq.write_table(table_of(ids, 500), path, row_group_size=1000)
    return paths


def converted(folder: Path, paths: list[str]) -> Any:
    dataset = datasets.Dataset.from_parquet(paths, cache_dir=tempfile.mkdtemp(dir=folder))
    lang, score = (dataset.data.column(name).to_numpy() for name in ("lang", "score"))
    return dataset.select(np.flatnonzero((lang == "en") & (score > 4)))


def beside_datasets(dataset: Any, source: Any) -> Row:
    contenders = {
        "datasets, shuffle().iter()": lambda: dataset.shuffle(keep_in_memory=True).iter(BATCH),
        "datasets, in DataLoader": lambda: DataLoader(dataset, BATCH, shuffle=True),
        "ours": ours(source.shuffle().sharding_filter().batch(BATCH).collate()),
    }
    return Row(len(source), lambda batch: list(map(int, batch["id"])), contenders)


def filtered(folder: Path, scale: float, rounds: int, clock: Clock) -> None:
    paths = write_corpus(folder, scale)
    measure(
        "filtered", beside_datasets(converted(folder, paths), ParquetSource(paths).where(GOOD)), rounds, clock
    )


def first(folder: Path, scale: float, rounds: int, clock: Clock) -> None:
    paths = write_corpus(folder, scale)

    def batch(chunks: int | None) -> None:
        os.environ["DATAPIPES_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
        pipe = (
            ParquetSource(paths).where(GOOD).shuffle(chunks=chunks).sharding_filter().batch(BATCH).collate()
        )
        next(iter(ours(pipe)()))

    starts = {
        "datasets converts": lambda: datasets.Dataset.from_parquet(
            paths, cache_dir=tempfile.mkdtemp(dir=folder)
        ),
        "our first batch": lambda: batch(None),
        "our first batch, chunks=16": lambda: batch(16),
    }
    for _ in range(2):
        rows = f"{len(ParquetSource(paths)):,}"
        for name, start in starts.items():
            spent = min(seconds(start, clock) for _ in range(2))
            print(f"| first, of {rows} rows | {name} | {spent:.2f} s | | |")
        for path in paths[:FILES] * 3:  # the same files under more names
            paths.append(f"{path}-{len(paths)}.parquet")
            os.link(path, paths[-1])


def csv(folder: Path, scale: float, rounds: int, clock: Clock) -> None:
    pyarrow.csv.write_csv(table_of(np.arange(int(100_000 * scale)), 60), path := str(folder / "data/a.csv"))
    dataset = datasets.Dataset.from_csv(path, cache_dir=str(folder / "hub"))
    measure("csv", beside_datasets(dataset, CsvSource(path)), rounds, clock)


def where(folder: Path, scale: float, rounds: int, clock: Clock) -> None:
    """100 million rows: one file under a hundred names."""
    table = table_of(np.arange(int(1_000_000 * scale)), 1)
    pq.write_table(table, folder / "data/0.parquet", row_group_size=1 << 17)
    for number in range(1, 100):
        os.link(folder / "data/0.parquet", folder / f"data/{number}.parquet")
    for name in "the first time", "again":
        spent = seconds(lambda: ParquetSource(folder / "data").where(GOOD), clock)
        print(f"| where | {name} | {spent:.2f} s | | |")


def mds(folder: Path, scale: float, rounds: int, clock: Clock) -> None:
    """Mosaic's side is its shard readers under a permutation, without the rest of `StreamingDataset`."""
    if find_spec("streaming") is None:
        return print("| mds | needs mosaicml-streaming | | | |")
    from streaming.base.format.mds.writer import MDSWriter
    from streaming.base.local import LocalDataset

    count, columns = int(30_000 * scale), {"id": "int", "text": "str", "tokens": "ndarray:int32"}
    with MDSWriter(out=str(folder / "mds"), columns=columns, size_limit=1 << 23) as writer:
        for number in range(count):
            writer.write({"id": number, "text": "word " * 100, "tokens": np.full(512, number, "int32")})
    dataset = LocalDataset(str(folder / "mds"))
    contenders = {
        "Mosaic": lambda: (
            default_collate([dataset[n] for n in rows.tolist()]) for rows in permuted(count, 64)
        ),
        "ours": ours(MdsSource(folder / "mds").shuffle().sharding_filter().batch(64).collate()),
    }
    measure("mds", Row(count, lambda batch: batch["id"].tolist(), contenders), rounds, clock)


def seconds(work: Callable[[], Any], clock: Clock) -> float:
    start = clock()
    work()
    return clock() - start


ROWS = {row.__name__: row for row in (filtered, first, csv, where, mds)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="so many times the rows")
    parser.add_argument("--cpu", action="store_true", help="count processor time, for a busy machine")
    options = parser.parse_args(arguments)
    clock = time.process_time if options.cpu else time.perf_counter
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    print("| Row | Contender | Speed as a ratio, or time | Range | Thousand samples a second |")
    for name in options.rows or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DATAPIPES_CACHE_DIR"] = f"{folder}/cache"
            Path(folder, "data").mkdir()
            ROWS[name](Path(folder), options.scale, options.rounds, clock)


if __name__ == "__main__":
    main()
