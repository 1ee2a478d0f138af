"""A gloo group for small messages, beside the user's own groups and unknown to them.

`torch.distributed.new_group` is no option: it needs every rank of the world, and shifts the names of the
user's later groups.
"""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from datapipes._random.seeds import derive
from datapipes._threads.watchdog import paused
from datapipes._torch_shim import default_store

_JOIN_PAUSE = 0.002  # seconds between two looks for ranks that want to join, at first
_LAST_WAIT = timedelta(seconds=1)  # for a message that is still under way when its group ends


def has_process_group() -> bool:
    """Whether there is one. Raises if the launcher has started several ranks and there is none."""
    if dist.is_available() and dist.is_initialized():
        return True
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise RuntimeError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group, so every rank would "
            "act as the only one. Call torch.distributed.init_process_group() first."
        )
    return False


class SideGroup:
    """Connects the global ranks `members`, and waits for no other. Raises `RuntimeError` on a time-out."""

    def __init__(self, purpose: str, members: tuple[int, ...], timeout: float) -> None:
        self.size = len(members)
        store = dist.PrefixStore(f"dataloader2/{purpose}/{derive(*members)}", default_store())
        place, limit = members.index(dist.get_rank()), timedelta(seconds=timeout)
        with paused():
            self.generation = _join(store, limit) if place else _invite(store, self.size - 1, timeout)
            own = dist.PrefixStore(f"group/{self.generation}", store)
            self._group: Any = dist.ProcessGroupGloo(own, place, self.size, limit)
        self._last: list[Any] = []
        weakref.finalize(self, _let_go, self._group, self._last, os.getpid())

    def gather(self, row: bytearray) -> tuple[Any, np.ndarray[Any, Any]]:
        """Start an all-gather. Returns its work, and the table that it fills with a row for each member."""
        table = torch.empty((self.size, len(row)), dtype=torch.uint8, device="cpu")
        work = self._group.allgather([list(table.unbind())], [torch.frombuffer(row, dtype=torch.uint8)])
        self._last[:] = [work]
        return work, table.numpy()


def _invite(store: Any, guests: int, timeout: float) -> int:
    """Hand a new number to the other members.

    torchrun's store outlives a restart, with the keys and counts of ranks that died at any point. So each
    member takes a ticket, and believes only the answer to that.
    """
    generation, start = store.add("generations", 1), time.monotonic()
    while store.add(f"joined/{generation}", 0) < guests:
        for ticket in range(store.add("answered", 0), store.add("tickets", 0)):
            store.set(f"answer/{ticket + 1}", str(generation))
            store.add("answered", 1)
        if (waited := time.monotonic() - start) > timeout:
            raise RuntimeError(f"Not all ranks came within {timeout} s.")
        time.sleep(min(_JOIN_PAUSE + waited / 10, 0.2))
    return int(generation)


def _join(store: Any, limit: timedelta) -> int:
    key = f"answer/{store.add('tickets', 1)}"
    store.wait([key], limit)
    generation = int(store.get(key))
    store.add(f"joined/{generation}", 1)
    return generation


def _let_go(group: Any, last: list[Any], pid: int) -> None:
    """A gloo group's destructor waits for its messages, which would keep a failed rank from exiting."""
    if os.getpid() == pid:  # a forked child has none of the group's threads to wait for
        for work in last:
            with suppress(RuntimeError):
                work.wait(_LAST_WAIT)
        if all(work.is_completed() for work in last):
            return
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
