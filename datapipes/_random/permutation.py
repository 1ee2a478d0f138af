"""A keyed permutation of range(n) in constant memory. Saved states depend on it; golden tests pin it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from datapipes._random.seeds import derive

Places = NDArray[np.int64]

# A Feistel network is far from uniform on a small domain. Up to this size we sort hashes instead.
_SORTED_UP_TO = 4096
# Four rounds are the theoretical minimum. Two more cover halves as small as 64 values.
_ROUNDS = 6
# Looking a round up is three times as quick as hashing. The tables are for halves up to this size: 1.5 MiB.
_TABLES_UP_TO = 1 << 15
_STEP, _MIX_A, _MIX_B = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_30, _27, _31 = map(np.uint64, (30, 27, 31))


def splitmix(values: NDArray[np.uint64], key: np.uint64 | NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Outputs number `values` of the SplitMix64 stream that starts at `key`."""
    x = values * _STEP
    x += key
    x ^= x >> _30
    x *= _MIX_A
    x ^= x >> _27
    x *= _MIX_B
    x ^= x >> _31
    return x


def shuffled(length: int, key: int) -> Places:
    """All of range(length) in an order that follows from `key`."""
    return np.argsort(splitmix(np.arange(length, dtype=np.uint64), np.uint64(key))).astype(
        np.int64, copy=False
    )


_table = functools.lru_cache(8)(shuffled)  # all threads of a loader ask for the same one at once


class Permutation:
    """Maps positions in range(length) to distinct positions in range(length)."""

    def __init__(self, length: int, key: int) -> None:
        self._length = length
        self._key = key
        self._table: Places | None = None
        self._round_keys: list[np.uint64] = []
        self._offsets: list[Places] = []  # of each round, for every value of the right half
        self._mapped = 0

    def __call__(self, positions: Places) -> Places:
        if self._length <= _SORTED_UP_TO:
            if self._table is None:
                self._table = _table(self._length, self._key)
            return self._table[positions]
        return self._walk(self._encrypt, positions)

    def inverse(self, results: Places) -> Places:
        """The positions that are mapped to `results`."""
        if self._length <= _SORTED_UP_TO:
            return np.argsort(_table(self._length, self._key))[results]
        return self._walk(self._decrypt, results)

    def _walk(self, network: Callable[[Places], Places], positions: Places) -> Places:
        self._round_keys = self._round_keys or [np.uint64(derive(self._key, n)) for n in range(_ROUNDS)]
        self._mapped += len(positions)
        result = network(positions.astype(np.int64, copy=False))
        # The network permutes a rectangle slightly larger than the range. Walk on until back inside.
        while (outside := np.flatnonzero(result.view(np.uint64) >= self._length)).size:
            result[outside] = network(result[outside])
        return result

    def _halves(self, values: Places) -> tuple[Places, Places, int, int]:
        """The values' rows and columns in the rectangle, and how many of each it has."""
        columns = math.isqrt(self._length)
        rows = -(-self._length // columns)
        if not self._offsets and columns <= min(self._mapped, _TABLES_UP_TO):
            sides = [(columns, rows), (rows, columns)] * (_ROUNDS // 2)
            self._offsets = [self._offset(n, np.arange(size), by) for n, (size, by) in enumerate(sides)]
        left = (values.view(np.uint64) // np.uint64(columns)).view(np.int64)  # the rectangle may pass 2**63
        return left, values - left * columns, rows, columns

    def _encrypt(self, values: Places) -> Places:
        left, right, rows, columns = self._halves(values)
        for number in range(_ROUNDS):
            left += self._offsets[number].take(right) if self._offsets else self._offset(number, right, rows)
            # Modulo `rows`: without a sign, the difference is huge where it would be negative.
            wrapped = np.minimum(left.view(np.uint64), (left - rows).view(np.uint64))
            left, right, rows, columns = right, wrapped.view(np.int64), columns, rows
        return left * columns + right

    def _decrypt(self, values: Places) -> Places:
        left, right, rows, columns = self._halves(values)
        for number in reversed(range(_ROUNDS)):
            left, right, rows, columns = right, left, columns, rows
            left -= self._offsets[number].take(right) if self._offsets else self._offset(number, right, rows)
            left = np.minimum(left.view(np.uint64), (left + rows).view(np.uint64)).view(np.int64)
        return left * columns + right

    def _offset(self, number: int, right: Places, rows: int) -> Places:
        """What round `number` adds to the left half."""
        mixed = (splitmix(right.view(np.uint64), self._round_keys[number]) >> _30).view(np.int64)
        return mixed - mixed // rows * rows  # NumPy's `//` is far quicker than its `%`
