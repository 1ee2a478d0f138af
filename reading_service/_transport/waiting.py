"""Waits for any number of connections and processes, on every system."""

from __future__ import annotations

import itertools
import math
import sys
import time
from multiprocessing import connection
from typing import Any

# Before Python 3.13, one wait on Windows takes at most 63 handles, and some are Python's own.
_MOST_HANDLES = 60
# How long one group of handles is waited for before the others are looked at again.
_TURN_SECONDS = 0.002


def wait_for_any(objects: list[Any], timeout: float | None) -> list[Any]:
    """`multiprocessing.connection.wait`, without its limit on the number of objects."""
    if len(objects) <= _MOST_HANDLES or sys.platform != "win32" or sys.version_info >= (3, 13):
        return connection.wait(objects, timeout)
    groups = [objects[start : start + _MOST_HANDLES] for start in range(0, len(objects), _MOST_HANDLES)]
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    turns = itertools.cycle(groups)
    while True:
        ready = [each for group in groups for each in connection.wait(group, 0)]
        if ready or (left := deadline - time.monotonic()) <= 0:
            return ready
        connection.wait(next(turns), min(left, _TURN_SECONDS))
