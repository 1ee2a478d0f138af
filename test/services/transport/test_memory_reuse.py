"""Large batches and their samples are made in memory that was used before."""

import platform
import subprocess
import sys
import time

import pytest
import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper

FAULTS = """
import resource, sys
import numpy as np
import dataloader2
from datapipes.iter import IterableWrapper

def load(_):
    image = np.ones((512, 512), np.uint8).astype(np.float32)
    return image, resource.getrusage(resource.RUSAGE_SELF).ru_minflt

pipe = IterableWrapper(range(32 * 40)).sharding_filter().map(load).batch(32).collate()
with dataloader2.DataLoader2(pipe, reading_service=eval('dataloader2.' + sys.argv[1])) as loader:
    print(int(np.median(np.diff([int(faults[0]) for _, faults in loader]))))
"""


@pytest.mark.full
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's allocator")
@pytest.mark.parametrize("service", ["ThreadedReadingService(1)", "MultiProcessingReadingService(1, 'fork')"])
def test_samples_do_not_land_on_fresh_pages(service):
    """In a new process, since the allocator remembers what earlier tests have freed."""
    faults = subprocess.check_output([sys.executable, "-c", FAULTS, service], timeout=100)
    assert int(faults) < 32 * 2**20 / 4096 / 10


def test_busy_workers_do_not_keep_three_large_slots_each():
    def load(number):
        time.sleep(0.25)
        return torch.full((5 << 20,), number, dtype=torch.uint8)

    service = MultiProcessingReadingService(4, "fork", timeout=30)
    addresses = set()
    with DataLoader2(
        IterableWrapper(range(24)).sharding_filter().map(load), reading_service=service
    ) as loader:
        for number, batch in enumerate(loader):
            assert batch[0] == batch[-1] == number
            addresses.add(batch.data_ptr())
    assert len(addresses) <= 9
