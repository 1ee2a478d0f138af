"""Cutting a stream of token sequences into rows of one length."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from datapipes._core.base import changed_data, confirmed, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.position import Position, checksum, split_check, with_check
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._util.checks import at_least
from datapipes._util.errors import blame

Tokens = NDArray[Any]
_INT64_MIN = -(2**63)


class Packer(Stage[dict[str, torch.Tensor]]):
    """Join token sequences end to end and cut them into rows of exactly `length` tokens.

    A row is a dict of three int64 tensors: `input_ids`; `document_ids`, which numbers the row's documents
    from 1; and `position_ids`, which starts from 0 at each of them. A document that does not fit goes on in
    the next row. `eos_id` is put after each document; empty documents are passed over.

    The last row of a pass, or of each lane, is seldom full. It is dropped, and the documents in it are
    counted as dropped. With `pad_id` it is filled up instead, with `document_ids` 0 for the padding.

    >>> first, last = Packer([[1, 2, 3], [4, 5]], 4, pad_id=0)
    >>> first["input_ids"], first["document_ids"], first["position_ids"]
    (tensor([1, 2, 3, 4]), tensor([1, 1, 1, 2]), tensor([0, 1, 2, 0]))
    >>> last["input_ids"], last["document_ids"]
    (tensor([5, 0, 0, 0]), tensor([1, 0, 0, 0]))
    """

    _stage_name = "pack"
    _traits = Traits(Kind.GROUP)

    def __init__(
        self, datapipe: Any, length: int, *, eos_id: int | None = None, pad_id: int | None = None
    ) -> None:
        super().__init__(datapipe)
        self.length = at_least(1, "length", length)
        self.eos_id = None if eos_id is None else at_least(_INT64_MIN, "eos_id", eos_id)
        self.pad_id = None if pad_id is None else at_least(_INT64_MIN, "pad_id", pad_id)

    def _detail(self) -> str:
        return str(self.length)

    def _settings(self) -> list[Any]:
        return [self.length, self.eos_id is not None, self.pad_id is not None]

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """The position: the input's before the first unfinished document, and its tokens given so far."""
        at, check = split_check(at)
        mark, offset = at or (None, 0)
        source = ctx.open(self.datapipe, mark)
        length = self.length

        def items() -> Iterator[Any]:
            nonlocal mark, offset, check
            row, filled, sizes = np.empty(length, np.int64), 0, []
            before, start = mark, offset
            for document in source.items:
                try:
                    tokens = self._tokens(document)
                except Exception as error:
                    raise blame(error, label(self), source.origin())  # noqa: B904
                after, size = source.position(), len(tokens)
                if start and start >= size:
                    break
                check = confirmed(self, check, checksum(after)) if before is None else None
                while start < size:
                    count = min(size - start, length - filled)
                    row[filled : filled + count] = tokens[start : start + count]
                    sizes.append(count)
                    start, filled = start + count, filled + count
                    if filled == length:
                        mark, offset = (after, 0) if start == size else (before, start)
                        yield _with_boundaries(row, sizes, length)
                        row, filled, sizes = np.empty(length, np.int64), 0, []
                before, start = after, 0
            if start:
                raise changed_data(self)
            mark, offset = source.position(), 0
            if self.pad_id is None:
                ctx.meter(self).count.dropped += len(sizes)
            elif sizes:
                row[filled:] = self.pad_id
                yield _with_boundaries(row, sizes, filled)

        return Cursor(
            items(), lambda: with_check((mark, offset), check if mark is None else None), source.origin
        )

    def _tokens(self, document: Any) -> Tokens:
        tokens = np.frombuffer(document, np.uint8) if isinstance(document, bytes) else np.asarray(document)
        if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
            raise TypeError(
                f"pack() needs flat sequences of integers, got {document!r:.80}. "
                "Put a map() before it that returns the token ids."
            )
        if self.eos_id is None or not tokens.size:
            return tokens
        ended = np.empty(len(tokens) + 1, np.int64)
        ended[:-1], ended[-1] = tokens, self.eos_id
        return ended


def _with_boundaries(row: Tokens, sizes: list[int], filled: int) -> dict[str, torch.Tensor]:
    counts = np.array([*sizes, len(row) - filled], np.int64)  # the padding is one more document
    numbers = np.arange(1, len(counts) + 1, dtype=np.int64)
    numbers[-1] = 0
    positions = np.arange(len(row), dtype=np.int64) - (counts.cumsum() - counts).repeat(counts)
    return {
        "input_ids": torch.from_numpy(row),
        "document_ids": torch.from_numpy(numbers.repeat(counts)),
        "position_ids": torch.from_numpy(positions),
    }
