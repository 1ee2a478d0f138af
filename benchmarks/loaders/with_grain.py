"""Grain: with no threads, as it advises for data in memory; on threads; and on processes."""

from __future__ import annotations

from functools import lru_cache, partial
from importlib.metadata import version
from typing import Any

import grain
import numpy as np
from absl import flags
from torch.utils.data import default_collate

from benchmarks.loaders import Epochs, Resumable
from benchmarks.rows import Row

VERSION = f"Grain {version('grain')}"

flags.FLAGS.mark_as_parsed()  # Grain reads its options from there, and this is no absl application
_NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
# Grain's shuffle costs several times more per sample on a small dataset. Our short epochs should not count
# against it, so below this length it reads a stored permutation.
_SMALL = 2**15


def setups(row: Row, mode: str) -> dict[str, Any]:
    if row.task == "resume":
        return {"no threads": Resumable("grain", partial(_save, row), partial(_load, row))}
    ways = {"no threads": _inline} if row.cheap else {}
    if row.workers:
        ways["threads"] = _threads
    # Each process is spawned and imports torch, which takes seconds: too long for 32 of them.
    if 0 < row.workers <= 8 and row.task == "speed":
        ways["processes"] = _processes
    return {name: partial(_build, way, row) for name, way in ways.items()}


def _build(way: Any, row: Row, data: Any) -> Epochs:
    return Epochs(iter(way(row, data)), row.steps)


def _batches(row: Row, data: Any, collate: Any = default_collate) -> Any:
    if len(data) < _SMALL and row.task != "resume":
        samples = grain.MapDataset.range(len(data)).repeat().map_with_index(partial(_shuffled, data))
    else:
        samples = grain.MapDataset.source(data).shuffle(seed=0).repeat()
    return samples.batch(row.batch, batch_fn=collate) if row.batch else samples


def _shuffled(data: Any, position: int, index: int) -> Any:
    return data[_order(len(data), position // len(data))[index]]


@lru_cache(maxsize=4)
def _order(length: int, epoch: int) -> list[int]:
    return np.random.default_rng(epoch).permutation(length).tolist()


def _inline(row: Row, data: Any) -> Any:
    return _batches(row, data).to_iter_dataset(_NO_THREADS)


def _threads(row: Row, data: Any) -> Any:
    ahead = 2 * row.workers if row.batch else grain.ReadOptions().prefetch_buffer_size
    return _batches(row, data).to_iter_dataset(grain.ReadOptions(row.workers, ahead))


def _processes(row: Row, data: Any) -> Any:
    """Grain's own batching stacks into its shared memory, and delivers NumPy arrays."""
    options = grain.multiprocessing.MultiprocessingOptions(row.workers, per_worker_buffer_size=2)
    return _batches(row, data, collate=None).to_iter_dataset(_NO_THREADS).mp_prefetch(options)


def _save(row: Row, data: Any, steps: int) -> tuple[Any, Any]:
    """The state is a count of batches, so it is written down instead of reading that far."""
    return iter(_inline(row, data)).get_state() | {"next_index": steps}, _batches(row, data)[steps]


def _load(row: Row, data: Any, state: Any) -> Any:
    batches = iter(_inline(row, data))
    batches.set_state(state)
    return batches
