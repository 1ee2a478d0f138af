"""The one check that torchdata offered here. A loader now warns of that mistake by itself."""

from __future__ import annotations

from typing import Any

from datapipes._core.base import level_of
from datapipes._core.graph import inputs, walk


def _check_shuffle_before_sharding(datapipe: Any) -> bool:
    """Whether every path into every sharding point passes a shuffling stage."""
    shuffled: dict[int, bool] = {}
    pipes = walk(datapipe)
    for pipe in pipes:
        before = [shuffled[id(source)] for source in inputs(pipe)]
        shuffled[id(pipe)] = hasattr(type(pipe), "set_shuffle") or (bool(before) and all(before))
    return all(shuffled[id(pipe)] for pipe in pipes if level_of(pipe))
