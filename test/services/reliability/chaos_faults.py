"""The faults that the chaos run lays for a loader, and the checks that go with them."""

import os
import shutil
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from unittest import mock

import torch
from reliability_helpers import die, has_ended, shared_counts

from datapipes.testing import same
from reading_service._transport.slots import SlotWriter

IN_CODE, WITH_CHILDREN = "kill in users' code", "kill with children"
IN_SLOT, IN_MESSAGE, AFTER_MESSAGE = "kill inside a slot", "kill inside a message", "kill after a message"
STUCK, STUCK_TAIL, BROKEN = "stuck call in the body", "stuck call in the tail", "broken download"
KILLS = (IN_CODE, WITH_CHILDREN, IN_SLOT, IN_MESSAGE, AFTER_MESSAGE)
TRAPS = (*KILLS, STUCK, STUCK_TAIL, BROKEN)
SLEEP = shutil.which("sleep")


class Traps:
    """The trainer arms one, and the first worker that comes by is caught in it."""

    def __init__(self):
        self._armed, self._sprung = shared_counts(len(TRAPS)), shared_counts(len(TRAPS))
        self._releases, self._orphans = shared_counts(), shared_counts(256)
        self._trainer = os.getpid()

    def arm(self, trap):
        self._armed[TRAPS.index(trap)] = 1

    def springs(self, trap):
        place = TRAPS.index(trap)
        if not self._armed[place] or (trap in KILLS and os.getpid() == self._trainer):
            return False
        self._armed[place] = 0
        self._sprung[place] += 1
        return True

    def in_body(self):
        """For a pipeline's function to call."""
        if self.springs(IN_CODE):
            die()
        if self.springs(WITH_CHILDREN):
            self._orphan(os.posix_spawn(SLEEP, ["sleep", "60"], {}))
            if self._sprung[TRAPS.index(WITH_CHILDREN)] % 3 == 1:  # a fork costs far more
                self._orphan(os.fork() or time.sleep(60) or os._exit(0))
            die()
        self.may_stick(STUCK)

    def _orphan(self, pid):
        self._orphans[self._orphans.tolist().index(0)] = pid

    def may_stick(self, trap):
        releases = self._releases[0]
        if self.springs(trap):
            while self._releases[0] == releases:
                time.sleep(0.02)

    def release(self):
        """Let stuck calls return."""
        self._releases[0] += 1

    def clear(self, counts):
        """After a pipeline: count what has sprung, disarm the rest, and see that no child is left."""
        for place, trap in enumerate(TRAPS):
            counts[trap] += self._sprung[place]
            self._armed[place] = self._sprung[place] = 0
        self.release()
        for place, pid in enumerate(self._orphans):
            assert not pid or has_ended(pid), f"Process {pid} has outlived its worker."
            self._orphans[place] = 0

    def install(self, stack):
        reserve, send = SlotWriter._reserve, Connection.send_bytes

        def half_a_slot(packer, nbytes):
            slot, offset = reserve(packer, nbytes)
            if self.springs(IN_SLOT):
                packer.slots[slot][1][offset : offset + nbytes // 2] = 0xEE
                die()
            return slot, offset

        def half_a_message(connection, data):
            if self.springs(IN_MESSAGE):
                os.write(connection.fileno(), struct.pack("!i", len(data)) + data[: len(data) // 2])
                die()
            send(connection, data)
            if self.springs(AFTER_MESSAGE):  # a new slot's descriptor has yet to follow
                die()

        stack.enter_context(mock.patch.object(SlotWriter, "_reserve", half_a_slot))
        stack.enter_context(mock.patch.object(Connection, "send_bytes", half_a_message))


def serve_numbers(traps, stack):
    """Start a server on loopback and return its address. `/A-B` has the numbers A to B, one on each line."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            first, stop = map(int, self.path[1:].split("-"))
            body = b"".join(b"%9d\n" % number for number in range(first, stop))
            breaks, ranged = traps.springs(BROKEN), first % 3 and self.headers["Range"]
            start = int(ranged.removeprefix("bytes=").partition("-")[0]) if ranged else 0
            self.send_response(503 if breaks and first % 4 == 3 else 206 if ranged else 200)
            self.send_header("ETag", '"one"')
            self.send_header("Content-Length", str(len(body) - start))
            if ranged:
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            self.end_headers()
            self.wfile.write(body[start : (start + len(body)) // 2 + 1 if breaks else None])

        def log_message(self, *words):
            pass

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    server.handle_error = lambda *_: None  # a worker was killed while it read
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    stack.callback(server.shutdown)
    stack.enter_context(mock.patch.dict(os.environ, no_proxy="127.0.0.1"))
    return f"http://127.0.0.1:{server.server_port}"


class Keeper:
    """A forked child that holds a batch while the loader reads on, and at last overwrites it."""

    def __init__(self, batch, wanted):
        waiting, self._go = os.pipe()
        if (pid := os.fork()) == 0:
            intact = False
            try:
                os.close(self._go)
                torch.set_num_threads(1)  # its threads were not forked
                os.read(waiting, 1)
                intact = same(batch, wanted)
                sample = batch[1] if isinstance(batch, tuple) else batch
                sample["data"].numpy().fill(-1)
            finally:
                os._exit(not intact)
        os.close(waiting)
        self._pid = pid

    def finish(self):
        """Whether the child's batch had stayed as it was."""
        os.write(self._go, b".")
        os.close(self._go)
        return os.waitpid(self._pid, 0)[1] == 0
