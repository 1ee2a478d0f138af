"""Two things that a forked worker must not share with the training process.

The position in a file that is open for reading: a dataset that opened its file in `__init__` would seek in
one worker, and read from where another has just sought. This works on descriptors, so it covers zip and tar
archives and C libraries too. It needs Linux's `/proc`.

The lock of a global generator: a thread that is drawing at the moment of the fork does not exist in the
worker, so its lock would stay taken, and the worker would hang when it first seeds that generator.
"""

from __future__ import annotations

import os
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

_FOLDER = "/proc/self/fd"
_WAIT_SECONDS = 1
_forking = threading.local()


@contextmanager
def forking_a_worker() -> Iterator[None]:
    """For a process that this thread forks inside the block."""
    # Noted before the fork: this process may read on while the child starts.
    _forking.positions = _positions() if sys.platform == "linux" and os.path.isdir(_FOLDER) else {}
    try:
        yield
    finally:
        _forking.positions = None


def _positions() -> dict[int, tuple[os.stat_result, int, int]]:
    import fcntl

    found = {}
    for descriptor in map(int, os.listdir(_FOLDER)):
        with suppress(OSError):  # closed meanwhile
            flags, status = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(status.st_mode):
                found[descriptor] = status, flags & ~os.O_NOFOLLOW, os.lseek(descriptor, 0, os.SEEK_CUR)
    return found


def _reopen() -> None:
    positions, _forking.positions = getattr(_forking, "positions", None) or {}, None
    for descriptor, (status, flags, position) in positions.items():
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                own = os.open(f"{_FOLDER}/{descriptor}", flags)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def _wait_for_draw() -> None:
    if getattr(_forking, "positions", None) is not None:
        torch.default_generator.get_state()  # it keeps the GIL, which that thread needs for its next draw


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_draw, after_in_child=_reopen)


def free_generator_locks() -> None:
    """In a forked worker. If torch's is taken all the same, the worker ends, and another is started."""
    np.random.get_bit_generator().lock._at_fork_reinit()  # type: ignore[attr-defined]
    handler = signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_WAIT_SECONDS)
    torch.default_generator.get_state()
    signal.alarm(0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
