"""What the packers share: how a document becomes arrays, and how pieces of documents become a row."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from datapipes._errors.checks import at_least

Example = dict[str, NDArray[Any]]  # the per-token fields of a document, or of a piece of one
Row = dict[str, torch.Tensor]
TooLong = Literal["raise", "truncate", "drop"]

TOKENS, LABELS, DOCUMENT_IDS, POSITION_IDS = "input_ids", "labels", "document_ids", "position_ids"
_IGNORED_LABEL = -100  # what torch's cross entropy leaves out by default
_INT64_MIN = -(2**63)


def tokens_of(document: Any, who: str) -> NDArray[Any]:
    """The token ids of a sequence or of a dict example. They may share the document's memory."""
    if isinstance(document, Mapping):
        if TOKENS not in document:
            raise TypeError(
                f"{who} needs the token ids of a dict under {TOKENS!r}, and this one has {list(document)}. "
                "Put a map() before it that returns the token ids."
            )
        document = document[TOKENS]
    if type(document) is list and document and type(document[0]) is int:
        with suppress(struct.error):  # three times as quick as NumPy, and tokenizers give such lists
            return np.frombuffer(struct.pack(f"{len(document)}q", *document), np.int64)
    tokens = np.frombuffer(document, np.uint8) if isinstance(document, bytes) else np.asarray(document)
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
        raise TypeError(
            f"{who} needs flat sequences of integers, got {document!r:.80}. "
            "Put a map() before it that returns the token ids."
        )
    return tokens


class RowFormat:
    """The arguments that both packers take."""

    def __init__(
        self,
        length: int,
        eos_id: int | None,
        pad_id: int | None,
        split: bool,
        too_long: TooLong,
        pad_values: Mapping[str, float] | None,
    ) -> None:
        self.length = at_least(1, "length", length)
        self.eos_id = None if eos_id is None else at_least(_INT64_MIN, "eos_id", eos_id)
        self.pad_id = None if pad_id is None else at_least(_INT64_MIN, "pad_id", pad_id)
        if too_long not in ("raise", "truncate", "drop"):
            raise ValueError(f"too_long must be 'raise', 'truncate' or 'drop', got {too_long!r}.")
        if split and too_long != "raise":
            raise ValueError(f"too_long={too_long!r} is for whole examples. Pass split=False too.")
        self.split, self.too_long = bool(split), too_long
        given = {} if pad_values is None else pad_values
        if not isinstance(given, Mapping) or not all(isinstance(value, Real) for value in given.values()):
            raise TypeError(f"pad_values must be a dict of numbers by field, got {pad_values!r:.100}.")
        if TOKENS in given:
            raise ValueError(f"The pad value of {TOKENS!r} is pad_id=. Take it out of pad_values.")
        self._named = set(given)
        filler = (self.eos_id or 0) if self.pad_id is None else self.pad_id
        self._pads = {LABELS: _IGNORED_LABEL, **given, TOKENS: filler}
        self._positions = np.arange(0)

    def settings(self) -> list[Any]:
        whole = [] if self.split else ["best fit", self.too_long]
        return [self.length, self.eos_id is not None, self.pad_id is not None, *whole]

    def example(self, document: Any) -> Example:
        """A copy of the document's per-token fields, with `eos_id` at the end unless it is empty."""
        tokens = tokens_of(document, "pack()")
        example = {TOKENS: self.ended(tokens)}
        if isinstance(document, Mapping) and len(tokens):
            for name, value in document.items():
                if name != TOKENS and (field := _field(name, value, len(tokens))) is not None:
                    example[name] = self._ended_field(name, field)
        if self._named and len(tokens) and (unknown := self._named - example.keys()):
            raise ValueError(f"pad_values names {sorted(unknown)}, and the example has {list(example)}.")
        return example

    def ended(self, tokens: NDArray[Any]) -> NDArray[np.int64]:
        if self.eos_id is None or not len(tokens):
            return tokens.astype(np.int64)
        ended = np.empty(len(tokens) + 1, np.int64)
        ended[:-1], ended[-1] = tokens, self.eos_id
        return ended

    def _ended_field(self, name: str, field: NDArray[Any]) -> NDArray[Any]:
        """The end token is treated like the token before it: learnt if that is, and masked if that is."""
        if self.eos_id is None:
            return field
        ended = np.concatenate([field, field[-1:]])
        if name == LABELS and field.ndim == 1 and field[-1] != self._pads[LABELS]:
            ended[-1] = self.eos_id
        return ended

    def too_long_error(self, size: int) -> ValueError:
        eos = ", with its eos_id," * (self.eos_id is not None)
        return ValueError(
            f"An example has {size:,} tokens{eos} and a row only {self.length:,}. With split=False none is "
            "cut: use longer rows, or pass too_long='truncate' or 'drop'."
        )

    def row(self, pieces: Sequence[Example]) -> Row:
        """The pieces end to end, and then padding."""
        length, names = self.length, pieces[0].keys()
        if len(self._positions) != length:
            self._positions = np.arange(length, dtype=np.int64)
        tokens = np.empty(length, np.int64)
        documents, positions = np.empty(length, np.int64), np.empty(length, np.int64)
        end = 0
        for number, piece in enumerate(pieces, 1):
            if piece.keys() != names:
                raise ValueError(
                    f"Examples of one row have other per-token fields: {list(names)} and {list(piece)}. "
                    "Give every example the same."
                )
            start, end = end, end + len(piece[TOKENS])
            tokens[start:end] = piece[TOKENS]
            documents[start:end] = number
            positions[start:end] = self._positions[: end - start]
        if end < length:
            tokens[end:], documents[end:] = self._pads[TOKENS], 0
            positions[end:] = self._positions[: length - end]
        row = {TOKENS: tokens, DOCUMENT_IDS: documents, POSITION_IDS: positions}
        for name in names:
            if name != TOKENS:
                row[name] = self._padded(name, np.concatenate([piece[name] for piece in pieces]))
        return {name: torch.from_numpy(field) for name, field in row.items()}

    def _padded(self, name: str, field: NDArray[Any]) -> NDArray[Any]:
        value = self._pads.get(name, 0)
        if field.dtype.kind != "f" and field.dtype.type(value) != value:
            raise ValueError(f"{name!r} is {field.dtype}, which cannot hold the pad value {value!r}.")
        padding = np.full((self.length - len(field), *field.shape[1:]), value, field.dtype)
        return np.concatenate([field, padding])


