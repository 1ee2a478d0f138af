"""SPDL: a pipeline on threads, and its process-backed stand-in for DataLoader."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

from spdl.dataloader import get_pytorch_dataloader
from spdl.pipeline import PipelineBuilder

from benchmarks.loaders import CHUNK, Fetch, Indices
from benchmarks.rows import Row

VERSION = f"SPDL {version('spdl')}"


def setups(row: Row, mode: str) -> dict[str, Any]:
    ways = {"threads": partial(_threads, row, False)}
    if not row.batch:
        ways["threads, in chunks"] = partial(_threads, row, True)
    if row.workers:
        ways["processes"] = partial(_processes, row)
    return ways


class _Pipeline:
    """One running pipeline for all epochs."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        pipeline.start()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pipeline.get_iterator())


def _threads(row: Row, chunks: bool, data: Any) -> Any:
    indices, threads = Indices(row), max(1, row.workers)  # SPDL always runs in the background
    builder = PipelineBuilder().add_source(indices, continuous=not indices.endless)
    pipe = partial(builder.pipe, concurrency=threads, output_order="input")
    if chunks:
        builder.aggregate(CHUNK)
        pipe(lambda chunk: [data[index] for index in chunk])
        builder.disaggregate()
    else:
        pipe(Fetch(data) if row.batch else data.__getitem__)
    builder.add_sink(2 * threads if row.batch else 2 * CHUNK)
    return indices.epochs(_Pipeline(builder.build(num_threads=threads)))


def _processes(row: Row, data: Any) -> Any:
    indices = Indices(row)
    sampler = {"batch_sampler" if row.batch else "sampler": indices}
    loader = get_pytorch_dataloader(
        data, None, num_workers=row.workers, in_order=True, multiprocessing_context="fork", **sampler
    )
    return indices.epochs(loader)
