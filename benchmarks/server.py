"""One loader's process: it imports the libraries once, then forks for each measurement.

It reads requests as lines of JSON and answers each with one. A fork leads a process group, which is killed
afterwards, so nothing of this loader runs while another is timed.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, NoReturn

from benchmarks.rows import ROWS, Row

_CLOSING_SECONDS = 3


def serve(name: str, folder: Path) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print goes to the log
    tempfile.tempdir = str(folder)  # what killed workers leave is removed with the folder
    library, _, mode = name.partition("-")
    try:
        import torch

        from benchmarks import tasks

        module = importlib.import_module(f"benchmarks.loaders.with_{library}")
    except ImportError as error:
        print(json.dumps({"status": "missing", "detail": str(error)}), file=replies)
        return
    torch.set_num_threads(1)  # as in DataLoader's workers; threaded loaders suffer most without it
    resource_tracker.ensure_running()  # outside the killed groups, to remove the shared memory they leave
    multiprocessing.set_start_method("fork", force=True)  # the same on every Python
    gc.freeze()  # or each fork's first full collection copies the pages of every module
    setups = {row.name: list(module.setups(row, mode)) for row in ROWS.values() if name in row.loaders}
    print(json.dumps({"version": module.VERSION, "setups": setups}), file=replies)
    for line in sys.stdin:
        request = json.loads(line)
        row, result = Row(**request["row"]), folder / "result.json"
        result.unlink(missing_ok=True)
        if not (child := os.fork()):
            replies.close()
            _measure(tasks, row, module.setups(row, mode)[request["setup"]], result, request["timeout"])
        try:
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # unreaped, so that the id is still its own
        finally:
            _kill_group(child)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if result.exists():
            reply = json.loads(result.read_text())
        elif code == -signal.SIGALRM:
            reply = {"status": "timed out", "detail": f"no result in {request['timeout']:g} s"}
        else:
            reply = {"status": "failed", "detail": f"the process ended with code {code}"}
        print(json.dumps(reply), file=replies)


def _kill_group(leader: int) -> None:
    """End a fork and its workers, and remove the files that torch had made for them and not yet unlinked."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGSTOP)
        for file in Path("/dev/shm").glob("torch_*_*"):
            with contextlib.suppress(OSError, ValueError):
                if os.getpgid(int(file.name.split("_")[1])) == leader:
                    file.unlink()
        os.killpg(leader, signal.SIGKILL)


def _measure(tasks: Any, row: Row, setup: Any, result: Path, timeout: float) -> NoReturn:
    try:
        os.setsid()
        signal.setitimer(signal.ITIMER_REAL, timeout)  # with no handler, this ends even a deadlock
        try:
            reply = getattr(tasks, row.task)(row, setup, result.parent)
        except Exception as error:
            traceback.print_exc()
            status = "missing" if isinstance(error, ModuleNotFoundError) else "failed"
            reply = {"status": status, "detail": f"{type(error).__name__}: {error}"}
        signal.setitimer(signal.ITIMER_REAL, _CLOSING_SECONDS)
        result.write_text(json.dumps(reply))
        for loader in tasks.opened:  # Grain frees its named shared memory only here
            if hasattr(loader, "close"):
                loader.close()
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]))
    os._exit(0)  # unloading torch takes longer than a measurement
