"""Measures the language-model workloads, each in a new process, and prints the medians."""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.tokens import corpora

PEERS = ("zephon", "litdata")
MEASUREMENTS = {
    "online": ["bare", "ours", "zephon-threads", "zephon-process"],
    "ahead": ["torch-2", "ours-2", "litdata-2", "torch-0", "ours-0"],
    "start": ["1000000", "10000000"],
    "far": ["10", "1000000000"],
}
Figures = dict[str, float]


def rate(batches: Iterator[int], seconds: float) -> Figures:
    """Timed after a quarter as long again of warming up."""
    next(batches)
    for span in (seconds / 4, seconds):
        start, tokens = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < span:
            tokens += next(batches)
    return {"million tokens/s": tokens / elapsed / 1e6}


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def own_memory(process: Any) -> int:
    """Bytes that no other process shares. Mapped files are left out: they are the machine's page cache."""
    return sum(each.private_dirty for each in process.memory_maps() if not each.path.startswith("/"))


def start_up(folder: Path, documents: str) -> Figures:
    """From building the pipeline to its first batch, each time with an empty cache."""
    import psutil

    from benchmarks.tokens.ahead import our_loader

    figures, state = {}, None
    for what in ("first batch, s", "resume, s"):
        with tempfile.TemporaryDirectory() as os.environ["DATAPIPES_CACHE_DIR"]:
            start = time.perf_counter()
            with our_loader(folder, {documents: 1}, 2) as loader:
                if state is not None:
                    loader.load_state_dict(state)
                next(iter(loader))
                figures[what] = time.perf_counter() - start
                workers = psutil.Process().children()
                figures["worker's own MB"] = max(map(own_memory, workers)) / 1e6
                loader.seek(10**9)
                state = loader.state_dict()
    return figures


def far(folder: Path, step: int) -> Figures:
    from benchmarks.tokens.ahead import our_loader

    with our_loader(folder, corpora.WEIGHTS, 0) as loader:
        calls = {"seek, ms": loader.seek, "locate, ms": loader.locate}
        return {
            what: 1e3 * statistics.median(timed(lambda: call(step)) for _ in range(9))  # noqa: B023
            for what, call in calls.items()
        }


def measure(row: str, case: str, args: argparse.Namespace) -> Figures:
    from benchmarks.tokens import ahead, online

    name, _, option = case.partition("-")
    if row == "online":
        return rate(
            getattr(online, name)(args.data / "text", args.tokenizer, *[option] * bool(option)), args.seconds
        )
    if row == "ahead":
        read = {"torch": ahead.torch_loader, "ours": ahead.ours, "litdata": ahead.litdata}[name]
        return rate(read(args.data, int(option)), args.seconds)
    return start_up(args.data, case) if row == "start" else far(args.data, int(case))


def prepare(folder: Path, rows: list[str]) -> None:
    if "online" in rows and not (folder / "text").exists():
        corpora.write_text(folder / "text", 16)
    files = {name: (30_000, 400) for name in corpora.WEIGHTS if {"ahead", "far"} & set(rows)}
    files |= {count: (int(count), 8) for count in MEASUREMENTS["start"] if "start" in rows}
    for name, (documents, median) in files.items():
        if not (folder / f"{name}.bin").exists():
            corpora.write_megatron(folder / f"{name}.bin", documents, median)


def in_new_process(row: str, case: str, args: argparse.Namespace) -> Figures:
    python = args.peers_python if case.startswith(PEERS) else sys.executable
    options = ["--data", args.data, "--tokenizer", args.tokenizer, "--seconds", str(args.seconds)]
    with tempfile.TemporaryFile("w+") as output:
        command = [python, "-m", "benchmarks.tokens", *options, "--measure", row, case]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        with suppress(subprocess.TimeoutExpired):
            process.wait(args.timeout)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the workers that it has left running
        output.seek(0)
        lines = output.read().splitlines()
    if found := [line for line in lines if line.startswith("figures ")]:
        return dict(json.loads(found[0].removeprefix("figures ")))
    print(f"{row} {case} failed:", *lines[-6:], sep="\n", file=sys.stderr)
    return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--cases", nargs="+", help="such as ours-2 torch-2; by default all")
    parser.add_argument("--peers-python", default=sys.executable, help="one that has zephon and litdata")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name, or a tokenizer.json")
    parser.add_argument(
        "--data", type=Path, help="a folder that keeps the corpora; by default a temporary one"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--timeout", type=float, default=60)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
    if args.measure:
        print("\nfigures", json.dumps(measure(*args.measure, args=args)), flush=True)
        os._exit(0)
    with tempfile.TemporaryDirectory() as temporary:
        args.data = args.data or Path(temporary)
        prepare(args.data, args.only)
        for row in args.only:
            cases = [case for case in MEASUREMENTS[row] if args.cases is None or case in args.cases]
            rounds = [[in_new_process(row, case, args) for case in cases] for _ in range(args.rounds)]
            for case, results in zip(cases, zip(*rounds)):
                for what in max(results, key=len):
                    values = sorted(each[what] for each in results if each)
                    spread = f"{values[0]:.3g} to {values[-1]:.3g}"
                    line = f"{row:7}{case:15}{statistics.median(values):8.3g} {what} ({spread})"
                    pairs = [(each, first) for each, (first, *_) in zip(results, rounds) if each and first]
                    if pairs and case != cases[0]:
                        ratio = statistics.median(each[what] / first[what] for each, first in pairs)
                        line += f", {ratio:.2f} times {cases[0]}"
                    print(line, flush=True)


if __name__ == "__main__":
    main()
