"""torchdata.nodes, on threads or on processes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torchdata import nodes

from benchmarks.loaders import CHUNK, Fetch, Indices, Resumable, read_and_save, restore
from benchmarks.rows import Row

VERSION = f"torchdata {version('torchdata')}"


def setups(row: Row, mode: str) -> dict[str, Any]:
    if row.task == "resume":
        return {
            "no workers": Resumable(
                "nodes",
                lambda data, steps: read_and_save(_resumable(row, data), steps),
                lambda data, state: restore(_resumable(row, data), state),
                shrink=10,
            )
        }
    if not row.workers:
        return {"no workers": partial(_build, row, "thread", None)} if mode == "threads" else {}
    build = partial(_build, row, "thread" if mode == "threads" else "process")
    if row.batch:
        return {"batches": partial(build, None)}
    return {"items": partial(build, None), "prebatch": partial(build, CHUNK)}


def _build(row: Row, method: str, prebatch: int | None, data: Any) -> Any:
    indices = Indices(row)
    source, fetch = nodes.SamplerWrapper(indices), Fetch(data) if row.batch else data.__getitem__
    if not row.workers:
        return indices.epochs(nodes.Loader(nodes.Mapper(source, fetch)))
    node = nodes.ParallelMapper(source, fetch, row.workers, method=method, prebatch=prebatch)
    return indices.epochs(nodes.Loader(node))


class _Seeded:
    """A sampler that gives the same order again, which `SamplerWrapper` needs in order to resume."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __iter__(self) -> Iterator[int]:
        return iter(torch.randperm(self.length, generator=torch.Generator().manual_seed(0)).tolist())


def _resumable(row: Row, data: Any) -> Any:
    indices = nodes.Batcher(nodes.SamplerWrapper(_Seeded(len(data))), row.batch)
    return nodes.Loader(nodes.Mapper(indices, Fetch(data)))
