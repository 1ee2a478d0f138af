"""Files that are in use. Each process that uses one holds a shared lock, which ends with the process."""

from __future__ import annotations

import errno
import os
import sys
from contextlib import suppress
from typing import Any


def locks() -> Any:
    """The module `fcntl`, which Windows lacks."""
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "Windows has no shared locks on files")
    import fcntl

    return fcntl


def hold(descriptor: int) -> None:
    locks().flock(descriptor, locks().LOCK_SH)


def remove_unless_held(path: str) -> bool:
    """Remove a file that nobody uses, and return whether it is gone. Removing another would free no space."""
    with suppress(OSError), open(path, "rb") as file:
        locks().flock(file, locks().LOCK_EX | locks().LOCK_NB)
        os.unlink(path)
    return not os.path.exists(path)
