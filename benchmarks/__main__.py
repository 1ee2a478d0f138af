"""Measure DataLoader2 beside its peers, and print Markdown tables. Progress goes to standard error."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import files, report, results
from benchmarks.client import Client
from benchmarks.rows import GROUPS, LOADERS, OURS, ROWS, SCORES, Row

# Unless --rounds is given, a peer whose measurement takes longer than this is measured once on that row.
_SLOW_SECONDS = 2.5
_ROUNDS = 3


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=GROUPS, default=GROUPS, metavar="ROW", help=", ".join(GROUPS))
    add("--loaders", nargs="+", choices=LOADERS, default=[*LOADERS], metavar="NAME", help=", ".join(LOADERS))
    add("--rounds", type=int, help=f"measurements of each figure (default {_ROUNDS}, and 1 for slow peers)")
    add("--scale", type=float, default=1.0, help="multiplies the samples per epoch and the time measured")
    add("--quick", action="store_true", help="one tiny round, to see that everything runs")
    add("--json", type=Path, metavar="FILE", help="save the results, merging them into an existing file")
    add("--legacy-python", metavar="PATH", help="an interpreter with torchdata 0.9.0, NumPy and Pillow")
    add("--timeout", type=float, default=60.0, help="seconds for one measurement (default 60)")
    options = parser.parse_args(argv)
    for name in "rounds", "scale", "timeout":
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name} must be positive, got {value}")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux: they fork, and read memory use from /proc")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    if python := options.legacy_python:
        options.legacy_python = os.path.abspath(shutil.which(python) or python)
    return options


def measure(row: Row, client: Client, cell: dict[str, Any], timeout: float) -> None:
    """Add a measurement to `cell`. The first tries each of the loader's set-ups, and keeps the best."""
    key, more_is_better = SCORES[row.task]
    tried = {}
    for setup in [cell["setup"]] if "setup" in cell else client.setups[row.name]:
        start = time.monotonic()
        tried[setup] = reply = client.measure(row, setup, timeout)
        reply["took"] = time.monotonic() - start
        outcome = f"{reply['status']}: {reply['detail']}" if "status" in reply else f"{key} {reply[key]:.4g}"
        print(f"{row.name}, {cell['loader']} ({setup}): {outcome} [{reply['took']:.1f} s]", file=sys.stderr)
    good = {setup: reply for setup, reply in tried.items() if "status" not in reply}
    for setup, reply in tried.items():
        if setup not in good:
            cell["problems"].append({"setup": setup, "status": reply["status"], "detail": reply["detail"]})
    if not good:
        cell["status"] = cell["problems"][-1]["status"]
        return
    cell["setup"] = (max if more_is_better else min)(good, key=lambda setup: good[setup][key])
    cell.setdefault("tried", {setup: reply[key] for setup, reply in good.items()})
    cell["rounds"].append(good[cell["setup"]])


def run_group(rows: list[Row], clients: dict[str, Client], options: argparse.Namespace) -> list[Any]:
    """Measure rows that are compared with each other. The loaders take turns, in changing order."""
    turns = []
    for row in rows:
        for name, client in clients.items():
            if name in row.loaders and (client.problem or client.setups[row.name]):
                cell = {"row": row.name, "loader": name, "samples": row.samples, "version": client.version}
                cell |= {"status": "ok", "rounds": [], "problems": []}
                if client.problem:
                    cell |= {"status": client.problem["status"], "problems": [client.problem]}
                turns.append((row, client, cell))
    capped = options.rounds is None
    for number in range((options.rounds or (1 if options.quick else _ROUNDS)) * rows[0].repeats):
        for row, client, cell in reversed(turns) if number % 2 else turns:
            slow = cell["rounds"] and cell["rounds"][0]["took"] > _SLOW_SECONDS * options.scale
            needed = cell["loader"] in (*OURS, row.reference)
            if cell["status"] == "ok" and (needed or not (capped and slow)):
                measure(row, client, cell, options.timeout)
    return [cell for _, _, cell in turns]


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    return f"{model}, {cores} cores, {memory:.0f} GiB, Linux, Python {platform.python_version()}"


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if one of our own measurements failed. A peer's failure is only reported."""
    options, start = parse(argv), time.monotonic()
    earlier = results.load(options.json) if options.json and options.json.exists() else []
    groups = [
        [row.sized(options.scale, options.quick) for row in ROWS.values() if (row.group or row.name) == group]
        for group in GROUPS
        if group in options.only
    ]
    wanted = {name for rows in groups for name in rows[0].loaders if name in options.loaders}
    run = {"id": time.time_ns(), "machine": describe_machine(), "quick": options.quick}
    cells: list[Any] = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmarks-")))
        clients = {}
        for name in filter(wanted.__contains__, LOADERS):
            clients[name] = Client(
                name, options.legacy_python if name == "legacy" else sys.executable, folder
            )
            stack.callback(clients[name].close)
        for rows in groups:
            for row in rows:
                files.write(row, folder)
        for client in clients.values():
            client.wait_until_ready()
        for rows in groups:
            cells += [cell | {"run": run} for cell in run_group(rows, clients, options)]
            if options.json:  # after each row, so that an interrupted run is not lost
                results.save(options.json, results.merge(earlier, cells))
    if not cells:
        sys.exit(f"None of {', '.join(options.loaders)} has a set-up for {', '.join(options.only)}.")
    print(report.render(cells))
    print(f"Took {time.monotonic() - start:.0f} s.", file=sys.stderr)
    return int(any(cell["loader"] in OURS and cell["status"] != "ok" for cell in cells))


if __name__ == "__main__":
    sys.exit(main())
