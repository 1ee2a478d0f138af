"""Sharding points: where a stream is divided among ranks and workers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from datapipes._core.base import length_of, level_of_group
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, Cursor
from datapipes._core.index import Index
from datapipes._core.position import Position
from datapipes._core.sharding import HeadReader, shard_size, stride
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits, amended
from datapipes._errors.checks import at_least
from datapipes._threads.worker_info import undivided
from datapipes._torch_shim import SHARDING_PRIORITIES

T_co = TypeVar("T_co", covariant=True)


class ShardingFilter(Stage[T_co]):
    """Divide the stream here: each sample goes to one rank and one worker. Shuffle before it.

    `lanes=L` runs what follows as exactly L independent copies, so that a pipeline that reads files or
    buffers gives the same batches on any number of workers. `sharding_group_filter` limits the division
    to ranks (`SHARDING_PRIORITIES.DISTRIBUTED`) or to workers (`MULTIPROCESSING`).

    >>> pipe = ShardingFilter(range(5))
    >>> pipe.apply_sharding(2, 1)  # a loader does this for you
    >>> list(pipe)
    [1, 3]
    """

    _stage_name = "sharding_filter"
    _traits = Traits(Kind.SHARD, scans_index=True)

    def __init__(
        self, source_datapipe: Any, sharding_group_filter: Any = None, *, lanes: int | None = None
    ) -> None:
        super().__init__(source_datapipe)
        if sharding_group_filter is not None and sharding_group_filter not in list(SHARDING_PRIORITIES):
            raise ValueError(
                f"sharding_group_filter must be one of SHARDING_PRIORITIES, got {sharding_group_filter!r}."
            )
        self.sharding_group_filter = sharding_group_filter
        self.lanes = None if lanes is None else at_least(1, "lanes", lanes)
        self.groups: dict[int, tuple[int, int]] = {}
        self.num_of_instances, self.instance_id = 1, 0

    def apply_sharding(
        self, num_of_instances: int, instance_id: int, sharding_group: Any = SHARDING_PRIORITIES.DEFAULT
    ) -> None:
        """Keep only one share of the items. Shares of different groups multiply."""
        if not 0 <= instance_id < num_of_instances:
            raise ValueError(f"instance_id must be in range({num_of_instances}), got {instance_id}.")
        self.groups = {**self.groups, int(sharding_group): (num_of_instances, instance_id)}
        self.num_of_instances, self.instance_id = 1, 0
        for group, (count, index) in sorted(self.groups.items(), reverse=True):
            if self.sharding_group_filter in (None, SHARDING_PRIORITIES.DEFAULT, group):
                self.instance_id = self.instance_id * count + index
                self.num_of_instances *= count

    def _detail(self) -> str:
        return "" if self.lanes is None else f"lanes={self.lanes}"

    def _declare(self) -> Traits:
        level, shard = level_of_group(self.sharding_group_filter), (self.instance_id, self.num_of_instances)
        return amended(self._traits, level=level, lanes=self.lanes, applied_shard=shard)

    def __len__(self) -> int:
        applied = shard_size(length_of(self.datapipe), self.instance_id, self.num_of_instances)
        return shard_size(applied, *self._stage_plan.measured_shard)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if self._stage_plan.supplied or self._traits.dispatches:
            return None
        first, step, upstream = stride(ctx, self)
        if (source := upstream.index(self.datapipe, holes=True)) is None:
            return None
        length = None if source.length is None else shard_size(source.length, first, step)
        return source.through(length, lambda places: first + places * step)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        if (index := self._indexed(ctx)) is not None:
            return ctx.scan(self, index, at)
        first, step, upstream = stride(ctx, self)
        mark = at["mark"] if at else None
        if self._stage_plan.supplied:
            assert ctx.links.open_head is not None
            cursor = ctx.links.open_head(ctx, self, first, step, mark)
        else:
            cursor = _every(HeadReader(upstream, self.datapipe, mark), first, step)
            if ctx.plain and step > 1:
                cursor.items = undivided(cursor.items)
        # The tag lets a dispatcher find, deep inside each lane's position, where that lane needs it.
        tag = None if ctx.plain else (self._stage_plan.number, *ctx.seeds.laps)
        return Cursor(
            cursor.items, lambda: {"head": tag, "mark": cursor.position()}, cursor.origin, cursor.holes
        )


def _every(head: HeadReader, first: int, step: int) -> Cursor:
    mark: Position = head.mark() if head.count else None

    def items() -> Iterator[Any]:
        nonlocal mark
        while (item := head.take(head.count + (first - head.count) % step)) is not END:
            mark = head.mark()
            yield item

    return Cursor(items(), lambda: mark, head.cursor.origin, head.cursor.holes)


class ShardingRoundRobinDispatcher(ShardingFilter[T_co]):
    """Read the stream up to here once, in the training process, and deal its items to the workers.

    Use it for a source that cannot be read twice or is costly to read. Alone, it divides among workers only.
    For several ranks, put a `sharding_filter()` before it. One after it or on another branch makes it divide
    among the ranks too, each of which then reads the whole stream.

    >>> list(ShardingRoundRobinDispatcher(range(3)))
    [0, 1, 2]
    """

    _stage_name = "sharding_round_robin_dispatch"
    _traits = Traits(Kind.SHARD, dispatches=True)

    def __init__(self, source_datapipe: Any, sharding_group_filter: Any = None) -> None:
        if sharding_group_filter not in (None, SHARDING_PRIORITIES.MULTIPROCESSING):
            raise ValueError(
                f"sharding_round_robin_dispatch divides among workers only, got {sharding_group_filter!r}. "
                "Pass SHARDING_PRIORITIES.MULTIPROCESSING, or nothing."
            )
        super().__init__(source_datapipe, SHARDING_PRIORITIES.MULTIPROCESSING)
