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
from datapipes._ranks.side_group import SideGroup, has_process_group
from datapipes._ranks.voting import DONE, FAILED, MORE, Ballot, OtherRankFailed, Voters, failure_text

T_co = TypeVar("T_co", covariant=True)

# Each pass has a group of its own, so its votes cannot pair with those of another. The group stays until
# the next is connected: only then is it sure that every rank has received its last message.
_finished: list[Voters] = []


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


class _AllRanks(Voters):
    """The voters of one pass."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._waiting_since = timeout, time.monotonic()
        try:
            self.group = SideGroup("fullsync", tuple(range(dist.get_world_size())), timeout)
        except RuntimeError as error:
            raise self.lost(0) from error

    def vote(self, status: int, text: str | None = None) -> Ballot:
        self._waiting_since = time.monotonic()
        return Ballot(self, status, 0, text)

    def lost(self, serial: int) -> Exception:
        if time.monotonic() - self._waiting_since >= self._timeout:
            return PrefetchTimeoutError(self._timeout)
        return OtherRankFailed("fullsync has lost another rank, which has ended or given up.")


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
        ranks = _AllRanks(self.timeout)
        _finished.clear()
        try:
            while True:
                try:
                    item = next(items, END)
                except BaseException as error:
                    ranks.vote(FAILED, failure_text(error))
                    raise
                ballot = ranks.vote(DONE if item is END else MORE)
                if FAILED in (statuses := ballot.wait()):
                    raise OtherRankFailed(ballot.payload(statuses.index(FAILED)))
                if DONE in statuses:
                    return
                try:
                    yield item
                except GeneratorExit:  # a rank that leaves its loop is the shortest
                    ranks.vote(DONE)
                    raise
        finally:
            _finished.append(ranks)

    def is_replicable(self) -> bool:
        """False: there is one for each rank, in the training process."""
        return False

    def pause(self) -> None:
        """Does nothing: no item is read ahead."""

    def resume(self) -> None:
        """Does nothing: no item is read ahead."""

    def shutdown(self) -> None:
        """Does nothing: the connection belongs to an iterator."""
