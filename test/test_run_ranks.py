"""The test helper itself: were it to swallow a failure, every distributed test would pass."""

import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks


def test_closures_run_on_one_group_and_may_start_processes():
    offset = 10

    def work(rank, scale):
        child = multiprocessing.get_context("fork").Process(target=os._exit, args=(rank,))
        child.start()
        child.join()
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        return child.exitcode, total.item() * scale + offset

    assert run_ranks(work, 2, 2) == [(0, 16), (1, 16)]


def test_a_failure_keeps_its_type_and_traceback_while_a_peer_waits():
    def work(rank):
        if rank == 1:
            raise KeyError(7)
        dist.barrier()

    with pytest.raises(KeyError, match="7") as caught:
        run_ranks(work, 2)
    assert "on rank 1" in str(caught.value.__cause__)
    assert "in work" in str(caught.value.__cause__)


def test_a_death_and_a_hang_are_reported():
    with pytest.raises(RuntimeError, match="rank 0 died with exit code 3"):
        run_ranks(lambda rank: os._exit(3), 1)
    with pytest.raises(TimeoutError, match=r"ranks \[0\]"):
        run_ranks(lambda rank: time.sleep(60), 1, timeout=0.3)
