"""Control traffic between ranks, on a gloo group of its own so that it is safe beside NCCL.

Ranks vote on each step, and leave notes in the store for those that do not vote with them. Only the thread
that iterates the loader posts.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from datapipes._random.seeds import derive
from datapipes._ranks.side_group import SideGroup
from datapipes._ranks.voting import OPEN, ROOM, Ballot, OtherRankFailed, Voters
from datapipes._threads.watchdog import paused
from datapipes._torch_shim import default_store

CHECK_SECONDS = 0.5  # between two looks for a failure of another rank
_ABSENT = (
    "Another rank has ended, or did not reach this point of the loader in time. All ranks must iterate a "
    "distributed loader together; for one rank's own loader, leave DistributedReadingService out."
)
_controls: dict[tuple[Any, ...], Control] = {}


def control_for(members: tuple[int, ...], everyone: tuple[int, ...], timeout: float) -> Control:
    """The control group of these ranks. The first call waits for all of them, and for no other rank."""
    world = dist.group.WORLD
    for key in [key for key, control in _controls.items() if control.world is not world]:
        del _controls[key]
    if (members, everyone, timeout) not in _controls:
        _controls[members, everyone, timeout] = Control(members, everyone, timeout)
    return _controls[members, everyone, timeout]


class Control(Voters):
    """`members` vote together. `everyone` adds the other ranks of their replicas, who share only notes."""

    def __init__(self, members: tuple[int, ...], everyone: tuple[int, ...], timeout: float) -> None:
        self.world, self.members = dist.group.WORLD, members
        self.serial = 0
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
                self.serial, self.room = max(ballot.serials) + 1, ROOM
                self._checked = time.monotonic()
                return ballot.payloads()

    def agree(self, topic: str, value: Any, leads: bool) -> Any:
        """The value of the first leader, among the groups of all peers. Leaders never wait."""
        key = f"agreed/{topic}"
        if leads:
            return json.loads(self._notes.compare_set(key, "", json.dumps(value)))
        try:
            with paused():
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

    def lost(self, serial: int) -> Exception:
        for key in [key for key, control in _controls.items() if control is self]:
            del _controls[key]  # after an error a gloo group is of no more use
        note = self.failure(serial, now=True)
        return OtherRankFailed(note[1] if note else _ABSENT)
