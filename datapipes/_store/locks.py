"""Locks on files, which the system frees when their process dies."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_descriptors: set[int] = set()

if sys.platform == "win32":
    from filelock import FileLock, Timeout

    @contextmanager
    def file_lock(path: str, waits: bool = True) -> Iterator[bool]:
        try:
            held = FileLock(path).acquire(-1 if waits else 0, 0.005)
        except Timeout:
            yield False
        else:
            with held:
                yield True

else:
    import fcntl

    @contextmanager
    def file_lock(path: str, waits: bool = True) -> Iterator[bool]:
        """Gives whether the lock is ours. Where the file system has no locks, all go ahead.

        `filelock` takes ten times as long, more than it takes to fetch a small chunk, and it polls.
        """
        _descriptors.add(descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
                is_ours = True
            except OSError as error:
                if not (is_ours := error.errno in _NO_LOCKS) and not isinstance(error, BlockingIOError):
                    raise
            yield is_ours
        finally:
            if descriptor in _descriptors:
                with suppress(OSError):  # a child that was forked just after the opening may have a copy
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
                _descriptors.remove(descriptor)
                os.close(descriptor)

    def _let_go() -> None:
        """A child's copy of a descriptor would keep its parent's lock."""
        while _descriptors:
            os.close(_descriptors.pop())

    os.register_at_fork(after_in_child=_let_go)
