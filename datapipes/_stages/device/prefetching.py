"""Reading ahead on a thread.

Each item travels with its position, so a saved state describes what was delivered, not what was read.
The thread is a daemon and stops when its pass is closed, so it never keeps a script from ending.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, Cursor
from datapipes._core.position import Position
from datapipes._core.stage import TransparentStage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import Origin
from datapipes._threads.daemons import check_not_forked, join_briefly, start_daemon

T_co = TypeVar("T_co", covariant=True)

_this_thread = threading.local()


def reading_ahead() -> bool:
    """Whether the caller runs on a prefetch thread."""
    return hasattr(_this_thread, "reads_ahead")


def read_ahead(ctx: ReadContext, source: Cursor, buffer_size: int) -> Cursor:
    """`source`, which must have been opened with `ctx.threaded()`, read up to `buffer_size` items ahead."""
    ready: SimpleQueue[tuple[Any, Position, Origin, BaseException | None]] = SimpleQueue()
    room: SimpleQueue[None] = SimpleQueue()
    threads: list[threading.Thread] = []
    stopped = False
    position, origin = source.position(), None

    def produce() -> None:
        _this_thread.reads_ahead = True
        try:
            spare = buffer_size
            while not stopped:
                if not spare:
                    room.get()
                    spare = 1
                    continue
                spare -= 1
                item = next(source.items, END)
                ready.put((item, source.position(), source.origin(), None))
                if item is END:
                    return
        except BaseException as error:
            ready.put((END, None, None, error))

    def tell_to_stop() -> None:
        nonlocal stopped
        stopped = True
        room.put(None)
        ready.put((END, None, None, None))  # wakes a thread that reads us

    def stop() -> None:
        tell_to_stop()
        ctx.links.closers.discard(stop)
        join_briefly(threads)
        with suppress(Empty):  # what was read ahead may hold files or shared memory
            while True:
                ready.get_nowait()
        ready.put((END, None, None, None))

    def items() -> Iterator[Any]:
        nonlocal position, origin
        ctx.links.closers.add(stop)
        try:
            threads.append(start_daemon("datapipes-prefetch", produce, tell_to_stop))
            pid = os.getpid()
            while True:
                if ready.empty():
                    check_not_forked(pid)
                item, after, where, error = ready.get()
                if stopped:
                    raise RuntimeError("This pass was closed.")
                if error is not None:
                    raise error
                position, origin = after, where
                if item is END:
                    return
                room.put(None)
                yield item
        finally:
            if not stopped:
                stop()

    return Cursor(items(), lambda: position, lambda: origin, source.holes)


class Unpaused:
    """torchdata's controls of a thread. Ours waits when its buffer is full, and ends with its pass."""

    def pause(self) -> None:
        """Does nothing."""

    def resume(self) -> None:
        """Does nothing."""

    def shutdown(self) -> None:
        """Does nothing."""


class Prefetcher(Unpaused, TransparentStage[T_co]):
    """Read up to `buffer_size` items ahead on a background thread.

    On that thread, draws from the global generators do not repeat; those of `random_map` do.

    >>> list(Prefetcher(range(3), 2))
    [0, 1, 2]
    """

    _stage_name = "prefetch"
    _traits = Traits(Kind.TRANSPARENT, reads_ahead=True)

    def __init__(self, source_datapipe: Any, buffer_size: int = 10) -> None:
        super().__init__(source_datapipe)
        self.buffer_size = at_least(1, "buffer_size", buffer_size)

    def _detail(self) -> str:
        return str(self.buffer_size)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return read_ahead(ctx, ctx.threaded().open(self.datapipe, at, holes=True), self.buffer_size)
