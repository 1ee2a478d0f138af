"""Finds the lines of users' code that take the time, by looking at the stacks of busy threads.

One thread per process looks, and only while some thread is inside `Profile.call`. It sends no signal and
sets no trace function, so the code that it watches runs as ever. It needs the GIL, which would skew its
samples in two ways:

- Python hands the GIL over only after 5 ms, and Linux a busy core after about 1 ms, so a sample would slide
  to the next read or sleep. The thread therefore shortens both waits.
- A C call that holds the GIL delays the sample until it returns, when its line is still the current one.
  So a sample also stands for the time by which it is late. The pauses are exponential, which makes that
  estimate fair, and keeps them from falling into step with the code.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import gc
import os
import platform
import random
import struct
import sys
import sysconfig
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from datapipes._threads.daemons import helpers_of

T = TypeVar("T")
Line = tuple[str, int, str]  # file, number and function
OWN_WORK: Line = ("", 0, "")  # stands for all time in which the loader ran nobody else's code

_MEAN_PAUSE = 0.004
# Python's switch interval while the sampler waits for the GIL, and while it reads the stacks.
_TAKING_SECONDS, _KEEPING_SECONDS = 0.000003, 0.005
_LINGER_SECONDS = 0.5  # with nothing to watch, before the thread ends
# Their lines say nothing to a user. torch is here for wrappers such as `Subset`.
_PLUMBING = {"dataloader2", "datapipes", "reading_service", "torch"}
_PR_SET_TIMERSLACK = 29
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # Linux's numbers for a call that glibc long did not wrap
_SHORTEST_SLICE = 100_000  # nanoseconds
_lock = threading.RLock()


class Profile:
    """The seconds that one loader, or one of its workers, was seen to spend on each line."""

    def __init__(self) -> None:
        self.on = False  # the user has asked for it
        self._seconds: defaultdict[Line, float] = defaultdict(float)

    def call(self, work: Callable[..., T], *args: Any, only_waits: bool = False) -> T:
        """`work(*args)`, sampled. If it `only_waits` for workers outside users' code, that is left out."""
        thread, watched = threading.get_ident(), _sampler.watched
        outer = watched.get(thread)
        try:
            _sampler.watch(thread, _Watch(self, sys._getframe(), only_waits))
            return work(*args)
        finally:
            if outer is None:
                watched.pop(thread, None)
            else:
                watched[thread] = outer

    def add(self, seconds: Mapping[Line, float]) -> None:
        with _lock:
            for line, more in seconds.items():
                self._seconds[line] += more

    def read(self, clear: bool = False) -> dict[Line, float]:
        with _lock:
            seconds = dict(self._seconds)
            if clear:
                self._seconds.clear()
        return seconds


class _Watch(NamedTuple):
    profile: Profile
    entry: FrameType  # the frames above it are the training loop's
    only_waits: bool


class _Frame(NamedTuple):
    module: str
    line: Line


class _Author(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    PLUMBING = enum.auto()


@functools.lru_cache(maxsize=4096)
def _author(module: str, file: str) -> _Author:
    if module.partition(".")[0] in _PLUMBING:
        return _Author.PLUMBING
    if {"site-packages", "dist-packages"}.intersection(PurePath(file).parts):
        return _Author.LIBRARY
    generated = file.startswith("<frozen") or (file == "<string>" and module != "__main__")
    standard = PurePath(file).is_relative_to(sysconfig.get_path("stdlib"))
    return _Author.PLUMBING if generated or standard else _Author.USER


def _charged(stack: list[_Frame]) -> Line:
    """The user's innermost line. Failing that, the innermost of the package that the loader called."""
    packages: dict[str, Line] = {}
    called = None
    for module, line in stack:
        author = _author(module, line[0])
        if author is _Author.USER:
            return line
        if author is _Author.LIBRARY:
            called = packages.setdefault(module.partition(".")[0], line)
    return called or OWN_WORK


def _stack(frame: FrameType | None, entry: FrameType | None) -> list[_Frame]:
    """The frames below `entry`, innermost first. None at all if the thread has left it since."""
    stack = []
    while frame is not entry:
        if frame is None:
            return []
        code, names = frame.f_code, frame.f_globals
        file = code.co_filename
        if file == "<dynamic-code>":  # cloudpickle has sent this function
            file = str(names.get("__file__", file))
        line = file, frame.f_lineno or code.co_firstlineno, code.co_name
        stack.append(_Frame(str(names.get("__name__")), line))
        frame = frame.f_back
    return stack


def _wake_punctually() -> None:
    """Ask Linux for exact timers and a short time slice for this thread. Neither needs a privilege."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1), 0, 0, 0)
        if sys.maxsize > 2**32 and (call := _SCHED_SETATTR.get(platform.machine())):
            policy, nice = os.sched_getscheduler(0), os.getpriority(os.PRIO_PROCESS, 0)
            libc.syscall(call, 0, struct.pack("IIQiIQQQ", 48, policy, 0, nice, 0, _SHORTEST_SLICE, 0, 0), 0)


class _Sampler:
    def __init__(self) -> None:
        self.watched: dict[int, _Watch] = {}  # by thread
        self._usual_switch: float | None = None  # None while no thread looks
        self._last_watch = 0.0

    def watch(self, thread: int, watch: _Watch) -> None:
        with _lock:
            self.watched[thread], self._last_watch = watch, time.monotonic()
            if self._usual_switch is None:
                self._usual_switch = sys.getswitchinterval()
                with suppress(RuntimeError):  # with no thread to be had, the batches matter more
                    threading.Thread(target=self._run, name="dataloader2-profile", daemon=True).start()

    def stop(self) -> None:
        if self._usual_switch is not None:
            sys.setswitchinterval(self._usual_switch + 1e-7)  # Python rounds down to microseconds
        self._usual_switch = None

    def _run(self) -> None:
        _wake_punctually()
        draws = random.Random()  # not the global generator, which decides the data
        while True:
            pause = draws.expovariate(1 / _MEAN_PAUSE)
            sys.setswitchinterval(_TAKING_SECONDS)
            due = time.perf_counter() + pause
            time.sleep(pause)
            sys.setswitchinterval(_KEEPING_SECONDS)
            with _lock:
                if self.watched:
                    self._sample(_MEAN_PAUSE + max(0.0, time.perf_counter() - due))
                elif time.monotonic() - self._last_watch > _LINGER_SECONDS:
                    return self.stop()

    def _sample(self, seconds: float) -> None:
        for profile, stack, only_waits in self._stacks():
            line = _charged(stack)
            if line is not OWN_WORK or (stack and not only_waits and stack[0].module != "threading"):
                profile.add({line: seconds})

    def _stacks(self) -> list[tuple[Profile, list[_Frame], bool]]:
        """Of the watched threads, and of those that stages such as `prefetch` have started for them."""
        collects = gc.isenabled()
        gc.disable()  # in Python 3.11, a collection while frames are being read can deadlock
        try:
            frames, watched = sys._current_frames(), self.watched.copy()
            return [
                (watch.profile, _stack(frames.get(thread), watch.entry), watch.only_waits)
                for thread, watch in watched.items()
            ] + [
                (watch.profile, _stack(frames.get(helper), None), True)
                for thread, watch in watched.items()
                for helper in helpers_of(thread)
            ]
        finally:
            if collects:
                gc.enable()


_sampler = _Sampler()


def _start_afresh() -> None:
    global _sampler
    _sampler.stop()
    _sampler = _Sampler()
    _lock.release()


if hasattr(os, "register_at_fork"):  # the lock keeps a fork out of the moment in which the collector is off
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_start_afresh)
