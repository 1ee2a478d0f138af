"""Reads one lane of a body, and asks the training process for the items of heads that are read there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from datapipes._core.base import plan_of
from datapipes._core.context import ReadContext, Reader, Seeds
from datapipes._core.cursor import Cursor
from datapipes._core.position import Position
from datapipes._errors.errors import Origin
from datapipes._plan.sources import contents, disagreement, forward_epoch
from datapipes._torch_shim import IterPipe
from reading_service._protocol.messages import HeadItems, HeadRequest, Job, Setup


def job_context(base: ReadContext, job: Job, reader: Reader, salt: tuple[int, ...] = ()) -> ReadContext:
    """`base`, set to read this job."""
    seeds = Seeds(job.seed, job.epoch, salt, job.laps, base.seeds.owner)
    return ReadContext(
        seeds, replace(reader, previews=base.reader.previews), base.meters, replace(base.links, shared={})
    )


def read_lane(root: IterPipe, job: Job, lane: int, base: ReadContext) -> Iterator[tuple[Any, Position]]:
    """A lane's outputs, each with the position after it."""
    at = job.positions[lane]
    reader = Reader(lane, job.lanes, job.rank, job.ranks, at is not None, job.lanes_share_process)
    cursor = job_context(base, job, reader, (lane, *job.salt)).open(root, at)
    position = cursor.position
    for output in cursor.items:
        yield output, position()


class BodyReader:
    """One worker's copy of the body."""

    def __init__(self, setup: Setup, index: int, count: int) -> None:
        self.setup = setup

    def prepare(self, job: Job) -> None:
        """Called before the worker's first record of each job."""
        if self.setup.remote:
            forward_epoch(self.setup.body.root, job.epoch)
            if job.contents and (found := contents(self.setup.body.root)) != job.contents:
                raise disagreement("The training process and a worker", job.contents, found)

    def probe(self) -> Any:
        """What the training process may want to know of this worker before a pass."""

    def lane(self, job: Job, lane: int, ctx: ReadContext) -> Iterator[tuple[Any, Position]]:
        return read_lane(self.setup.body.root, job, lane, ctx)

    def answer(self, job: Job, items: list[Any], ctx: ReadContext) -> Iterator[Any]:
        """For a lane whose requests bring their own items: a record, as `lane` gives them, for each."""
        raise NotImplementedError


def unchanged(value: Any) -> Any:
    """In place of freezing and thawing, for items that stay in their process."""
    return value


def head_opener(
    job_id: int,
    post: Callable[[HeadRequest], None],
    collect: Callable[[HeadRequest], HeadItems],
    thaw: Callable[[Any], Any],
) -> Callable[[ReadContext, IterPipe, int, int, Position], Cursor]:
    """A lane's `Links.open_head`. It asks for the next items as soon as it gets some."""

    def open_head(ctx: ReadContext, point: IterPipe, first: int, step: int, mark: Position) -> Cursor:
        origin: Origin = None

        def items() -> Iterator[Any]:
            nonlocal mark, origin
            request = HeadRequest(
                job_id, plan_of(point).node, ctx.seeds.seed, ctx.seeds.laps, first, step, mark
            )
            post(request)
            while True:
                answer = collect(request)
                if answer.items and answer.error is None:
                    request = request._replace(mark=answer.items[-1][1])
                    post(request)
                for item, mark, origin in answer.items:  # noqa: B007
                    yield thaw(item)
                if answer.error is not None:
                    raise answer.error.error
                if not answer.items:
                    return

        return Cursor(items(), lambda: mark, lambda: origin, plan_of(point).supplied_holes)

    return open_head
