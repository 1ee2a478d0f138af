"""How far workers run ahead of a caller that has stopped taking batches."""

import time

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


@pytest.mark.parametrize("make", [on_processes, on_threads])
@pytest.mark.parametrize(("loop_waits", "ahead"), [(False, 1), (True, 2)])
def test_a_second_large_batch_is_made_ahead_only_for_a_loop_that_waits(make, loop_waits, ahead):
    made = shared_counts()

    def load(item):
        made[0] = item + 1
        time.sleep(0.03)
        return np.full(3 * MEGABYTE, item, np.uint8)

    with make(SHAPES["items"](20, load), 1, prefetch_bytes=4 * MEGABYTE) as loader:
        batches = iter(loader)
        for item in range(10):
            assert next(batches)[-1] == item
            if not loop_waits:
                wait_until_idle(loader)
        wait_until_idle(loader)
        assert made[0] - 10 == ahead


def test_prefetch_is_bounded_in_batches():
    assert 1 <= ahead_after(200, on_processes, "items", lambda _: 1, worker_prefetch_cnt=6) <= 6


@pytest.mark.parametrize(("make", "shape"), [(on_processes, "items"), (on_threads, "dispatched lanes")])
def test_the_bound_holds_when_batches_suddenly_grow(make, shape):
    """The orders in flight were sized for tiny batches, and each covers about a hundred."""
    assert ahead_after(1001, make, shape, lambda item: 1 if item < 1000 else 3 * MEGABYTE) * 3 <= 64
