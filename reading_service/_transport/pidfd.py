"""Linux's descriptors of processes, which become readable when the process ends.

conda's Pythons lack `os.pidfd_open` and `signal.pidfd_send_signal`, so these make the system calls.
"""

from __future__ import annotations

import ctypes
import os

_SEND_SIGNAL, _OPEN = 424, 434  # the same on x86, Arm, POWER and RISC-V


def _call(*arguments: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_process(pid: int) -> int:
    """Raises OSError before Linux 5.3."""
    return _call(_OPEN, pid, 0)


def send_signal(descriptor: int, number: int) -> None:
    _call(_SEND_SIGNAL, descriptor, number, 0, 0)
