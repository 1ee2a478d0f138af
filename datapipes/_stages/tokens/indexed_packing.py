"""`pack_indexed`: packed rows that can be read at any place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NoReturn, cast

import numpy as np

from datapipes._core.base import has_method, label
from datapipes._core.context import ReadContext, Seeds
from datapipes._core.cursor import Cursor
from datapipes._core.index import Fetch, Index, Trace
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import blame
from datapipes._random.global_rng import state_access
from datapipes._random.permutation import Places
from datapipes._stages.sized.inputs import Lookup, PlannedInput
from datapipes._stages.sized.tables import by_segment
from datapipes._stages.tokens.best_fit import BestFit, best_fit
from datapipes._stages.tokens.documents import Totals, find_lengths, given_lengths, totals_of
from datapipes._stages.tokens.examples import TOKENS
from datapipes._stages.tokens.layouts import EndToEnd, Fitted, Layout, Pieces
from datapipes._stages.tokens.rows import Example, Row, RowFormat, TooLong, need_tensors
from datapipes._stages.tokens.tokenizing import ids_column
from datapipes._torch_shim import IterPipe

_Load = Callable[[int, int], list[Example]]  # some of the selected pieces


@dataclass
class _Known:
    """What holds for every order of the documents. The copies that loaders make of the stage share it."""

    contents: Any = None  # of the sources, when it was found
    totals: Totals | None = None
    plan: BestFit | None = None
    unlabelled: list[int] = field(default_factory=list)  # places in the base, of what truncating would spoil
    lengths: Lookup | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lengths": None}  # a worker maps them again

    def kept_lengths(self, places: Places) -> Places:
        """An example that is left out counts as empty."""
        assert self.lengths is not None
        found = self.lengths(places)
        return np.where(np.isin(places, self.unlabelled), 0, found) if self.unlabelled else found


class IndexedPacker(Stage[Row]):
    """The rows of `pack`, read by index: they can be blended, and are the same on any number of ranks.

    The input must be indexed, and a row loads only its own documents. Their lengths come from a
    `TokenSource`, or from a list of examples. For any other input pass `lengths`: the number of tokens in
    each document, without `eos_id`, in the order before any `shuffle()`.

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
        self._format = RowFormat(
            length, eos_id, pad_id, split, too_long, pad_values, ids_column(self.datapipe)
        )
        self._given = None if lengths is None else given_lengths(lengths)
        self._known = _Known()

    def _detail(self) -> str:
        return str(self._format.length)

    def _settings(self) -> list[Any]:
        return self._format.settings()

    def state_settings(self) -> Mapping[str, Any]:
        """A digest of the documents' lengths, which decide where each row begins."""
        return {"lengths": self._layout(ReadContext(Seeds(0))).digest}

    def __len__(self) -> int:
        ctx = ReadContext(Seeds(0))
        return self._row_count(ctx, self._layout(ctx))

    def _prepare(self, consumers: list[IterPipe]) -> None:
        self._tensors = need_tensors(consumers)
        len(self)

    def _layout(self, ctx: ReadContext) -> Layout:
        source, known = PlannedInput(ctx, self, "pack()"), self._known
        now = source.contents()
        if known.lengths is None or known.contents != now:
            known.lengths = find_lengths(source, self._given)
        if known.totals is None or known.contents != now:
            self._measure(source)
            known.contents = now
        assert known.totals is not None
        parts = self._format, source, known.kept_lengths, known.totals.digest
        return EndToEnd(*parts) if known.plan is None else Fitted(*parts, known.plan)

    def _measure(self, source: PlannedInput) -> None:
        form, known, eos = self._format, self._known, int(self._format.eos_id is not None)
        known.unlabelled = []  # so that the search for them sees every length
        if form.too_long == "truncate":
            known.unlabelled = self._find_unlabelled()
        totals = totals_of(
            source, known.kept_lengths, self._given is None and not known.unlabelled, form.length
        )
        if not form.split:
            fitting, sizes = form.length - eos, np.zeros(form.length + 1, np.int64)
            sizes[1 + eos :] = totals.histogram[1 : fitting + 1]
            if (over := totals.histogram[fitting + 1 :].sum()) and form.too_long == "raise":
                self._refuse_long(source)
            sizes[-1] += over * (form.too_long == "truncate")
            sizes[0] = source.count - sizes.sum()
            known.plan = best_fit(sizes, form.length)
        known.totals = totals

    def _too_long(self, places: Places) -> Any:
        """For places in the base, whether the example is longer than a row."""
        return self._known.kept_lengths(places) > self._format.length - (self._format.eos_id is not None)

    def _refuse_long(self, source: PlannedInput) -> NoReturn:
        found = by_segment(source.count, lambda places: places[self._too_long(places)][:1])
        place = next(each for each in found if len(each))
        size = int(self._known.kept_lengths(place)[0]) + (self._format.eos_id is not None)
        raise blame(self._format.too_long_error(size), label(self), source.origin_in_base(int(place[0])))

    def _find_unlabelled(self) -> list[int]:
        """The number of rows depends on these, so the examples that are too long are loaded to see."""
        source, form = PlannedInput(ReadContext(Seeds(0)), self, "pack()"), self._format
        long = by_segment(source.count, lambda places: places[self._too_long(source.in_base(places))])
        if not len(places := np.concatenate(list(long))):
            return []
        fetch, found, generators = source.index.select(places), [], state_access()
        state = generators.save()
        try:
            for turn, place in enumerate(source.in_base(places).tolist()):
                if (spoilt := form.loses_all_targets(form.example(*fetch(turn, turn + 1)))) is None:
                    break  # the examples have no labels
                found += [place] * spoilt
        finally:
            generators.load(state)
        return found

    def _row_count(self, ctx: ReadContext, layout: Layout) -> int:
        form, plan, totals = self._format, self._known.plan, self._known.totals
        assert totals is not None
        if plan is not None:
            return plan.rows
        ends = (form.eos_id is not None) * (layout.source.count - int(totals.histogram[0]))
        full, rest = divmod(totals.tokens + ends, form.length)
        return full + bool(rest and form.keeps_last_row(self, ctx))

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

        return Index(
            length, select, lambda row: source.origin(documents_in(row)[0]), source.user_code, trace=trace
        )

    def _left_out(self, ctx: ReadContext, layout: Layout, rows: int) -> int:
        """How many documents of a lap are dropped: too long, or in a last row that is not full."""
        form, totals = self._format, self._known.totals
        assert totals is not None
        if form.too_long == "drop":
            return int(totals.histogram[form.length + (form.eos_id is None) :].sum())
        if not form.split or form.keeps_last_row(self, ctx):
            return len(self._known.unlabelled)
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
                        eos = form.eos_id is not None
                        raise ValueError(
                            f"A document has {max(found - eos, 0):,} tokens, and its length was given as "
                            f"{size - eos:,}. Pass lengths= with the counts after every map(), without "
                            "eos_id, in the order before shuffle()."
                        )
                    loaded.append(form.cut(example, start, stop))
                except Exception as error:
                    raise blame(error, label(self), source.origin(place))  # noqa: B904
            return loaded

        return load

    def _in_parts(self, ctx: ReadContext, source: PlannedInput, pieces: Pieces) -> _Load:
        eos_id = self._format.eos_id
        stops = np.minimum(pieces.stops, pieces.sizes - (eos_id is not None))
        fetch = cast(Any, source.base)._parts(ctx, source.in_base(pieces.places), pieces.starts, stops)
        end, ended = np.array([eos_id or 0], np.int64), (stops < pieces.stops).tolist()

        def load(first: int, last: int) -> list[Example]:
            return [
                {TOKENS: np.concatenate((tokens, end), dtype=np.int64, casting="unsafe") if ends else tokens}
                for tokens, ends in zip(fetch(first, last), ended[first:last])
            ]

        return load

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)
