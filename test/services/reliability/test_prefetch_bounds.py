"""How far workers run ahead of a caller that has stopped taking batches."""

import numpy as np
import pytest
from idle_workers import wait_until_idle
from reliability_helpers import SHAPES, on_processes, on_threads, shared_counts

MEGABYTE = 1 << 20


def ahead_after(steps, make, shape, size_of, **options):
    made = shared_counts()

    def load(item):
        made[0] = item + 1
        return np.full(size_of(item), item % 251, np.uint8)

    with make(SHAPES[shape](steps + 300, load), 1, **options) as loader:
        batches = iter(loader)
        for item in range(steps):
            assert next(batches)[-1] == item % 251
        wait_until_idle(loader)
        before = made[0]
        assert [batch[-1] for batch, _ in zip(batches, range(30))] == [(steps + k) % 251 for k in range(30)]
    return before - steps


@pytest.mark.parametrize(("make", "shape"), [(on_processes, "items"), (on_threads, "dispatched lanes")])
def test_prefetch_is_bounded_in_bytes(make, shape):
    assert 1 <= ahead_after(20, make, shape, lambda _: MEGABYTE, prefetch_bytes=4 * MEGABYTE) <= 4


def test_prefetch_is_bounded_in_batches():
    assert 1 <= ahead_after(200, on_processes, "items", lambda _: 1, worker_prefetch_cnt=6) <= 6


@pytest.mark.parametrize(("make", "shape"), [(on_processes, "items"), (on_threads, "dispatched lanes")])
def test_the_bound_holds_when_batches_suddenly_grow(make, shape):
    """The orders in flight were sized for tiny batches, and each covers about a hundred."""
    assert ahead_after(1001, make, shape, lambda item: 1 if item < 1000 else 3 * MEGABYTE) * 3 <= 64
