"""torch's DataLoader; with `webdataset` for tar shards, and as `StatefulDataLoader` for resuming."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.loaders import Resumable, read_and_save, restore
from benchmarks.rows import SHARDS, SHUFFLE_BUFFER, Row

VERSION = f"torch {torch.__version__}"

# Imported before any clock starts. If one is absent, only its own row reports that.
with contextlib.suppress(ImportError):
    import webdataset  # noqa: F401
with contextlib.suppress(ImportError):
    import torchdata.stateful_dataloader  # noqa: F401


def setups(row: Row, mode: str) -> dict[str, Any]:
    if row.task == "resume":
        return {
            "StatefulDataLoader": Resumable(
                "torch",
                lambda data, steps: read_and_save(_stateful(row, data), steps),
                lambda data, state: restore(_stateful(row, data), state),
                shrink=10,
            )
        }
    if row.data == "tar":
        return {"webdataset": partial(_shards, row)}
    return {"workers" if row.workers else "no workers": partial(_plain, row)}


def _plain(row: Row, data: Any) -> Any:
    return DataLoader(
        data,
        row.batch,
        shuffle=True,
        num_workers=row.workers,
        persistent_workers=row.persistent and row.workers > 0,
    )


def _shards(row: Row, paths: list[str]) -> Any:
    from webdataset import WebDataset

    samples = WebDataset(paths, shardshuffle=SHARDS).shuffle(SHUFFLE_BUFFER).decode("torchrgb8")
    batches = samples.to_tuple("jpg", "cls").batched(row.batch)
    return DataLoader(batches, batch_size=None, num_workers=row.workers, persistent_workers=True)


def _stateful(row: Row, data: Any) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(data, row.batch, shuffle=True)
