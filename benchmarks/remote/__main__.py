"""A first epoch with an empty cache: python -m benchmarks.remote [WORKLOAD ...]

Each run is a new process. A `paced` run has steps of 20 ms, and gives the time to the first batch and the
share of waiting after it. A `resumed` run gives the first batch from the middle of that, on a new machine.
A `free` run has no steps, and gives the samples a second, start included, the bytes fetched for each that
was needed, and the most that all its processes had in memory and in the cache.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import os
import signal
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.remote import loaders
from benchmarks.remote.bucket import FORK, NAME, Bucket, serving
from benchmarks.remote.workloads import WORKLOADS, Workload

STEP = 0.02
RUNS = ("paced", "resumed", "free")
COLUMNS = ("First batch", "Waiting", "Resumed", "Samples a second", "Bytes", "Memory", "Cache")


@dataclasses.dataclass
class Trial:
    """One loader on one workload."""

    way: str
    work: Workload
    bucket: Bucket
    limit: float
    state: Any = None

    @property
    def size(self) -> int:
        name = f"litdata-{self.work.name}" if self.way == "litdata" else self.work.name
        return sum(path.stat().st_size for path in (self.bucket.folder / name).glob("[!.]*"))

    def _epoch(self, run: str, cache: str, results: Any) -> None:
        os.setsid()
        copies = 10 if "tenfold" in self.way else 1
        os.environ["DATAPIPES_CACHE_DIR"], size = cache, copies * self.size
        if "tenth" in self.way or copies > 1:
            os.environ["DATAPIPES_CACHE_SIZE"] = str(size // 10)
        total, numbers, waits, state = copies * self.work.files * self.work.per_file, [], [], None
        sent, began = self.bucket.sent.value, time.monotonic()
        loader, asked = loaders.make(self.way, self.work, self.bucket, cache), began
        if run == "resumed":
            loader.load_state_dict(self.state)
        for batch in (_kept := iter(loader)):  # some loaders take seconds to end an iterator
            waits.append(time.monotonic() - asked)
            numbers.append(batch[0].clone())
            if self.way not in self.work.peers and len(numbers) == total // self.work.batch // 2:
                state = loader.state_dict()
            time.sleep(STEP * (run == "paced"))
            if (asked := time.monotonic()) - began > self.limit or run == "resumed":
                break
        else:
            assert sum(map(len, numbers)) == total, f"{self.way} has lost samples."
        seen, seconds = torch.cat(numbers), asked - began
        assert seen.bincount().max() <= copies, f"{self.way} has repeated samples."
        cut = "" if len(seen) == total else f" (of {len(seen) / total:.0%})"
        fetched = (self.bucket.sent.value - sent) / (size * len(seen) / total)
        figures = {
            "paced": {"Waiting": f"{sum(waits[1:]) / (seconds - waits[0]):.1%}{cut}"},
            "free": {"Samples a second": f"{len(seen) / seconds:,.0f}{cut}", "Bytes": f"{fetched:.2f}"},
        }
        first = {"Resumed" if run == "resumed" else "First batch": f"{waits[0]:.2f} s"}
        results.send((first | figures.get(run, {}), state))
        signal.pause()

    def measure(self, run: str) -> dict[str, str]:
        if run == "resumed" and self.state is None:
            return {}
        ours, theirs = FORK.Pipe(duplex=False)
        peaks, deadline = (0, 0), time.monotonic() + self.limit + 30
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            (process := FORK.Process(target=self._epoch, args=(run, cache, theirs))).start()
            try:
                while not ours.poll(0.25):
                    if not process.is_alive() or time.monotonic() > deadline:
                        return {"Waiting" if run == "paced" else "Samples a second": "failed"}
                    with suppress(psutil.Error, OSError):
                        peaks = tuple(
                            map(max, peaks, _in_use(process.pid, cache) if run == "free" else peaks)
                        )
                figures, self.state = ours.recv()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
        return figures | {name: f"{peak / 1e6:,.0f} MB" for name, peak in zip(COLUMNS[-2:], peaks) if peak}


def _in_use(pid: int, cache: str) -> tuple[int, int]:
    """The memory that a run's processes have taken since their fork, without mapped files, and its disk."""

    def own(process: psutil.Process) -> int:
        return int((memory := process.memory_info()).rss - memory.shared)

    run, inherited = psutil.Process(pid), own(psutil.Process())
    files = [os.path.join(folder, name) for folder, _, names in os.walk(cache) for name in names]
    disk = 0
    for path in files:
        with suppress(OSError):
            disk += os.path.getsize(path)
    return sum(own(each) - inherited for each in [run, *run.children()]), disk


def _prepared(work: Workload, way: str, bucket: Bucket) -> bool:
    """Write the data in another process, and import what `way` needs, so that neither is timed."""
    try:
        importlib.import_module(way if way in work.peers else "s3fs" if "s3" in way else "dataloader2")
    except ImportError:
        return False
    folder = bucket.folder
    for name, write in [(work.name, work.write), (f"litdata-{work.name}", work.write_for_litdata)]:
        if not (folder / name).exists() and (name == work.name or way == "litdata"):
            (writer := FORK.Process(target=write, args=(folder,))).start()
            writer.join()
    if (work.name, way) == ("files", "s3"):  # a stored listing serves the URL that it was made for
        source = work.source(f"s3://{NAME}/files", {"endpoint_url": bucket.url})
        (writer := FORK.Process(target=source.build_index)).start()
        writer.join()
    for path in (folder / (f"litdata-{work.name}" if way == "litdata" else work.name)).glob("[!.]*"):
        with path.open("rb") as file, open(os.devnull, "wb") as nowhere:  # or the server waits for its disk
            os.sendfile(nowhere.fileno(), file.fileno(), 0, path.stat().st_size)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=", ".join(work.name for work in WORKLOADS))
    parser.add_argument("--only", nargs="+", help="some of the loaders, as the table names them")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--folder", type=Path, help="keeps the data for later runs of the same --scale")
    parser.add_argument("--scale", type=float, default=1, help="of the data, which takes 2.3 GB")
    parser.add_argument("--latency", type=float, default=0.03, help="seconds before each answer")
    parser.add_argument("--rate", type=float, default=40e6, help="bytes a second on each connection")
    parser.add_argument("--limit", type=float, default=15, help="seconds after which a run is cut")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Workload | Loader |", " | ".join(COLUMNS), "|\n" + "| --- " * (2 + len(COLUMNS)) + "|")
    with (
        tempfile.TemporaryDirectory() as own,
        serving(given.folder or Path(own), given.latency, given.rate) as bucket,
    ):
        bucket.folder.mkdir(exist_ok=True)
        for work in [each for each in WORKLOADS if each.name in given.workloads or not given.workloads]:
            field = "files" if work.per_file == 1 else "per_file"
            work = dataclasses.replace(work, **{field: max(2, int(getattr(work, field) * given.scale))})
            for way in [way for way in loaders.ways(work) if way in (given.only or [way])]:
                trial, figures = Trial(way, work, bucket, given.limit), {COLUMNS[0]: "not installed"}
                if _prepared(work, way, bucket):
                    figures = {name: each for run in given.runs for name, each in trial.measure(run).items()}
                cells = [work.name, way, *(figures.get(name, "") for name in COLUMNS)]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
