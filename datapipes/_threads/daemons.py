"""Threads for users' code that never keep the interpreter from exiting.

Python abandons a daemon thread at exit wherever it is, which can abort the process if that is inside a C++
library. So these are first told to stop, and get a moment to finish their call.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.thread import BrokenThreadPool
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from datapipes._threads.devices import with_callers_device
from datapipes._threads.watchdog import on_behalf

GRACE_SECONDS = 1.0  # for a call in progress. A thread that is stuck for longer is left behind
_running: dict[threading.Thread, Callable[[], None]] = {}  # with the way to stop each
_works_for: dict[int, int] = {}  # for each of them, the thread that started it or its first forebear


def start_daemon(name: str, work: Callable[[], None], stop: Callable[[], None]) -> threading.Thread:
    """Run `work` on a new thread. `stop` must not wait, and is called if it still runs at exit."""
    work, starter = with_callers_device(on_behalf(work)), threading.get_ident()
    starter = _works_for.get(starter, starter)

    def run() -> None:
        _running[thread], _works_for[threading.get_ident()] = stop, starter
        try:
            work()
        finally:
            _running.pop(thread, None)
            _works_for.pop(threading.get_ident(), None)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def helpers_of(thread: int) -> list[int]:
    """The threads that `thread` has started here, and those that they have."""
    return [helper for helper, starter in _works_for.copy().items() if starter == thread]


def join_briefly(threads: Iterable[threading.Thread]) -> None:
    """Give threads that were told to stop `GRACE_SECONDS`, all together."""
    deadline = time.monotonic() + GRACE_SECONDS
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            with suppress(RuntimeError):  # the interpreter is ending, and has stopped it
                thread.join(max(0, deadline - time.monotonic()))


@atexit.register
def _stop_all() -> None:
    running = _running.copy()
    for stop in running.values():
        stop()
    join_briefly(running)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
    os.register_at_fork(after_in_child=_works_for.clear)


def check_not_forked(pid: int) -> None:
    """Call it before waiting for a thread that process `pid` started. A fork copies no thread."""
    if pid != os.getpid():
        raise RuntimeError("This pass began in another process, before a fork. Call iter() again.")


class DaemonExecutor(ThreadPoolExecutor):
    """A thread pool that waits for no call when it is shut down. Python's own waits for all, at exit too.

    It is a subclass because an event loop takes no other executor. One thread submits.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
    ) -> None:
        super().__init__(max_workers, thread_name_prefix or "datapipes-pool", initializer, initargs)
        self._initialize = lambda: initializer and initializer(*initargs)
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._started, self._stopped = 0, False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, lambda: fn(*args, **kwargs)))
        if self._stopped:
            future.cancel()
        elif self._started < self._max_workers and not self._idle.acquire(blocking=False):
            start_daemon(f"{self._thread_name_prefix}_{self._started}", self._serve, self.shutdown)
            self._started += 1
        return future

    def _serve(self) -> None:
        failure = None
        try:
            self._initialize()
        except BaseException as error:
            failure = error
        while (call := self._calls.get()) is not None:
            _complete(*call, failure)
            del call  # its item and result may be large
            self._idle.release()
        self._calls.put(None)  # for the next thread

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = True) -> None:
        self._stopped = True
        with suppress(Empty):
            while call := self._calls.get_nowait():
                call[0].cancel()
        self._calls.put(None)


def _complete(future: Future[Any], call: Callable[[], Any], failure: BaseException | None) -> None:
    if future.set_running_or_notify_cancel():
        try:
            if failure is not None:
                raise BrokenThreadPool(f"The pool's initializer raised {failure!r}.") from failure
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
