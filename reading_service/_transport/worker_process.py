"""What runs in a worker process: signals, the link to the training process, and the end of both."""

from __future__ import annotations

import faulthandler
import gc
import itertools
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection

import torch

from reading_service._protocol import local_classes
from reading_service._protocol.messages import HeadRequest, Ready, Reply, Setup
from reading_service._protocol.remote_error import RemoteError
from reading_service._transport.forking import free_generator_locks
from reading_service._transport.segments import Segment
from reading_service._transport.slots import PackingChannel, SlotWriter
from reading_service._worker.serve import serve

# The trainer decides what these mean: it may want one more batch and a save.
TRAINERS_SIGNALS = (signal.SIGINT, signal.SIGTERM)
STACK_SIGNAL = getattr(signal, "SIGUSR2", None)


@contextmanager
def as_socket(connection: Connection) -> Iterator[socket.socket]:
    link = socket.socket(fileno=connection.fileno())
    try:
        link.setblocking(True)  # `socket.setdefaulttimeout` would have changed that
        yield link
    finally:
        link.detach()


class _ProcessChannel(PackingChannel):
    """Slots are anonymous and passed through `link`; without one, they are named `prefix` and a number."""

    def __init__(self, connection: Connection, link: socket.socket | None, prefix: str) -> None:
        names = (f"{prefix}{number}" for number in itertools.count())
        super().__init__(SlotWriter(lambda size: Segment.create(size, link is not None, next(names))))
        self._connection, self._link = connection, link
        self._sending = threading.Lock()

    def listen(self) -> None:
        """Always reading, so that the training process never blocks on a send while we block on ours."""
        try:
            with suppress(EOFError, OSError):
                while True:
                    message, returned = pickle.loads(self._connection.recv_bytes())
                    self._writer.returned.extend(returned)
                    if message is not None:
                        self.deliver(message)
        finally:
            self.deliver(None)

    def send(self, message: Reply | HeadRequest | Ready) -> None:
        manifest = self._writer.finish() if isinstance(message, Reply) else None
        data = pickle.dumps((message, manifest), pickle.HIGHEST_PROTOCOL)
        with self._sending, suppress(ConnectionError):  # the listener notices that the other end is closed
            self._connection.send_bytes(data)
            for slot, _, handle in manifest.new if manifest else ():
                if self._link is not None:
                    socket.send_fds(self._link, [b"."], [handle])
                self._writer.slots[slot][0].drop_handle(unlink=False)


def _lead_a_process_group() -> None:
    """What users' code starts here joins this group, so it can be ended with the worker."""
    if sys.platform != "win32":
        for number in (signal.SIGTTIN, signal.SIGTTOU):  # a terminal stops other groups that touch it
            signal.signal(number, signal.SIG_IGN)
        os.setpgid(0, 0)


def _die_with(lifeline: Connection, linux: bool) -> None:
    """End this process group when the other end of `lifeline` is closed, as it is when the trainer dies."""
    if linux:
        import fcntl

        # The kernel sends the signal, so this works even while users' code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
        if lifeline.poll(0):
            os._exit(1)
        return

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        if sys.platform != "win32":
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, name="dataloader2-lifeline", daemon=True).start()


def _ignore(*_: object) -> None:
    """Not SIG_IGN, which the programs that users' code starts would inherit."""


def _leave_signals_to_the_trainer() -> None:
    signal.set_wakeup_fd(-1)
    ignored = [
        number
        for number in signal.valid_signals()  # a forked worker has inherited the trainer's handlers
        if number in TRAINERS_SIGNALS or callable(signal.getsignal(number))
    ]
    for number in ignored:
        signal.signal(number, _ignore)
    if sys.platform != "win32":
        for number in ignored:
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, TRAINERS_SIGNALS)
        _restore_in_forks(ignored)


def _restore_in_forks(ignored: list[signal.Signals]) -> None:
    """A forked child must obey signals again: `multiprocessing.Pool` ends its processes with SIGTERM."""
    forking = threading.local()

    def hold_back() -> None:  # or one that came before `restore` would be lost
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ignored)

    def let_through() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number in ignored:
            if signal.getsignal(number) is _ignore:
                signal.signal(number, signal.SIG_DFL)
        let_through()

    os.register_at_fork(before=hold_back, after_in_parent=let_through, after_in_child=restore)


def main(
    forked: Setup | None,
    index: int,
    count: int,
    connection: Connection,
    lifeline: Connection,
    linux: bool,
    prefix: str,
) -> None:
    """A forked process inherits its setup. Any other gets it as the first message."""
    gc.freeze()  # the collector would write to, and so copy, every page of inherited objects
    _lead_a_process_group()
    _leave_signals_to_the_trainer()
    _die_with(lifeline, linux)
    if STACK_SIGNAL is not None:
        faulthandler.register(STACK_SIGNAL, lifeline.fileno(), all_threads=True)
    if hasattr(os, "register_at_fork"):  # or a child of users' code would hide our death
        os.register_at_fork(after_in_child=connection.close)
        os.set_inheritable(connection.fileno(), False)
    torch.set_num_threads(1)
    with as_socket(connection) if linux else nullcontext() as link:
        channel = _ProcessChannel(connection, link, prefix)
        try:
            if forked is None:
                setup = pickle.loads(connection.recv_bytes())
                gc.freeze()
            else:
                setup = forked
                local_classes.inherit()
                free_generator_locks()
        except BaseException as error:
            channel.send(Ready(RemoteError(error)))
            return
        channel.send(Ready())
        threading.Thread(target=channel.listen, name="dataloader2-listener", daemon=True).start()
        serve(setup, index, count, channel)
