"""Whether a saved state fits the loader that is to continue it."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from dataloader2._drop_in.fetching import Recipe
from dataloader2._drop_in.keys import is_distributed
from dataloader2._drop_in.memory import is_stateful
from dataloader2._drop_in.saved import Saved
from dataloader2._drop_in.stream import Place, StreamSource
from datapipes._core.base import has_method
from datapipes._core.datasets import identity_of
from datapipes._errors.errors import warn
from datapipes._state.identity import Identity


def present_rank() -> list[int] | None:
    return [dist.get_rank(), dist.get_world_size()] if dist.is_available() and dist.is_initialized() else None


def identity(loader: DataLoader[Any], source: StreamSource) -> tuple[dict[str, Any], Identity]:
    """What must not change inside an epoch."""
    settings: dict[str, Any] = {"the sampler or iterable dataset": type(source.items).__name__}
    if is_distributed(source.items):
        sampler: DistributedSampler[Any] = source.items
        names = ("seed", "shuffle", "drop_last")
        settings |= {f"the sampler's {name}": getattr(sampler, name) for name in names}
    else:
        settings |= {"batch_size": source.size, "its length": _length(source.items)}
        settings |= {"the digest of its keys": identity_of(source.items).get("items")}
    length = _length(loader.dataset)
    data = identity_of(loader.dataset) | ({} if length is None else {"length": length})
    return settings | {"drop_last": source.drop_last}, data


def _length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError, OverflowError):
        return None


def epoch_of(source: StreamSource) -> int | None:
    epoch = getattr(source.items, "epoch", None) if has_method(source.items, "set_epoch") else None
    return epoch if isinstance(epoch, int) else None


def moved_on(saved: Saved, source: StreamSource, loader: DataLoader[Any]) -> bool:
    """Whether the state is from after an epoch's last batch, and the program has since set a later epoch."""
    then, now = saved.source_epoch, epoch_of(source)
    later = then is not None and now is not None and now > then
    return later and saved.place is not None and saved.step == _length(loader)


def check_rank(saved: Saved, source: StreamSource) -> None:
    """A state holds its rank's generators. On another rank they would give that rank's samples again."""
    (then, count), (now, ranks) = saved.rank or (0, 1), present_rank() or (0, 1)
    if is_distributed(source.items) or (saved.rank is None and saved.place is None):
        return
    if then != now or (count != ranks and saved.place is not None):
        raise ValueError(
            f"The state was saved by rank {then} of {count}, and this is rank {now} of {ranks}. Save and "
            "load one state for each rank, or use torch's DistributedSampler, whose state fits any rank."
        )


def worker_count(loader: DataLoader[Any], place: Place | None, recipe: Recipe, warns: bool = True) -> int:
    """Where each worker has a place of its own, an epoch ends on as many workers as it began on."""
    if place is None or not (recipe.iterable or is_stateful(recipe.dataset)):
        return loader.num_workers
    count = len(place.get("lanes") or ())
    if count != loader.num_workers:
        why = f"{type(recipe.dataset).__name__} was saved inside an epoch with num_workers={count}"
        if not loader.num_workers:
            raise ValueError(f"{why}, and each worker has its own place. Resume it with workers.")
        if warns:
            warn(f"{why}, so the epoch ends that way. num_workers={loader.num_workers} holds from the next.")
    return count
