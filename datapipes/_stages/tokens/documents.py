"""The lengths of the documents that `pack_indexed` plans from.

A source offers them with `document_lengths()`. It may also have `_lengths_key()`, which returns all that
decides them, and `_parts(ctx, places, starts, stops)`, which is `Index.select` for a part of each document.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from datapipes._core.base import has_method, kind_of, label, wrapped_by
from datapipes._core.datasets import CONTAINERS
from datapipes._core.traits import Kind
from datapipes._random.permutation import Places
from datapipes._stages.sized.inputs import Lookup, PlannedInput, offered
from datapipes._stages.sized.tables import by_segment, shared_table
from datapipes._stages.tokens.examples import tokens_of
from datapipes._torch_shim import IterPipe


def given_lengths(lengths: Any) -> NDArray[Any]:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"lengths must be one integer for each document, got {lengths!r:.100}.")
    if array.min(initial=0) < 0:
        raise ValueError(f"lengths[{array.argmin()}] is {array.min()}, and a length cannot be negative.")
    return array


def _own_lengths(pipe: IterPipe) -> NDArray[Any] | None:
    if has_method(pipe, "document_lengths"):
        return cast(Any, pipe).document_lengths()
    if not isinstance(data := wrapped_by(pipe), CONTAINERS) or kind_of(pipe) is not Kind.SOURCE:
        return None
    try:
        return np.array([len(tokens_of(each, "")) for each in data], np.int64)
    except (TypeError, ValueError):  # a map has yet to make tokens of them
        return None


def find_lengths(source: PlannedInput, given: NDArray[Any] | None) -> Lookup:
    """For places in the base, the lengths of their documents: those `given`, or else the sources' own."""
    base = label(source.base)
    if given is None:
        if (found := offered(source.base, _own_lengths)) is None:
            raise TypeError(
                f"pack_indexed() cannot tell how many tokens the documents of {base} have. Pass lengths=, "
                "with one number for each, or use pack()."
            )
        return found
    if len(given) != source.count:
        raise ValueError(f"lengths has {len(given):,} entries, and {base} has {source.count:,} documents.")
    if not source.mapped and (own := offered(source.base, _own_lengths)) is not None:
        for wrong in by_segment(source.count, lambda places: places[own(places) != given[places]][:1]):
            if len(wrong):
                raise ValueError(
                    f"lengths[{wrong[0]}] is {given[wrong[0]]:,}, and that document of {base} has "
                    f"{own(wrong)[0]:,} tokens. Leave lengths= out, since the source knows them."
                )
    return given.__getitem__


@dataclass(frozen=True)
class Totals:
    """What one pass over the lengths has found, in the order of the base."""

    tokens: int
    histogram: Places  # of the lengths up to a row's. The last entry counts all that are longer
    digest: str


def totals_of(source: PlannedInput, lengths: Lookup, own: bool, row_length: int) -> Totals:
    """With `own`, the lengths are those of the base. If that has a key for them, the machine remembers."""

    def of_segment(places: Places) -> tuple[int, Places, bytes]:
        found = lengths(places).astype("<i8", copy=False)
        histogram = np.bincount(np.minimum(found, row_length + 1), minlength=row_length + 2)
        return int(found.sum()), histogram, hashlib.sha256(found.data).digest()

    def make() -> dict[str, NDArray[Any]]:
        tokens, histogram, digest = 0, np.zeros(row_length + 2, np.int64), hashlib.sha256()
        for its_tokens, its_histogram, its_digest in by_segment(source.count, of_segment):
            tokens, histogram = tokens + its_tokens, histogram + its_histogram
            digest.update(its_digest)
        digest_bytes = np.frombuffer(digest.digest()[:12], np.uint8)
        return {"tokens": np.array([tokens], np.int64), "histogram": histogram, "digest": digest_bytes}

    if own and has_method(source.base, "_lengths_key"):
        table = shared_table(
            source.count, ("totals", cast(Any, source.base)._lengths_key(), row_length), make
        )
    else:
        table = make()
    return Totals(int(table["tokens"][0]), np.array(table["histogram"]), table["digest"].tobytes().hex())
