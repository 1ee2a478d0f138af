"""Whole programs, started as users start them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from elastic_job import build
from rank_helpers import load, samples, steps

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
ENVIRONMENT = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
}


def torchrun(ranks, *program):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, program)]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=100)


@pytest.mark.full
def test_a_job_loses_a_rank_and_is_restarted_smaller(tmp_path):
    killed = torchrun(3, HERE / "elastic_job.py", tmp_path, 2)
    assert killed.returncode != 0 and "SIGKILL" in killed.stderr, killed.stderr
    assert len(torch.load(tmp_path / "checkpoint.pt")["trained"]) == 2 * 3 * 2
    restarted = torchrun(2, HERE / "elastic_job.py", tmp_path)
    assert restarted.returncode == 0, restarted.stderr
    seed, trained = json.loads((tmp_path / "result.json").read_text())
    assert sorted(map(tuple, trained)) == sorted(samples(steps(load(build(), seed=seed))))


# Rank 0 has run ahead, as with gradient accumulation, and waits for rank 1 in a collective of its own.
FAILING = """
import sys, torch.distributed as dist
from dataloader2 import DataLoader2, DistributedReadingService
from datapipes.iter import IterableWrapper
dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
pipe = IterableWrapper(range(100)).sharding_filter().map(lambda number: 1 / (number - 5))
for step, _ in enumerate(DataLoader2(pipe, reading_service=DistributedReadingService())):
    if step == 9:
        dist.barrier()
"""


def test_a_failed_rank_exits_though_its_last_message_has_no_answer(tmp_path):
    command = [sys.executable, "-c", FAILING, (tmp_path / "store").as_uri()]
    ranks = [
        subprocess.Popen([*command, str(rank)], env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        errors = [rank.communicate(timeout=60)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert "ZeroDivisionError" in errors[1]
    assert [rank.returncode for rank in ranks] == [1, 1]
