"""Keeps the ranks of one pass in step, and knows every rank's position after each step.

Ranks always vote on the first step, so a source that differs or a pipeline that cannot start is refused
on all of them. Unless they `keep`, they read one step ahead: a rank then knows of its failure, and can
tell the others, before they enter a step in which they would wait for it.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from datapipes._core.cursor import END, Cursor
from datapipes._core.position import Position
from datapipes._plan.positions import item_position
from datapipes._ranks.voting import DONE, FAILED, MORE, OPEN, Ballot, OtherRankFailed, failure_text
from datapipes._samples.copying import copy_item
from reading_service._protocol.placement import RankInfo
from reading_service._ranks.consistency import ConsistencyCheck
from reading_service._ranks.control import CHECK_SECONDS, Control
from reading_service._ranks.progress import Counted

# An output, a function that returns every rank's position after it, and whether it is padding.
Delivery = tuple[Any, Callable[[], list[Position]], bool]


@dataclass
class UnevenStats:
    """What evening out the ranks did to this rank's share."""

    dropped: int = 0  # samples; a lower bound where lengths are unknown
    padded: int = 0  # steps


def withdraw(control: Control, error: BaseException) -> None:
    """Tell the other ranks that this one has opened a pass and cannot take its first step."""
    control.announce(control.serial, 0, failure_text(error))
    with suppress(OtherRankFailed):
        Ballot(control, FAILED, control.serial, failure_text(error)).wait()


