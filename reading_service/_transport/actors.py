"""The backend of Ray actors. Every wait blocks; nothing polls.

Invariants: Ray runs an actor's calls on several threads in any order, so the messages of each direction are
numbered. One call lasts as long as the worker's run, so a death is always noticed. While a worker owes an
answer, a call waits for its next message. Any failed call ends the worker, since its messages would have a
gap. An actor takes seconds to start, so it outlives its run, and the next gives it the pipeline again.
"""

from __future__ import annotations

import itertools
import os
import pickle
import sys
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import ray
from ray import exceptions

from reading_service._protocol.backend import WorkerBackend, drain
from reading_service._protocol.messages import Died, Ready, Reply, Setup, WorkRequest
from reading_service._protocol.pickling import dumps_pipeline
from reading_service._transport import ray_cluster
from reading_service._transport.recycling import Bytes, Recycler
from reading_service._transport.slots import unpack
from reading_service._transport.worker_actor import RECEIPT, DataLoader2Worker, Parcel

_MOST_WAITING = 4  # calls per actor that wait for a message; each holds one of its threads
_THREADS = _MOST_WAITING + 3  # and one each to serve, to deliver and to show the stack
_GRACE_SECONDS = 0.5  # for a worker to finish its item and flush its files
_STACK_SECONDS = 3.0
_HOPELESS = (exceptions.ActorUnschedulableError, exceptions.RuntimeEnvSetupError, exceptions.RayTaskError)


def actor_class(options: Mapping[str, Any]) -> Any:
    """Ray checks the options here, without connecting."""
    ours = {"max_concurrency": _THREADS, "max_restarts": 0, "max_task_retries": 0}
    spread = {} if "placement_group" in options else {"scheduling_strategy": "SPREAD"}
    return ray.remote(**{**spread, **options, **ours})(DataLoader2Worker)


@dataclass(eq=False)
class _Link:
    worker: int
    actor: Any
    deadline: float | None  # until it is ready
    run: int  # tells the actor which of its runs a call is for
    running: Future[Any] = field(init=False)
    over: bool = False
    owed: int = 1  # its `Ready`, and a final reply for each request
    sent: int = 0
    asked: int = 0  # how many of its messages were called for
    read: int = 0
    arrived: dict[int, Parcel] = field(default_factory=dict)
    unsent: list[Any] = field(default_factory=list)  # until its `Ready` has come

    def next_wanted(self) -> int | None:
        if self.asked - self.read >= min(self.owed, _MOST_WAITING):
            return None
        self.asked += 1
        return self.asked - 1


