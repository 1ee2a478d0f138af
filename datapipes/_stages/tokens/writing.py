"""Writing documents as Megatron's `.bin` and `.idx` files."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from datapipes._errors.checks import at_least
from datapipes._errors.errors import add_note
from datapipes._formats.token_files import IDX_DTYPES, idx_pieces
from datapipes._sources.indexed.tokens import integer_dtype
from datapipes._stages.tokens.examples import tokens_of
from datapipes._store.atomic import atomic, numbered_pattern, remove_numbered


def write_tokens(
    documents: Iterable[Any],
    pattern: str | os.PathLike[str],
    dtype: DTypeLike = "int32",
    *,
    max_bytes: int = 2**32,
) -> list[str]:
    """Write documents into files named `pattern % 0`, `pattern % 1`, ..., and return the paths.

    Each is a `.bin` file with Megatron's `.idx` beside it, as `TokenSource` reads them. A document is a
    sequence of token ids, or a dict with `input_ids`. Pass a loader, and its workers do the tokenizing.
    `dtype="uint16"` halves the files of a vocabulary of up to 65,536.

    The files appear only when all are written, so a run that fails leaves no part of a corpus behind.
    They replace all files that an earlier run wrote with this pattern.

    >>> import tempfile
    >>> from datapipes.iter import TokenSource
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     list(TokenSource(write_tokens([[1, 2, 3], [4]], f"{folder}/web-%03d.bin", "uint16")))
    [tensor([1, 2, 3]), tensor([4])]
    """
    pattern, max_bytes = numbered_pattern(pattern, "web-%05d.bin"), at_least(1, "max_bytes", max_bytes)
    if not pattern.endswith(".bin"):
        raise ValueError(f"pattern must end in .bin, as in 'web-%05d.bin', got {pattern!r}.")
    stored = integer_dtype(dtype).newbyteorder("<")
    if stored not in IDX_DTYPES.values():
        names = [each.name for each in IDX_DTYPES.values()]
        raise ValueError(f"Megatron's format has no code for dtype={stored.name!r}. Use one of {names}.")
    remaining, paths = _converted(documents, stored), list[str]()
    tokens = next(remaining, None)
    if tokens is None:
        raise ValueError("write_tokens() was given no documents, so it has written nothing.")
    with ExitStack() as renames:
        while tokens is not None:
            paths.append(pattern % len(paths))
            lengths, size = array("i"), 0
            with renames.enter_context(atomic(paths[-1])) as file:
                while tokens is not None and (not lengths or size + tokens.nbytes <= max_bytes):
                    size += file.write(tokens.data)
                    lengths.append(len(tokens))
                    tokens = next(remaining, None)
            with renames.enter_context(atomic(_idx_path(paths[-1]))) as file:
                file.writelines(idx_pieces(np.array(lengths), stored))
        remove_numbered(pattern, companion=_idx_path)
    return paths


def _idx_path(path: str) -> str:
    return path.removesuffix(".bin") + ".idx"


def _converted(documents: Iterable[Any], dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    limits = np.iinfo(dtype)
    for number, document in enumerate(documents):
        if isinstance(document, Mapping) and "labels" in document:
            raise ValueError(
                f"Document {number:,} has labels, and a token file would lose them. Keep such examples in "
                "JSON Lines or Parquet, or pass only their input_ids. No file was written."
            )
        try:
            tokens = tokens_of(document, "write_tokens()")
        except (TypeError, ValueError) as error:
            add_note(error, f"That is document {number:,}. If it is a batch, leave batch() out.")
            raise
        for extreme in (int(tokens.min()), int(tokens.max())) if len(tokens) else ():
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"Document {number:,} has the token {extreme:,}, and {dtype.name} holds {limits.min:,} "
                    f"to {limits.max:,}. Pass a wider dtype. No file was written."
                )
        yield tokens.astype(dtype)
