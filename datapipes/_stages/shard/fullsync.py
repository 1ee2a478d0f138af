"""Ending a stream on all ranks together."""

from __future__ import annotations

import time
from collections.abc import Iterator
from numbers import Real
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, Cursor
from datapipes._core.index import Index
from datapipes._core.position import Position
from datapipes._core.stage import TransparentStage
from datapipes._core.traits import Kind, Traits
from datapipes._util.side_group import SideGroup, has_process_group

T_co = TypeVar("T_co", covariant=True)

_MORE, _DONE, _FAILED = range(3)
# Each pass has a group of its own, so its votes cannot pair with those of another. The group stays until
# the next is connected: only then is it sure that every rank has received its last message.
_retired: list[SideGroup] = []


class PrefetchTimeoutError(RuntimeError):
    """`fullsync` waited `timeout` seconds for another rank.

    >>> PrefetchTimeoutError(5).timeout
    5
    """

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        self.timeout = timeout

    def __str__(self) -> str:
        return (
            f"fullsync waited {self.timeout} s for another rank. All ranks must iterate this pipe together. "
            "If one is merely slow, pass a longer timeout."
        )


class FullSync(TransparentStage[T_co]):
    """Stop on all ranks when the first of them runs out. Without a process group it changes nothing.

    Under `DistributedReadingService` it does nothing, since that service evens the ranks out itself. It
    cannot run in the workers of torch's `DataLoader`. `len()` stays that of this rank's input.

    >>> list(FullSync(range(3)))
    [0, 1, 2]
    """

    _stage_name = "fullsync"
    _traits = Traits(Kind.DEVICE)

    def __init__(self, datapipe: Any, timeout: float = 1800) -> None:
        super().__init__(datapipe)
        if isinstance(timeout, bool) or not isinstance(timeout, Real) or not 0 < float(timeout) <= 10**8:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}.")
        self.timeout: float = timeout

    def _indexed(self, ctx: ReadContext) -> Index | None:
        return None

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        if not self._stage_plan.ranks_evened and get_worker_info() is not None:
            raise RuntimeError(
                "fullsync cannot reach the other ranks from a worker of torch's DataLoader. Take it out of "
                "the dataset and iterate IterableWrapper(loader).fullsync(), or use DataLoader2."
            )
        if self._stage_plan.ranks_evened or not has_process_group() or dist.get_world_size() == 1:
            return super()._cursor(ctx, at)
        source = ctx.open(self.datapipe, at)
        position = source.position()

        def items() -> Iterator[Any]:
            nonlocal position
            for item in self._with_the_shortest(source.items):
                position = source.position()
                yield item

        return Cursor(items(), lambda: position, source.origin)

    def _with_the_shortest(self, items: Iterator[Any]) -> Iterator[Any]:
        group = self._waiting_for(SideGroup, "fullsync", tuple(range(dist.get_world_size())), self.timeout)
        _retired.clear()
        try:
            while True:
                try:
                    item = next(items, END)
                except BaseException:
                    group.gather(bytearray([_FAILED]))
                    raise
                work, table = group.gather(bytearray([_DONE if item is END else _MORE]))
                self._waiting_for(work.wait)
                votes = table[:, 0].tolist()
                if _FAILED in votes:
                    raise RuntimeError(f"The pipeline of rank {votes.index(_FAILED)} raised before fullsync.")
                if _DONE in votes:
                    return
                try:
                    yield item
                except GeneratorExit:  # a rank that leaves its loop is the shortest
                    group.gather(bytearray([_DONE]))
                    raise
        finally:
            _retired.append(group)

    def _waiting_for(self, function: Any, *args: Any) -> Any:
        start = time.monotonic()
        try:
            return function(*args)
        except RuntimeError as error:
            if time.monotonic() - start >= self.timeout:
                raise PrefetchTimeoutError(self.timeout) from error
            raise RuntimeError("fullsync has lost another rank, which has ended or given up.") from error

    def is_replicable(self) -> bool:
        """False: there is one for each rank, in the training process."""
        return False

    def pause(self) -> None:
        """Does nothing: no item is read ahead."""

    def resume(self) -> None:
        """Does nothing: no item is read ahead."""

    def shutdown(self) -> None:
        """Does nothing: the connection belongs to an iterator."""
