"""`pack_indexed`: packed rows that can be read at any place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, cast

import numpy as np

from datapipes._core.base import has_method, label
from datapipes._core.context import ReadContext, Seeds
from datapipes._core.cursor import Cursor
from datapipes._core.index import Fetch, Index, Trace
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import blame
from datapipes._random.permutation import Places
from datapipes._stages.sized.inputs import Known, PlannedInput, name_or_array
from datapipes._stages.tokens.documents import Documents
from datapipes._stages.tokens.examples import TOKENS
from datapipes._stages.tokens.layouts import EndToEnd, Fitted, Layout, Pieces
from datapipes._stages.tokens.rows import Example, Row, RowFormat, TooLong, need_tensors
from datapipes._stages.tokens.tokenizing import ids_column
from datapipes._torch_shim import IterPipe

_Load = Callable[[int, int], list[Example]]  # some of the selected pieces


class IndexedPacker(Stage[Row]):
    """The rows of `pack`, read by index: they can be blended, and are the same on any number of ranks.

    The input must be indexed, and a row loads only its own documents. Their lengths come from a
    `TokenSource`, or from a list of examples. For any other input pass `lengths`: the number of tokens in
    each document without `eos_id`, as the name of a column of the source, which no `map` changes, or as an
    array in the order before any `shuffle()`.

    With `split=False` all the examples are fitted together, not a buffer at a time, and the rows come in
    a mixed order. The other arguments are as for `Packer`.

    >>> rows = IndexedPacker([[1, 2, 3], [4, 5], [6]], 3)
    >>> len(rows), [row["input_ids"].tolist() for row in rows]
    (2, [[1, 2, 3], [4, 5, 6]])
    """

    _stage_name = "pack_indexed"
    _traits = Traits(Kind.GROUP, resumes_in_place=True)
    _tensors = True

    def __init__(
        self,
        datapipe: Any,
        length: int,
        eos_id: int | None = None,
        pad_id: int | None = None,
        split: bool | None = None,
        lengths: Any = None,
        *,
        too_long: TooLong = "raise",
        pad_values: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(datapipe)
        column = ids_column(self.datapipe)
        self._format = RowFormat(length, eos_id, pad_id, split, too_long, pad_values, column)
        self._given = None if lengths is None else name_or_array("lengths", lengths, "pack()")
        self._known: Known[Documents] = Known()

    def _detail(self) -> str:
        return str(self._format.length)

    def _settings(self) -> list[Any]:
        return self._format.settings()

    def state_settings(self) -> Mapping[str, Any]:
        """A digest of the documents' lengths, which decide where each row begins."""
        return {"lengths": self._layout(ReadContext(Seeds(0))).documents.digest}

    def __len__(self) -> int:
        ctx = ReadContext(Seeds(0))
        return self._row_count(ctx, self._layout(ctx))

    def _prepare(self, consumers: list[IterPipe]) -> None:
        self._tensors = need_tensors(consumers)
        len(self)

    def _layout(self, ctx: ReadContext) -> Layout:
        def measured(
            _: PlannedInput,
        ) -> Documents:  # outside the pass, so as to leave its counts alone
            source = PlannedInput(ReadContext(Seeds(0)), self, "pack()")
            return Documents(source, self._format, self._given, label(self))

        documents = self._known.of(source := PlannedInput(ctx, self, "pack()"), measured)
        parts = self._format, source, documents
        return EndToEnd(*parts) if documents.plan is None else Fitted(*parts, documents.plan)

    def _row_count(self, ctx: ReadContext, layout: Layout) -> int:
        if (plan := layout.documents.plan) is not None:
            return plan.rows
        full, rest = divmod(layout.documents.tokens, self._format.length)
        return full + bool(rest and self._format.keeps_last_row(self, ctx))

    def _indexed(self, ctx: ReadContext) -> Index:
        layout = self._layout(ctx)
        form, meter, length = self._format, ctx.meter(self), self._row_count(ctx, layout)
        source, base = layout.source.index, layout.source.base
        # A long document is in many rows, and a token file can give each row just its part.
        in_parts = has_method(base, "_parts") and not layout.source.mapped

        def select(rows: Places) -> Fetch:
            pieces = layout.pieces(rows)
            load = self._in_parts(ctx, layout.source, pieces) if in_parts else self._whole(source, pieces)
            bounds, numbers = pieces.bounds.tolist(), rows.tolist()

            def fetch(start: int, stop: int) -> list[Any]:
                ends = bounds[start : stop + 1]
                loaded = load(first := ends[0], ends[-1])
                if length - 1 in numbers[start:stop]:
                    meter.drop(self._left_out(ctx, layout, length))
                if form.too_long == "truncate":
                    meter.count.truncated += int((pieces.sizes[first : ends[-1]] > form.length).sum())
                try:
                    return [form.row(loaded[a - first : b - first], self._tensors) for a, b in pairwise(ends)]
                except Exception as error:
                    raise blame(error, label(self))  # noqa: B904

            return fetch

        def documents_in(row: int) -> list[int]:
            return layout.pieces(np.array([row], np.int64)).places.tolist()

        def trace(row: int) -> Trace:
            return [[found for place in documents_in(row) for each in source.traced(place) for found in each]]

        return Index(length, select, lambda _: None, source.user_code, trace=trace)

    def _left_out(self, ctx: ReadContext, layout: Layout, rows: int) -> int:
        """How many documents of a lap are dropped: too long, or in a last row that is not full."""
        if not self._format.split or self._format.keeps_last_row(self, ctx):
            return layout.documents.left_out
        return len(layout.pieces(np.array([rows], np.int64)).places)

    def _whole(self, source: Index, pieces: Pieces) -> _Load:
        fetch, form = source.select(pieces.places), self._format
        spans = list(zip(*(each.tolist() for each in pieces[:4])))

        def load(first: int, last: int) -> list[Example]:
            loaded = []
            for document, (place, start, stop, size) in zip(fetch(first, last), spans[first:last]):
                try:
                    example = form.example(document)
                    if (found := len(example[TOKENS])) != size:
                        raise ValueError(
                            f"A document has {max(found - form.ends, 0):,} tokens, and its length was given "
                            f"as {size - form.ends:,}. Pass lengths= with the counts after every map(), "
                            "without eos_id, in the order before shuffle()."
                        )
                    loaded.append(form.cut(example, start, stop))
                except Exception as error:
                    raise blame(error, label(self), source.origin(place))  # noqa: B904
            return loaded

        return load

    def _in_parts(self, ctx: ReadContext, source: PlannedInput, pieces: Pieces) -> _Load:
        stops = np.minimum(pieces.stops, pieces.sizes - self._format.ends)
        fetch = cast(Any, source.base)._parts(ctx, source.in_base(pieces.places), pieces.starts, stops)
        end, ended = np.array([self._format.eos_id or 0], np.int64), (stops < pieces.stops).tolist()

        def load(first: int, last: int) -> list[Example]:
            return [
                {TOKENS: np.concatenate((tokens, end), dtype=np.int64, casting="unsafe") if ends else tokens}
                for tokens, ends in zip(fetch(first, last), ended[first:last])
            ]

        return load

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)
