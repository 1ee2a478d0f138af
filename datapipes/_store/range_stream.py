"""One version of a remote file as a stream, with the parts that come next in flight side by side."""

from __future__ import annotations

import io
import os
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Event
from typing import Any

from datapipes._store.outages import check_wanted, present_errand
from datapipes._store.reading import CHUNK
from datapipes._store.side_by_side import REQUESTS

_LARGEST_PART = 4 << 20
# The most bytes that one stream, and all the streams of a process, have fetched or asked for ahead.
MOST_AHEAD, MOST_AHEAD_IN_ALL = 32 << 20, 256 << 20
# For each byte that was read in a row, so many are asked for ahead. After a seek, another may soon come.
_GROWTH_FROM_START, _GROWTH_AFTER_SEEK = 32, 1
_reading: weakref.WeakSet[RangeStream] = weakref.WeakSet()


class RangeStream(io.RawIOBase):
    """`read(start, stop)` fetches a part of a file of `size` bytes, whose `head` is at hand.

    An `eager` stream is known to be read to its end, so it starts with all that it may have in flight.
    """

    def __init__(
        self, read: Callable[[int, int], bytes], size: int, head: bytes = b"", eager: bool = False
    ) -> None:
        self._parts: deque[tuple[int, int, Future[bytes]]] = deque()  # those that follow `_part`, end to end
        self._closing = Event()
        self._read, self.size = read, size
        self._part, self._part_start = memoryview(head), 0
        self._offset = self._run_start = 0  # the second is where the present run of reads began
        self._pid, self._least = os.getpid(), MOST_AHEAD // 2 if eager else CHUNK

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = max(0, offset + (0, self._offset, self.size)[whence])
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self.size), b""))

    def _take(self, most: int) -> memoryview:
        if most and self._offset < self.size and not 0 <= self._offset - self._part_start < len(self._part):
            self._advance(most)
        data = self._part[max(0, self._offset - self._part_start) :][:most]
        self._offset += len(data)
        return data

    def _advance(self, wanted: int) -> None:
        """Make `_part` the one that holds the offset."""
        check_wanted()
        parts, offset = self._parts, self._offset
        if self._pid != os.getpid():  # the threads that were to fetch them are gone
            self._pid, self._closing = os.getpid(), Event()
            parts.clear()
        end = parts[-1][1] if parts else self._part_start + len(self._part)
        if not self._part_start <= offset <= end:
            self._run_start = offset
        while parts and not parts[0][0] <= offset < parts[0][1]:
            parts.popleft()[2].cancel()
        _reading.add(self)
        growth = _GROWTH_AFTER_SEEK if self._run_start else _GROWTH_FROM_START
        window = max(wanted, CHUNK if self._run_start else self._least, growth * (offset - self._run_start))
        window = min(window, MOST_AHEAD, max(CHUNK, MOST_AHEAD_IN_ALL // len(_reading)))
        size = min(_LARGEST_PART, max(CHUNK, window // 4))
        errand = present_errand()._replace(cancelled=self._closing)
        start = parts[-1][1] if parts else offset
        while start < self.size and start + size <= offset + window:
            stop = min(start + size, self.size)
            parts.append((start, stop, REQUESTS.submit(errand.run, self._read, start, stop)))
            start = stop
        self._part, start = memoryview(parts[0][2].result()), parts.popleft()[0]
        self._part_start = start
        if not parts:
            _reading.discard(self)

    def close(self) -> None:
        if self._parts and self._pid == os.getpid():
            self._closing.set()
        self._parts.clear()
        self._part = memoryview(b"")
        _reading.discard(self)
        super().close()