class Lockstep:
    """One rank's steps through a pass. `spare` makes the epoch's first batch again, to pad with."""

    def __init__(
        self,
        control: Control,
        ranks: RankInfo,
        cursor: Cursor,
        uneven: UnevenStats,
        consistency: ConsistencyCheck,
        spare: Callable[[], Any],
        fresh: bool,
        may_drop: bool,
    ) -> None:
        self._control, self._serial, self._ranks = control, control.serial, ranks
        self._cursor, self._uneven, self._consistency = cursor, uneven, consistency
        self._spare, self._fresh, self._may_drop = spare, fresh, may_drop
        self._filler: Any = END
        self._has_first = False  # the filler is the epoch's first batch
        self._taken = 0  # steps
        self._failure: tuple[int, Exception] | None = None  # to be raised after so many steps

    def kept(self) -> Iterator[Delivery]:
        """Every output of this rank, whatever the others have."""
        before, after = [None] * self._ranks.index, [None] * (self._ranks.count - self._ranks.index - 1)
        output = self._read()
        self._count(self._offer(output))
        while output is not END:
            yield self._step(output, functools.partial(list, (*before, self._cursor.position(), *after)))
            output = self._read()
            self._raise_failure()

    def counted(self, known: Counted) -> Iterator[Delivery]:
        """Steps whose number every rank knows. The one vote after the first is at the end, for failures."""
        keeps, limit = self._ranks.uneven == "keep", self._limit(known)
        own = known.steps and known.steps[self._ranks.index]

        def read() -> Any:  # at this rank's own end it reaches, and counts, what drop_last drops
            return END if self._taken == limit != own else self._read()

        output = read()
        self._count(self._offer(output))
        while self._taken != limit:
            step = self._step(output, functools.partial(_positions_after, known, self._taken + 1))
            if keeps:
                yield step
                output = read()
            else:
                output = read()
                self._let_others_hear()
                yield step
            del step
            self._raise_failure()
        if not keeps:
            self._count(self._vote(DONE))

    def voted(self) -> Iterator[Delivery]:
        """Steps that the ranks agree on. The vote on the next runs while the caller trains on this one."""
        ballot = self._offer(output := self._read())
        while MORE in (statuses := self._count(ballot)):
            if self._ranks.peers > 1:  # peers do not vote together
                self._raise_failure()
            if DONE in statuses and self._ranks.uneven == "drop":
                if self._fresh and not self._taken:
                    self._refuse_empty([rank for rank, status in enumerate(statuses) if status == DONE])
                self._drop(output is not END, f"at least {statuses.count(MORE)} of the batches")
                return
            step = self._step(output, functools.partial(_positions, ballot))
            ballot = self._offer(output := self._read())
            if self._ranks.peers > 1:
                self._let_others_hear()
            yield step
            del step

    def _limit(self, known: Counted) -> int | None:
        """How many steps this rank takes."""
        steps, index = known.steps, self._ranks.index
        if (limit := known.limit(self._ranks.uneven, index)) is None:
            return None
        assert steps is not None and known.lengths is not None
        if self._ranks.uneven == "drop" and limit < max(steps):
            if limit == 0 and self._fresh:
                self._refuse_empty([rank for rank, count in enumerate(steps) if not count])
            lost = [
                (length - start - limit * known.task_size) * (count > limit)
                for start, length, count in zip(known.starts, known.lengths, steps)
            ]
            self._drop(lost[index], f"{sum(lost)} of the samples")
        return limit

    def _drop(self, own: int, of_all: str) -> None:
        if not self._may_drop:
            raise ValueError(
                f"The ranks have different numbers of batches, and to end together would lose {of_all} of a "
                "pass that is not shuffled. Pass DistributedReadingService(uneven='pad') or uneven='keep' to "
                "get them all, as for an evaluation, or uneven='drop' to do without them."
            )
        self._uneven.dropped += own

    def _refuse_empty(self, empty: list[int]) -> NoReturn:
        raise ValueError(
            f"{len(empty)} of {self._ranks.count} ranks get no batch, such as rank "
            f"{self._control.members[empty[0]]}, so the whole epoch would be dropped. There are fewer files, "
            "samples or full batches than ranks: split the data further, use fewer ranks, or pass "
            "uneven='pad' or 'keep'."
        )

    def _read(self) -> Any:
        """The next output, or END. An error is announced now, and raised when its step comes."""
        try:
            output = next(self._cursor.items, END)
        except Exception as error:
            self._fail(error)
            return END
        if self._filler is END and output is not END and self._ranks.uneven == "pad":
            self._filler, self._has_first = copy_item(output), self._fresh
        return output

    def _step(self, output: Any, positions: Callable[[], list[Position]]) -> Delivery:
        if output is END and not self._has_first:  # so that a resumed pass pads as an unbroken one does
            try:
                self._filler = self._spare()
            except Exception as error:  # some sources can be read only once, or only by a worker
                if self._filler is END:
                    self._fail(error)
                    self._raise_failure()
            self._has_first = True
        self._taken += 1
        self._uneven.padded += output is END
        return copy_item(self._filler) if output is END else output, positions, output is END

    def _fail(self, error: Exception) -> None:
        self._failure = self._taken, error
        self._control.announce(self._serial, self._taken, failure_text(error))

    def _let_others_hear(self) -> None:
        """Hold up the last good step, in which the others wait for this rank, until they are due to look."""
        if self._failure is not None and not isinstance(self._failure[1], OtherRankFailed):
            time.sleep(CHECK_SECONDS)

    def _raise_failure(self) -> None:
        """Raise this rank's error, or one that another has announced, if its step has come."""
        if self._failure is None and (note := self._control.failure(self._serial)) is not None:
            self._failure = note[0], OtherRankFailed(note[1])
        keeps = self._ranks.uneven == "keep"
        if self._failure is not None and (keeps or self._failure[0] <= self._taken):
            if not keeps:  # pairs with the next vote of the ranks that have not heard
                self._vote(FAILED, failure_text(self._failure[1]))
            raise self._failure[1]

    def _vote(self, status: int, payload: Any = None, flag: bool = False) -> Ballot:
        return Ballot(self._control, status, self._serial, payload, flag)

    def _due(self) -> Exception | None:
        return self._failure[1] if self._failure and self._failure[0] <= self._taken else None

    def _offer(self, output: Any) -> Ballot:
        """Vote on the next step, with the position after it and what this rank has seen of the source."""
        news = self._consistency.news()
        if self._ranks.peers > 1 and not self._taken and not self._failure:
            self._compare_with_peers(news)
        if (error := self._due()) is not None:
            return self._vote(FAILED, failure_text(error))
        news = news if self._ranks.shard else []
        return self._vote(DONE if output is END else MORE, (self._cursor.position(), news), bool(news))

    def _compare_with_peers(self, news: list[tuple[str, int]]) -> None:
        try:
            for key, value in self._control.agree(f"{self._serial}/{self._ranks.index}", news, leads=True):
                self._consistency.compare(key, value, "The ranks of one replica")
        except RuntimeError as error:
            self._fail(error)

    def _count(self, ballot: Ballot) -> list[int]:
        if (error := self._due()) is not None:
            with suppress(OtherRankFailed):
                ballot.wait()
            raise error
        statuses = ballot.wait()
        if FAILED in statuses:
            raise OtherRankFailed(ballot.payload(statuses.index(FAILED)))
        for rank, status, serial in zip(self._control.members, statuses, ballot.serials):
            if status == OPEN or serial != self._serial:
                note = self._control.failure(self._serial, now=True)
                raise OtherRankFailed(
                    note[1]
                    if note
                    else f"Rank {rank} has left this pass for another. All ranks must leave a loop over a "
                    "distributed loader at the same step."
                )
        for index, has_news in enumerate(ballot.flags):
            for key, value in ballot.payload(index)[1] if has_news else ():
                self._consistency.compare(key, value, "Two ranks")
        return statuses


def _positions(ballot: Ballot) -> list[Position]:
    return [position for position, _ in ballot.payloads()]


def _positions_after(known: Counted, steps: int) -> list[Position]:
    return list(map(item_position, known.items_after(steps)))
