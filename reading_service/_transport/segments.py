"""Pieces of memory that two processes share.

On Linux they are anonymous: they count against no `/dev/shm`, and vanish with the last process that maps
them, even after `kill -9`. Elsewhere they have a name until the second process has opened them.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
import torch

from reading_service._transport.recycling import lease

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs; Python's mmap has no name for it
_lent_segments: weakref.WeakSet[Segment] = weakref.WeakSet()


def _before_fork() -> None:
    """A child would share the batches that are in use, and see the worker overwrite them later."""
    for segment in list(_lent_segments):
        segment._make_private()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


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


def _map_privately(address: int, size: int, descriptor: int) -> None:
    """Replace the mapping at `address` in one step, so that other threads may go on reading it."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if call(address, size, access, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Segment:
    """`handle` is a descriptor or a name, by which another process opens the same memory."""

    private = False  # it is no longer shared, so its maker must not write into it again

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

    def lend(self, batch_memory: Any) -> None:
        """Note that users' batches lie on `batch_memory`, an array over the start of this segment."""
        self._lent = weakref.ref(batch_memory), batch_memory.nbytes
        _lent_segments.add(self)

    def _make_private(self) -> None:
        """If batches lie on this memory, put a copy at its address that no other process shares."""
        memory, nbytes = self._lent
        if self.private or memory() is None:
            return
        size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        anonymous = isinstance(self.handle, int)
        with open(_anonymous_file(), "r+b") if anonymous else tempfile.TemporaryFile() as file:
            file.write(self.array()[:size])
            file.flush()
            _map_privately(self.address, size, file.fileno())
        self.private = True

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