def cut(example: Example, start: int, stop: int) -> Example:
    return {name: field[start:stop] for name, field in example.items()}


def _field(name: str, value: Any, size: int) -> NDArray[Any] | None:
    """A copy of a per-token field. None for any other, such as a text or a score."""
    if not isinstance(value, list | tuple | np.ndarray | torch.Tensor):
        return None
    field = np.asarray(value)
    if not field.ndim or field.dtype.kind not in "biuf":
        return None
    if name in (DOCUMENT_IDS, POSITION_IDS):
        raise ValueError(f"The packer makes {name!r} itself. Drop or rename that field of the examples.")
    if len(field) != size:
        raise ValueError(
            f"The field {name!r} has {len(field):,} values, and {TOKENS!r} has {size:,}. Give it one for "
            "each token, or drop it in a map()."
        )
    return field.astype(np.int64 if field.dtype.kind in "iu" else field.dtype)


def cumulative_lengths(batch: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, int]:
    """For attention over packed rows: where each document starts, and the length of the longest.

    `batch` is a packed row, or a collated batch of them, which counts as its rows laid end to end. The int32
    tensor ends with the number of tokens, and a row's padding counts as one more document. The two are
    FlashAttention's `cu_seqlens` and `max_seqlen`.

    >>> cumulative_lengths({"position_ids": torch.tensor([[0, 1, 2, 0], [0, 1, 0, 1]])})
    (tensor([0, 3, 4, 6, 8], dtype=torch.int32), 3)
    """
    if not isinstance(batch, Mapping) or POSITION_IDS not in batch:
        raise TypeError(f"cumulative_lengths needs a packed row or a collated batch, got {batch!r:.100}.")
    positions = batch[POSITION_IDS].flatten()
    starts = torch.nonzero(positions == 0).flatten()
    bounds = torch.cat([starts, starts.new_tensor([len(positions)])])
    return bounds.to(torch.int32), int(bounds.diff().max())
