"""Each loader on a workload, as its manual advises, with two workers."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import requests
from torch.utils.data import DataLoader

import datapipes.iter as dp
from benchmarks.remote.bucket import NAME, Bucket
from benchmarks.remote.workloads import WINDOW, Workload, collate, numbered
from dataloader2 import DataLoader2, MultiProcessingReadingService

WORKERS = 2
CHUNKS = 7  # divides no number of files, so the streams reach new chunks at different steps

# "global" is a plain `shuffle()`, and "tenth" has a cache of a tenth of the data. With "counted" there are
# only sidecars in place of stored indexes, and with "bare" neither. "tenfold" has each file under ten URLs,
# and a cache for one of each.
MORE_WAYS = {
    "tar": [
        *("disk-global", "http-global", "s3-global", "http-global-tenth"),
        *("http-counted", "http-bare", "http-stream", "http-tenfold"),
    ],
    "tokens": ["disk-global", "http-global", "s3-global", "http-global-tenth"],
    "files": ["http-stream", "s3-stream"],
}


def ways(work: Workload) -> list[str]:
    """Ours on disk comes first, since the others are compared with it."""
    return ["disk", "http", "s3", *work.peers, *MORE_WAYS.get(work.name, [])]


def make(way: str, work: Workload, bucket: Bucket, cache: str) -> Any:
    if way in work.peers:
        return _peer(way, work, [f"{bucket.url}/{NAME}/{key}" for key in work.keys], bucket, cache)
    where, *flags = way.split("-")
    name = next((flag for flag in flags if flag in ("counted", "bare")), NAME)
    start = {"disk": bucket.folder, "s3": f"s3://{name}", "http": f"{bucket.url}/{name}"}[where]
    urls = [f"{start}/{key}" for key in work.keys]
    if "tenfold" in flags:
        urls = [f"{url}?copy={copy}" for copy in range(10) for url in urls]
    options = {"endpoint_url": bucket.url} if where == "s3" else {}
    if "stream" in flags:
        pipe = dp.IterableWrapper(urls).shuffle().sharding_filter()
        pipe = pipe.load_files_by_s3(storage_options=options) if options else pipe.read_from_http()
        if work.name == "tar":
            pipe = pipe.load_from_tar().read_from_stream().webdataset().shuffle(buffer_size=1000)
        else:
            pipe = pipe.map(lambda opened: {"data": opened[1].read()})
    else:
        is_loose = work.name == "files"  # their folder has a stored listing, which HTTP can read too
        source = work.source(urls if where == "http" and not is_loose else f"{start}/{work.name}", options)
        pipe = source.shuffle(chunks=None if "global" in flags or is_loose else CHUNKS).sharding_filter()
    pipe = pipe.batch(work.batch)
    pipe = pipe.collate().map(numbered) if work.name == "tokens" else pipe.map(collate)
    return DataLoader2(pipe, reading_service=MultiProcessingReadingService(WORKERS, "fork"), seed=0)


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

    # Its quickest client takes only HTTPS, unless told.
    getattr(litdata.streaming.downloader, "_OBSTORE_CLIENT_OPTIONS", {})["allow_http"] = True
    chunks = litdata.StreamingDataset(
        f"s3://{NAME}/litdata-{work.name}",
        cache_dir=cache,
        item_loader=litdata.TokensLoader(WINDOW) if work.name == "tokens" else None,
        shuffle=True,
        storage_options={"endpoint_url": bucket.url},
    )
    return litdata.StreamingDataLoader(chunks, **common)
