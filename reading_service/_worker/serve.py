"""The loop that every worker runs, whether it is a thread, a process or an actor."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from time import perf_counter
from typing import Any

from datapipes._core.context import Links, ReadContext, Seeds
from datapipes._random import cuda_rng
from datapipes._random.rng_streams import GlobalRngOwner
from datapipes._threads.watchdog import work_within
from reading_service._protocol.backend import Channel
from reading_service._protocol.messages import Cancel, Job, Reply, Setup, WorkRequest, go_on
from reading_service._protocol.pickling import thaw
from reading_service._protocol.remote_error import RemoteError
from reading_service._worker.lanes import BodyReader, head_opener, unchanged
from reading_service._worker.rank_items import TaskItems
from reading_service._worker.results import Run
from reading_service._worker.tasks import Tasks

# A request is sized from the records before it. If its own turn out large, they leave in parts, and from so
# many bytes on, the worker makes each part only when the one before is taken.
_PART_BYTES = 1 << 23


class _Reading:
    """A worker's part in one job."""

    def __init__(
        self, body: BodyReader, job_id: int, job: Job, owner: GlobalRngOwner | None, channel: Channel
    ) -> None:
        reports: list[tuple[str, int]] = []
        self.reports = reports
        self._thaw = thaw if body.setup.remote else unchanged
        links = Links(
            allocate=channel.allocate,
            report=lambda key, value: reports.append((key, value)),
            open_head=head_opener(
                job_id, channel.send, lambda asked: channel.wait_for(asked.key), self._thaw
            ),
        )
        self.ctx = ReadContext(Seeds(owner=owner), links=links)
        self.tally = self.ctx.meters.tally
        self._body, self._job = body, job
        self._tasks: Tasks | None = None
        self._lanes: dict[int, Iterator[Any]] = {}
        self._prepared = False
        # A `PrefetchBudget` plans for at most `_PART_BYTES`.
        self.pause_bytes = _PART_BYTES * min(job.request_scale, 2)

    def records(self, request: WorkRequest) -> Iterator[Any]:
        if not self._prepared:
            self._prepare()
        if request.size == 0:
            return iter([self._body.probe()])
        if request.lane is None:
            self._tasks = self._tasks or Tasks(self._body.setup.body, self._job, self.ctx)
            supplied = None if request.items is None else map(self._loaded, request.items)
            return self._tasks.run(request.start, request.size, supplied, together=not request.singly)
        if request.items is not None:
            return self._body.answer(self._job, request.items, self.ctx)
        if request.lane not in self._lanes:
            self._lanes[request.lane] = self._body.lane(self._job, request.lane, self.ctx)
        return islice(self._lanes[request.lane], request.size)

    def _prepare(self) -> None:
        owner, setup, keys = self.ctx.seeds.owner, self._body.setup, self._job.held_keys
        if owner is not None and owner.held:
            owner.release()  # `set_epoch` must find the held generators as they are in the training process
        self._body.prepare(self._job)
        if owner is not None and (keys or owner.held):
            owner.hold(setup.holdings.generators(setup.body.root, keys))
        self._prepared = True

    def close(self) -> None:
        """End its threads, and let go of the lanes and so of their open files."""
        try:
            self.ctx.close()
        finally:
            self._lanes.clear()

    def _loaded(self, task: Any) -> TaskItems:
        mark, items, error = task

        def thawed() -> Iterator[Any]:
            for item, origin in items:
                yield self._thaw(item), origin
            if error is not None:
                raise error.error

        return TaskItems(mark, thawed())


def serve(setup: Setup, index: int, count: int, channel: Channel) -> None:
    """Answer requests until the channel is closed."""
    owner = GlobalRngOwner() if setup.remote else None
    work_within(setup.timeout)
    if setup.remote:
        cuda_rng.adopt()
    body = (setup.make_reader or BodyReader)(setup, index, count)
    readings: dict[int, _Reading] = {}
    try:
        while (message := channel.requests.get()) is not None and not channel.closed:
            if isinstance(message, Cancel):
                if message.job_id in readings:
                    readings.pop(message.job_id).close()
                channel.cancelled.discard(message.job_id)  # only now, as its threads look there
                continue
            if message.job is not None:
                readings[message.job_id] = _Reading(body, message.job_id, message.job, owner, channel)
            if message.profiled:
                readings[message.job_id].tally.profile.call(
                    _answer, readings[message.job_id], message, channel
                )
            else:
                _answer(readings[message.job_id], message, channel)
    finally:
        for reading in readings.values():
            reading.close()


def _answer(reading: _Reading, request: WorkRequest, channel: Channel) -> None:
    records: list[Any] = []
    start, made, told, sent, position, error = perf_counter(), 0, 0, 0, None, None

    def reply(final: bool, paused: bool = False) -> None:
        if channel.closed:  # a request that was cut short must not pass for the end of the data
            return
        message = Reply(records, made - told, final, final and error is None and made < request.size, error)
        message.position, message.paused, message.nbytes = position, paused, channel.nbytes
        message.seconds, message.counts = perf_counter() - start, reading.tally.drain()
        message.reports = [reading.reports.pop(0) for _ in range(len(reading.reports))]
        message.lines = reading.tally.profile.read(clear=True) if request.profiled else None
        channel.send(message)
        channel.nbytes = 0

    try:
        for record in () if channel.over(request.job_id) else reading.records(request):
            records.append(channel.pack(record))
            made += len(record.ends) if type(record) is Run else 1
            if request.lane is not None:
                position = record[1]
            del record
            if made < request.size:
                if channel.over(request.job_id):
                    break
                large = sent + channel.nbytes > reading.pause_bytes
                if large or request.singly or perf_counter() - start > channel.part_seconds:
                    sent += channel.nbytes
                    reply(final=False, paused=large)
                    records, told = [], made
                    if large:
                        channel.wait_for(go_on(request.job_id).key)
                    start = perf_counter()
    except BaseException as failure:
        error = RemoteError(failure)
    reply(final=True)
