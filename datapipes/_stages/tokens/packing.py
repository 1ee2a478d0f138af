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
from datapipes._stages.tokens.examples import TOKENS
from datapipes._stages.tokens.rows import Example, Row, RowFormat, TooLong, need_tensors
from datapipes._stages.tokens.tokenizing import ids_column
from datapipes._torch_shim import IterPipe


class Packer(GroupStage[Row]):
    """Join token sequences end to end and cut them into rows of exactly `length` tokens.

    A row is a dict of three int64 tensors: `input_ids`; `document_ids`, which numbers the row's documents
    from 1; and `position_ids`, which starts from 0 at each of them. A document that does not fit goes on in
    the next row. `eos_id` is put after each document; empty documents are passed over.

    The last row of a pass, or of each lane, is seldom full. It is padded with `pad_id`, or else `eos_id`, or
    else 0, and `document_ids` is 0 there. After a shuffle or in an endless pipe it is dropped instead, unless
    `pad_id` is given, and its documents are counted as dropped.

    A document may be a dict with `input_ids`. Its lists with one number for each token are packed alike.
    `labels` are those of transformers, not yet shifted, and each document's first is masked. Tokens whose
    `attention_mask` is 0 are left out, and so is that field. Other fields, such as texts and images, come as
    a list for each row with `split=False`, and are otherwise left out.

    Args:
        split: with False no example is cut. `buffer_size` of them at a time are fitted into as few rows as
            possible, and each row is padded. By default documents are cut, but cutting one with masked
            labels is an error. True allows that too.
        too_long: with `split=False`, whether an example that is longer than a row should "raise", or be cut
            ("truncate") or left out ("drop"). One that would be cut before its first label is left out.
            `stats()` counts those.
        pad_values: by field. `labels` has -100 unless you say otherwise, and other fields have 0. With
            `split=False`, name a field here if it has an array for each token.

    >>> first, last = Packer([[1, 2, 3], [4, 5]], 4, pad_id=0)
    >>> first["input_ids"], first["document_ids"], first["position_ids"]
    (tensor([1, 2, 3, 4]), tensor([1, 1, 1, 2]), tensor([0, 1, 2, 0]))
    >>> last["input_ids"], last["document_ids"]
    (tensor([5, 0, 0, 0]), tensor([1, 0, 0, 0]))
    """

    _stage_name = "pack"
    _traits = Traits(Kind.GROUP)
    _tensors = True

    def __init__(
        self,
        datapipe: Any,
        length: int,
        *,
        eos_id: int | None = None,
        pad_id: int | None = None,
        split: bool | None = None,
        too_long: TooLong = "raise",
        pad_values: Mapping[str, float] | None = None,
        buffer_size: int = 4000,
    ) -> None:
        super().__init__(datapipe)
        column = ids_column(self.datapipe)
        self._format = form = RowFormat(length, eos_id, pad_id, split, too_long, pad_values, column)
        self.length, self.eos_id, self.pad_id = form.length, form.eos_id, form.pad_id
        self.buffer_size = at_least(1, "buffer_size", buffer_size)

    def _detail(self) -> str:
        return str(self.length)

    def _settings(self) -> list[Any]:
        return self._format.settings() + [self.buffer_size] * (not self._format.split)

    def _prepare(self, consumers: list[IterPipe]) -> None:
        self._tensors = need_tensors(consumers)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        if self._format.split:
            return self._end_to_end(ctx, at)
        rows = super()._cursor(ctx, at)
        return Cursor(filter(None, rows.items), rows.position)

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
                    pieces.append(example if count == size else form.cut(example, start, start + count))
                    start, filled = start + count, filled + count
                    if filled == length:
                        row = form.row(pieces, self._tensors)
                        mark, offset = (after, 0) if start == size else (before, start)
                        yield row
                        pieces, filled = [], 0
                before, start = after, 0
            if start:
                raise changed_data(self)
            mark, offset = source.position(), 0
            if not form.keeps_last_row(self, ctx):
                ctx.meter(self).drop(len(pieces))
            elif pieces:
                yield form.row(pieces, self._tensors)

        return Cursor(items(), lambda: with_check((mark, offset), check if mark is None else None))

    def group(self, feed: Feed) -> Iterator[Row]:
        """The rows of one buffer of whole examples, in a mixed order that follows from their lengths.

        An example that truncating leaves without a label keeps its place, as an empty row that is not given.
        """
        form, count, examples = self._format, feed._meter.count, []
        unlabelled: set[int] = set()
        for document in islice(feed, self.buffer_size):
            example = form.example(document)
            if (size := len(example[TOKENS])) <= form.length:
                examples.append(example)
            elif form.too_long == "raise":
                raise form.too_long_error(size)
            elif form.too_long == "truncate":
                if form.loses_all_targets(example):
                    unlabelled.add(len(examples))
                    feed.drop(1)
                else:
                    count.truncated += 1
                examples.append(form.cut(example, 0, form.length))
            else:
                feed.drop(1)
        sizes = np.array([len(example[TOKENS]) for example in examples], np.int64)
        plan = best_fit(np.bincount(sizes), form.length)
        slots, _, counts = plan.slots(np.arange(plan.rows))
        members = iter(np.argsort(sizes, kind="stable")[slots].tolist())
        rows = [sorted(islice(members, each)) for each in counts.tolist()]
        for row in shuffled(len(rows), derive(*sizes.tolist())).tolist():
            pieces = [examples[member] for member in rows[row]]
            yield {} if rows[row][0] in unlabelled else form.row(pieces, self._tensors)
