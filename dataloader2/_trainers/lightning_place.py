"""Where Lightning's training loaders are: what a checkpoint holds of that, and how they are put back."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.utilities.seed import _collect_rng_states, _set_rng_states

from dataloader2._collectives import device_for, gather_objects
from dataloader2._driver import Loader
from dataloader2._drop_in.source import is_stateful
from dataloader2._envelope import check_version
from datapipes._state import plain_data

KEY = "dataloader2"
_FORMAT_VERSION = 1


def _ours(combined: Any) -> list[Loader]:
    return [each for each in combined.flattened if isinstance(each, Loader)]


class Marks:
    """The states of the loaders, and for each whether it has reached its end in this epoch."""

    def __init__(self, combined: Any) -> None:
        self._states: list[dict[str, Any]] | TypeError
        try:
            self._states = [loader.state_dict() for loader in combined.flattened if is_stateful(loader)]
        except TypeError as error:  # a state that cannot be saved is no error until it is
            self._states = error
        self.consumed = list(getattr(combined._iterator, "_consumed", ()))
        if combined._mode == "max_size":
            self.consumed = [isinstance(each, Loader) and not each.step for each in combined.flattened]
        self.generators = _collect_rng_states() if draws_globally(combined) else None

    def states(self) -> list[dict[str, Any]]:
        if isinstance(self._states, TypeError):
            raise self._states
        return list(map(dict, self._states))


def draws_globally(combined: Any) -> bool:
    return combined is not None and any(each.draws_globally for each in _ours(combined))


def global_generators(states: dict[str, Any] | None = None) -> str:
    return plain_data.dumps(states or _collect_rng_states())


@dataclass
class Place:
    """One rank's place after the last batch that was trained on."""

    epoch: int  # Lightning's, which a loader that is cycled runs ahead of
    ended: bool
    states: list[dict[str, Any]]
    built_in: int | None = None  # the epoch in which Lightning last asked for the loaders
    consumed: list[bool] = field(default_factory=list)
    generators: str | None = None  # the global ones
    generators_of_states: str | None = None  # those when the states were taken, if that was earlier

    def write(self, checkpoint: dict[str, Any], trainer: Any) -> None:
        """Put the places of all ranks in the checkpoint, which only rank 0 stores."""
        places = [dict(vars(self))]
        if trainer.world_size > 1 and dist.is_initialized():
            places = gather_objects(places[0], None, device_for(None, [trainer.strategy.root_device]))
        for place in places[1:]:  # one state of a `DataLoader2` holds all ranks, and is stored once
            pairs = zip(place["states"], places[0]["states"])
            place["states"] = [first if "position" in own and own == first else own for own, first in pairs]
        checkpoint[KEY] = {"format_version": _FORMAT_VERSION, "ranks": places}

    @classmethod
    def read(cls, checkpoint: dict[str, Any], trainer: Any) -> Place:
        if KEY not in checkpoint:  # only what Lightning saves
            loop = checkpoint["loops"]["fit_loop"]
            batches = loop["epoch_loop.batch_progress"]
            ended = batches["is_last_batch"] or not batches["current"]["ready"]
            epoch = loop["epoch_progress"]["current"]["started"] - 1
            return cls(epoch, ended, loop["state_dict"].get("combined_loader", []))
        check_version(
            "The checkpoint's place in the data", checkpoint[KEY]["format_version"], _FORMAT_VERSION
        )
        places = checkpoint[KEY]["ranks"]
        if len(places) == trainer.world_size:
            return cls(**places[trainer.global_rank])
        # Each loader says whether it can continue from rank 0's state.
        return replace(cls(**places[0]), generators=None, generators_of_states=None)

    def restore_generators(self) -> None:
        _set_generators(self.generators)

    def restore_between_epochs(self, combined: Any) -> None:
        combined._load_state_dicts(self.states)
        for loader in _ours(combined) if self.states else ():
            loader.abandon_pass()
            loader.use_global_generators()
        self.restore_generators()

    def restore_inside_epoch(self, fetcher: Any) -> None:
        combined = fetcher.combined_loader
        _set_generators(self.generators_of_states or self.generators)
        combined._load_state_dicts(self.states)
        _DataFetcher.__iter__(fetcher)  # without reading ahead, since the first read may need what follows
        for loader in _ours(combined):
            loader.use_global_generators()
        together = combined._iterator
        if combined._mode == "max_size_cycle" and self.consumed:
            together._consumed = list(self.consumed)
        for number, consumed in enumerate(self.consumed if combined._mode == "max_size" else ()):
            if consumed:
                together.iterators[number] = iter(())
        if fetcher.length is None and hasattr(fetcher, "batches"):
            if (ahead := next(combined, None)) is not None:
                fetcher.batches.append(ahead)
            fetcher.done = ahead is None
        self.restore_generators()


def _set_generators(text: str | None) -> None:
    if text is not None:
        states = plain_data.loads(text)
        if "torch.cuda" in states:  # one for each GPU that was visible
            states["torch.cuda"] = states["torch.cuda"][: len(_collect_rng_states().get("torch.cuda", ()))]
        _set_rng_states(states)


def is_in_place(loop: Any) -> bool:
    """Whether Lightning's own way has worked. A source that can be read only once allows no second."""
    [first, *others] = loop._combined_loader.flattened
    loaded = not loop._combined_loader_states_to_load
    return loaded and not others and isinstance(first, Loader) and not first.draws_globally and first.step > 0
