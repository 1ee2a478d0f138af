"""What runs in a Ray actor: the worker's loop on one thread, and the trainer's calls on the others."""

from __future__ import annotations

import os
import pickle
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import ray
import torch

from reading_service._protocol.messages import HeadItems, HeadRequest, Ready, Reply, WorkRequest
from reading_service._protocol.remote_error import RemoteError
from reading_service._transport.recycling import ALIGNMENT, Bytes, lease
from reading_service._transport.slots import PackingChannel, SlotWriter
from reading_service._worker.serve import serve

RECEIPT = HeadItems((-1,), [])  # of no job
# A call needs the GIL several times, and by default waits 5 ms each time for the thread that serves.
_SWITCH_SECONDS = 0.0005


class Parcel(NamedTuple):
    message: bytes
    slots: dict[int, Bytes]  # the written parts; Ray ships arrays as buffers, without pickling them
    wants_receipt: bool


class _PrivateSlot:
    """Stands in for a shared segment."""

    handle = None

    def __init__(self, size: int) -> None:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        self._bytes = memory[-memory.ctypes.data % ALIGNMENT :][:size]
        self.size, self.address = size, self._bytes.ctypes.data

    def array(self) -> Bytes:
        return self._bytes


class _ActorChannel(PackingChannel):
    part_seconds = 0.4  # well above the length of a request

    def __init__(self) -> None:
        super().__init__(SlotWriter(_PrivateSlot))
        self._lock = threading.Lock()
        self._early: dict[int, Any] = {}
        self._delivered = self._sent = 0
        self._singly: deque[bool] = deque()  # of each unanswered request
        self._outbox: dict[int, SimpleQueue[Parcel | None]] = {}
        self._ended = False

    def accept(self, number: int, message: Any) -> None:
        with self._lock:
            self._early[number] = message
            while self._delivered in self._early:
                if isinstance(message := self._early.pop(self._delivered), WorkRequest):
                    self._singly.append(message.singly)
                self.deliver(message)
                self._delivered += 1

    def take(self, number: int) -> Parcel | None:
        """None if the run ends first."""
        with self._lock:
            if self._ended and number not in self._outbox:
                return None
            box = self._outbox.setdefault(number, SimpleQueue())
        parcel = box.get()
        with self._lock:
            del self._outbox[number]
        return parcel

    def end(self) -> None:
        """Free the threads of the calls that still wait."""
        with self._lock:
            self._ended = True
            for box in self._outbox.values():
                box.put(None)

    def send(self, message: Reply | HeadRequest | Ready) -> None:
        writer = self._writer
        # A slot is free again when Ray has copied it to the object store and dropped the array.
        slots = {
            slot: lease(writer.slots[slot][0].address, used, writer.returned.append, slot)
            for slot, used in (writer.finish().used if isinstance(message, Reply) else ())
        }
        # A crash takes the replies on their way with it, and would be blamed on an earlier sample.
        careful = isinstance(message, Reply) and (
            self._singly.popleft() if message.final else self._singly[0]
        )
        parcel = Parcel(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), slots, careful)
        with self._lock:
            self._outbox.setdefault(self._sent, SimpleQueue()).put(parcel)
            self._sent += 1
        if careful:
            with suppress(RuntimeError):  # the channel was closed
                self.wait_for(RECEIPT.key)


class DataLoader2Worker:
    """The actor. Ray's logs and tools show it under this name."""

    def __init__(self) -> None:
        self._channel, self._run = _ActorChannel(), -1
        self._lock = threading.Lock()
        self._thread = 0

    def _channel_of(self, run: int) -> _ActorChannel | None:
        """The calls of a run come in any order, so the first makes its channel. None for an earlier run."""
        with self._lock:
            if run > self._run:
                self._channel, self._run = _ActorChannel(), run
            return self._channel if run == self._run else None

    def run(self, run: int, pickled: bytes, index: int, count: int, folder: str, path: list[str]) -> None:
        self._thread, channel = threading.get_ident(), self._channel_of(run)
        assert channel is not None
        torch.set_num_threads(1)
        sys.setswitchinterval(_SWITCH_SECONDS)
        # Where this machine has the trainer's folders, its modules and relative paths work here too.
        sys.path += [entry for entry in path if entry not in sys.path]
        if not ray.get_runtime_context().runtime_env.get("working_dir"):
            with suppress(OSError):
                os.chdir(folder)
        try:
            setup = pickle.loads(pickled)
        except BaseException as error:
            channel.send(Ready(RemoteError(error)))
            return
        channel.send(Ready())
        serve(setup, index, count, channel)
        channel.end()

    def exchange(self, run: int, number: int, data: bytes | None, wanted: int | None) -> Parcel | None:
        """Deliver message `number`, if there is one, and then wait for the worker's message `wanted`."""
        if (channel := self._channel_of(run)) is None:
            return None
        if data is not None:
            channel.accept(number, pickle.loads(data))
        return None if wanted is None else channel.take(wanted)

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread)
        return "".join(traceback.format_stack(frame)) if frame else "none; it is not serving"
