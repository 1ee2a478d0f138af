"""`pack_indexed`: packed rows that can be read at any place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from datapipes._core.base import label
from datapipes._core.context import ReadContext, Seeds, is_indexed
from datapipes._core.cursor import Cursor
from datapipes._core.graph import walk
from datapipes._core.index import Fetch, Index, Trace
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import blame
from datapipes._plan.sources import contents
from datapipes._random.permutation import Places
from datapipes._sources.indexed.tokens import TokenSource
from datapipes._stages.tokens import documents
from datapipes._stages.tokens.best_fit import BestFit, best_fit
from datapipes._stages.tokens.documents import Census, Lookup
from datapipes._stages.tokens.layouts import EndToEnd, Fitted, Layout, Pieces, rows_end_to_end
from datapipes._stages.tokens.rows import TOKENS, Example, Row, RowFormat, TooLong, cut
from datapipes._stages.tokens.tables import by_segment
from datapipes._torch_shim import IterPipe

_Load = Callable[[int, int], list[Example]]  # some of the selected pieces


@dataclass
class _Survey:
    """What holds for every order of the documents. The copies that loaders make of the stage share it."""

    contents: Any = None  # of the sources, when it was taken
    census: Census | None = None
    rows: int = 0
    plan: BestFit | None = None
    lengths: Lookup | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lengths": None}  # a worker maps them again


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

    def __init__(
        self,
        datapipe: Any,
        length: int,
        eos_id: int | None = None,
        pad_id: int | None = None,
        split: bool = True,
        lengths: Any = None,
        *,
        too_long: TooLong = "raise",
        pad_values: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(datapipe)
        self._format = RowFormat(length, eos_id, pad_id, split, too_long, pad_values)
        self._given = None if lengths is None else documents.given_lengths(lengths)
        self._survey = _Survey()

    def _detail(self) -> str:
        return str(self._format.length)

    def _settings(self) -> list[Any]:
        return self._format.settings()

    def state_settings(self) -> Mapping[str, Any]:
        """A digest of the documents' lengths, which decide where each row begins."""
        return {"lengths": self._layout(ReadContext(Seeds(0)))[1].digest}

    def __len__(self) -> int:
        self._layout(ReadContext(Seeds(0)))
        return self._survey.rows

    def _prepare(self, consumers: list[IterPipe]) -> None:
        len(self)

    def _layout(self, ctx: ReadContext) -> tuple[Index, Layout]:
        base, stages = documents.stages_after_base(self.datapipe)
        documents.check_base(base)
        source = ctx.index(self.datapipe)
        if source is None or source.length is None:
            self._refuse_input(endless=source is not None)
        survey, now = self._survey, (source.length, contents(base))
        if survey.lengths is None or survey.contents != now:
            survey.lengths = self._find_lengths(base, stages, source.length)
        if survey.census is None or survey.contents != now:
            self._take_survey(base, source.length, survey.lengths)
            survey.contents = now
        assert survey.census is not None
        parts = self._format, source.length, survey.lengths, survey.census.digest
        order = documents.order_of(ctx, stages)
        return source, EndToEnd(*parts, order) if survey.plan is None else Fitted(*parts, order, survey.plan)

    def _refuse_input(self, endless: bool) -> NoReturn:
        if endless:
            raise ValueError("pack_indexed() needs an input that ends. Put cycle() or blend() after it.")
        ctx = ReadContext(Seeds(0))
        first = next(stage for stage in walk(self.datapipe) if ctx.index(stage) is None)
        why = "may skip some" if is_indexed(first) else "cannot be read by index"
        raise TypeError(
            f"pack_indexed() looks its documents up, and {label(first)} {why}. Use pack(), or write the "
            "documents with write_tokens() and read them with TokenSource."
        )

    def _find_lengths(self, base: IterPipe, stages: list[IterPipe], count: int) -> Lookup:
        given = self._given
        if given is None:
            if (found := documents.source_lengths(base)) is None:
                raise TypeError(
                    f"pack_indexed() cannot tell how many tokens the documents of {label(base)} have. Pass "
                    "lengths=, with one number for each, or use pack()."
                )
            return found
        if len(given) != count:
            raise ValueError(
                f"lengths has {len(given):,} entries, and {label(base)} has {count:,} documents."
            )
        if not documents.changes_items(stages) and (own := documents.source_lengths(base)) is not None:
            for wrong in by_segment(count, lambda places: places[own(places) != given[places]][:1]):
                if len(wrong):
                    raise ValueError(
                        f"lengths[{wrong[0]}] is {given[wrong[0]]:,}, and that document of {label(base)} has "
                        f"{own(wrong)[0]:,} tokens. Leave lengths= out, since the source knows them."
                    )
        return given.__getitem__

    def _take_survey(self, base: IterPipe, count: int, lengths: Lookup) -> None:
        form, survey, eos = self._format, self._survey, int(self._format.eos_id is not None)
        census = documents.take_census(base, count, lengths, self._given is None, form.length)
        if form.split:
            survey.rows = rows_end_to_end(form, census.tokens + eos * (count - int(census.histogram[0])))
        else:
            fitting, sizes = form.length - eos, np.zeros(form.length + 1, np.int64)
            sizes[1 + eos :] = census.histogram[1 : fitting + 1]
            if (over := census.histogram[fitting + 1 :].sum()) and form.too_long == "raise":
                self._refuse_long(base, count, lengths, eos)
            sizes[-1] += over * (form.too_long == "truncate")
            sizes[0] = count - sizes.sum()
            survey.plan = best_fit(sizes, form.length)
            survey.rows = survey.plan.rows
        survey.census = census

    def _refuse_long(self, base: IterPipe, count: int, lengths: Lookup, eos: int) -> NoReturn:
        found = by_segment(count, lambda places: places[lengths(places) > self._format.length - eos][:1])
        place, index = next(each for each in found if len(each)), ReadContext(Seeds(0)).index(base)
        error = self._format.too_long_error(int(lengths(place)[0]) + eos)
        raise blame(error, label(self), index.origin(int(place[0])) if index else None)

    def _indexed(self, ctx: ReadContext) -> Index:
        source, layout = self._layout(ctx)
        form, survey, count = self._format, self._survey, ctx.meter(self).count
        base, stages = documents.stages_after_base(self.datapipe)
        # A long document is in many rows, and a token file can give each row just its part.
        in_parts = base if isinstance(base, TokenSource) and not documents.changes_items(stages) else None

        def select(rows: Places) -> Fetch:
            pieces = layout.pieces(rows)
            if in_parts is None:
                load = self._whole_documents(source, pieces)
            else:
                load = self._parts(ctx, in_parts, layout.order(pieces.places), pieces)
            bounds, numbers = pieces.bounds.tolist(), rows.tolist()

            def fetch(start: int, stop: int) -> list[Any]:
                ends = bounds[start : stop + 1]
                loaded = load(first := ends[0], ends[-1])
                if survey.rows - 1 in numbers[start:stop]:
                    count.dropped += self._left_out(layout)
                if form.too_long == "truncate":
                    count.truncated += int((pieces.sizes[first : ends[-1]] > form.length).sum())
                try:
                    return [form.row(loaded[a - first : b - first]) for a, b in zip(ends, ends[1:])]  # noqa: RUF007
                except Exception as error:
                    raise blame(error, label(self))  # noqa: B904

            return fetch

        def documents_in(row: int) -> list[int]:
            return layout.pieces(np.array([row], np.int64)).places.tolist()

        def trace(row: int) -> Trace:
            return [[found for place in documents_in(row) for each in source.traced(place) for found in each]]

        return Index(
            survey.rows,
            select,
            lambda row: source.origin(documents_in(row)[0]),
            source.user_code,
            trace=trace,
        )

    def _left_out(self, layout: Layout) -> int:
        """How many documents of a lap are dropped: too long, or in a last row that is not full."""
        form, census = self._format, self._survey.census
        assert census is not None
        if form.too_long == "drop":
            return int(census.histogram[form.length + (form.eos_id is None) :].sum())
        if not form.split or form.pad_id is not None:
            return 0
        return len(layout.pieces(np.array([self._survey.rows], np.int64)).places)

    def _whole_documents(self, source: Index, pieces: Pieces) -> _Load:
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
                except Exception as error:
                    raise blame(error, label(self), source.origin(place))  # noqa: B904
                loaded.append(cut(example, start, stop))
            return loaded

        return load

    def _parts(self, ctx: ReadContext, source: TokenSource, places: Places, pieces: Pieces) -> _Load:
        eos_id = self._format.eos_id
        stops = np.minimum(pieces.stops, pieces.sizes - (eos_id is not None))
        fetch = source._parts(ctx, places, pieces.starts, stops)
        end, ended = np.array([eos_id or 0], np.int64), (stops < pieces.stops).tolist()

        def load(first: int, last: int) -> list[Example]:
            return [
                {TOKENS: np.concatenate((tokens, end), dtype=np.int64, casting="unsafe") if ends else tokens}
                for tokens, ends in zip(fetch(first, last), ended[first:last])
            ]

        return load

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)
