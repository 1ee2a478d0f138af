"""The arithmetic from a step's number to each rank's position and items, where a pipeline allows it."""

from __future__ import annotations

import functools
from dataclasses import replace

from datapipes._core.base import batching_of, kind_of, label
from datapipes._core.context import ReadContext, Seeds, is_indexed
from datapipes._core.index import Location
from datapipes._core.sharding import shard_size
from datapipes._core.traits import Kind
from datapipes._plan.lengths import outputs_of
from datapipes._plan.partition import drops
from datapipes._plan.plan import Plan
from datapipes._plan.positions import after_steps, items_at
from reading_service._ranks.agreement import Terms
from reading_service._ranks.progress import Counted, Progress
from reading_service._worker.rank_items import RankItems

_ONE_FOR_ONE = (Kind.ITEM, Kind.TRANSPARENT, Kind.COUNT, Kind.DEVICE)


class Steps:
    """The steps that follow `start`, counted from 0. Only `obstacle` may be asked if there is one."""

    def __init__(self, plan: Plan, terms: Terms, start: Progress) -> None:
        self._plan, self._rank_info, self._job, self._start = plan, terms.ranks, terms.job(), start

    @property
    def ranks(self) -> int:
        return self._rank_info.count

    def obstacle(self) -> str | None:
        """Why only reading can tell what a step holds, if that is so."""
        plan = self._plan
        if plan.body.lanes:
            return f"it runs as lanes, because {plan.lane_cause}"
        if (dropping := next(filter(drops, plan.pipes), None)) is not None:
            return f"{label(dropping)} may drop samples"
        if not plan.body.indexed:
            first = next(stage for stage in plan.pipes if not is_indexed(stage))
            return f"{label(first)} is not read by index"
        if regrouping := [stage for stage in plan.tail if kind_of(stage) not in _ONE_FOR_ONE]:
            return f"{label(regrouping[0])} regroups the samples in the training process"
        return None

    @property
    def knows_all_ranks(self) -> bool:
        """Whether this rank can work out the others' positions too."""
        return self.ranks == 1 or (self._rank_info.shard and self._plan.body.shared_head)

    @functools.cached_property
    def _items(self) -> RankItems:
        job = replace(self._job, layouts=self._start.layouts)
        return RankItems(self._plan.body, job, ReadContext(Seeds(job.seed)))

    @functools.cached_property
    def counted(self) -> Counted:
        """Unless this rank `knows_all_ranks`, it takes the others to be as long as itself."""
        starts, total = [items_at(at).count for at in self._start.positions], self._items.total
        if total is None or self._items.length is None:
            return Counted(starts, None, None, self._plan.body.task_size)
        lengths = [shard_size(total, rank, self.ranks) for rank in range(self.ranks)]
        lengths = lengths if self.knows_all_ranks else [self._items.length] * self.ranks
        steps = [outputs_of(self._plan, max(0, length - had)) for length, had in zip(lengths, starts)]
        return Counted(starts, lengths, steps, self._plan.body.task_size)

    def left(self, before: int) -> int | None:
        """How many steps this rank has, after `before` earlier ones. None is endless."""
        own = self.counted.limit(
            self._rank_info.uneven if self.knows_all_ranks else "keep", self._rank_info.index
        )
        headers = [getattr(stage, "limit", None) for stage in self._plan.tail if kind_of(stage) is Kind.COUNT]
        limits = [max(0, limit - before) for limit in headers if limit is not None]
        return min(limits if own is None else [own, *limits], default=None)

    def as_from_the_beginning(self, before: int) -> bool:
        """Whether `before` steps of today's ranks and batch size would have given just the same items."""
        layouts = [*self._start.layouts, self.counted.starts]
        if not self.knows_all_ranks:
            return self.counted.starts[self._rank_info.index] == before * self._plan.body.task_size
        whole = before * self._plan.body.task_size * self.ranks
        total = self._items.index and self._items.index.length
        return sum(map(sum, layouts)) in (whole, min(whole, total or whole))

    def progress(self, steps: int, before: int) -> Progress:
        """Where all ranks are after so many steps."""
        taken = [min(steps, left) for left in self.counted.steps or [steps] * self.ranks]
        reached = zip(self.counted.items_after(steps), taken)
        return replace(
            self._start, positions=[after_steps(self._plan, items, before + own) for items, own in reached]
        )

    def locate(self, step: int) -> list[list[Location]]:
        """The samples of this rank's step. One that only pads has none of its own."""
        body, rank, index = self._plan.body, self._rank_info.index, self._items.index
        assert index is not None
        if (left := self.counted.limit("keep", rank)) is not None and step >= left:
            return []
        first = self.counted.starts[rank] + step * body.task_size
        groups = [[place] for place in self._items.places(first, first + body.task_size).tolist()]
        for batching in [batching_of(stage) for stage in body.stages if kind_of(stage) is Kind.BATCH]:
            batches = [
                groups[start : start + batching.size] for start in range(0, len(groups), batching.size)
            ]
            kept = [
                batch[batching.own_part(len(batch))] for batch in batches if len(batch) >= batching.smallest
            ]
            groups = [[place for group in batch for place in group] for batch in kept]
        return [sample for place in groups[0] for sample in index.traced(place)]
