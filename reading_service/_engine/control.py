"""Control traffic between ranks, on a gloo group of its own so that it is safe beside NCCL.

Every message is one all-gather of the same size, so any two messages pair up, and a rank that left a pass
early can be told from one that is still in it. Only the thread that iterates the loader posts.
"""

from __future__ import annotations

import json
import time
import zlib
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from datapipes._core.seeds import derive
from datapipes._core.torch_shim import default_store

OPEN, MORE, DONE, FAILED = range(4)
_HEADER = 16  # four int32: status, serial number of the pass, length of the payload, a flag
_ROOM = 1024 - _HEADER  # longer payloads need a second round
_CHECK_SECONDS = 0.5  # between two looks for a failure of another rank
_controls: dict[tuple[Any, ...], Control] = {}


def control_for(members: tuple[int, ...], everyone: tuple[int, ...], timeout: float) -> Control:
    """The control group of these ranks. The first call waits for all of them, and for no other rank."""
    world = dist.group.WORLD
    for key in [key for key, control in _controls.items() if control.world is not world]:
        del _controls[key]
    if (members, everyone, timeout) not in _controls:
        _controls[members, everyone, timeout] = Control(members, everyone, timeout)
    return _controls[members, everyone, timeout]


class Control:
    def __init__(self, members: tuple[int, ...], everyone: tuple[int, ...], timeout: float) -> None:
        self.world, self.members = dist.group.WORLD, members
        self.serial = 0
        self._timeout = timedelta(seconds=timeout)
        store = dist.PrefixStore(
            f"dataloader2/{derive(*everyone, len(members), int(timeout))}", default_store()
        )
        # torchrun's store outlives a restart, so each start takes a new name. `new_group` is no option:
        # it needs every rank of the world, and shifts the names of the user's later groups.
        generation = (store.add(f"starts/{members[0]}", 1) - 1) // len(members)
        self._store = dist.PrefixStore(str(generation), store)
        own = dist.PrefixStore(f"group/{members[0]}", self._store)
        self._group = dist.ProcessGroupGloo(own, members.index(dist.get_rank()), len(members), self._timeout)
        self._checked = 0.0

    def gather(self, row: np.ndarray[Any, Any]) -> tuple[Any, np.ndarray[Any, Any]]:
        table = np.empty((len(self.members), len(row)), np.uint8)
        return self._group.allgather([list(map(torch.from_numpy, table))], [torch.from_numpy(row)]), table

    def open(self, payload: Any) -> list[Any]:
        """Begin a pass together, and return every rank's payload. Votes left from an abandoned pass are used up."""
        while True:
            ballot = Ballot(self, OPEN, self.serial, payload)
            if set(ballot.wait()) == {OPEN}:
                self.serial = max(ballot.serials) + 1
                self._checked = time.monotonic()
                return ballot.payloads()

    def agree(self, serial: int, value: Any, leads: bool) -> Any:
        """The value of the first leader, among the groups of all peers. Leaders never wait."""
        key = f"agreed/{serial}"
        if leads:
            return json.loads(self._store.compare_set(key, "", json.dumps(value)))
        self._store.wait([key], self._timeout)
        return json.loads(self._store.get(key))

    def announce(self, serial: int, text: str) -> None:
        """Leave word of this rank's failure where ranks that do not vote will find it."""
        self._store.compare_set(f"failed/{serial}", "", text)

    def check(self, serial: int, now: bool = False) -> None:
        """Raise if another rank has announced a failure. Looks only now and then."""
        if now or time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked = time.monotonic()
            try:
                failed = self._store.check([f"failed/{serial}"])
                text = self._store.get(f"failed/{serial}").decode() if failed else ""
            except RuntimeError:  # the store's host has ended, which need not be a failure
                return
            if failed:
                raise OtherRankFailed(text)

    def discard(self) -> None:
        """After an error a gloo group is of no more use."""
        for key in [key for key, control in _controls.items() if control is self]:
            del _controls[key]


class OtherRankFailed(RuntimeError):
    """Another rank's pipeline raised, or that rank is gone."""


class Ballot:
    """One all-gather, which runs in the background until `wait`."""

    def __init__(self, control: Control, status: int, serial: int, payload: Any, flag: bool = False) -> None:
        self._control, self._serial = control, serial
        self._data = json.dumps(payload, separators=(",", ":")).encode()
        if len(self._data) > _ROOM:
            self._data = zlib.compress(self._data, 1)
        row = bytearray(_HEADER + _ROOM)
        row[:_HEADER] = np.array([status, serial, len(self._data), flag], np.int32).tobytes()
        row[_HEADER : _HEADER + min(len(self._data), _ROOM)] = self._data[:_ROOM]
        self._work, self._table = control.gather(np.frombuffer(row, np.uint8))

    def wait(self) -> list[int]:
        """Every rank's status."""
        self._finish(self._work)
        header = self._table[:, :_HEADER].copy().view(np.int32)
        statuses, self.serials, self._lengths, self.flags = header.T.tolist()
        self._rows = self._table[:, _HEADER:]
        # A rank that failed or left does not take part in a second round.
        together = len(set(self.serials)) == 1 or set(statuses) == {OPEN}
        together = together and FAILED not in statuses and (OPEN not in statuses or set(statuses) == {OPEN})
        if max(self._lengths) > _ROOM and together:
            padded = bytearray(self._data.ljust(max(self._lengths)))
            work, self._rows = self._control.gather(np.frombuffer(padded, np.uint8))
            self._finish(work)
        return statuses

    def _finish(self, work: Any) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            self._control.discard()
            self._control.check(self._serial, now=True)
            raise OtherRankFailed(
                "Another rank has ended, or did not reach this point of the loader in time. All ranks must "
                "iterate a distributed loader together; for one rank's own loader, leave that service out."
            ) from error

    def payload(self, index: int) -> Any:
        data = self._rows[index, : self._lengths[index]].tobytes()
        return json.loads(zlib.decompress(data) if data[:1] == b"x" else data)

    def payloads(self) -> list[Any]:
        return [self.payload(index) for index in range(len(self._lengths))]
