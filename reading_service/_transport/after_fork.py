"""Frees the locks of the global generators in a forked worker.

A thread of the training process may have been drawing at the moment of the fork. It does not exist in the
worker, so its lock would stay taken, and the worker would hang when it first seeds that generator.
"""

from __future__ import annotations

import ctypes
import sys

import numpy as np
import torch

# In torch's C++ generator, the mutex follows the table of virtual functions and the reference counts.
_MUTEX_OFFSET, _MUTEX_BYTES = 16, 40
# Add a version only when the test that forks while another thread draws has passed on it.
_TESTED_TORCH = ("2.6.", "2.13.", "2.16.")


def free_generator_locks() -> None:
    np.random.get_bit_generator().lock._at_fork_reinit()  # type: ignore[attr-defined]
    if sys.platform != "linux" or not torch.__version__.startswith(_TESTED_TORCH):
        return
    # torch has no call for this. Write only where a new generator shows a free mutex, and ours a taken one.
    fresh = torch.Generator()
    theirs, ours = (each._cdata + _MUTEX_OFFSET for each in (fresh, torch.default_generator))  # type: ignore[attr-defined]
    known_layout = ctypes.string_at(theirs, _MUTEX_BYTES) == bytes(_MUTEX_BYTES)
    if known_layout and ctypes.c_int.from_address(ours).value in (1, 2):
        ctypes.memset(ours, 0, _MUTEX_BYTES)
