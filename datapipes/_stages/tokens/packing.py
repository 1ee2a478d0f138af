"""Packing a stream of token sequences into rows of one length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from datapipes._core.base import changed_data, confirmed, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.group_stage import Feed, GroupStage
from datapipes._core.position import Position, checksum, split_check, with_check
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import blame
from datapipes._random.permutation import shuffled
from datapipes._random.seeds import derive
from datapipes._stages.tokens.best_fit import best_fit
from datapipes._stages.tokens.rows import TOKENS, Example, Row, RowFormat, TooLong, cut


class Packer(GroupStage[Row]):
    """Join token sequences end to end and cut them into rows of exactly `length` tokens.

    A row is a dict of three int64 tensors: `input_ids`; `document_ids`, which numbers the row's documents
    from 1; and `position_ids`, which starts from 0 at each of them. A document that does not fit goes on in
    the next row. `eos_id` is put after each document; empty documents are passed over.

    The last row of a pass, or of each lane, is seldom full. It is dropped, and the documents in it are
    counted as dropped. With `pad_id` it is filled up instead, with `document_ids` 0 for the padding.

    A document may be a dict with `input_ids`. Its other lists of numbers, such as `labels`, must have one
    value for each token, and are packed alike. Its other fields are left out.

    Args:
        split: with False no example is cut. `buffer_size` of them at a time are fitted into as few rows as
            possible, and each row is padded with `pad_id`, or else `eos_id`, or else 0.
        too_long: with `split=False`, whether an example that is longer than a row should "raise", or be cut
            ("truncate") or left out ("drop"). `stats()` counts those.
        pad_values: by field. `labels` has -100 unless you say otherwise, and other fields have 0.

    >>> first, last = Packer([[1, 2, 3], [4, 5]], 4, pad_id=0)
    >>> first["input_ids"], first["document_ids"], first["position_ids"]
    (tensor([1, 2, 3, 4]), tensor([1, 1, 1, 2]), tensor([0, 1, 2, 0]))
    >>> last["input_ids"], last["document_ids"]
    (tensor([5, 0, 0, 0]), tensor([1, 0, 0, 0]))
    """

    _stage_name = "pack"
    _traits = Traits(Kind.GROUP)

    def __init__(
        self,
        datapipe: Any,
        length: int,
        *,
        eos_id: int | None = None,
        pad_id: int | None = None,
        split: bool = True,
        too_long: TooLong = "raise",
        pad_values: Mapping[str, float] | None = None,
        buffer_size: int = 4000,
    ) -> None:
        super().__init__(datapipe)
        self._format = form = RowFormat(length, eos_id, pad_id, split, too_long, pad_values)
        self.length, self.eos_id, self.pad_id = form.length, form.eos_id, form.pad_id
        self.buffer_size = at_least(1, "buffer_size", buffer_size)

    def _detail(self) -> str:
        return str(self.length)

    def _settings(self) -> list[Any]:
        return self._format.settings() + [self.buffer_size] * (not self._format.split)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return self._end_to_end(ctx, at) if self._format.split else super()._cursor(ctx, at)

    def _end_to_end(self, ctx: ReadContext, at: Position) -> Cursor:
        """The position: the input's before the first unfinished document, and its tokens given so far."""
        at, check = split_check(at)
        mark, offset = at or (None, 0)
        source = ctx.open(self.datapipe, mark)
        form, length = self._format, self.length

        def items() -> Iterator[Any]:
            nonlocal mark, offset, check
            pieces: list[Example] = []
            before, start, filled = mark, offset, 0
            for document in source.items:
                try:
                    example = form.example(document)
                except Exception as error:
                    raise blame(error, label(self), source.origin())  # noqa: B904
                after, size = source.position(), len(example[TOKENS])
                if start and start >= size:
                    break
                check = confirmed(self, check, checksum(after)) if before is None else None
                while start < size:
                    count = min(size - start, length - filled)
                    pieces.append(example if count == size else cut(example, start, start + count))
                    start, filled = start + count, filled + count
                    if filled == length:
                        row = form.row(pieces)
                        mark, offset = (after, 0) if start == size else (before, start)
                        yield row
                        pieces, filled = [], 0
                before, start = after, 0
            if start:
                raise changed_data(self)
            mark, offset = source.position(), 0
            if self.pad_id is None:
                ctx.meter(self).count.dropped += len(pieces)
            elif pieces:
                yield form.row(pieces)

        return Cursor(
            items(), lambda: with_check((mark, offset), check if mark is None else None), source.origin
        )

    def group(self, feed: Feed) -> Iterator[Row]:
        """The rows of one buffer of whole examples, in a mixed order that follows from their lengths."""
        form, count, examples = self._format, feed._meter.count, []
        for document in islice(feed, self.buffer_size):
            example = form.example(document)
            if (size := len(example[TOKENS])) <= form.length:
                examples.append(example)
            elif form.too_long == "raise":
                raise form.too_long_error(size)
            elif form.too_long == "truncate":
                count.truncated += 1
                examples.append({name: field[: form.length].copy() for name, field in example.items()})
            else:
                count.dropped += 1
        sizes = np.array([len(example[TOKENS]) for example in examples], np.int64)
        plan = best_fit(np.bincount(sizes), form.length)
        slots, _, counts = plan.slots(np.arange(plan.rows))
        members = iter(np.argsort(sizes, kind="stable")[slots].tolist())
        rows = [sorted(islice(members, each)) for each in counts.tolist()]
        for row in shuffled(len(rows), derive(*sizes.tolist())).tolist():
            yield form.row([examples[member] for member in rows[row]])
