"""How the packers read a document: its token ids, its other fields, and what their names mean."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

TOKENS, LABELS, ATTENTION_MASK = "input_ids", "labels", "attention_mask"


def has_fields(document: Any) -> bool:
    """Asking `Mapping` takes as long as copying a document, so the usual types are tested first."""
    return type(document) is dict or (type(document) is not np.ndarray and isinstance(document, Mapping))


def tokens_of(document: Any, who: str, column: Any = TOKENS) -> NDArray[Any]:
    """The token ids of a sequence or of a dict, without a tokenizer's padding. They may share its memory."""
    if not has_fields(document):
        return as_integers(document, who)
    if column not in document:
        raise TypeError(
            f"{who} needs the token ids of a dict under {column!r}, and this one has {list(document)}. "
            "Put a map() before it that returns the token ids."
        )
    tokens = as_integers(document[column], who)
    return tokens if (real := real_tokens(document, len(tokens))) is None else tokens[real]


def real_tokens(document: Mapping[str, Any], count: int) -> NDArray[np.bool_] | None:
    """Which of a document's `count` tokens are no padding. None if it has none."""
    if ATTENTION_MASK not in document:
        return None
    real = np.asarray(document[ATTENTION_MASK]).astype(bool)
    if real.shape != (count,):
        raise not_per_token(ATTENTION_MASK, real, count)
    return None if real.all() else real


def as_integers(values: Any, who: str) -> NDArray[Any]:
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind == "i":
        return values
    if type(values) is list and values and type(values[0]) is int:
        with suppress(struct.error):  # three times as quick as NumPy, and tokenizers give such lists
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
    tokens = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else np.asarray(values)
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
        raise TypeError(
            f"{who} needs flat sequences of integers, got {values!r:.80}. "
            "Put tokenize() before it, or a map() that returns the token ids."
        )
    return tokens


def is_flat(value: Any) -> bool:
    """Whether it may be a flat sequence of numbers. It converts nothing."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim == 1
    return (
        isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], int | float | np.generic)
    )


def numbers_of(value: Any) -> NDArray[Any] | None:
    """A sequence of numbers, or of arrays of them, as an array. None for anything else."""
    if not isinstance(value, list | tuple | np.ndarray | torch.Tensor):
        return None
    field = np.asarray(value)
    return field if field.ndim and field.dtype.kind in "biuf" else None


def holds_images(value: Any) -> bool:
    """Whether it is one of Pillow's images, or a list that has one."""
    parts = value if isinstance(value, list | tuple) else [value]
    return any(hasattr(type(part), "getpixel") for part in parts)


def not_per_token(name: str, value: Any, count: int) -> ValueError:
    has = f"has {len(value):,} values" if np.ndim(value) else "is a single value"
    return ValueError(
        f"The field {name!r} {has}, and the example has {count:,} tokens. Give it one for each token, or "
        "drop or rename it. With split=False, fields of other names may belong to the example as a whole."
    )
