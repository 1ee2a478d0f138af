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
_RECYCLED_FROM = 1 << 17
_KEPT = 16  # idle buffers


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


class Recycler:
    """Hands out private buffers, to one thread."""

    def __init__(self) -> None:
        self._idle: deque[tuple[Bytes, int]] = deque(maxlen=_KEPT)

    def allocate(self, nbytes: int) -> Bytes:
        if nbytes < _RECYCLED_FROM:
            return np.empty(nbytes, np.uint8)
        try:
            for _ in range(len(self._idle)):
                entry = self._idle.pop()
                if nbytes + ALIGNMENT <= len(entry[0]) <= 2 * nbytes:
                    return lease(entry[1], nbytes, self._idle.append, entry)
                self._idle.appendleft(entry)
        except IndexError:  # an abandoned prefetch thread took the last one
            pass
        buffer = np.empty(nbytes + nbytes // 8, np.uint8)  # with room for a slightly larger batch
        address = -(-buffer.ctypes.data // ALIGNMENT) * ALIGNMENT
        return lease(address, nbytes, self._idle.append, (buffer, address))
