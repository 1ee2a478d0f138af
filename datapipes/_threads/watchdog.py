"""The time-out for users' code that runs in the training process.

That code stays on the thread that asked for the batch, since it may hold a connection of that thread's or
draw from the global generators. So a second thread looks now and then whether the first has made progress,
and interrupts it if not, as Ctrl-C would. That takes a signal, which only the main thread can get. Of any
other thread the stack is logged, and the error comes when its call returns.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_log = logging.getLogger("datapipes")
_LOOKS = 8  # in one time-out, so it comes at most an eighth late
_AGAIN_SECONDS = 2.0  # between interrupts of code that catches them; enough for our own cleaning up
# The real-time signals have no meaning of their own, and programs count them from the lowest.
if hasattr(signal, "SIGRTMAX"):
    _SIGNALS = list(range(signal.SIGRTMAX - 2, signal.SIGRTMIN, -1))
else:
    _SIGNALS = [signal.SIGURG] if hasattr(signal, "SIGURG") else []


class Stuck(BaseException):
    """Unwinds stuck code, and reaches the user as a `TimeoutError`. `on_error` and retries let it pass."""

    def __str__(self) -> str:
        return "it made no progress within the time-out"


class _ThisThread(threading.local):
    watchdog: Watchdog | None = None  # that counts this thread's progress
    timeout: float | None = None  # of the service whose worker it is


_this_thread = _ThisThread()
_watchdogs: weakref.WeakSet[Watchdog] = weakref.WeakSet()
_helps: weakref.WeakKeyDictionary[threading.Thread, Watchdog] = weakref.WeakKeyDictionary()


class Watchdog:
    """Limits how long the calls of one thread at a time may go without `progress()`."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._reset()
        _watchdogs.add(self)

    def _reset(self) -> None:
        self.moved = False  # since the last look
        self.waiting: set[int] = set()  # the threads that are inside `paused()`
        self._watched: int | None = None  # the thread that is inside `call`
        self._stack: str | None = None  # where it was, once its time is up
        self._looker: threading.Thread | None = None
        self._closed, self._firing = threading.Event(), threading.Lock()

    def call(self, work: Callable[..., T], *args: Any) -> T:
        """`work(*args)`, or a `TimeoutError`."""
        if self._seconds is None or self._watched is not None:
            return work(*args)
        if self._looker is None:
            self._start()
        outer = _this_thread.watchdog
        try:
            try:
                _this_thread.watchdog, self.moved = self, True
                self._watched = threading.get_ident()
                return work(*args)
            finally:
                self._watched = None
                if self._stack is not None:
                    self._let_last_interrupt_land()
        finally:
            _this_thread.watchdog = outer
            if self._stack is not None:  # even if the code caught the interrupt, and made something up
                raise self._expired() from None

    def _let_last_interrupt_land(self) -> None:
        with self._firing:
            progress()  # Python delivers it when a function begins

    def _expired(self) -> TimeoutError:
        stack, self._stack, self._watched = self._stack, None, None
        return TimeoutError(
            f"The pipeline's code in the training process made no progress for {self._seconds:g} s. If that "
            f"work is just slow, raise timeout=. Its stack:\n{stack}"
        )

    def _start(self) -> None:
        _take_a_signal()
        looker = threading.Thread(target=self._look, name="dataloader2-watchdog", daemon=True)
        looker.start()
        self._looker = looker

    def _look(self) -> None:
        """Counts looks and not seconds, so that the time in which a job is suspended does not count."""
        assert self._seconds is not None
        pause, still = min(self._seconds / _LOOKS, threading.TIMEOUT_MAX), 0
        while not self._closed.wait(pause if self._stack is None else _AGAIN_SECONDS):
            moved, self.moved, thread = self.moved, False, self._watched
            if thread is None or self.waiting or (moved and self._stack is None):
                still = 0
            elif (still := still + 1) >= _LOOKS:
                self._interrupt(thread, report=still == _LOOKS + 1)

    def _interrupt(self, thread: int, report: bool) -> None:
        stack = self._stack or self._stacks(thread)
        if stack is None:
            return
        if report:
            _log.error("The pipeline is past its time-out, in code that cannot be interrupted:\n%s", stack)
        with self._firing:
            if self._watched != thread or (self.moved and self._stack is None):
                return
            self._stack = stack
            ours = [number for number in _SIGNALS if signal.getsignal(number) is _on_signal]
            if ours and thread == threading.main_thread().ident:
                signal.pthread_kill(thread, ours[0])

    def _stacks(self, thread: int) -> str | None:
        """Of `thread` and those that work for it. None while one of them is stopped in a debugger."""
        frames = sys._current_frames()
        helpers = [each.ident for each in threading.enumerate() if _helps.get(each) is self]
        stacks = [traceback.extract_stack(frames[each]) for each in (thread, *helpers) if each in frames]
        if any(os.path.basename(frame.filename) == "bdb.py" for stack in stacks for frame in stack):
            return None
        return "A thread that works for it:\n".join("".join(stack.format()) for stack in stacks)

    def close(self) -> None:
        self._closed.set()
        if self._looker is not None and self._looker is not threading.current_thread():
            self._looker.join(_AGAIN_SECONDS)


NO_WATCHDOG = Watchdog(None)


def _on_signal(*_: object) -> None:
    main = threading.get_ident()
    if any(each._stack is not None and each._watched == main for each in list(_watchdogs)):
        raise Stuck


def _take_a_signal() -> None:
    """Handle one signal that nobody else does. Only the main thread may, and only it needs to."""
    for number in _SIGNALS:
        if signal.getsignal(number) in (_on_signal, signal.SIG_DFL):
            with suppress(ValueError, OSError):
                signal.signal(number, _on_signal)
            return


def _forget_threads() -> None:
    _this_thread.watchdog = None
    for watchdog in list(_watchdogs):
        watchdog._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def progress() -> None:
    """Start the time-out of the present call afresh."""
    if (watchdog := _this_thread.watchdog) is not None:
        watchdog.moved = True


class paused:
    """Stops the clock for a wait with a limit of its own. Inside one, `paused(False)` starts it again."""

    __slots__ = ("_before", "_on")

    def __init__(self, on: bool = True) -> None:
        self._on = on

    def __enter__(self) -> None:
        self._before = _set_waiting(self._on)

    def __exit__(self, *exception: object) -> None:
        _set_waiting(self._before)


def _set_waiting(on: bool) -> bool:
    if (watchdog := _this_thread.watchdog) is None:
        return False
    thread, waiting = threading.get_ident(), watchdog.waiting
    before, watchdog.moved = thread in waiting, True
    (waiting.add if on else waiting.discard)(thread)
    return before


def present_watchdog() -> Watchdog:
    """The watchdog of the present call, for later calls that belong to the same work."""
    return _this_thread.watchdog or NO_WATCHDOG


def present_timeout() -> float | None:
    """The time-out of the service for which this thread works, if there is one."""
    watchdog = _this_thread.watchdog
    return _this_thread.timeout if watchdog is None else watchdog._seconds


def work_within(timeout: float | None) -> None:
    """Called on a worker's thread. The training process keeps that time itself."""
    _this_thread.timeout = timeout


def on_behalf(work: Callable[[], None]) -> Callable[[], None]:
    """`work`, for another thread, whose progress and pauses count as those of the present call."""
    watchdog, timeout = _this_thread.watchdog, _this_thread.timeout

    def run() -> None:
        work_within(timeout)
        if watchdog is not None:
            _this_thread.watchdog = _helps[threading.current_thread()] = watchdog
        work()

    return run
