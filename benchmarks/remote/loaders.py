"""Each loader on a workload, as its manual advises, with two workers."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import requests
from torch.utils.data import DataLoader

import datapipes.iter as dp
from benchmarks.remote.bucket import NAME, Bucket
from benchmarks.remote.workloads import WINDOW, Workload, collate
from dataloader2 import DataLoader2, MultiProcessingReadingService

WORKERS = 2
CHUNKS = 7  # divides no number of files, so the streams reach new chunks at different steps


def ways(work: Workload) -> list[str]:
    """Ours on disk comes first, since the others are compared with it."""
    more = {"tar": ["http, global", "http, stream"], "tokens": ["http, global"], "files": ["http, stream"]}
    return ["disk", "http", "s3", *more.get(work.name, []), *work.peers]


def make(way: str, work: Workload, bucket: Bucket, cache: str) -> Iterable[Any]:
    urls = [f"{bucket.url}/{NAME}/{key}" for key in work.keys]
    if way in work.peers:
        return _peer(way, work, urls, bucket, cache)
    if way.endswith("stream"):
        pipe = dp.IterableWrapper(urls).shuffle().sharding_filter().read_from_http()
        if work.name == "tar":
            pipe = pipe.load_from_tar().read_from_stream().webdataset().shuffle(buffer_size=1000)
        else:
            pipe = pipe.map(lambda opened: {"data": opened[1].read()})
    else:
        start = {"disk": bucket.folder, "s3": f"s3://{NAME}"}.get(way, f"{bucket.url}/{NAME}")
        options = {"endpoint_url": bucket.url} if way == "s3" else {}
        source = work.source([f"{start}/{key}" for key in work.keys], options)
        pipe = source.shuffle(chunks=None if "global" in way or work.name == "files" else CHUNKS)
        pipe = pipe.sharding_filter()
    service = MultiProcessingReadingService(WORKERS, "fork")
    return DataLoader2(pipe.batch(work.batch).map(collate), reading_service=service, seed=0)


def _peer(way: str, work: Workload, urls: list[str], bucket: Bucket, cache: str) -> Iterable[Any]:
    common = {"batch_size": work.batch, "num_workers": WORKERS, "collate_fn": collate}
    if way == "torch":
        session = functools.cache(requests.Session)

        def fetched(batch: list[str]) -> Any:
            return collate([{"data": session().get(url, timeout=60).content} for url in batch])

        return DataLoader(urls, shuffle=True, **common | {"collate_fn": fetched})
    if way == "webdataset":
        import webdataset

        return DataLoader(webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000), **common)
    if way == "datasets":
        import datasets

        builder = {"tar": "webdataset", "jsonl": "json", "parquet": "parquet"}[work.name]
        stream = datasets.load_dataset(
            builder, data_files=urls, split="train", streaming=True, cache_dir=cache
        )
        return DataLoader(stream.shuffle(seed=0, buffer_size=1000), **common)
    import litdata

    chunks = litdata.StreamingDataset(
        f"s3://{NAME}/litdata-{work.name}",
        cache_dir=cache,
        item_loader=litdata.TokensLoader(WINDOW) if work.name == "tokens" else None,
        shuffle=True,
        storage_options={"endpoint_url": bucket.url},
    )
    return litdata.StreamingDataLoader(chunks, **common)
