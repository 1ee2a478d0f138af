"""Keeps the ranks of one pass in step, and knows every rank's position after each step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed as dist

from datapipes._core.copying import copy_item
from datapipes._core.cursor import END, Cursor, Position
from datapipes._core.errors import warn
from reading_service._engine.control import DONE, FAILED, MORE, OPEN, Ballot, Control, OtherRankFailed
from reading_service._engine.merging import item_position
from reading_service._engine.witness import Witness
from reading_service._plan.placement import Share

# An output, a function that returns every rank's position after it, and whether it is padding.
Step = tuple[Any, Callable[[], list[Position]], bool]


@dataclass
class Evening:
    """What evening out the ranks did to this rank's share."""

    dropped: int = 0  # samples; a lower bound where lengths are unknown
    padded: int = 0  # steps


@dataclass
class Counted:
    """What is known in advance of every rank, when positions are arithmetic. None is endless."""

    starts: list[int]
    lengths: list[int] | None
    steps: list[int] | None
    task_size: int

    def positions(self, step: int) -> list[Position]:
        reached = [start + step * self.task_size for start in self.starts]
        return [
            item_position(count) for count in (map(min, reached, self.lengths) if self.lengths else reached)
        ]


class Lockstep:
    """One rank's steps through a pass. `spare` makes a batch to pad with, if this rank has had none."""

    def __init__(
        self,
        control: Control,
        share: Share,
        cursor: Cursor,
        evening: Evening,
        witness: Witness,
        spare: Callable[[], Any],
        fresh: bool,
    ) -> None:
        self._control, self._serial, self._share = control, control.serial, share
        self._cursor, self._evening, self._witness = cursor, evening, witness
        self._spare, self._fresh = spare, fresh
        self._filler: Any = END

    def _fetch(self) -> Any:
        output = next(self._cursor.items, END)
        if self._filler is END and self._share.uneven == "pad":
            self._filler = copy_item(output) if output is not END else END
        return output

    def _padding(self) -> Any:
        if self._filler is END:
            self._filler = self._spare()
        self._evening.padded += 1
        return copy_item(self._filler)

    def _announce(self, error: Exception) -> str:
        text = f"The pipeline of rank {dist.get_rank()} raised {type(error).__name__}: {error}"
        text = text.encode("ascii", "replace").decode()[:450]
        with suppress(RuntimeError):
            self._control.announce(self._serial, text)
        return text

    def _vote(self, status: int, payload: Any = None, flag: bool = False) -> Ballot:
        return Ballot(self._control, status, self._serial, payload, flag)

    def _count(self, ballot: Ballot) -> list[int]:
        statuses = ballot.wait()
        for index, (status, serial) in enumerate(zip(statuses, ballot.serials)):
            if status == OPEN or serial != self._serial:
                raise OtherRankFailed(
                    f"Rank {self._control.members[index]} has left this pass for another. All ranks must "
                    "leave a loop over a distributed loader at the same step."
                )
            if status == FAILED:
                raise OtherRankFailed(ballot.payload(index))
        return statuses

    def _empty_ranks(self, empty: list[int]) -> NoReturn:
        raise ValueError(
            f"{len(empty)} of {self._share.count} ranks get no batch, such as rank {self._control.members[empty[0]]}, "
            "so the whole epoch would be dropped. There are fewer files, samples or full batches than ranks: "
            "split the data further, use fewer ranks, or pass uneven='pad' or 'keep'."
        )

    def kept(self) -> Iterator[Step]:
        """Every output of this rank, whatever the others have."""
        before, after = [None] * self._share.index, [None] * (self._share.count - self._share.index - 1)
        while (output := self._checked_fetch(votes=False)) is not END:
            yield output, functools.partial(list, (*before, self._cursor.position(), *after)), False

    def _checked_fetch(self, votes: bool) -> Any:
        try:
            self._control.check(self._serial)
            return self._fetch()
        except Exception as error:
            text = str(error) if isinstance(error, OtherRankFailed) else self._announce(error)
            if votes:  # pairs with the vote that the others take at the end
                self._vote(FAILED, text)
            raise

    def counted(self, known: Counted) -> Iterator[Step]:
        """Steps whose number every rank knows. The only message is at the end, to hear of failures."""
        uneven, index, steps = self._share.uneven, self._share.index, known.steps
        limit = (
            None if steps is None else {"drop": min(steps), "pad": max(steps), "keep": steps[index]}[uneven]
        )
        if steps and known.lengths and uneven == "drop" and limit is not None and limit < max(steps):
            if limit == 0 and self._fresh:
                self._empty_ranks([rank for rank, count in enumerate(steps) if not count])
            lost = [
                (length - start - limit * known.task_size) * (count > limit)
                for start, length, count in zip(known.starts, known.lengths, steps)
            ]
            self._evening.dropped += lost[index]
            warn(
                f"To give every rank the same number of batches, {sum(lost)} samples of this epoch are dropped. "
                "To keep them, pass uneven='pad' or 'keep' to DistributedReadingService."
            )
        step = 0
        while step != limit:
            output = self._checked_fetch(votes=uneven != "keep")
            step += 1
            padding = output is END
            yield self._padding() if padding else output, functools.partial(known.positions, step), padding
        if steps and limit == steps[index]:
            self._checked_fetch(votes=uneven != "keep")  # reaches, and counts, what drop_last drops
        if uneven != "keep":
            self._count(self._vote(DONE))

    def voted(self) -> Iterator[Step]:
        """Steps that the ranks agree on. The vote on the next step runs while the caller trains on this one."""
        pads, first = self._share.uneven == "pad", True
        self._witness.news()
        output, error, ballot = self._offer()
        while True:
            if error is not None:
                ballot.wait()
                raise error
            statuses = self._count(ballot)
            self._compare(ballot)
            if MORE not in statuses:
                return
            if DONE in statuses and not pads:
                if first and self._fresh:
                    self._empty_ranks([rank for rank, status in enumerate(statuses) if status == DONE])
                self._evening.dropped += output is not END
                warn(
                    f"To give every rank the same number of batches, at least {statuses.count(MORE)} batches "
                    "of this epoch are dropped. To keep them, pass uneven='pad' or 'keep' to "
                    "DistributedReadingService."
                )
                return
            step = (
                self._padding() if output is END else output,
                functools.partial(_positions, ballot),
                output is END,
            )
            output, error, ballot = self._offer()
            first = False
            yield step
            del step

    def _offer(self) -> tuple[Any, Exception | None, Ballot]:
        try:
            if self._share.peers > 1:  # peers do not vote together
                self._control.check(self._serial)
            output = self._fetch()
        except Exception as error:
            return END, error, self._vote(FAILED, self._announce(error))
        news = self._witness.news() if self._share.shard else []
        return (
            output,
            None,
            self._vote(DONE if output is END else MORE, (self._cursor.position(), news), bool(news)),
        )

    def _compare(self, ballot: Ballot) -> None:
        for index, has_news in enumerate(ballot.flags):
            for key, value in ballot.payload(index)[1] if has_news else ():
                self._witness.compare(key, value, "Two ranks")


def _positions(ballot: Ballot) -> list[Position]:
    return [position for position, _ in ballot.payloads()]
