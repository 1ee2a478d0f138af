"""Shuffled batches from files, beside a hand-written loop and peers: `python -m benchmarks.sources [ROW...]`.

Every contender runs in this process, with no workers, and gives whole epochs. A peer that is not installed is
left out. The first epoch of each is not timed, and is checked to hold every sample once.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from dataloader2 import DataLoader2
from datapipes.iter import FileLister, JsonlSource, ParquetSource, TarSource, TokenSource

Epoch = Callable[[], Iterable[Any]]
SHARDS = 16
_TIMED_ONCE_FROM = 1.5  # seconds of an epoch


class Row(NamedTuple):
    samples: int
    ids: Callable[[Any], list[int]]  # of a batch's samples
    contenders: dict[str, Epoch]  # ratios are to the first


def ours(pipe: Any) -> Epoch:
    loader = DataLoader2(pipe, seed=0)
    return lambda: loader


def permuted(count: int, size: int) -> Iterator[Any]:
    order = np.random.default_rng().permutation(count)
    return (order[start : start + size] for start in range(0, count, size))


def litdata(
    folder: Path, items: Iterable[Any], size: int, tokens: int = 0, **options: Any
) -> dict[str, Epoch]:
    """It reads a format of its own, which is written here and not timed."""
    if find_spec("litdata") is None:
        return {}
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    cache = Cache(str(folder / "litdata"), chunk_bytes="64MB", item_loader=TokensLoader() if tokens else None)
    for number, item in enumerate(items):
        cache[number] = item
    cache.done()
    cache.merge()
    reader = TokensLoader(tokens) if tokens else None
    dataset = StreamingDataset(str(folder / "litdata"), item_loader=reader, shuffle=True, drop_last=False)
    loader = StreamingDataLoader(dataset, batch_size=size, **options)
    return {"litdata": lambda: loader}


def hugging_face(folder: Path, size: int) -> dict[str, Epoch]:
    """It converts the files to Arrow once, which is not timed."""
    if find_spec("datasets") is None:
        return {}
    import datasets

    datasets.disable_progress_bars()
    files = sorted(map(str, (folder / "data").iterdir()))
    dataset = datasets.Dataset.from_json(files, cache_dir=str(folder / "hub"))
    return {"Hugging Face": lambda: dataset.shuffle(keep_in_memory=True).iter(size)}


def tokens(folder: Path, scale: float) -> Row:
    count, length, size = int(32_768 * scale), 1024, 32
    windows = np.random.default_rng(0).integers(0, 50_000, (count, length), np.uint16)
    windows[:, 0] = np.arange(count)
    windows.tofile(path := folder / "data/tokens.bin")
    mapped = np.asarray(np.memmap(path, np.uint16, "r"))  # slices of the memmap class itself are slow

    class Windows(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return count

        def __getitem__(self, index: int) -> torch.Tensor:
            return torch.from_numpy(mapped[index * length : (index + 1) * length].astype(np.int64))

    def loop() -> Iterator[Any]:
        rows = mapped.reshape(-1, length)
        return (torch.from_numpy(rows[places].astype(np.int64)) for places in permuted(count, size))

    def widened(batch: list[Any]) -> torch.Tensor:
        return torch.from_numpy(np.stack(batch).astype(np.int64))

    contenders = {
        "DataLoader": lambda: DataLoader(Windows(), size, shuffle=True),
        "loop": loop,
        **litdata(folder, windows, size, length, collate_fn=widened),
        "ours": ours(TokenSource(path, "uint16", length).shuffle().sharding_filter().batch(size).collate()),
    }
    return Row(count, lambda batch: batch[:, 0].tolist(), contenders)


def parquet(folder: Path, scale: float) -> Row:
    count, size, rng = int(400_000 * scale), 1024, np.random.default_rng(0)
    table = pa.table({"id": np.arange(count), **{f"c{n}": rng.random(count) for n in range(15)}})
    pq.write_table(table, path := folder / "data/rows.parquet", row_group_size=count // 8)

    def loop() -> Iterator[Any]:
        read = pq.read_table(path)
        columns = {name: read[name].to_numpy() for name in read.column_names}
        for places in permuted(count, size):
            yield {name: torch.from_numpy(column[places]) for name, column in columns.items()}

    def pipe() -> Any:
        return ParquetSource(path).shuffle().sharding_filter().batch(size).collate()

    def cold() -> Iterator[Any]:
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            os.environ["DATAPIPES_CACHE_DIR"], usual = cache, os.environ["DATAPIPES_CACHE_DIR"]
            loader = DataLoader2(pipe())
            os.environ["DATAPIPES_CACHE_DIR"] = usual
            yield from loader

    contenders = {
        "loop": loop,
        "ours": ours(pipe()),
        "ours, empty cache": cold,
    }
    return Row(count, lambda batch: batch["id"].tolist(), contenders)


def jsonl(folder: Path, scale: float) -> Row:
    count, size = int(100_000 * scale), 64
    rows = [{"id": n, "text": "Some words of a sentence. " * (1 + n % 30)} for n in range(count)]
    for shard in range(SHARDS):
        lines = (json.dumps(row) + "\n" for row in rows[shard::SHARDS])
        (folder / f"data/{shard:02}.jsonl").write_text("".join(lines))

    def loop() -> Iterator[Any]:
        lines = [line for path in (folder / "data").iterdir() for line in path.read_text().splitlines()]
        return ([json.loads(lines[n]) for n in places.tolist()] for places in permuted(count, size))

    streamed = FileLister(folder / "data").shuffle().sharding_filter().open_files("b").parse_jsonl()
    contenders = {
        "our streaming readers": ours(streamed.shuffle().batch(size)),
        "loop": loop,
        **hugging_face(folder, size),
        **litdata(folder, rows, size, collate_fn=list),
        "ours": ours(JsonlSource(folder / "data").shuffle().sharding_filter().batch(size)),
    }
    return Row(count, lambda b: b["id"] if type(b) is dict else [row["id"] for row in b], contenders)


def tar(folder: Path, scale: float) -> Row:
    count, size, rng = int(8192 * scale), 64, np.random.default_rng(0)
    samples = [{".jpg": rng.bytes(10_000), ".cls": b"%d" % n} for n in range(count)]
    paths = [str(folder / f"data/{shard:02}.tar") for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, "w") as archive:
            for number in range(shard, count, SHARDS):
                for extension, data in samples[number].items():
                    header = tarfile.TarInfo(f"{number:08}{extension}")
                    header.size = len(data)
                    archive.addfile(header, io.BytesIO(data))
    archives = [tarfile.open(path) for path in paths]  # noqa: SIM115
    members = [(each, each.getmembers()) for each in archives]
    pairs = [(archive, found[n : n + 2]) for archive, found in members for n in range(0, len(found), 2)]

    def loop() -> Iterator[Any]:
        for places in permuted(count, size):
            chosen = (pairs[place] for place in places.tolist())
            yield [{m.name[8:]: archive.extractfile(m).read() for m in pair} for archive, pair in chosen]

    streamed = FileLister(folder / "data").shuffle().sharding_filter().open_files("b").load_from_tar()
    streamed = streamed.read_from_stream().webdataset().shuffle(buffer_size=1000)
    contenders = {"our streaming readers": ours(streamed.batch(size)), "loop": loop}
    if find_spec("webdataset") is not None:
        import webdataset

        peer = (
            webdataset.WebDataset(paths, shardshuffle=SHARDS).shuffle(1000).batched(size, collation_fn=list)
        )
        contenders["webdataset"] = lambda: peer
    contenders |= litdata(folder, samples, size, collate_fn=list)
    contenders["ours"] = ours(TarSource(paths).shuffle().sharding_filter().batch(size))
    return Row(count, lambda batch: [int(each.get(".cls") or each["cls"]) for each in batch], contenders)


ROWS = {row.__name__: row for row in (tokens, parquet, jsonl, tar)}


def epoch_seconds(epoch: Epoch, clock: Callable[[], float]) -> float:
    start = clock()
    for _ in epoch():
        pass
    return clock() - start


def measure(name: str, row: Row, rounds: int, clock: Callable[[], float]) -> None:
    for contender, epoch in row.contenders.items():
        ids = [number for batch in epoch() for number in row.ids(batch)]
        if ids == sorted(ids) or not len(set(ids)) == len(ids) == row.samples:
            raise SystemExit(f"On {name}, {contender} does not give each sample once, shuffled.")
    seconds: dict[str, list[float]] = {contender: [] for contender in row.contenders}
    for _ in range(rounds):
        for contender, epoch in row.contenders.items():
            own = seconds[contender]
            own.append(own[0] if own and own[0] > _TIMED_ONCE_FROM else epoch_seconds(epoch, clock))
    reference = next(iter(seconds.values()))
    for contender, own in seconds.items():
        ratios = [theirs / mine for theirs, mine in zip(reference, own)]
        spread, rate = f"{min(ratios):.2f} to {max(ratios):.2f}", row.samples / statistics.median(own) / 1000
        print(
            f"| {name} | {contender} | {statistics.median(ratios):.2f} | {spread} | {rate:,.0f} |", flush=True
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="so many times the samples, up to 2")
    parser.add_argument("--cpu", action="store_true", help="count processor time, for a busy machine")
    options = parser.parse_args(arguments)
    os.environ.update(HF_HUB_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1")
    torch.set_num_threads(1)
    print("| Row | Contender | Speed, as a ratio | Range | Thousand samples a second |")
    for name in options.rows or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DATAPIPES_CACHE_DIR"] = f"{folder}/cache"
            Path(folder, "data").mkdir()
            row = ROWS[name](Path(folder), options.scale)
            measure(name, row, options.rounds, time.process_time if options.cpu else time.perf_counter)


if __name__ == "__main__":
    main()
