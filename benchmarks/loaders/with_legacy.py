"""torchdata 0.9.0, which needs an interpreter of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torchdata
from torchdata.dataloader2 import DataLoader2, InProcessReadingService, MultiProcessingReadingService
from torchdata.datapipes.iter import IterableWrapper

from benchmarks.loaders import Fetch
from benchmarks.rows import SHUFFLE_BUFFER, Row
from benchmarks.samples import parse_line

VERSION = f"torchdata {torchdata.__version__}"


def setups(row: Row, mode: str) -> dict[str, Any]:
    return {"processes" if row.workers else "in process": partial(_build, row)}


def _build(row: Row, data: Any) -> Any:
    if row.data == "text":
        files = IterableWrapper(data).shuffle().sharding_filter().open_files(encoding="utf-8")
        lines = files.readlines(return_path=False).map(parse_line)
        pipe = lines.shuffle(buffer_size=SHUFFLE_BUFFER).batch(row.batch)
    else:
        pipe = IterableWrapper(range(len(data)), deepcopy=False).shuffle(buffer_size=len(data))
        # Every stage costs microseconds for each item, so indices are batched before anything else.
        pipe = pipe.batch(row.batch) if row.batch else pipe
        pipe = pipe.sharding_filter().map(Fetch(data) if row.batch else data.__getitem__)
    service = MultiProcessingReadingService(row.workers) if row.workers else InProcessReadingService()
    return _Reseeded(DataLoader2(pipe, reading_service=service))


class _Reseeded:
    """Seeds each epoch, since the loader would otherwise repeat its first order."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.epochs = loader, itertools.count(1)

    def __iter__(self) -> Iterator[Any]:
        self.loader.seed(next(self.epochs))
        return iter(self.loader)
