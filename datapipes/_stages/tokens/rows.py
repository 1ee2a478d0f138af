"""What the packers share: how a document becomes arrays, and how pieces of documents become a row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from datapipes._core.base import plan_of
from datapipes._core.context import ReadContext
from datapipes._core.stage import Stage
from datapipes._errors.checks import at_least
from datapipes._samples.unstacked import Unstacked
from datapipes._stages.batch.padding import IGNORED_LABEL, LABEL_FIELDS
from datapipes._stages.order.stability import is_shuffled
from datapipes._stages.tokens.examples import (
    ATTENTION_MASK,
    LABELS,
    TOKENS,
    has_fields,
    holds_images,
    is_flat,
    not_per_token,
    numbers_of,
    real_tokens,
    tokens_of,
)
from datapipes._torch_shim import IterPipe

# A document or a piece of one: an array for each per-token field, and an `Unstacked` of one for any other.
Example = dict[str, Any]
Row = dict[str, Any]
TooLong = Literal["raise", "truncate", "drop"]

DOCUMENT_IDS, POSITION_IDS = "document_ids", "position_ids"
_INT64_MIN = -(2**63)


class RowFormat:
    """The arguments that both packers take. `column` has the ids of a dict without `input_ids`."""

    def __init__(
        self,
        length: int,
        eos_id: int | None,
        pad_id: int | None,
        split: bool | None,
        too_long: TooLong,
        pad_values: Mapping[str, float] | None,
        column: Any,
    ) -> None:
        self.length = at_least(1, "length", length)
        self.eos_id = None if eos_id is None else at_least(_INT64_MIN, "eos_id", eos_id)
        self.pad_id = None if pad_id is None else at_least(_INT64_MIN, "pad_id", pad_id)
        self.ends = int(eos_id is not None)  # the tokens that are added to a document
        self.split, self._cuts_answers = split is None or bool(split), split is not None
        if too_long not in ("raise", "truncate", "drop"):
            raise ValueError(f"too_long must be 'raise', 'truncate' or 'drop', got {too_long!r}.")
        if self.split and too_long != "raise":
            raise ValueError(f"too_long={too_long!r} is for whole examples. Pass split=False too.")
        self.too_long, self._column = too_long, column
        given = {} if pad_values is None else pad_values
        if not isinstance(given, Mapping) or not all(isinstance(value, Real) for value in given.values()):
            raise TypeError(f"pad_values must be a dict of numbers by field, got {pad_values!r:.100}.")
        if TOKENS in given:
            raise ValueError(f"The pad value of {TOKENS!r} is pad_id=. Take it out of pad_values.")
        self._named = set(given)
        filler = (self.eos_id or 0) if self.pad_id is None else self.pad_id
        self._pads = {**dict.fromkeys(LABEL_FIELDS, IGNORED_LABEL), **given, TOKENS: filler}
        self._positions = np.arange(0)

    def settings(self) -> list[Any]:
        whole = [] if self.split else ["best fit", self.too_long]
        return [self.length, self.eos_id is not None, self.pad_id is not None, *whole]

    def keeps_last_row(self, packer: Stage[Any], ctx: ReadContext) -> bool:
        """Training on shuffled or endless data can spare a short row. An evaluation needs every token."""
        spares = ctx.seeds.endless or plan_of(packer).old_defaults or is_shuffled(packer.datapipe)
        return self.pad_id is not None or not spares

    def example(self, document: Any) -> Example:
        """A copy of the document's fields, with `eos_id` at the end unless it is empty."""
        is_dict = has_fields(document)
        column = self._column if is_dict and TOKENS not in document else TOKENS
        tokens = tokens_of(document, "pack()", column)
        example = {TOKENS: self._ended(tokens)}
        if is_dict and len(tokens) and len(document) > 1:
            example |= self._other_fields(document, column)
        if self._named and len(tokens) and (unknown := self._named - example.keys()):
            raise ValueError(f"pad_values names {sorted(unknown)}, and the example has {list(example)}.")
        return example

    def _ended(self, tokens: NDArray[Any]) -> NDArray[np.int64]:
        if self.eos_id is None or not len(tokens):
            return tokens.astype(np.int64)
        ended = np.empty(len(tokens) + 1, np.int64)
        ended[:-1], ended[-1] = tokens, self.eos_id
        return ended

    def _other_fields(self, document: Mapping[str, Any], column: Any) -> Example:
        """All but the attention mask: with one, transformers lets the examples of a row see each other."""
        fields: Example = {}
        count = len(document[column])
        real = real_tokens(document, count)
        for name, value in document.items():
            if name in (column, ATTENTION_MASK):
                continue
            if name in (DOCUMENT_IDS, POSITION_IDS):
                raise ValueError(
                    f"The packer makes {name!r} itself. Drop or rename that field of the examples."
                )
            if (field := self._per_token(name, value, count)) is not None:
                field = field.astype(np.int64 if field.dtype.kind in "iu" else field.dtype)
                fields[name] = self._ended_field(name, field if real is None else field[real])
            elif not self.split:
                fields[name] = Unstacked([value])
            elif holds_images(value):
                raise ValueError(f"The images in {name!r} need their whole example. Pass split=False.")
        return fields

    def _per_token(self, name: str, value: Any, count: int) -> NDArray[Any] | None:
        """The field as an array, if it is per token. Only a whole example can keep any other."""
        named = name in self._pads
        field = numbers_of(value) if named or self.split or (is_flat(value) and len(value) == count) else None
        if (named and self.split) if field is None else len(field) != count:
            raise not_per_token(name, value, count)
        return field

    def _ended_field(self, name: str, field: NDArray[Any]) -> NDArray[Any]:
        """The end token is treated like the token before it: learnt if that is, and masked if that is."""
        if self.eos_id is None:
            return field
        ended = np.concatenate([field, field[-1:]])
        if name == LABELS and field.ndim == 1:
            ended[-1] = self.eos_id if field[-1] != self._pads[LABELS] else field[-1]
        elif name in LABEL_FIELDS:  # those are shifted, and nothing follows the end token
            ended[-1] = self._pads[name]
        return ended

    def _are_targets(self, example: Example) -> NDArray[np.bool_] | None:
        """For each token but the first, whether the model is to predict it. None without labels."""
        labels = example.get(LABELS)
        return labels[1:] != self._pads[LABELS] if isinstance(labels, np.ndarray) else None

    def loses_all_targets(self, example: Example) -> bool | None:
        """Whether truncating would leave nothing to learn, and so a loss of NaN. None without labels."""
        targets = self._are_targets(example)
        return None if targets is None else not targets[: self.length - 1].any()

    def cut(self, example: Example, start: int, stop: int) -> Example:
        if len(example) == 1:
            return {TOKENS: example[TOKENS][start:stop]}
        if stop - start == len(example[TOKENS]):
            return example
        targets = None if self._cuts_answers else self._are_targets(example)
        if targets is not None and not targets.all():
            raise ValueError(
                "An example with masked labels does not fit the rest of its row, and cutting it would part "
                "the answer from its prompt. Pass split=False to keep examples whole, or split=True to cut."
            )
        return {name: each if type(each) is Unstacked else each[start:stop] for name, each in example.items()}

    def too_long_error(self, size: int) -> ValueError:
        eos = ", with its eos_id," * self.ends
        return ValueError(
            f"An example has {size:,} tokens{eos} and a row only {self.length:,}. With split=False none is "
            "cut: use longer rows, or pass too_long='truncate' or 'drop'."
        )

    def row(self, pieces: Sequence[Example], tensors: bool) -> Row:
        """The pieces end to end, and then padding. Without `tensors`, the fields are arrays."""
        length = self.length
        if len(self._positions) != length:
            self._positions = np.arange(length, dtype=np.int64)
        tokens = np.empty(length, np.int64)
        documents, positions = np.empty(length, np.int64), np.empty(length, np.int64)
        end, more = 0, False
        for number, piece in enumerate(pieces, 1):
            start, end = end, end + len(piece[TOKENS])
            tokens[start:end] = piece[TOKENS]
            documents[start:end] = number
            positions[start:end] = self._positions[: end - start]
            more = more or len(piece) > 1
        if end < length:
            tokens[end:], documents[end:] = self._pads[TOKENS], 0
            positions[end:] = self._positions[: length - end]
        row: Row = {TOKENS: tokens, DOCUMENT_IDS: documents, POSITION_IDS: positions}
        if more:
            names = {name: None for piece in pieces for name in piece if name != TOKENS}
            row |= {name: self._joined(name, pieces, positions) for name in names}
        if not tensors:
            return row
        return {
            name: each if type(each) is Unstacked else torch.from_numpy(each) for name, each in row.items()
        }

    def _joined(self, name: str, pieces: Sequence[Example], positions: NDArray[np.int64]) -> Any:
        parts = [piece.get(name, [None]) for piece in pieces]
        per_token = [isinstance(part, np.ndarray) for part in parts]
        if not any(per_token):
            return Unstacked(value for (value,) in parts)
        if not all(per_token):
            raise ValueError(
                f"Examples of one row have other per-token fields: {name!r} has a number for each token in "
                "some of them only. Give every example the same. If it is not per token, put it in a list."
            )
        field, value = np.concatenate(parts), self._pads.get(name, 0)
        if field.dtype.kind != "f" and field.dtype.type(value) != value:
            raise ValueError(f"{name!r} is {field.dtype}, which cannot hold the pad value {value!r}.")
        padding = np.full((self.length - len(field), *field.shape[1:]), value, field.dtype)
        field = np.concatenate([field, padding])
        if name == LABELS:  # or each example's first token would be a target of the example before
            field[positions == 0] = value
        return field


def need_tensors(consumers: list[IterPipe]) -> bool:
    """`batch().collate()` makes the same batch of arrays, in half the time."""
    return not consumers or not all(plan_of(stage).stacked_next for stage in consumers)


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
