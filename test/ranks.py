"""Run a function on real gloo ranks on loopback."""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import cloudpickle

T = TypeVar("T")

# How long a rank that has answered may take to close its workers and exit.
_EXIT_SECONDS = 10.0
# A process that a rank forked keeps the rank's pipe open, so only a look at the rank shows its death.
_LOOK_SECONDS = 0.5


class RankTraceback(Exception):
    """The traceback of a failed rank, attached as the cause of the exception it raised."""


@functools.cache
def fork_server() -> Any:
    """The multiprocessing context whose processes start with all of preloaded.py imported."""
    here = Path(__file__).resolve().parent
    multiprocessing.set_forkserver_preload(["preloaded"])
    # Before Python 3.12.8 the server does not get `sys.path`, and would find another checkout or none.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, [here.parent, here]))):
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def run_ranks(fn: Callable[..., T], world_size: int, *args: Any, timeout: float = 60) -> list[T]:
    """Return ``[fn(0, *args), fn(1, *args), ...]``, each computed in a process of one gloo group.

    ``fn`` may be a closure and may start processes. ``RANK``, ``WORLD_SIZE``, ``LOCAL_RANK`` and
    ``LOCAL_WORLD_SIZE`` are set as torchrun sets them on one node. The first failure ends all ranks
    and is raised here with its own type. After ``timeout`` seconds, ``TimeoutError`` is.
    """
    context = fork_server()
    job = cloudpickle.dumps((fn, args))
    processes: list[Any] = []
    pipes: list[Connection] = []
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "store").as_uri()
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                pipes.append(ours)
                process = context.Process(
                    target=_rank_main, args=(theirs, rank, world_size, store, timeout, dict(os.environ), job)
                )
                process.start()
                processes.append(process)
                theirs.close()
            results = _collect(processes, pipes, timeout)
            for pipe in pipes:
                pipe.close()
            for process in processes:
                process.join(_EXIT_SECONDS)
            return results
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
            for process in processes:
                process.join()
            for pipe in pipes:
                pipe.close()


def _collect(processes: list[Any], pipes: list[Connection], timeout: float) -> list[Any]:
    deadline = time.monotonic() + timeout
    results: dict[int, Any] = {}
    while waiting := [rank for rank in range(len(pipes)) if rank not in results]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"ranks {waiting} did not finish in {timeout} s")
        ready = wait([pipes[rank] for rank in waiting], _LOOK_SECONDS)
        for rank in waiting:
            if pipes[rank] not in ready and processes[rank].is_alive():
                continue
            try:
                message = pipes[rank].recv_bytes() if pipes[rank].poll() else None
            except (EOFError, ConnectionResetError):
                message = None
            if message is None:
                processes[rank].join(_EXIT_SECONDS)
                raise RuntimeError(f"rank {rank} died with exit code {processes[rank].exitcode}")
            value, trace = pickle.loads(message)
            if trace is not None:
                raise value from RankTraceback(f"on rank {rank}:\n{trace}")
            results[rank] = value
    return [results[rank] for rank in range(len(pipes))]


def _rank_main(
    pipe: Connection, rank: int, world_size: int, store: str, timeout: float, env: dict[str, str], job: bytes
) -> None:
    import torch
    import torch.distributed as dist

    # The fork server has the environment of the first call, and makes itself the default start method.
    os.environ.clear()
    os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo", init_method=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout)
        )
        fn, args = pickle.loads(job)
        message = cloudpickle.dumps((fn(rank, *args), None))
    except BaseException as error:  # pytest's own failures are not Exceptions.
        message = cloudpickle.dumps((_portable(error), traceback.format_exc()))
    pipe.send_bytes(message)
    # Stay until the parent hangs up. Leaving would break the peers' collectives and hide the first error.
    wait([pipe])
    if dist.is_initialized():
        dist.destroy_process_group()


def _portable(error: BaseException) -> BaseException:
    try:
        if isinstance(error, Exception) and type(pickle.loads(cloudpickle.dumps(error))) is type(error):
            return error
    except Exception:
        pass
    return RuntimeError(f"{type(error).__name__}: {error}")