class ActorBackend(WorkerBackend):
    def __init__(
        self,
        address: str | None,
        options: Mapping[str, Any],
        start_timeout: float | None,
        max_restarts: int,
        setup: Setup,
        count: int,
    ) -> None:
        self._address, self._options, self._setup, self._count = address, options, setup, count
        self._start_timeout, self._max_restarts = start_timeout, max_restarts
        self._session: ray_cluster.Session | None = None
        self._class: Any = None
        self._pipeline: Any = None  # in the object store
        self._links: dict[int, _Link] = {}
        self._resting: list[Any] = []  # actors whose run has ended well, and that can take another
        self._runs = itertools.count()
        self._false_starts = [0] * count
        self._inbox: SimpleQueue[tuple[_Link, int | None, Future[Any]] | None] = SimpleQueue()
        self._recycler = Recycler()

    def _connected(self) -> bool:
        return self._session is not None and self._session == ray_cluster.session()

    def start(self, worker: int) -> None:
        self.kill([worker])  # one whose start was interrupted
        if self._pipeline is None or not self._connected():
            pickled = dumps_pipeline(self._setup, self._setup.roots, spawning=False)
            if not self._connected():
                session = ray_cluster.connect(self._address)
                ray_cluster.check_room(session, self._options, self._count)
                self._class, self._session, self._resting = actor_class(self._options), session, []
            self._pipeline = ray.put(pickled)
        deadline = None if self._start_timeout is None else time.monotonic() + self._start_timeout
        actor = self._resting.pop() if self._resting else self._class.remote()
        self._links[worker] = link = _Link(worker, actor, deadline, next(self._runs))
        call = actor.run.remote(link.run, self._pipeline, worker, self._count, os.getcwd(), sys.path)
        link.running = self._watch(link, None, call)
        self._call_for_messages(link)

    def renew(self, setup: Setup) -> None:
        self._setup, self._pipeline = setup, None

    def _watch(self, link: _Link, wanted: int | None, call: Any) -> Future[Any]:
        """Ray fetches the result to this machine while the trainer computes."""
        future: Future[Any] = call.future()
        inbox, held = self._inbox, [call]  # Ray frees a result that has no reference

        def done(future: Future[Any]) -> None:
            inbox.put((link, wanted, future))
            held.clear()

        future.add_done_callback(done)
        return future

    def _call_for_messages(self, link: _Link) -> None:
        while (wanted := link.next_wanted()) is not None:
            self._watch(link, wanted, link.actor.exchange.remote(link.run, 0, None, wanted))

    def send(self, worker: int, message: Any) -> None:
        if not self._connected():
            return
        if (link := self._links[worker]).read:
            self._send(link, message)
        else:  # a sample that killed it could overtake its `Ready`, and would pass for a failed start
            link.unsent.append(message)

    def _send(self, link: _Link, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        link.owed += isinstance(message, WorkRequest)
        wanted = link.next_wanted()
        self._watch(link, wanted, link.actor.exchange.remote(link.run, link.sent, data, wanted))
        link.sent += 1

    def receive(self, timeout: float | None) -> list[tuple[int, Any]]:
        if self._links and not self._connected():
            raise RuntimeError(
                "Ray was shut down under this loader's workers. Shut the loader down first, or call "
                "iter(loader) again to start new ones."
            )
        starting = [link for link in self._links.values() if link.deadline is not None]
        waits = [max(0, link.deadline - time.monotonic()) for link in starting if link.deadline is not None]
        limit = min(waits if timeout is None else [timeout, *waits], default=None)
        messages: list[tuple[int, Any]] = []
        for link, wanted, future in drain(self._inbox, limit):
            if not link.over:
                messages += [(link.worker, message) for message in self._read(link, wanted, future)]
        for link in starting:
            if not link.over and link.deadline is not None and link.deadline <= time.monotonic():
                raise TimeoutError(
                    f"Worker {link.worker} did not start within {self._start_timeout:g} s: {self._pending()}"
                )
        return messages

    def _read(self, link: _Link, wanted: int | None, future: Future[Any]) -> list[Any]:
        if (error := future.exception()) is not None:
            return [self._death(link, error)]
        if wanted is not None:
            link.arrived[wanted] = future.result()
        messages = []
        while link.read in link.arrived:
            data, slots, wants_receipt = link.arrived.pop(link.read)
            link.read += 1
            messages.append(message := pickle.loads(data))
            if isinstance(message, Reply):
                link.owed -= message.final
                if wants_receipt:
                    self._send(link, RECEIPT)
                own = {slot: self._copy(stored) for slot, stored in slots.items()}
                message.records = unpack(message.records, own, copy=False)
            elif isinstance(message, Ready):
                link.owed -= 1
                link.deadline, self._false_starts[link.worker] = None, 0
                while link.unsent:
                    self._send(link, link.unsent.pop(0))
        self._call_for_messages(link)
        return messages

    def _copy(self, stored: Bytes) -> Bytes:
        """The object store is read-only and small, and a batch is the caller's to change and to keep."""
        own = self._recycler.allocate(len(stored))
        own[:] = stored
        return own

    def _death(self, link: _Link, error: BaseException) -> Died:
        link.over = True
        if not link.read:
            self._false_starts[link.worker] += 1
            hopeless = isinstance(error, _HOPELESS) or getattr(error, "actor_init_failed", False)
            if hopeless or self._false_starts[link.worker] > self._max_restarts:
                self._false_starts[link.worker] = 0
                raise RuntimeError(
                    f"Worker {link.worker} could not start on Ray. Check actor_options, and that every node "
                    f"has dataloader2 and the modules that the pipeline uses. Ray says: {error}"
                ) from error
        reason = " ".join(str(error).strip().splitlines()[-1:])
        return Died(f"was lost by Ray ({type(error).__name__}: {reason:.300})", by_itself=False)

    def _pending(self) -> str:
        needs = ray_cluster.needs(self._options) or "a node with a free CPU"
        free = {name: amount for name, amount in ray.available_resources().items() if "node:" not in name}
        return (
            f"Ray has not placed it, or it is still loading. It needs {needs}, and the cluster has {free} "
            "free. Lower num_workers or actor_options, add nodes, or raise start_timeout= if the cluster is "
            "growing."
        )

    def wake(self) -> None:
        self._inbox.put(None)

    def kill(self, workers: list[int]) -> None:
        links = [self._links.pop(worker) for worker in workers if worker in self._links]
        serving = [link for link in links if link.read and not link.over]
        for link in links:
            link.over = True
            link.arrived.clear()
        if not links or not self._connected():  # they ended with the session, or are a parent process's
            return
        try:
            for link in serving:
                self._send(link, None)
            wait([link.running for link in serving], _GRACE_SECONDS)
        finally:
            for link in links:
                if link.running.done() and link.running.exception() is None and link in serving:
                    self._resting.append(link.actor)
                else:
                    ray.kill(link.actor)

    def stack(self, worker: int) -> str:
        link = self._links[worker]
        if not link.read:
            return f"none. {self._pending()}"
        try:
            return str(ray.get(link.actor.stack.remote(), timeout=_STACK_SECONDS))
        except exceptions.RayError:
            return "none; it does not answer. Its code may hold the GIL, or its node may be unreachable."

    def close(self) -> None:
        while self._resting and self._connected():
            ray.kill(self._resting.pop())
        self._pipeline = self._session = None
        self._inbox = SimpleQueue()  # late results would keep their place in the object store
