"""The driver's handle on one loader's process."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import select
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import delivery
from benchmarks.rows import Row

_START_SECONDS = 180  # all the processes import torch at once
_GRACE_SECONDS = 15  # beyond a measurement's own limit
_CLOSING_SECONDS = 3
_MEMORY_PERIOD = 0.02


class Client:
    """Starts the process at once; `wait_until_ready` then sets `version` and `setups`, or `problem`."""

    def __init__(self, name: str, python: str | None, folder: Path) -> None:
        self.folder, self.log = folder, folder / f"{name}.log"
        self.version = ""
        self.setups: dict[str, list[str]] = {}
        self.problem: dict[str, str] | None = None
        self._process = None
        if python is None:
            self.problem = {"status": "missing", "detail": "pass --legacy-python"}
            return
        try:
            with self.log.open("wb") as log:
                self._process = subprocess.Popen(
                    [python, "-m", "benchmarks.server", name, str(folder)],
                    cwd=Path(__file__).resolve().parents[1],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
        except OSError as error:
            self.problem = {"status": "missing", "detail": f"cannot run its interpreter: {error.strerror}"}

    def wait_until_ready(self) -> None:
        reply = self.problem or self._reply(_START_SECONDS)
        if "status" in reply:
            self.problem = reply
        else:
            self.version, self.setups = reply["version"], reply["setups"]

    def measure(self, row: Row, setup: str, timeout: float) -> dict[str, Any]:
        """The figures of one checked measurement, or its `status` and `detail`."""
        if self.problem:
            return self.problem
        shared = _settled_shared_memory() if row.task == "memory" else None
        with contextlib.suppress(BrokenPipeError):  # `_reply` reports it
            request = {"row": dataclasses.asdict(row), "setup": setup, "timeout": timeout}
            print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._reply(timeout + _GRACE_SECONDS, shared)
        if "counts" in reply:
            labels = np.fromfile(self.folder / "labels", np.int64)
            if fault := delivery.fault(row, labels, reply.pop("counts")):
                return {"status": "wrong data", "detail": fault}
        return reply

    def _reply(self, timeout: float, shared_before: int | None = None) -> dict[str, Any]:
        """With `shared_before`, the peak of memory while waiting is added to the reply."""
        watch_memory = shared_before is not None
        deadline, peak = time.monotonic() + timeout, 0
        period = _MEMORY_PERIOD if watch_memory else timeout
        while not select.select([self._process.stdout], [], [], period)[0]:
            if time.monotonic() >= deadline:
                self.problem = {"status": "timed out", "detail": "its process stopped answering"}
                self.close()
                return self.problem
            used = sum(map(_pss, self._family())) + _shared_memory() - (shared_before or 0)
            # A process that ends during a reading leaves its share to the others, and so is counted twice.
            if not (self.folder / "result.json").exists():
                peak = max(peak, used)
        if not (line := self._process.stdout.readline()):
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            self.problem = {"status": "failed", "detail": f"its process ended: {last}"}
            return self.problem
        return json.loads(line) | ({"pss": peak} if watch_memory else {})

    def _family(self) -> list[psutil.Process]:
        server = psutil.Process(self._process.pid)
        return [*server.children(recursive=True), server]

    def close(self) -> None:
        if self._process is None or self._process.poll() is not None:
            return
        try:
            self._process.communicate(timeout=_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            for process in self._family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()


def _pss(process: psutil.Process) -> int:
    """Bytes of anonymous memory. A share of the libraries would depend on who else is running."""
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon"))


def _shared_memory() -> int:
    """Bytes on the whole machine, since no process maps a batch that waits in a queue of DataLoader's."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Shmem:"))


def _settled_shared_memory() -> int:
    """The same, once the last measurement's killed workers have let go of theirs."""
    readings = [_shared_memory()]
    while len(readings) < 40 and readings[-4:] != readings[-1:] * 4:
        time.sleep(0.05)
        readings.append(_shared_memory())
    return readings[-1]
