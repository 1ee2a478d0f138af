"""Work that waits on servers, done on several threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from datapipes._threads.daemons import DaemonExecutor
from datapipes._threads.watchdog import progress

T = TypeVar("T")
U = TypeVar("U")

_THREADS = 8


def on_threads(function: Callable[[T], U], items: Sequence[T], worth_it: bool = True) -> Iterator[U]:
    """`map`, for work that waits on servers or decompresses. Only a few results are held at a time."""

    def counted(item: T) -> U:
        progress()  # a time-out is for one item, not for all
        return function(item)

    if not worth_it or len(items) < 2:
        yield from map(counted, items)
        return
    with DaemonExecutor(_THREADS, "datapipes-fetch") as pool:
        for first in range(0, len(items), 8 * _THREADS):
            yield from pool.map(counted, items[first : first + 8 * _THREADS])
