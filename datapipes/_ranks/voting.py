"""Votes among ranks: on whether each has more data, has finished or has failed.

Every vote is one all-gather of the same size, so any two votes pair up, and a rank that left a pass early
can be told from one that is still in it. The size changes only after a vote that all ranks have waited for.
"""

from __future__ import annotations

import json
import struct
import zlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch.distributed as dist

from datapipes._ranks.side_group import SideGroup
from datapipes._threads.watchdog import paused

OPEN, MORE, DONE, FAILED, _GROW = range(5)
_HEADER = struct.Struct("4i")  # status, serial number of the pass, length of the payload, a flag
ROOM = 1024 - _HEADER.size  # for the payload, at the start of a pass


class OtherRankFailed(RuntimeError):
    """Another rank's pipeline raised, or that rank is gone."""


def failure_text(error: BaseException) -> str:
    """What the other ranks are told of this one's error. It fits in any ballot."""
    text = str(error)
    if not isinstance(error, OtherRankFailed):
        text = f"The pipeline of rank {dist.get_rank()} raised {type(error).__name__}: {text}"
    return "".join(letter if " " <= letter <= "~" else " " for letter in text[: ROOM // 2 - 2])


class Voters(ABC):
    """Ranks that vote together."""

    group: SideGroup
    room = ROOM

    @abstractmethod
    def lost(self, serial: int) -> Exception:
        """The error for a vote in pass `serial` that another rank never came to."""


class Ballot:
    """One all-gather, which runs in the background until `wait`."""

    def __init__(self, voters: Voters, status: int, serial: int, payload: Any, flag: bool = False) -> None:
        self._voters, self._serial = voters, serial
        self._data = json.dumps(payload, separators=(",", ":")).encode()
        if len(self._data) > ROOM:
            self._data = zlib.compress(self._data, 1)
        self._status, self._flag = status, flag
        self._post(status)

    def _post(self, status: int) -> None:
        room = self._voters.room
        row = _HEADER.pack(status, self._serial, len(self._data), self._flag) + self._data[:room].ljust(room)
        self._work, self._table = self._voters.group.gather(bytearray(row))

    def wait(self) -> list[int]:
        """Every rank's status."""
        statuses = self._finish()
        kinds, longest = set(statuses), max(self._lengths)
        together = kinds == {OPEN} or (kinds <= {MORE, DONE} and len(set(self.serials)) == 1)
        if together and _HEADER.size + longest > self._table.shape[1]:
            # A rank may have left since it voted, so first see that all are still here.
            self._post(_GROW)
            if set(statuses := self._finish()) == {_GROW}:
                self._voters.room = max(self._voters.room, 2 * longest)
                self._post(self._status)
                statuses = self._finish()
            else:
                statuses = [self._status if status == _GROW else _gone(status) for status in statuses]
        return statuses

    def _finish(self) -> list[int]:
        try:
            with paused():
                self._work.wait()
        except RuntimeError as error:
            raise self._voters.lost(self._serial) from error
        header = self._table[:, : _HEADER.size].copy().view(np.int32)
        statuses, self.serials, self._lengths, self.flags = header.T.tolist()
        return list(statuses)

    def payload(self, index: int) -> Any:
        data = self._table[index, _HEADER.size : _HEADER.size + self._lengths[index]].tobytes()
        return json.loads(zlib.decompress(data) if data[:1] == b"x" else data)  # no JSON starts so

    def payloads(self) -> list[Any]:
        return [self.payload(index) for index in range(len(self._lengths))]


def _gone(status: int) -> int:
    return FAILED if status == FAILED else OPEN
