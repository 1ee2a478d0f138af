"""Gives a forked worker a position of its own in each file that is open for reading.

After a fork both processes move one position. A dataset that opened its file in `__init__` would seek in one
worker, and read from where another has just sought. This works on descriptors, so it covers zip and tar
archives and C libraries too. It needs Linux's `/proc`.
"""

from __future__ import annotations

import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_FOLDER = "/proc/self/fd"
_forking = threading.local()


@contextmanager
def own_file_positions() -> Iterator[None]:
    """For a process that this thread forks inside the block."""
    # Noted before the fork: this process may read on while the child starts.
    _forking.positions = _positions() if sys.platform == "linux" and os.path.isdir(_FOLDER) else {}
    try:
        yield
    finally:
        _forking.positions = {}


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
    positions, _forking.positions = getattr(_forking, "positions", {}), {}
    for descriptor, (status, flags, position) in positions.items():
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                own = os.open(f"{_FOLDER}/{descriptor}", flags)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reopen)
