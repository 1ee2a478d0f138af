"""Pieces of memory that two processes share.

On Linux they are anonymous: they count against no `/dev/shm`, and vanish with the last process that maps
them, even after `kill -9`. Elsewhere they have a name until the second process has opened them.
"""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
import torch

from reading_service._transport.recycling import lease


def has_anonymous_memory() -> bool:
    if sys.platform != "linux" or not os.path.isdir("/proc/self/fd"):
        return False
    return hasattr(os, "memfd_create") or hasattr(ctypes.CDLL(None), "memfd_create")


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("dataloader2")
    # conda's Pythons are built against a C library too old for that call, but run on newer ones.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"dataloader2", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Segment:
    """`handle` is a descriptor or a name, by which another process opens the same memory."""

    def __init__(self, size: int, handle: int | str) -> None:
        self.size, self.handle = size, handle
        self._keep: Any
        if isinstance(handle, int):
            # Python's mmap would hold a descriptor for as long as the caller keeps a batch.
            self._keep = torch.from_file(
                f"/proc/self/fd/{handle}", True, size, dtype=torch.uint8, device="cpu"
            )
            self.address = self._keep.data_ptr()
        else:
            self._attach(SharedMemory(handle))

    def _attach(self, memory: SharedMemory) -> None:
        self._keep = memory
        self.address = np.frombuffer(memory.buf, np.uint8).ctypes.data  # type: ignore[arg-type]

    @classmethod
    def create(cls, size: int, anonymous: bool, name: str | None = None) -> Segment:
        if anonymous:
            descriptor = _anonymous_file()
            try:
                os.ftruncate(descriptor, size)
                return cls(size, descriptor)
            except BaseException:
                os.close(descriptor)
                raise
        segment, memory = cls.__new__(cls), SharedMemory(name, create=True, size=size)
        segment.size, segment.handle = size, memory.name
        segment._attach(memory)
        return segment

    def array(self) -> Any:
        """All of it, as bytes."""
        return lease(self.address, self.size, id, self._keep)  # nobody waits to get it back

    def drop_handle(self, unlink: bool) -> None:
        """Keep only the mapping. The last process that needs the handle passes `unlink=True`."""
        if isinstance(self.handle, int):
            os.close(self.handle)
        elif unlink:
            with suppress(FileNotFoundError):
                self._keep.unlink()


def remove_name(name: str) -> bool:
    """Remove a segment that its dead maker never handed over, and return whether there was one."""
    if sys.platform == "win32":  # there it goes with its last handle
        return False
    import _posixshmem  # `SharedMemory` cannot open one whose maker died before giving it a size

    try:
        _posixshmem.shm_unlink(f"/{name}")
    except FileNotFoundError:
        return False
    resource_tracker.register(f"/{name}", "shared_memory")  # its maker may not have got that far
    resource_tracker.unregister(f"/{name}", "shared_memory")
    return True
