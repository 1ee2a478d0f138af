"""Sharding points: where a stream is divided among ranks and workers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from datapipes._core.cursor import END, Cursor, Index, Position
from datapipes._core.errors import at_least
from datapipes._core.graph import Kind
from datapipes._core.head import Head, Level, level_of, narrow
from datapipes._core.pipe import Stage, length_of
from datapipes._core.run import Run
from datapipes._core.torch_shim import SHARDING_PRIORITIES

T_co = TypeVar("T_co", covariant=True)


def share(length: int, index: int, count: int) -> int:
    """How many of `length` items have a number that is `index` modulo `count`."""
    return max(0, -(-(length - index) // count))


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

    _stage_kind = Kind.SHARD
    _stage_name = "sharding_filter"
    _dispatches = False  # the user asked for the input to be read once
    _supplied = False  # set by the plan: the training process reads the input and sends the items
    _length_share = (0, 1)  # set by the plan while it measures one lane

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

    def __len__(self) -> int:
        return share(
            share(length_of(self.datapipe), self.instance_id, self.num_of_instances), *self._length_share
        )

    def _stride(self, run: Run) -> tuple[int, int, Run]:
        """The first item number, the step, and the run for the input."""
        index, count, upstream = narrow(run, level_of(self) or Level.BOTH)
        return self.instance_id + index * self.num_of_instances, count * self.num_of_instances, upstream

    def _indexed(self, run: Run) -> Index | None:
        first, step, upstream = self._stride(run)
        source = None if self._supplied or self._dispatches else upstream.index(self.datapipe)
        if source is None:
            return None
        length = None if source.length is None else share(source.length, first, step)
        return source.through(length, lambda positions: first + positions * step)

    def _cursor(self, run: Run, at: Position) -> Cursor:
        if (index := self._indexed(run)) is not None:
            return run.scan(self, index, at)
        first, step, upstream = self._stride(run)
        mark = at["mark"] if at else None
        if self._supplied:
            assert run.supply is not None
            cursor = run.supply(self, run.laps, first, step, mark)
        else:
            cursor = _every(Head(upstream, self.datapipe, mark), first, step)
        # The tag lets a dispatcher find, deep inside each lane's position, where that lane needs it.
        tag = None if run.plain else (self._facts.number, *run.laps)
        return Cursor(
            cursor.items, lambda: {"head": tag, "mark": cursor.position()}, cursor.origin, cursor.holes
        )


def _every(head: Head, first: int, step: int) -> Cursor:
    mark: Position = head.mark() if head.count else None

    def items() -> Iterator[Any]:
        nonlocal mark
        while (item := head.take(head.count + (first - head.count) % step)) is not END:
            mark = head.mark()
            yield item

    return Cursor(items(), lambda: mark, head.cursor.origin, head.cursor.holes)


class ShardingRoundRobinDispatcher(ShardingFilter[T_co]):
    """Read the stream up to here once, in the training process, and deal its items to the workers.

    Use it for a source that cannot be read twice or is costly to read. It divides among workers only;
    for several ranks, put a `sharding_filter()` before it.

    >>> list(ShardingRoundRobinDispatcher(range(3)))
    [0, 1, 2]
    """

    _stage_name = "sharding_round_robin_dispatch"
    _dispatches = True

    def __init__(self, source_datapipe: Any, sharding_group_filter: Any = None) -> None:
        if sharding_group_filter not in (None, SHARDING_PRIORITIES.MULTIPROCESSING):
            raise ValueError(
                f"sharding_round_robin_dispatch divides among workers only, got {sharding_group_filter!r}. "
                "Pass SHARDING_PRIORITIES.MULTIPROCESSING, or nothing."
            )
        super().__init__(source_datapipe, SHARDING_PRIORITIES.MULTIPROCESSING)
