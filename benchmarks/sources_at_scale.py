"""How indexed sources behave as data grows: `python -m benchmarks.sources_at_scale [MEASURE...]`."""

from __future__ import annotations

import argparse
import functools
import gzip
import json
import os
import statistics
import sys
import tempfile
import threading
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from datapipes.iter import FileLister, JsonlSource


def write(folder: Path, files: int, lines: int, width: int, pack: Callable[[bytes], bytes] = bytes) -> Path:
    """Each line has its number and, as its label, that of its file."""
    folder.mkdir()
    for file in range(files):
        rows = (f'{{"id": {file * lines + n}, "label": {file}, "text": "' for n in range(lines))
        text = "".join(row.ljust(width - 3, "x") + '"}\n' for row in rows)
        (folder / f"{file:05}.jsonl").write_bytes(pack(text.encode()))
    return folder


def batches(source: Any, chunks: int | None = None) -> Any:
    return source.shuffle(chunks=chunks).sharding_filter().batch(64)


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def indexing(folder: Path) -> None:
    for width in 100, 1000:
        (path,) = write(folder / str(width), 1, 10**8 // width, width).iterdir()
        rates = []
        for attempt in range(5):
            os.environ["DATAPIPES_CACHE_DIR"] = str(folder / f"cache-{width}-{attempt}")
            rates.append(100 / timed(functools.partial(len, JsonlSource(path))))
        print(f"Indexing and storing 100 MB in lines of {width} bytes: {statistics.median(rates):,.0f} MB/s")


def resume(folder: Path) -> None:
    data = write(folder / "data", 16, 62_500, 100)
    loader = DataLoader2(batches(JsonlSource(data)), seed=0)
    steps = {len(loader) * percent // 100: percent for percent in (1, 90)}
    states = {steps[step]: loader.state_dict() for step, _ in enumerate(loader, 1) if step in steps}

    def first_batch(state: Any) -> None:
        fresh = DataLoader2(batches(JsonlSource(data)))
        fresh.load_state_dict(state)
        next(iter(fresh))

    for percent, state in states.items():
        seconds = statistics.median(timed(functools.partial(first_batch, state)) for _ in range(9))
        print(
            f"From a new source to the first batch, at {percent}% of a million lines: {seconds * 1e3:.1f} ms"
        )


def files(folder: Path) -> None:
    def start(data: Path) -> Any:
        next(iter(loader := DataLoader2(batches(JsonlSource(data)))))
        return loader

    start(write(folder / "warm-up", 1, 1, 100))
    for count in 100, 1000, 10_000:
        first_batch = functools.partial(start, write(folder / str(count), count, 100, 100))
        cold, warm = timed(first_batch), statistics.median(timed(first_batch) for _ in range(3))
        tracemalloc.start()
        first_batch()
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"{count:,} files: first batch in {cold:.3f} s, or {warm:.3f} s once indexed; {peak:.1f} MiB")


def mixing(folder: Path) -> None:
    data = write(folder / "data", 64, 2000, 50)
    streamed = FileLister(data).shuffle().sharding_filter().open_files().parse_jsonl()
    pipes = {
        "streaming, buffer_size=1000": streamed.shuffle(buffer_size=1000).batch(64),
        "streaming, buffer_size=10_000": streamed.shuffle().batch(64),
        **{f"shuffle(chunks={n})": batches(JsonlSource(data), n) for n in (4, 16, 64, None)},
    }
    for name, pipe in pipes.items():
        labels = [{row["label"] for row in batch} for batch in DataLoader2(pipe, seed=0)]
        runs = [len(set().union(*labels[start : start + 100])) for start in range(0, len(labels), 100)]
        print(f"{name}: {np.mean(list(map(len, labels))):.1f} files in a batch, {np.mean(runs):.1f} in 100")


_CHUNKS, _LINES, _WIDTH = 160, 2000, 1000


def _rank(rank: int, folder: Path, urls: str) -> None:
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    service = SequentialReadingService(DistributedReadingService(), MultiProcessingReadingService(2, "fork"))
    ids, memory, process = [], [], psutil.Process()
    with DataLoader2(batches(JsonlSource(urls), 8), reading_service=service, seed=0) as loader:
        for step, batch in enumerate(loader, 1):
            ids.append(np.array([row["id"] for row in batch]))
            if not step % (len(loader) // 4):
                own = sum(each.memory_full_info().pss for each in [process, *process.children()])
                memory.append(f"{own / 2**20:.0f}")
    (folder / f"{rank}.json").write_text(json.dumps([np.concatenate(ids).tolist(), memory]))
    dist.destroy_process_group()


def small_cache(folder: Path) -> None:
    data = write(folder / "data", _CHUNKS, _LINES, _WIDTH, functools.partial(gzip.compress, compresslevel=1))
    os.environ["DATAPIPES_CACHE_SIZE"] = str(_CHUNKS * _LINES * _WIDTH // 10)
    JsonlSource(data).build_index()
    fetches: Counter[str] = Counter()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_: Any) -> None:
            fetches[self.path] += self.path.endswith(".jsonl") and "Range" not in self.headers

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=data)) as server:
        server.handle_error = lambda *_: None  # a client that wants only the headers hangs up
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = f"http://127.0.0.1:{server.server_port}/{{00000..{_CHUNKS - 1:05}}}.jsonl"
        for entry in os.scandir(folder / "cache/chunks"):
            os.unlink(entry)
        torch.multiprocessing.spawn(_rank, (folder, urls), 2)
        server.shutdown()
    (first, memory), (second, _) = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    assert sorted(first + second) == list(range(_CHUNKS * _LINES))
    print(
        f"2 ranks x 2 workers on ten times the cache: {fetches.total() / _CHUNKS:.2f} fetches of each chunk"
    )
    print(f"MiB of rank 0 with its workers, after each quarter: {'; '.join(memory)}")
    del os.environ["DATAPIPES_CACHE_SIZE"]


MEASURES = {measure.__name__: measure for measure in (indexing, resume, files, mixing, small_cache)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(MEASURES)}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ["no_proxy"] = "127.0.0.1"
    for name in parser.parse_args().measures or MEASURES:
        with tempfile.TemporaryDirectory() as place:
            os.environ["DATAPIPES_CACHE_DIR"] = f"{place}/cache"
            MEASURES[name](Path(place))
