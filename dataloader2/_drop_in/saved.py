"""The format of `DataLoader.state_dict()`: a version and one sealed string, as in `dataloader2._state`.

The string is a `Saved` as JSON. The fields of "place" are those of `Pass.place`, and the states of
generators and of users' objects inside it are `plain_data` texts.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from dataloader2._drop_in.memory import Snapshot, Unsaved
from dataloader2._drop_in.stream import Place
from dataloader2._envelope import Envelope, sealed
from datapipes._state.identity import Identity, difference

ENVELOPE = Envelope("DataLoader", 1, ("data_loader",))


@dataclass(frozen=True)
class Seeding:
    """An epoch's seeds, and what decides how torch's loader draws the next ones.

    A resumed loader keeps the last two, so its later epochs have the order that the saved run would have had.
    """

    base: int  # of the workers
    age: int  # the epochs since it was drawn
    shared: int | None  # for the shuffles of a pipe
    workers: bool
    persistent: bool


@dataclass(frozen=True)
class Saved:
    epoch: int
    step: int
    rank: list[int] | None  # and the world size, where there is a process group
    source: str  # the name of the sampler's class, or the iterable dataset's
    source_epoch: int | None  # what its `set_epoch` was last given
    seeding: Seeding | None
    rest: Place | None  # of that source, unless it is in the middle of a pass in the training process
    globals: Snapshot
    generators: Snapshot  # the source's own
    dataset: str | Unsaved | None  # the own state of a map-style one
    lanes: list[Place | None] | None  # of persistent workers, between epochs
    # Inside an epoch:
    place: Place | None
    settings: dict[str, Any]
    data: Identity

    def check(self, settings: dict[str, Any], data: Identity) -> None:
        changes = [
            f"{name} was {value!r}, and is now {settings.get(name)!r}"
            for name, value in self.settings.items()
            if settings.get(name) != value
        ]
        if changed := difference(self.data, data):
            changes.append(f"the dataset differs: {changed}")
        if changes:
            raise ValueError(
                f"The state is from inside epoch {self.epoch} of another loader: {'; '.join(changes)}. "
                "Build the loader as it was, or load a state from between two epochs."
            )


def _other(value: Any) -> Any:
    if isinstance(value, Unsaved):
        raise TypeError(value.reason)
    return vars(value) if isinstance(value, Saved | Seeding) else value.item()  # a NumPy number


_to_json = json.JSONEncoder(separators=(",", ":"), default=_other).encode


def encode(saved: Saved) -> dict[str, Any]:
    return ENVELOPE.close(sealed(_to_json(saved)))


def decode(state: Any) -> Saved:
    with ENVELOPE.open(state) as (_, fields):
        seeding = fields.pop("seeding")
        return Saved(**fields, seeding=seeding and Seeding(**seeding))
