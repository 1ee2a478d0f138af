"""The batch that `uneven="pad"` repeats, for a rank that has not kept its first one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from datapipes._core.base import traits_of, wrapped_by
from datapipes._core.context import Links, ReadContext, Reader
from datapipes._core.cursor import END
from datapipes._plan.plan import Plan
from reading_service._engine.opening import BodyHere, open_tail
from reading_service._protocol.messages import Job


def spare_batch(plan: Plan, job: Job, base: ReadContext, now: bool) -> Callable[[], Any]:
    """A function for the batch to pad with: this rank's first of the epoch, or else another rank's.

    With `now`, wrapped iterables are previewed for it at once, before the pass changes them or uses them up.
    """

    def make() -> Any:
        for rank in range(job.rank, job.rank + job.ranks):
            first = replace(job, rank=rank % job.ranks, layouts=[])
            links = Links(base.links.allocate, open_body=BodyHere(plan, first).open)
            ctx = ReadContext(base.seeds, Reader(previews=True), links=links)
            try:
                if (batch := next(open_tail(plan, ctx, None).items, END)) is not END:
                    return batch
            finally:
                ctx.close()
        raise ValueError("uneven='pad' has no batch to repeat, because this rank has no data. Give it some.")

    iterates = any(traits_of(stage).replayed and wrapped_by(stage) is not None for stage in plan.pipes)
    if now and iterates and all(traits.replayed for traits in map(traits_of, plan.pipes) if traits.read_once):
        with suppress(Exception):  # it matters only if this rank comes to pad, and is then raised
            batch = make()
            return lambda: batch
    return make
