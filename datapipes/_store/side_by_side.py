"""Work that waits on servers, done on several threads."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from heapq import heappop, heappush
from itertools import count, islice
from typing import Any, TypeVar

from datapipes._store.outages import present_errand
from datapipes._threads.daemons import GRACE_SECONDS, start_daemon
from datapipes._threads.watchdog import progress

T = TypeVar("T")
U = TypeVar("U")

# With 30 ms for each, so many requests in flight are about what one core can handle.
MOST_REQUESTS = 48
ARRIVALS = count(1)


class Crew:
    """Up to `most` threads, which start when there is work and end when there is none."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.forget()

    def forget(self) -> None:
        """A fork copies no thread."""
        self._lock = threading.Lock()
        self._calls: list[tuple[int, int, Any]] = []  # a heap, by their errands' turns and then by arrival
        self._threads = 0

    def submit(self, work: Callable[..., U], *arguments: Any) -> Future[U]:
        future: Future[U] = Future()
        errand = present_errand()
        with self._lock:
            heappush(self._calls, (errand.turn, next(ARRIVALS), (future, errand, work, arguments)))
            if self._threads == self._most:
                return future
            self._threads += 1
        start_daemon("datapipes-fetch", self._serve, lambda: None)
        return future

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._threads -= 1
                    return
                call = heappop(self._calls)[2]
            _complete(*call)
            del call  # its result may be large


def _complete(future: Future[Any], errand: Any, work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(errand.run(work, *arguments))
        except BaseException as error:
            future.set_exception(error)


# For single requests, which never wait for this crew themselves. It bounds those in flight.
REQUESTS = Crew(MOST_REQUESTS)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=REQUESTS.forget)


def in_order(crew: Crew, function: Callable[[T], U], items: Iterable[T], ahead: int) -> Iterator[U]:
    """`map` on a crew, with so many calls begun and not yet delivered."""
    calls = (crew.submit(function, item) for item in items)
    begun = deque(islice(calls, ahead))
    try:
        while begun:
            result = begun.popleft().result()
            progress()  # a time-out is for one item, not for all
            begun.extend(islice(calls, 1))
            yield result
    finally:
        wait([call for call in begun if not call.cancel()], GRACE_SECONDS)


def on_threads(
    function: Callable[[T], U], items: Sequence[T], worth_it: bool = True, threads: int = 32
) -> Iterator[U]:
    """`map`, for work that waits on servers or decompresses. Only a few results are held at a time."""
    if not worth_it or len(items) < 2:
        for item in items:
            progress()
            yield function(item)
        return
    yield from in_order(Crew(threads), function, items, 4 * threads)
