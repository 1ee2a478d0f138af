"""The backend of local processes, as the training process sees it. Every wait blocks; nothing polls."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import multiprocessing
import os
import pickle
import secrets
import select
import signal
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any

from reading_service._protocol.backend import WorkerBackend
from reading_service._protocol.messages import Died, Setup
from reading_service._protocol.pickling import dumps_pipeline
from reading_service._transport import segments, worker_process
from reading_service._transport.forking import forking_a_worker
from reading_service._transport.long_lists import LongLists
from reading_service._transport.segments import Segment
from reading_service._transport.slots import SlotReader
from reading_service._transport.waiting import wait_for_any
from reading_service._transport.worker_process import STACK_SIGNAL, TRAINERS_SIGNALS, as_socket

# How long a worker may take to finish its item and flush its files before it is killed.
_GRACE_SECONDS = 0.5
# Our ends of all links. A forked child must close them, or workers would not notice that we are gone.
_our_ends: weakref.WeakSet[Connection] = weakref.WeakSet()
_workers: weakref.WeakSet[Any] = weakref.WeakSet()
# While a worker's ends are still open here, another thread's fork would keep them, and so hide its death.
_starting = threading.RLock()
# A worker that ends by one of these has crashed, and was not killed from outside.
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, any signal ends a process at once
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # Linux 5.3's, the same on x86, Arm, POWER and RISC-V


def _system_call(*arguments: int) -> int:
    """Negative if it fails. conda's Pythons lack `os.pidfd_open` and `signal.pidfd_send_signal`."""
    return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)))


def _disown_workers() -> None:
    """In a forked child, whose exit would otherwise wait for the parent's workers."""
    global _starting
    _starting = threading.RLock()
    for connection in list(_our_ends):
        with suppress(OSError):
            connection.close()
    multiprocessing.process._children.difference_update(_workers)  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_workers)


def _preload_in_fork_server() -> None:
    """Have a fork server that is yet to start import torch once, which spares each worker some seconds."""
    from multiprocessing import forkserver

    modules = getattr(getattr(forkserver, "_forkserver", None), "_preload_modules", None)
    # An older server may lack our `sys.path`, and could find another copy of this library.
    wanted = ["torch", "datapipes.iter", __name__] if sys.version_info >= (3, 14) else ["torch"]
    if modules is not None:
        forkserver.set_forkserver_preload(list(dict.fromkeys([*modules, *wanted])))


class _PickledLater:
    """Pickles the pipeline while a process is being spawned, the only time when locks and queues allow it.

    The bytes go through our own link, because multiprocessing hangs if a child dies before reading its own.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.data: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.data = dumps_pipeline(self._setup, self._setup.roots, spawning=True)
        return type(None), ()


@dataclasses.dataclass
class _Child:
    process: Any
    connection: Connection
    lifeline: Connection
    ended: int  # readable once the process has ended
    own_descriptor: bool
    unsent: bytes | None
    prefix: str  # of the names of its slots, where they have names
    slots_seen: int = 0
    slot_reader: SlotReader = dataclasses.field(default_factory=SlotReader)

    def signal(self, number: int) -> None:
        if self.own_descriptor:
            _system_call(_PIDFD_SEND_SIGNAL, self.ended, number, 0, 0)
        elif self.process.exitcode is None:
            with suppress(
                ProcessLookupError, PermissionError
            ):  # it has just ended; Windows raises the second
                os.kill(self.process.pid, number)

    def end_group(self) -> None:
        """Kill what the worker has started. Call it after `reap`."""
        if sys.platform != "win32" and self.process.exitcode is not None:
            with suppress(OSError):
                try:
                    os.kill(self.process.pid, 0)  # a number is reused only after its group is gone
                except ProcessLookupError:
                    os.killpg(self.process.pid, signal.SIGKILL)

    def ends_soon(self) -> bool:
        """Without a descriptor of its own, `ended` is a pipe that the worker's forked children keep open."""
        return any(wait([self.ended], 0.05) or self.process.exitcode is not None for _ in range(200))

    def reap(self) -> int | None:
        """The exit code of a process that is ending. `join` alone would also wait for its children."""
        if self.ends_soon() and self.process.exitcode is None:
            self.process.join(10)
        return self.process.exitcode


