"""The check that a loader did the work that it was timed on."""

from __future__ import annotations

import numpy as np

from benchmarks.rows import Row


def fault(row: Row, labels: np.ndarray, counts: list[int]) -> str | None:
    """What is wrong with the epochs, which have `counts` labels each; None if nothing is."""
    expected = np.arange(row.samples) + (row.data == "ints")
    previous = None
    for number, epoch in enumerate(np.split(labels, np.cumsum(counts)[:-1])):
        if not np.array_equal(np.sort(epoch), expected):
            absent = np.setdiff1d(expected, epoch).size
            return f"epoch {number} gave {epoch.size} samples for {row.samples}, with {absent} absent"
        if np.array_equal(epoch, expected):
            return f"epoch {number} was not shuffled"
        if previous is not None and np.array_equal(epoch, previous):
            return f"epoch {number} has the order of the one before"
        previous = epoch
    return None
