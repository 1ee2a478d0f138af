"""What `DataLoader.state_dict()` holds, and whether that fits the loader that is to continue it.

The state's one value is a `Saved` as JSON. The states of generators and of users' objects inside it are
`plain_data` texts.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, TypedDict

import torch.distributed as dist

from dataloader2._driver import length_or_none
from dataloader2._drop_in.arguments import Arguments
from dataloader2._drop_in.keys import is_distributed
from dataloader2._drop_in.seeds import Keys, Seeding
from dataloader2._drop_in.source import OrderSource, OwnState, Rest, Unsaved, is_stateful
from dataloader2._drop_in.torch_worker import LanePlace
from dataloader2._envelope import Envelope, sealed
from dataloader2._stored import drop_in_1
from datapipes._core.base import has_method
from datapipes._core.datasets import identity_of
from datapipes._sources.lookup import SourceRows
from datapipes._state.identity import Identity, difference
from datapipes._state.memory import Snapshot

ENVELOPE = Envelope("DataLoader", 2, ("data_loader",))
Settings = dict[str, Any]


class Place(TypedDict, total=False):
    """Where a pass is."""

    stream: Any  # a `KeysPlace` or a `StreamPlace`, if the training process reads a source
    lanes: list[LanePlace | None] | None  # if the workers have places of their own
    chosen: list[Keys | None]  # what `worker_init_fn` has set in each worker that was heard from
    turns: list[int]  # the workers whose `IterableDataset` has not ended, the next one first
    step: int


@dataclass(frozen=True)
class Saved:
    epoch: int
    step: int
    rank: list[int] | None  # and the world size, where there is a process group
    source: str  # the name of the sampler's class, or the iterable dataset's
    source_epoch: int | None  # what its `set_epoch` was last given
    told: int | None  # what the loader's was
    seeding: Seeding | None
    keys: Keys  # of the generators that a map-style dataset draws from
    rest: Rest | None  # of the source, unless it is in the middle of a pass in the training process
    globals: Snapshot
    generators: Snapshot  # the source's own
    dataset: OwnState  # of a map-style one
    lanes: list[LanePlace | None] | None  # of persistent workers, between epochs
    # Inside an epoch:
    place: Place | None
    settings: Settings
    data: Identity

    def check(self, settings: Settings, data: Identity) -> None:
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
                f"Build the loader as it was, or call loader.set_epoch({self.epoch + 1}) and load nothing."
            )

    def check_rank(self, source: OrderSource) -> None:
        """A state holds its rank's generators. On another rank they would give that rank's samples again."""
        (then, count), (now, ranks) = self.rank or (0, 1), present_rank() or (0, 1)
        if is_distributed(source.items) or (self.rank is None and self.place is None):
            return
        if then != now or (count != ranks and self.place is not None):
            raise ValueError(
                f"The state was saved by rank {then} of {count}, and this is rank {now} of {ranks}. Save and "
                "load one state for each rank, or use torch's DistributedSampler, whose state fits any rank."
            )

    def worker_count(self, given: Arguments) -> int:
        """Where each worker has a place of its own, an epoch ends on as many workers as it began on."""
        if self.place is None or not (given.iterable or is_stateful(given.dataset)):
            return given.processes
        if (count := len(self.place.get("lanes") or ())) and not given.processes:
            raise ValueError(
                f"{type(given.dataset).__name__} was saved inside an epoch with num_workers={count}, and "
                "each worker has its own place. Resume it with workers."
            )
        return count


def present_rank() -> list[int] | None:
    return [dist.get_rank(), dist.get_world_size()] if dist.is_available() and dist.is_initialized() else None


def identity(dataset: Any, source: OrderSource) -> dict[str, Any]:
    """What must not change inside an epoch: the `settings` and the `data` of a `Saved`."""
    settings: Settings = {"the sampler or iterable dataset": type(source.items).__name__}
    if is_distributed(source.items):
        names = ("seed", "shuffle", "drop_last")
        settings |= {f"the sampler's {name}": getattr(source.items, name) for name in names}
    else:
        settings |= {"batch_size": source.size, "its length": length_or_none(source.items)}
        settings |= {"the digest of its keys": identity_of(source.items).get("items")}
    if has_method(dataset, "state_settings"):
        settings["the dataset's state_settings()"] = json.loads(_to_json(dataset.state_settings()))
    data = dataset.source._identity() if isinstance(dataset, SourceRows) else identity_of(dataset)
    if (length := length_or_none(dataset)) is not None:
        data = data | {"length": length}
    return {"settings": settings | {"drop_last": source.drop_last}, "data": data}


def _other(value: Any) -> Any:
    if isinstance(value, Unsaved):
        raise TypeError(value.reason)
    return vars(value) if isinstance(value, Saved | Seeding) else value.item()  # a NumPy number


_to_json = json.JSONEncoder(separators=(",", ":"), default=_other).encode


def encode(saved: Saved) -> dict[str, Any]:
    return ENVELOPE.close(sealed(_to_json(saved)))


def decode(state: Any, dataset: Any = None) -> Saved:
    """`dataset` is that of the loader which is to continue it."""
    with ENVELOPE.open(state) as (version, fields):
        if version == 1:
            fields = drop_in_1.upgraded(fields, isinstance(dataset, SourceRows))
        seeding = fields.pop("seeding")
        return Saved(**fields, seeding=seeding and Seeding(**seeding))