class ProcessBackend(WorkerBackend):
    def __init__(self, context: Any, timeout: float | None, setup: Setup, count: int) -> None:
        self._context: Any = (
            multiprocessing.get_context(context) if isinstance(context, str | None) else context
        )
        self._timeout, self._setup, self._count = timeout, setup, count
        self._linux = segments.has_anonymous_memory()
        self._reset()
        self._wait: Callable[[float | None], list[Any]] | None = None
        if not self._linux and sys.platform != "win32":
            resource_tracker.ensure_running()  # one for all, or each worker's would remove names still in use
        self._lists = LongLists(self._linux)
        self._lists.pack(setup.body.root)

    def renew(self, setup: Setup) -> None:
        self._setup = setup
        self._lists.pack(setup.body.root)

    def _reset(self) -> None:
        self._pid = os.getpid()
        if self._context.get_start_method() == "forkserver":
            _preload_in_fork_server()
        self._children: dict[int, _Child] = {}
        self._woken, self._waker = multiprocessing.Pipe(duplex=False)
        _our_ends.update((self._woken, self._waker))
        self._wake_sent = False

    def start(self, worker: int) -> None:
        if multiprocessing.current_process().daemon:
            raise RuntimeError(
                f"Worker processes cannot be started from {multiprocessing.current_process().name}. It is "
                "daemonic, like the processes of a Pool or of torch's DataLoader, and so may have no "
                "children. Use threads, with ThreadedReadingService, or pass num_workers=0."
            )
        self.kill([worker])  # one whose start was interrupted
        with _starting:
            connection, theirs = multiprocessing.Pipe()
            lifeline, their_lifeline = multiprocessing.Pipe()
            _our_ends.update((connection, lifeline))
            try:
                self._launch(worker, connection, lifeline, (theirs, their_lifeline))
            except BaseException:  # such as Ctrl-C. If the process exists, this ends it.
                connection.close()
                lifeline.close()
                raise
            finally:
                theirs.close()
                their_lifeline.close()

    def _launch(self, worker: int, connection: Connection, lifeline: Connection, theirs: Any) -> None:
        method, prefix = self._context.get_start_method(), f"dl2_{secrets.token_hex(6)}_"
        setup = self._setup if method == "fork" else _PickledLater(self._setup)
        arguments = (setup, worker, self._count, *theirs, self._linux, prefix)
        process = self._context.Process(
            target=worker_process.main, args=arguments, name=f"dataloader2-{worker}"
        )
        _workers.add(process)
        # Until the worker has its own handlers. A fork server would keep the mask for users' processes too.
        masks = sys.platform != "win32" and method != "forkserver"
        if masks and method == "spawn":
            resource_tracker.ensure_running()  # starting it lifts the mask
        before = signal.pthread_sigmask(signal.SIG_BLOCK, TRAINERS_SIGNALS) if masks else None
        try:
            with forking_a_worker():
                process.start()
        finally:
            if before is not None:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # A fork server's sentinel also fires when the server is ended.
        own = _system_call(_PIDFD_OPEN, process.pid, 0) if self._linux else -1
        if self._timeout is not None and sys.platform != "win32":
            with as_socket(connection) as link:  # for a worker that stops in the middle of a message
                limit = struct.pack("ll", int(self._timeout) + 30, 0)
                link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
                link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        self._children[worker] = _Child(
            process,
            connection,
            lifeline,
            process.sentinel if own < 0 else own,
            own >= 0,
            getattr(setup, "data", None),
            prefix,
        )
        self._wait = None

    def send(self, worker: int, message: Any) -> None:
        child = self._children[worker]
        data = pickle.dumps((message, child.slot_reader.returned()), pickle.HIGHEST_PROTOCOL)
        try:
            if child.unsent is not None:  # not in `start`, so that all workers import their modules at once
                setup, child.unsent = child.unsent, None
                child.connection.send_bytes(setup)
            child.connection.send_bytes(data)
        except BlockingIOError:
            child.signal(_KILL)
        except OSError:
            pass

    def _waiter(self) -> Callable[[float | None], list[Any]]:
        """A function that waits, and returns those of the links and `ended`s that are ready."""
        children = self._children.values()
        things: list[Any] = [
            self._woken,
            *(child.connection for child in children),
            *(child.ended for child in children),
        ]
        if not self._linux:
            return functools.partial(wait_for_any, things)
        by_number = {thing if isinstance(thing, int) else thing.fileno(): thing for thing in things}
        poller = select.poll()  # `wait` would build a selector for every call
        for number in by_number:
            poller.register(number, select.POLLIN)
        return lambda timeout: [by_number[n] for n, _ in poller.poll(timeout and min(timeout, 1e6) * 1000)]

    def receive(self, timeout: float | None) -> list[tuple[int, Any]]:
        for worker, child in self._children.items():
            if child.slot_reader.large_slot_waits():  # for the next request, the worker would make a new one
                self.send(worker, None)
        self._wait = self._wait or self._waiter()
        ready = self._wait(timeout)
        if self._woken in ready:
            self._woken.recv_bytes()
            self._wake_sent = False
        messages = []
        for worker, child in self._children.items():
            if child.connection in ready:
                messages.append((worker, self._read(child)))
            elif child.ended in ready and not child.connection.poll(0):
                messages.append((worker, self._death(child)))
        return messages

    def _read(self, child: _Child) -> Any:
        try:
            data = child.connection.recv_bytes()
        except (EOFError, OSError):
            return self._death(child)
        message, manifest = pickle.loads(data)
        if manifest is None:
            return message
        for slot, size, handle in manifest.new:
            try:
                if isinstance(handle, int):
                    with as_socket(child.connection) as link:
                        mark, descriptors, _, _ = socket.recv_fds(link, 1, 1)
                    if mark and not descriptors:
                        raise RuntimeError(
                            "This process has too many open files to receive a batch. Raise ulimit -n."
                        )
                    (handle,) = descriptors
                child.slot_reader.segments[slot] = segment = Segment(size, handle)
            except (ValueError, OSError):
                return self._death(child)
            segment.drop_handle(unlink=True)
            child.slots_seen = slot + 1
        message.records = child.slot_reader.open(manifest, message.records)
        return message

    def _death(self, child: _Child) -> Died:
        if not child.ends_soon():  # its link closes a moment before it ends
            child.signal(_KILL)
        code = child.reap()
        if code is not None and code < 0:
            name = {int(each): each.name for each in signal.Signals}.get(-code, f"signal {-code}")
            return Died(f"was killed by {name}", by_itself=name in _CRASHES)
        return Died(f"exited with code {code}", by_itself=True)

    def wake(self) -> None:
        if not self._wake_sent and not self._waker.closed:
            self._wake_sent = True
            self._waker.send_bytes(b"")

    def kill(self, workers: list[int]) -> None:
        if self._pid != os.getpid():  # after a fork, the workers and the packed lists are the parent's
            self._reset()
            self._lists = LongLists(self._linux)
        children = [self._children.pop(worker) for worker in workers if worker in self._children]
        self._wait = None
        for child in children:
            child.connection.close()
        deadline = time.monotonic() + _GRACE_SECONDS
        try:
            for child in children:
                wait([child.ended], max(0, deadline - time.monotonic()))
        finally:
            for child in children:
                child.signal(_KILL)
                child.lifeline.close()
            for child in children:
                child.reap()
                child.end_group()
                if child.own_descriptor:
                    os.close(child.ended)
                while not self._linux and segments.remove_name(f"{child.prefix}{child.slots_seen}"):
                    child.slots_seen += 1
                with suppress(ValueError):
                    child.process.close()

    def spare_buffers(self, worker: int) -> int:
        return self._children[worker].slot_reader.spare_slots()

    def stack(self, worker: int) -> str:
        child = self._children[worker]
        if STACK_SIGNAL is None:
            return "not available on this system"
        child.signal(STACK_SIGNAL)
        text = b""
        with suppress(OSError):
            lifeline = child.lifeline
            while lifeline.poll(0.2 if text else 2) and (part := os.read(lifeline.fileno(), 65536)):
                text += part
        return text.decode(errors="replace") or "none; it had not finished starting"

    def close(self) -> None:
        self.kill(list(self._children))
        self._woken.close()
        self._waker.close()
        self._lists.close()
