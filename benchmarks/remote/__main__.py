"""A first epoch with an empty cache: python -m benchmarks.remote [WORKLOAD ...]

Each loader runs twice, in new processes: in a loop whose steps take 20 ms, for the time to the first batch
and the share of waiting after it, and in a loop without steps, for the samples a second, start included.
"""

from __future__ import annotations

import os

# The clients get dummy keys, and ask nobody but the stand-in.
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_DEFAULT_REGION="us-east-1")
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull, OMP_NUM_THREADS="1")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", LITDATA_DISABLE_VERSION_CHECK="1", no_proxy="127.0.0.1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")

import argparse
import dataclasses
import importlib
import signal
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.remote import loaders
from benchmarks.remote.bucket import FORK, Bucket, serving
from benchmarks.remote.workloads import WORKLOADS, Workload

STEP = 0.02


class Run(NamedTuple):
    first: float  # seconds to the first batch
    waiting: float
    rate: float
    share: float  # of the epoch, which a slow loader does not finish
    sent: int


def _epoch(
    way: str, work: Workload, bucket: Bucket, step: float, limit: float, cache: str, results: Any
) -> None:
    os.setsid()
    os.environ["DATAPIPES_CACHE_DIR"] = cache
    numbers, waits, sent = [], [], bucket.sent.value
    began = asked = time.monotonic()
    batches, ended = iter(loaders.make(way, work, bucket, cache)), True
    for batch in batches:
        waits.append(time.monotonic() - asked)
        numbers.append(batch[0].clone())
        time.sleep(step)
        if (asked := time.monotonic()) - began > limit:
            ended = False
            break
    seen, total = torch.cat(numbers), work.files * work.per_file
    if len(seen.unique()) != len(seen) or (ended and len(seen) != total):
        raise AssertionError(
            f"{way} gave {len(seen):,} samples of {total:,}, {len(seen.unique()):,} distinct."
        )
    waiting = sum(waits[1:]) / max(asked - began - waits[0], 1e-9)
    results.send(
        Run(waits[0], waiting, len(seen) / (asked - began), len(seen) / total, bucket.sent.value - sent)
    )
    signal.pause()  # some loaders take seconds to end


def measure(way: str, work: Workload, bucket: Bucket, step: float, limit: float) -> Run:
    ours, theirs = FORK.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        process = FORK.Process(target=_epoch, args=(way, work, bucket, step, limit, cache, theirs))
        process.start()
        try:
            deadline = time.monotonic() + limit + 60
            while not ours.poll(0.05):
                if not process.is_alive() or time.monotonic() > deadline:
                    raise SystemExit(f"{way} has failed on {work.name}.")
            return ours.recv()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def _prepared(work: Workload, way: str, folder: Path) -> bool:
    """Write the data in another process, and import what `way` needs, so that neither is timed."""
    try:
        importlib.import_module({"s3": "s3fs"}.get(way, way if way in work.peers else "dataloader2"))
    except ImportError:
        return False
    for name, write in [(work.name, work.write), (f"litdata-{work.name}", work.write_for_litdata)]:
        if not (folder / name).exists() and (name == work.name or way == "litdata"):
            (writer := FORK.Process(target=write, args=(folder,))).start()
            writer.join()
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=", ".join(work.name for work in WORKLOADS))
    parser.add_argument("--only", nargs="+", help="some of the loaders, as the table names them")
    parser.add_argument("--folder", type=Path, help="keeps the data for later runs of the same --scale")
    parser.add_argument("--scale", type=float, default=1, help="of the data, which takes 2.3 GB")
    parser.add_argument("--latency", type=float, default=0.03, help="seconds before each answer")
    parser.add_argument("--rate", type=float, default=40e6, help="bytes a second on each connection")
    parser.add_argument("--limit", type=float, default=20, help="seconds after which a run is cut")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        "| Workload | Loader | First batch | Waiting | Samples a second | Bytes fetched |\n"
        + "| --- " * 6
        + "|"
    )
    with (
        tempfile.TemporaryDirectory() as own,
        serving(given.folder or Path(own), given.latency, given.rate) as bucket,
    ):
        bucket.folder.mkdir(exist_ok=True)
        for work in [each for each in WORKLOADS if each.name in given.workloads or not given.workloads]:
            field = "files" if work.per_file == 1 else "per_file"
            work = dataclasses.replace(work, **{field: max(2, int(getattr(work, field) * given.scale))})
            for way in [way for way in loaders.ways(work) if way in (given.only or [way])]:
                if not _prepared(work, way, bucket.folder):
                    print(f"| {work.name} | {way} | not installed | | | |")
                    continue
                paced, free = (measure(way, work, bucket, step, given.limit) for step in (STEP, 0))
                stored = bucket.folder / (f"litdata-{work.name}" if way == "litdata" else work.name)
                needed = free.share * sum(path.stat().st_size for path in stored.glob("[!.]*"))
                figures = (
                    f"{paced.first:.2f} s | {paced.waiting:.0%} | {free.rate:,.0f} | {free.sent / needed:.2f}"
                )
                print(f"| {work.name} | {way} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
