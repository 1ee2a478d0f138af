"""The measurements. Each runs in a fresh fork, and returns figures in seconds or samples per second."""

from __future__ import annotations

import pickle
import statistics
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from benchmarks import samples
from benchmarks.consumer import Consumer
from benchmarks.loaders import Resumable
from benchmarks.rows import Row

Figures = dict[str, Any]
Build = Callable[[Any], Any]

_GAP_EPOCHS = 4

opened: list[Any] = []  # loaders, kept so that their shutdown comes after the result is written


def speed(row: Row, build: Build, folder: Path) -> Figures:
    """Two epochs, then whole epochs on the clock, with no pause in which a loader could get ahead."""
    data, consumer = samples.make(row, folder), Consumer(row, folder)
    created = perf_counter()
    opened.append(loader := build(data))
    consumer.epoch(loader)
    consumer.epoch(loader)
    start, cpu, epochs = perf_counter(), thread_time(), 0
    while not epochs or perf_counter() - start < row.seconds:
        consumer.epoch(loader)
        epochs += 1
    seconds, cpu = perf_counter() - start, thread_time() - cpu
    consumer.finish(data)
    return {
        "rate": epochs * row.samples / seconds,
        "epoch": seconds / epochs,
        "first": consumer.arrivals[0] - created,
        "cpu": cpu / (epochs * row.steps),
        "counts": consumer.counts,
    }


memory = speed  # while the driver watches the processes


def unmetered(row: Row, build: Build, folder: Path) -> Figures:
    """`speed` with the engine's per-stage timing and counting patched out."""
    from benchmarks.loaders.with_ours import remove_metering

    remove_metering()
    figures = speed(row, build, folder)
    if timed := [stage.name for stage in opened[-1].stats().stages if stage.seconds]:
        raise RuntimeError(f"remove_metering no longer fits the engine: {timed} were still timed")
    return figures


def gap(row: Row, build: Build, folder: Path) -> Figures:
    """From the end of an epoch's last step to the first batch of the next."""
    data, consumer = samples.make(row, folder), Consumer(row, folder)
    opened.append(loader := build(data))
    ends = []

    def batches() -> Any:
        for batch in loader:
            yield batch
            stepped = perf_counter()
        ends.append(stepped)

    for _ in range(_GAP_EPOCHS):
        consumer.epoch(batches())
    consumer.finish(data)
    gaps = [arrival - end for end, arrival in zip(ends, consumer.arrivals[1:])]
    return {"gap": statistics.median(gaps), "counts": consumer.counts}


def resume(row: Row, setup: Resumable, folder: Path) -> Figures:
    """From making a loader, through loading a state saved at 90%, to its first batch."""
    data = samples.Ints(row.samples // setup.shrink)
    saved = folder / f"{setup.library}-{len(data)}.state"  # by this run, for its later rounds
    if not saved.exists():
        state, following = setup.save(data, int(0.9 * len(data)) // row.batch)
        saved.write_bytes(pickle.dumps((state, np.asarray(following))))
    state, following = pickle.loads(saved.read_bytes())
    start = perf_counter()
    opened.append(batches := setup.load(data, state))
    batch = next(batches)
    seconds = perf_counter() - start
    if not np.array_equal(np.asarray(batch), following):
        raise ValueError("the first batch after the resume is not the one that followed the state")
    return {"resume": seconds, "samples": len(data)}
