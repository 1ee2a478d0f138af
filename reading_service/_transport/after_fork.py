"""Keeps a forked worker from hanging on the lock of a global generator.

A thread of the training process may be drawing at the moment of the fork. It does not exist in the worker,
so its lock would stay taken, and the worker would hang when it first seeds that generator.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_WAIT_SECONDS = 1
_forking = threading.local()


@contextmanager
def between_draws() -> Iterator[None]:
    """A fork by this thread inside the block waits for another thread's draw from torch's generator."""
    _forking.waits = True
    try:
        yield
    finally:
        _forking.waits = False


def _wait_for_draw() -> None:
    if getattr(_forking, "waits", False):
        torch.default_generator.get_state()  # it keeps the GIL, which that thread needs for its next draw


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_draw)


def free_generator_locks() -> None:
    """In a forked worker. If torch's is taken all the same, the worker ends, and another is started."""
    np.random.get_bit_generator().lock._at_fork_reinit()  # type: ignore[attr-defined]
    handler = signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_WAIT_SECONDS)
    torch.default_generator.get_state()
    signal.alarm(0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
