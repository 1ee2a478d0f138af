"""What `pack_indexed` knows of its documents without loading them: their lengths, and their order.

The *base* is the pipe before the shuffles and maps that lead to the packer. Its order never changes, so
lengths are given and stored in that order.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipes._core.base import kind_of, label, level_of, traits_of, wrapped_by
from datapipes._core.context import ReadContext, Seeds
from datapipes._core.datasets import CONTAINERS
from datapipes._core.graph import inputs, walk
from datapipes._core.traits import Kind
from datapipes._random.permutation import Places
from datapipes._sources.indexed.tokens import TokenSource
from datapipes._stages.combine.combining import Concater, Cycler
from datapipes._stages.order.counting import Header
from datapipes._stages.order.shuffling import Shuffler
from datapipes._stages.order.splitting import Split
from datapipes._stages.order.stability import varies
from datapipes._stages.tokens.rows import tokens_of
from datapipes._stages.tokens.tables import by_segment, shared_table
from datapipes._torch_shim import IterPipe

Lookup = Callable[[Places], Places]


def stages_after_base(pipe: IterPipe) -> tuple[IterPipe, list[IterPipe]]:
    """The base of `pipe`, and the stages from there on, last first."""
    stages = []
    while isinstance(pipe, Shuffler) or kind_of(pipe) in (Kind.ITEM, Kind.TRANSPARENT):
        stages.append(pipe)
        (pipe,) = inputs(pipe)
    return pipe, stages


def check_base(base: IterPipe) -> None:
    for stage in walk(base):
        if level_of(stage):
            raise ValueError(
                f"pack_indexed() makes one list of rows for all ranks, and {label(stage)} before it divides "
                "the documents. Shard after pack_indexed(), or use pack()."
            )
        if varies(stage) and kind_of(stage) is not Kind.ITEM:
            raise ValueError(
                f"pack_indexed() must know each document's length, and {label(stage)} before {label(base)} "
                f"gives other documents in each epoch. Shuffle after {label(base)}, and blend after packing."
            )


def order_of(ctx: ReadContext, stages: list[IterPipe]) -> Lookup:
    """For places after these stages, the places in their base."""
    shuffles = [ctx.index(stage) for stage in stages if isinstance(stage, Shuffler) and stage._enabled]
    moves = [index.move for index in shuffles if index is not None and index.move is not None]

    def order(places: Places) -> Places:
        for move in moves:
            places = move(places)
        return places

    return order


def given_lengths(lengths: Any) -> NDArray[Any]:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"lengths must be one integer for each document, got {lengths!r:.100}.")
    if array.min(initial=0) < 0:
        raise ValueError(f"lengths[{array.argmin()}] is {array.min()}, and a length cannot be negative.")
    return array


def source_lengths(pipe: IterPipe) -> Lookup | None:
    """The lengths of the documents at some places of a base, if its sources can tell."""
    if isinstance(pipe, TokenSource):
        return pipe.document_lengths().__getitem__
    if isinstance(data := wrapped_by(pipe), CONTAINERS) and kind_of(pipe) is Kind.SOURCE:
        try:
            return np.array([len(tokens_of(each, "")) for each in data], np.int64).__getitem__
        except (TypeError, ValueError):  # a map has yet to make tokens of them
            return None
    if not isinstance(pipe, Header | Split | Cycler | Concater) and kind_of(pipe) is not Kind.TRANSPARENT:
        return None
    parts = [found for each in inputs(pipe) if (found := source_lengths(each)) is not None]
    if len(parts) < len(inputs(pipe)):
        return None
    ctx = ReadContext(Seeds(0))
    if isinstance(pipe, Split) and (index := ctx.index(pipe)) is not None and (move := index.move):
        return lambda places: parts[0](move(places))
    # The rest read their inputs end to end, some only the start and some again and again.
    counts = [index.length if (index := ctx.index(each)) else None for each in inputs(pipe)]
    if len(parts) == 1 and not counts[0]:
        return parts[0]
    starts = np.cumsum([0, *(count or 0 for count in counts)])

    def lengths(places: Places) -> Places:
        places = places % max(starts[-1], 1)
        which, found = starts.searchsorted(places, "right") - 1, np.empty(len(places), np.int64)
        for number in np.unique(which).tolist():
            found[which == number] = parts[number](places[which == number] - starts[number])
        return found

    return lengths


@dataclass(frozen=True)
class Census:
    """One pass over the lengths, in the order of the base."""

    tokens: int
    histogram: Places  # of the lengths up to a row's. The last entry counts all that are longer
    digest: str


def take_census(base: IterPipe, count: int, lengths: Lookup, own: bool, row_length: int) -> Census:
    """With `own`, the lengths are those of the base's sources. For token files, the machine remembers."""

    def of_segment(places: Places) -> tuple[int, Places, bytes]:
        found = lengths(places).astype("<i8", copy=False)
        histogram = np.bincount(np.minimum(found, row_length + 1), minlength=row_length + 2)
        return int(found.sum()), histogram, hashlib.sha256(found.data).digest()

    def make() -> dict[str, NDArray[Any]]:
        tokens, histogram, digest = 0, np.zeros(row_length + 2, np.int64), hashlib.sha256()
        for its_tokens, its_histogram, its_digest in by_segment(count, of_segment):
            tokens, histogram = tokens + its_tokens, histogram + its_histogram
            digest.update(its_digest)
        digest_bytes = np.frombuffer(digest.digest()[:12], np.uint8)
        return {"tokens": np.array([tokens], np.int64), "histogram": histogram, "digest": digest_bytes}

    if own and isinstance(base, TokenSource):
        key = "census", [file.key for file in base._catalog().files], base._settings(), row_length
        table = shared_table(count, key, make)
    else:
        table = make()
    return Census(int(table["tokens"][0]), np.array(table["histogram"]), table["digest"].tobytes().hex())


def changes_items(stages: list[IterPipe]) -> bool:
    return any(traits_of(stage).kind is Kind.ITEM for stage in stages)
