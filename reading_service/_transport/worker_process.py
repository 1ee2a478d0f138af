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
from reading_service._transport.after_fork import free_generator_locks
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


def _die_with(lifeline: Connection, linux: bool) -> None:
    """End this process when the other end of `lifeline` is closed, as it is when the trainer dies."""
    if linux:
        import fcntl

        # The kernel sends the signal, so this works even while users' code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
        if lifeline.poll(0):
            os._exit(1)
        return

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    threading.Thread(target=watch, name="dataloader2-lifeline", daemon=True).start()


def _leave_signals_to_the_trainer() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():  # a forked worker has inherited the trainer's handlers
        if number in TRAINERS_SIGNALS or callable(signal.getsignal(number)):
            # Not SIG_IGN, which the programs that users' code starts would inherit.
            signal.signal(number, lambda *_: None)
            if sys.platform != "win32":
                signal.siginterrupt(number, False)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, TRAINERS_SIGNALS)


def main(
    forked: tuple[Setup, local_classes.Inheritance] | None,
    index: int,
    count: int,
    connection: Connection,
    lifeline: Connection,
    linux: bool,
    prefix: str,
) -> None:
    """A forked process inherits its setup and the local classes. Any other gets them as the first message."""
    gc.freeze()  # the collector would write to, and so copy, every page of inherited objects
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
                setup = forked[0]
                forked[1].adopt()
                free_generator_locks()
        except BaseException as error:
            channel.send(Ready(RemoteError(error)))
            return
        channel.send(Ready())
        threading.Thread(target=channel.listen, name="dataloader2-listener", daemon=True).start()
        serve(setup, index, count, channel)
