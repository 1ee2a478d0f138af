"""Control traffic between ranks, on a gloo group of its own so that it is safe beside NCCL.

Every message is one all-gather of the same size, so any two messages pair up, and a rank that left a pass
early can be told from one that is still in it. The size changes only after a message that all ranks have
waited for. Only the thread that iterates the loader posts.
"""

from __future__ import annotations

import json
import os
import struct
import time
import zlib
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist

from datapipes._util.seeds import derive
from datapipes._util.side_group import SideGroup
from datapipes._util.torch_shim import default_store

OPEN, MORE, DONE, FAILED, _GROW = range(5)
_HEADER = struct.Struct("4i")  # status, serial number of the pass, length of the payload, a flag
_ROOM = 1024 - _HEADER.size  # for the payload, at the start of a pass
CHECK_SECONDS = 0.5  # between two looks for a failure of another rank
_ABSENT = (
    "Another rank has ended, or did not reach this point of the loader in time. All ranks must iterate a "
    "distributed loader together; for one rank's own loader, leave DistributedReadingService out."
)
_controls: dict[tuple[Any, ...], Control] = {}


class OtherRankFailed(RuntimeError):
    """Another rank's pipeline raised, or that rank is gone."""


def control_for(members: tuple[int, ...], everyone: tuple[int, ...], timeout: float) -> Control:
    """The control group of these ranks. The first call waits for all of them, and for no other rank."""
    world = dist.group.WORLD
    for key in [key for key, control in _controls.items() if control.world is not world]:
        del _controls[key]
    if (members, everyone, timeout) not in _controls:
        _controls[members, everyone, timeout] = Control(members, everyone, timeout)
    return _controls[members, everyone, timeout]


def failure_text(error: BaseException) -> str:
    """What the other ranks are told of this one's error. It fits in any ballot."""
    text = str(error)
    if not isinstance(error, OtherRankFailed):
        text = f"The pipeline of rank {dist.get_rank()} raised {type(error).__name__}: {text}"
    return "".join(letter if " " <= letter <= "~" else " " for letter in text[: _ROOM // 2 - 2])


class Control:
    """`members` vote together. `everyone` adds the other ranks of their replicas, who share only notes."""

    def __init__(self, members: tuple[int, ...], everyone: tuple[int, ...], timeout: float) -> None:
        self.world, self.members = dist.group.WORLD, members
        self.serial, self.room = 0, _ROOM
        self._timeout = timedelta(seconds=timeout)
        name = f"control/{derive(*everyone, len(members), int(timeout * 1000))}"
        # The groups of all peers find each other's notes by their generation, which a crash at the start can
        # set apart. One node can count afresh after each restart; several may disagree about their number.
        if os.environ.get("GROUP_WORLD_SIZE") == "1":
            name += f"/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        try:
            self.group = SideGroup(name, members, timeout)
        except RuntimeError as error:
            raise OtherRankFailed(_ABSENT) from error
        self._notes = dist.PrefixStore(f"dataloader2/{name}/notes/{self.group.generation}", default_store())
        self._checked = 0.0

    def open(self, payload: Any) -> list[Any]:
        """Begin a pass together, using up the votes of an abandoned one, and return every rank's payload."""
        while True:
            ballot = Ballot(self, OPEN, self.serial, payload)
            if set(ballot.wait()) == {OPEN}:
                self.serial, self.room = max(ballot.serials) + 1, _ROOM
                self._checked = time.monotonic()
                return ballot.payloads()

    def agree(self, topic: str, value: Any, leads: bool) -> Any:
        """The value of the first leader, among the groups of all peers. Leaders never wait."""
        key = f"agreed/{topic}"
        if leads:
            return json.loads(self._notes.compare_set(key, "", json.dumps(value)))
        try:
            self._notes.wait([key], self._timeout)
        except RuntimeError as error:
            raise OtherRankFailed(
                "The first rank of this replica did not start the loader in time, so its seed is unknown. "
                "If that rank never reads the loader, pass the same seed= on every rank."
            ) from error
        return json.loads(self._notes.get(key))

    def announce(self, serial: int, step: int, text: str) -> None:
        """Leave a note that this rank fails after `step` steps, for ranks that do not vote with it."""
        with suppress(RuntimeError):
            self._notes.compare_set(f"failed/{serial}", "", json.dumps([step, text]))

    def failure(self, serial: int, now: bool = False) -> tuple[int, str] | None:
        """What another rank has announced. Looks only now and then."""
        if now or time.monotonic() - self._checked > CHECK_SECONDS:
            self._checked = time.monotonic()
            with suppress(RuntimeError):  # the store's host has ended, which need not be a failure
                if self._notes.check([f"failed/{serial}"]):
                    step, text = json.loads(self._notes.get(f"failed/{serial}"))
                    return step, text
        return None

    def discard(self) -> None:
        """After an error a gloo group is of no more use."""
        for key in [key for key, control in _controls.items() if control is self]:
            del _controls[key]


class Ballot:
    """One all-gather, which runs in the background until `wait`."""

    def __init__(self, control: Control, status: int, serial: int, payload: Any, flag: bool = False) -> None:
        self._control, self._serial = control, serial
        self._data = json.dumps(payload, separators=(",", ":")).encode()
        if len(self._data) > _ROOM:
            self._data = zlib.compress(self._data, 1)
        self._status, self._flag = status, flag
        self._post(status)

    def _post(self, status: int) -> None:
        room = self._control.room
        row = _HEADER.pack(status, self._serial, len(self._data), self._flag) + self._data[:room].ljust(room)
        self._work, self._table = self._control.group.gather(bytearray(row))

    def wait(self) -> list[int]:
        """Every rank's status."""
        statuses = self._finish()
        kinds, longest = set(statuses), max(self._lengths)
        together = kinds == {OPEN} or (kinds <= {MORE, DONE} and len(set(self.serials)) == 1)
        if together and _HEADER.size + longest > self._table.shape[1]:
            # A rank may have left since it voted, so first see that all are still here.
            self._post(_GROW)
            if set(statuses := self._finish()) == {_GROW}:
                self._control.room = max(self._control.room, 2 * longest)
                self._post(self._status)
                statuses = self._finish()
            else:
                statuses = [self._status if status == _GROW else _gone(status) for status in statuses]
        return statuses

    def _finish(self) -> list[int]:
        try:
            self._work.wait()
        except RuntimeError as error:
            self._control.discard()
            note = self._control.failure(self._serial, now=True)
            raise OtherRankFailed(note[1] if note else _ABSENT) from error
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
