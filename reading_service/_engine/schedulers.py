"""Keeps the workers supplied with the requests of one job, and gives their records back in order."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from datapipes._core.context import ReadContext
from datapipes._core.position import Position
from datapipes._plan.plan import Body
from datapipes._threads.daemons import check_not_forked
from datapipes._threads.watchdog import NO_WATCHDOG, paused, progress
from reading_service._engine.dispatch import Dispatcher
from reading_service._engine.pool import Client, PassClosed, Pool, Ticket
from reading_service._protocol.messages import HeadItems, HeadRequest, Job, Reply, WorkRequest
from reading_service._protocol.placement import Workers
from reading_service._protocol.remote_error import RemoteError
from reading_service._worker.rank_items import RankItems, TaskItems

# A request aims at this much work and this many bytes: enough to hide the cost of a message (about
# 60 µs on each side), and little enough to stay in the processor's cache and to share work evenly.
_REQUEST_SECONDS, _REQUEST_BYTES, _MOST_RECORDS = 0.004, 1 << 21, 128
_SHORTEST_SECONDS = 0.001  # to share out less work than this costs more than it saves
_MOST_REQUESTS = 8  # ahead, per worker
_MOST_UNANSWERED = 3  # per worker; the rest goes to whoever is free first
_NOTABLE_WAIT = 0.1  # of the time that the reply took to make
_HABIT = 2.5  # waits. One or two may be for fresh memory or a slow disk
_FORGOTTEN = 0.1  # of a wait, for each round of the workers without one


class PrefetchBudget:
    """How many records go in one request, and how many of those a worker may be ahead. Learnt as it goes."""

    def __init__(self, settings: Workers) -> None:
        self._bytes, self._records = settings.prefetch_bytes, settings.prefetch_count
        self._scale = settings.request_scale
        self.size = self.depth = 1
        self.fewest = 1  # records that are worth a request, when the work is running out
        self._workers, self._waits = settings.count, 0.0

    def taken(self, reply: Reply, waited: float) -> None:
        """Count the loop's waits. They are forgotten slowly, unless they have become a habit."""
        if self._waits < _HABIT:
            notable = waited > _NOTABLE_WAIT * reply.seconds
            self._waits = self._waits + 1 if notable else max(0, self._waits - _FORGOTTEN / self._workers)

    def learn(self, reply: Reply) -> None:
        seconds, nbytes = reply.seconds / reply.size + 1e-9, reply.nbytes / reply.size + 1
        # At most four times the bytes: that hides any cost of a message, and more only takes memory.
        wanted = min(self._scale * _REQUEST_SECONDS / seconds, min(self._scale, 4) * _REQUEST_BYTES / nbytes)
        size = min(wanted, self._bytes / 4 / nbytes, 4 * self.size)
        self.size = max(1, int(min(size, _MOST_RECORDS, (self._records or 3 * _MOST_RECORDS) / 3)))
        self.fewest = max(1, int(_SHORTEST_SECONDS / seconds))
        # With only one, a worker idles until its batch is taken. That saves memory while the loop is slower.
        least = 1 if self._waits < _HABIT else 2
        depth = max(least, min(_MOST_REQUESTS, int(self._bytes / (nbytes * self.size))))
        if self._records is not None:  # the rest of the request in use is ahead too
            depth = min(depth, (self._records - self.size + 1) // self.size)
        self.depth = depth


class Scheduler(Client):
    """One job on the pool. A subclass says which requests make it up."""

    def __init__(self, pool: Pool, budget: PrefetchBudget, job: Job, ctx: ReadContext) -> None:
        super().__init__(job, ctx)
        self._tickets: dict[int | None, deque[Ticket]] = defaultdict(deque)  # by lane, in the order of taking
        self.taken_room = 0  # requests of the epoch before, which count against the same bound
        self.when_issued: Callable[[], None] | None = None  # called while no request is left to give
        self.watchdog = NO_WATCHDOG  # for users' code that runs here while the loop waits for a reply
        self._pool, self._budget = pool, budget
        self._opening = len(pool.queues)  # the replies that any loop must wait for
        self._stopped_by: BaseException | None = None  # a lane may keep its error back until its turn

    def start(self) -> None:
        """Give out the first requests before a record is asked for."""
        with paused(), self._pool.lock:
            try:
                self.fill()
            except BaseException:
                self._pool.stop()  # after Ctrl-C, a message may be half written
                raise

    def fill(self) -> None:
        if not self.closed and self._issue() and self.when_issued is not None:
            self.when_issued()

    def _issue(self) -> bool:
        """Give out requests as far as there is room, and return whether none is left."""
        return True

    def requests_ahead(self) -> int:
        """How many requests are given out and not yet taken, as far as they share one bound."""
        return len(self._tickets[None])

    def request(self, lane: int | None, worker: int, size: int, items: Any = None, start: int = 0) -> None:
        with self._pool.lock:
            request = WorkRequest(self.id, lane, start, size, items)
            self._tickets[lane].append(self._pool.submit(self, request, worker))

    def received(self, ticket: Ticket, reply: Reply) -> None:
        super().received(ticket, reply)
        if reply.size and ticket.request.size:
            self._budget.learn(reply)
            ticket.request, ticket.deaths = self._rest(ticket.request, reply), 0

    def _rest(self, request: WorkRequest, reply: Reply) -> WorkRequest:
        items = None if request.items is None else request.items[reply.size :]
        return request._replace(size=request.size - reply.size, items=items)

    def close(self) -> None:
        self.closed = True
        self._pool.backend.wake()  # a prefetch thread may be waiting, with the lock
        with self._pool.lock:
            self._pool.cancel(self.id)
            self._stopped_by = None
            self._forget()

    def _forget(self) -> None:
        """Let go of unread replies. Tickets point back at us, so they would linger."""
        for tickets in self._tickets.values():
            tickets.clear()

    def lane(self, lane: int | None) -> Iterator[Any]:
        """The records of a lane, or of the requests that have none. It ends when it finds no request left."""
        return self._records(self._tickets[lane])

    def _records(self, tickets: deque[Ticket]) -> Iterator[Any]:
        while (reply := self.watchdog.call(self._take, tickets)) is not None:
            self.ctx.meters.tally.add(reply.counts)
            if reply.lines:
                self.ctx.meters.tally.profile.add(reply.lines)
            for key, value in reply.reports:
                assert self.ctx.links.report is not None
                self.ctx.links.report(key, value)
            yield from reply.records
            if reply.error is not None:
                raise reply.error.error
            if reply.ended:
                return
            del reply  # frees its memory for reuse while we wait

    def _take(self, tickets: deque[Ticket]) -> Reply | None:
        check_not_forked(self._pool.pid)
        with paused(), self._pool.lock:  # the pool times its workers, and can say more about them
            try:
                if not tickets:
                    self.fill()
                if self.closed:
                    raise self._stopped_by or PassClosed
                if not tickets:
                    return None
                before = self._pool.waited
                reply = self._pool.next_reply(tickets[0])
                self._opening -= 1
                if self._opening < 0 < reply.size:
                    self._budget.taken(reply, self._pool.waited - before)
                if reply.final:
                    tickets.popleft()
                    self.fill()
                return reply
            except PassClosed:
                raise
            except BaseException as error:
                if error is not self._stopped_by:
                    # After Ctrl-C or a time-out, a message may be half read or a worker stuck.
                    self._stopped_by = error
                    self._pool.stop()
                raise


class ProbeScheduler(Scheduler):
    """Asks every worker for its `BodyReader.probe`."""

    def answers(self) -> list[Any]:
        self._workers = iter(range(len(self._pool.queues)))
        try:
            return list(self.lane(None))
        finally:
            self.close()

    def _issue(self) -> bool:
        for worker in self._workers:
            self.request(None, worker, 0)
        return True


class TaskScheduler(Scheduler):
    """The tasks of an item pipeline, each given to the worker with the least to do."""

    def __init__(
        self,
        pool: Pool,
        budget: PrefetchBudget,
        job: Job,
        ctx: ReadContext,
        body: Body,
        start: int,
        freeze: Any,
    ) -> None:
        super().__init__(pool, budget, job, ctx)
        self._body, self._next, self._freeze = body, start, freeze
        self._items = RankItems(body, job, ctx)
        self._ended = False
        self._turn = 0

    def results(self) -> Iterator[Any]:
        for result in self.lane(None):
            self.job.mark = result.mark
            yield result

    def _issue(self) -> bool:
        queues, size, length = self._pool.queues, self._body.task_size, self._items.length
        while not self._ended and (length is None or self._next < length):
            if self.requests_ahead() + self.taken_room >= self._budget.depth * len(queues):
                return False
            loads = list(map(len, queues))
            least = min(loads)
            if least >= _MOST_UNANSWERED and self.requests_ahead():
                return False
            worker = self._choose(loads, least)
            count = self._budget.size
            if length is not None:  # near the end, smaller requests keep all workers busy
                left = -(-(length - self._next) // size)
                count = min(count, left, max(self._budget.fewest, -(-left // len(queues))))
            supplied = self._pool.unlocked(self, partial(self._read, count)) if self._body.supplied else None
            self.request(None, worker, count, supplied, self._next)
            self._next += count * size
        return True

    def _choose(self, loads: list[int], least: int) -> int:
        """The next in turn of the least busy workers. One that needs no new buffer goes first."""
        order = itertools.chain(range(self._turn, len(loads)), range(self._turn))
        idlest = [worker for worker in order if loads[worker] == least]
        worker = next((each for each in idlest if self._pool.backend.spare_buffers(each) > least), idlest[0])
        self._turn = (worker + 1) % len(loads)
        return worker

    def _read(self, count: int) -> list[Any]:
        size, supplied = self._body.task_size, []
        for start in range(self._next, self._next + count * size, size):
            loaded, items, error = TaskItems(None, ()), [], None
            try:
                if places := self._items.places(start, start + size).tolist():
                    loaded = self._items.load(places)
                for item in loaded:
                    items.append((self._freeze(item), loaded.origin))
                    progress()
            except Exception as failure:
                error = RemoteError(failure)  # the worker raises it in its place, after the earlier batches
            supplied.append((loaded.mark, items, error))
            if len(items) < size:
                self._ended = True
                break
        return supplied

    def received(self, ticket: Ticket, reply: Reply) -> None:
        self._ended = self._ended or reply.ended or reply.error is not None
        if ticket.request.items:  # what is sent counts against the bound in bytes too
            sent = (item for task in ticket.request.items[: reply.size] for item, _ in task[1])
            reply.nbytes += sum(len(item) for item in sent if isinstance(item, bytes))
        super().received(ticket, reply)

    def _rest(self, request: WorkRequest, reply: Reply) -> WorkRequest:
        return super()._rest(request, reply)._replace(start=request.start + reply.size * self._body.task_size)

    def describe(self, request: WorkRequest) -> str:
        last = request.start + request.size * self._body.task_size - 1
        return f"items {request.start} to {last} of this rank in epoch {self.job.epoch}"


class Lanes(Scheduler):
    """The lanes of a job, each on one worker for the whole pass. It sends the requests that it is given."""

    def __init__(self, pool: Pool, budget: PrefetchBudget, job: Job, ctx: ReadContext) -> None:
        super().__init__(pool, budget, job, ctx)
        self.starts, self._made = dict(job.positions), dict.fromkeys(job.positions, 0)

    def received(self, ticket: Ticket, reply: Reply) -> None:
        lane = ticket.request.lane
        assert lane is not None
        if reply.size:
            self.job.positions[lane] = self._position_after(lane, reply)
            self._made[lane] += reply.size
        super().received(ticket, reply)

    def _position_after(self, lane: int, reply: Reply) -> Position:
        return reply.position

    def describe(self, request: WorkRequest) -> str:
        assert request.lane is not None
        return (
            f"output {self._made[request.lane]} of lane {request.lane} in this pass of epoch {self.job.epoch}"
        )


class LaneScheduler(Lanes):
    """The lanes of a pipeline, which are kept as far ahead as the budget allows."""

    def __init__(
        self, pool: Pool, budget: PrefetchBudget, job: Job, ctx: ReadContext, dispatcher: Dispatcher
    ) -> None:
        super().__init__(pool, budget, job, ctx)
        self._dispatcher = dispatcher
        self._live = list(job.positions)
        if not pool.settings.threads:
            dispatcher.keep_for_restarts(pool.settings.prefetch_bytes)

    def _issue(self) -> bool:
        workers = len(self._pool.queues)
        depth = max(1, self._budget.depth * min(workers, len(self._live)) // max(1, len(self._live)))
        for level in range(depth):  # a round at a time, in the order in which they will be taken
            for lane in self._live:
                if len(self._tickets[lane]) <= level:
                    self.request(lane, lane // self.job.ranks % workers, self._budget.size)
        return not self._live

    def received(self, ticket: Ticket, reply: Reply) -> None:
        lane = ticket.request.lane
        if (reply.ended or reply.error is not None) and lane in self._live:
            self._live.remove(lane)
        super().received(ticket, reply)

    def answer(self, head_request: HeadRequest) -> HeadItems:
        return self._dispatcher.answer(head_request)
