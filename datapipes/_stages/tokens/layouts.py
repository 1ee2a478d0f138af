"""Which parts of which documents are in each row of `pack_indexed`. Saved states depend on it.

A layout is for one order of the documents, so for one epoch or lap. It needs one table, which is made when
the first row is asked for. The number of rows is the same for every order.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datapipes._formats.index_file import Arrays
from datapipes._random.permutation import Permutation, Places
from datapipes._stages.sized.inputs import PlannedInput
from datapipes._stages.sized.tables import by_segment, runs, shared_table, sorted_places
from datapipes._stages.tokens.best_fit import BestFit
from datapipes._stages.tokens.documents import Documents
from datapipes._stages.tokens.rows import RowFormat

# The table has the first token of every so many documents. A row then looks at that many more lengths.
_STRIDE = 16


class Pieces(NamedTuple):
    """The parts of documents in some rows, one after another. Sizes and stops count the end token."""

    places: Places  # of the documents in the packer's input
    starts: Places
    stops: Places
    sizes: Places  # of the whole documents
    bounds: Places  # where each row's pieces begin, and last where they end


@dataclass
class Layout(ABC):
    form: RowFormat
    source: PlannedInput
    documents: Documents

    def sizes(self, places: Places) -> Places:
        """Of the documents at these places of the input, with their end tokens."""
        return self.documents.sizes(self.source, self.source.in_base(places))

    @functools.cached_property
    def _table(self) -> Arrays:
        key = self.form.settings(), self.documents.digest, self.source.order_key
        return shared_table(self.source.count, key, self._make_table)

    @abstractmethod
    def _make_table(self) -> Arrays: ...

    @abstractmethod
    def pieces(self, rows: Places) -> Pieces: ...


class EndToEnd(Layout):
    """Row r is the tokens from r times the length on, of all documents laid end to end."""

    def _make_table(self) -> Arrays:
        def sums(places: Places) -> Places:
            return np.add.reduceat(self.sizes(places), np.arange(0, len(places), _STRIDE))

        firsts = np.concatenate([[0], *by_segment(self.source.count, sums)], dtype=np.int64)
        return {"firsts": np.cumsum(firsts, out=firsts)}

    def pieces(self, rows: Places) -> Pieces:
        firsts = self._table["firsts"]
        low = rows * self.form.length
        high = np.minimum(low + self.form.length, firsts[-1])
        first, after = firsts.searchsorted(low, "right") - 1, firsts.searchsorted(high, "left")
        # Neighbouring rows share groups of documents, so each group is measured once.
        groups, turns = np.unique(runs(first, after - first), return_inverse=True)
        places = groups[:, None] * _STRIDE + np.arange(_STRIDE)
        sizes = self.sizes(np.minimum(places, self.source.count - 1).ravel()).reshape(places.shape)
        sizes = (sizes * (places < self.source.count))[turns]
        begins = firsts[groups[turns], None] + sizes.cumsum(1) - sizes
        row = np.arange(len(rows)).repeat(after - first)
        starts, stops = np.maximum(low[row, None] - begins, 0), np.minimum(high[row, None] - begins, sizes)
        inside = starts < stops
        bounds = row[inside.nonzero()[0]].searchsorted(np.arange(len(rows) + 1))
        return Pieces(places[turns][inside], starts[inside], stops[inside], sizes[inside], bounds)


@dataclass
class Fitted(Layout):
    """The plan says which lengths share a row. The order decides which documents, and the order of rows."""

    plan: BestFit

    def _make_table(self) -> Arrays:
        length = self.form.length
        over = length if self.form.too_long == "truncate" else 0

        def fitted(places: Places) -> Places:
            sizes = self.sizes(places)
            return np.where(sizes > length, over, sizes).astype(np.min_scalar_type(length))

        return {"by length": sorted_places(by_segment(self.source.count, fitted))}

    @functools.cached_property
    def _row_order(self) -> Permutation:
        return Permutation(self.plan.rows, self.source.order_key)

    def pieces(self, rows: Places) -> Pieces:
        slots, stops, counts = self.plan.slots(self._row_order(rows))
        places = self._table["by length"][slots].astype(np.int64)
        return Pieces(places, np.zeros_like(stops), stops, self.sizes(places), np.append(0, counts.cumsum()))
