"""Which rows belong to one part of a `random_split`.

A fixed permutation gives each row a place. A part has the rows whose place is in a range, in their own
order, so finding its k-th row means knowing how many come before. A part that is small, or lacks only a few
rows, lists those. Any other keeps one bit for each row, and fills them in only as far as it is read.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipes._random.permutation import Permutation, Places

_LISTED_UP_TO = 1 << 22  # rows: 32 MiB, and a fifth of a second
_STEP = 1 << 15  # rows that are permuted together, within the processor's cache
_LINE = 256  # rows whose bits share one running count
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_ONES = _BITS.sum(axis=1, dtype=np.uint8)  # for each byte, how many bits are set
_NTH_ONE = np.argsort(1 - _BITS, axis=1, kind="stable")  # and where they are


class SplitRows:
    """Shared by the copies of a stage in one process. It works nothing out before it is asked."""

    def __init__(self, total: int, key: int, places: range) -> None:
        self.definition = total, key, places
        self._total, self._places, self._permutation = total, places, Permutation(total, key)
        self._inverted = 2 * len(places) > total  # it is cheaper to find the other parts' rows
        self._fewer = total - len(places) if self._inverted else len(places)
        self._locks: dict[int, Any] = {}  # by process, since a fork may copy a lock that is held
        self._listed: Places | None = None
        self._bits = np.zeros((0, _LINE // 8), np.uint8)
        self._before = np.zeros(1, np.int64)  # the part's rows before each line
        self._lines = 0  # that are filled in

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitRows, self.definition

    def contains(self, start: int, count: int) -> NDArray[np.bool_]:
        """Whether each of `count` rows from `start` is in the part."""
        places = self._permutation(np.arange(start, min(start + count, self._total), dtype=np.int64))
        return (places >= self._places.start) & (places < self._places.stop)

    def __call__(self, numbers: Places) -> Places:
        """The part's rows with these numbers."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._fewer <= _LISTED_UP_TO:
                return self._from_list(numbers)
            self._fill(int(numbers.max(initial=0)))
        return self._from_bits(numbers)

    def _fewer_rows(self) -> Iterator[Places]:
        """The part's rows or, if those are fewer, all others. In no order."""
        mine = self._places
        for span in (range(mine.start), range(mine.stop, self._total)) if self._inverted else (mine,):
            for start in span[::_STEP]:
                yield self._permutation.inverse(
                    np.arange(start, min(start + _STEP, span.stop), dtype=np.int64)
                )

    def _from_list(self, numbers: Places) -> Places:
        if self._listed is None:
            rows = np.sort(np.concatenate([np.empty(0, np.int64), *self._fewer_rows()]))
            # Of a row that is left out, keep how many of the part's come before it.
            self._listed = rows - np.arange(len(rows)) if self._inverted else rows
        if self._inverted:
            return numbers + np.searchsorted(self._listed, numbers, side="right")
        return self._listed[numbers]

    def _fill(self, number: int) -> None:
        """Fill in the lines up to that of the part's row `number`."""
        if len(self._before) == 1:
            lines = -(-self._total // _LINE)
            # Zeros take no memory until they are written.
            self._bits, self._before = np.zeros((lines, _LINE // 8), np.uint8), np.zeros(lines + 1, np.int64)
        missing = number - int(self._before[self._lines])
        if missing * self._total > self._fewer * len(self._places):  # going through the rows is more work
            self._fill_all()
        while number >= self._before[self._lines]:
            found = np.packbits(self.contains(self._lines * _LINE, _STEP), bitorder="little")
            self._bits[self._lines :].reshape(-1)[: len(found)] = found
            self._count_lines()

    def _fill_all(self) -> None:
        bits = np.zeros_like(self._bits)
        for rows in self._fewer_rows():  # adding sets a bit, since no row comes twice
            np.add.at(bits.reshape(-1), rows >> 3, np.left_shift(1, rows & 7).astype(np.uint8))
        self._bits = np.invert(bits, out=bits) if self._inverted else bits
        while self._lines < len(bits):
            self._count_lines()

    def _count_lines(self) -> None:
        first = self._lines
        counts = _ONES[self._bits[first : first + _STEP // _LINE]].sum(axis=1, dtype=np.int64)
        self._before[first + 1 :][: len(counts)] = self._before[first] + counts.cumsum()
        self._lines += len(counts)

    def _from_bits(self, numbers: Places) -> Places:
        lines = np.searchsorted(self._before[: self._lines + 1], numbers, side="right") - 1
        left, bits, each = numbers - self._before[lines], self._bits[lines], np.arange(len(numbers))
        passed = _ONES[bits].cumsum(axis=1, dtype=np.int16)
        places = (passed > left[:, None]).argmax(axis=1)
        byte = bits[each, places]
        return lines * _LINE + 8 * places + _NTH_ONE[byte, left - passed[each, places] + _ONES[byte]]
