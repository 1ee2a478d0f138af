"""The order of `shuffle(chunks=S)`. Saved states depend on it; golden tests pin it.

The chunks are permuted and laid end to end. That row is cut into S streams of equal length, and item i comes
from stream i mod S. Inside each chunk the items are permuted. So S chunks are being read at any time, and
where the number of ranks divides S, each stream belongs to one rank.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from datapipes._random.permutation import Places, shuffled, splitmix
from datapipes._random.seeds import derive

# A chunk may have a handful of items, and a Feistel network needs more rounds the smaller its halves are.
_ROUNDS = 8


class ChunkOrder:
    """Maps positions to distinct places, for data whose chunks have these `sizes`."""

    def __init__(self, sizes: Places, streams: int, key: int) -> None:
        self._sizes, self._streams, self._key = sizes, streams, key
        self._tables: tuple[Places, Places, Places] | None = None

    def __call__(self, positions: Places) -> Places:
        if self._tables is None:  # plans make many of these, and call few
            sizes = self._sizes[filled := np.flatnonzero(self._sizes)]  # an empty chunk changes nothing
            order = shuffled(len(filled), derive(self._key, 0))
            self._tables = order, (np.cumsum(sizes) - sizes)[order], np.append(0, np.cumsum(sizes[order]))
        order, first_places, bounds = self._tables
        share, longer = divmod(int(bounds[-1]), self._streams)
        step, stream = np.divmod(positions, self._streams)
        in_row = stream * share + np.minimum(stream, longer) + step
        turn = bounds.searchsorted(in_row, "right") - 1
        keys = splitmix(order[turn].view(np.uint64), np.uint64(derive(self._key, 1)))
        return first_places[turn] + _permuted(in_row - bounds[turn], bounds[turn + 1] - bounds[turn], keys)


def _permuted(values: Places, sizes: Places, keys: NDArray[np.uint64]) -> Places:
    """Each value's image under a permutation of range(size) that its key decides."""
    columns = np.maximum(np.sqrt(sizes).astype(np.int64), 2)
    rows = np.maximum(-(-sizes // columns), 2)
    result, outside = values.copy(), np.arange(len(values))
    while outside.size:  # the network permutes a slightly larger rectangle, so walk on until back inside
        result[outside] = _feistel(result[outside], rows[outside], columns[outside], keys[outside])
        outside = outside[result[outside] >= sizes[outside]]
    return result


def _feistel(values: Places, rows: Places, columns: Places, keys: NDArray[np.uint64]) -> Places:
    left, right = np.divmod(values, columns)
    for number in range(_ROUNDS):
        mixed = splitmix((right * _ROUNDS + number).view(np.uint64), keys) >> np.uint64(32)
        left += (mixed.view(np.int64) * rows) >> 32
        left -= rows * (left >= rows)
        left, right, rows, columns = right, left, columns, rows
    return left * columns + right
