"""Memory that is used again once the last array on it has died: fresh pages are a large batch's main cost."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
ALIGNMENT = 64  # what torch gives its own tensors

# Below this the system's allocator reuses memory by itself.
_RECYCLED_FROM = 1 << 19
_KEPT = 16  # idle buffers per thread
_LARGEST_HEAP_BLOCK = 31 << 20  # glibc learns nothing from one of 32 MiB or more


class _Lease:
    """The base of every array on a piece of memory, so it dies with the last of them."""

    __slots__ = ("__array_interface__", "__weakref__", "_watch")

    def __init__(self, address: int, nbytes: int, give_back: Callable[[Any], Any], token: Any) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }
        # The callback is all C. Python code, as in a `__del__`, would swallow a Ctrl-C that landed in it.
        self._watch = weakref.ref(self, functools.partial(next, map(give_back, [token])))


def lease(address: int, nbytes: int, give_back: Callable[[Any], Any], token: Any) -> Bytes:
    """An array on that memory, which `token` must keep alive. `give_back(token)` may run on any thread."""
    return np.asarray(_Lease(address, nbytes, give_back, token))


def keep_heap_for(nbytes: int) -> None:
    """Have glibc keep the memory of one batch's samples for the next batch's.

    It gives free memory back to the system beyond twice the largest block that was ever freed. A reused
    buffer is never freed, so every sample would be on fresh pages. This frees one, without touching it.
    """
    np.empty(min(nbytes, _LARGEST_HEAP_BLOCK), np.uint8)


class Recycler:
    """Hands out private buffers, to so many threads."""

    def __init__(self, threads: int = 1) -> None:
        self._idle: deque[tuple[Bytes, int]] = deque(maxlen=_KEPT * threads)

    def allocate(self, nbytes: int) -> Bytes:
        if nbytes < _RECYCLED_FROM:
            return np.empty(nbytes, np.uint8)
        try:
            for _ in range(len(self._idle)):
                entry = self._idle.pop()
                if nbytes + ALIGNMENT <= len(entry[0]) <= 2 * nbytes:
                    return lease(entry[1], nbytes, self._idle.append, entry)
                self._idle.appendleft(entry)
        except IndexError:  # another thread took the last one
            pass
        buffer = np.empty(nbytes + nbytes // 8, np.uint8)  # with room for a slightly larger batch
        keep_heap_for(nbytes)
        address = -(-buffer.ctypes.data // ALIGNMENT) * ALIGNMENT
        return lease(address, nbytes, self._idle.append, (buffer, address))
