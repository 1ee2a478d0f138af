"""Reading a pipe only to count it. `list(pipe)` asks for `len(pipe)`, so that must leave no trace."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from datapipes._core.base import kind_of, length_of, level_of, traits_of
from datapipes._core.context import ReadContext, Seeds, is_indexed
from datapipes._core.graph import inputs, walk
from datapipes._core.traits import Kind
from datapipes._stages.order.shuffling import Shuffler
from datapipes._stages.order.stability import varies
from datapipes._torch_shim import IterPipe


def rereadable_items(pipe: IterPipe) -> Iterator[Any] | None:
    """The items that every pass gives, in any order; None if reading has effects or passes may differ."""
    while _keeps_every_item(pipe):
        (pipe,) = inputs(pipe)
    if not all(map(_only_looks_up, walk(pipe))):
        return None
    length_of(pipe)  # raises for an endless one
    return ReadContext(Seeds(0)).open(pipe).items


def _keeps_every_item(stage: IterPipe) -> bool:
    if kind_of(stage) is Kind.SHARD:
        return traits_of(stage).applied_shard[1] == 1
    return type(stage) is Shuffler or kind_of(stage) is Kind.TRANSPARENT


def _only_looks_up(stage: IterPipe) -> bool:
    if traits_of(stage).user_code or kind_of(stage) is Kind.ITEM or varies(stage) or level_of(stage):
        return False
    return kind_of(stage) is Kind.BATCH or is_indexed(stage)
