"""Files that are in use. Each process that uses one holds a shared lock, which ends with the process."""

from __future__ import annotations

import errno
import os
import sys
from contextlib import suppress
from typing import Any

# Beside a held file. Its bytes are locked one by one, by those who are making the item of that number.
CLAIMS = ".claims"


def locks() -> Any:
    """The module `fcntl`, which Windows lacks."""
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "Windows has no shared locks on files")
    import fcntl

    return fcntl


def is_alone(descriptor: int) -> bool:
    """Whether nobody else holds the file. If so, others wait until this one calls `hold` or closes it."""
    try:
        locks().flock(descriptor, locks().LOCK_EX | locks().LOCK_NB)
    except BlockingIOError:
        return False
    return True


def hold(descriptor: int) -> None:
    locks().flock(descriptor, locks().LOCK_SH)


def remove(path: str) -> None:
    for each in (path, path + CLAIMS):
        with suppress(OSError):
            os.unlink(each)


def remove_unless_held(path: str) -> bool:
    """Remove a file that nobody uses, and return whether it is gone. Removing another would free no space."""
    if path.endswith(CLAIMS):  # it has no bytes, and goes with its file
        return False
    with suppress(OSError), open(path, "rb") as file:
        if is_alone(file.fileno()):
            remove(path)
    return not os.path.exists(path)
