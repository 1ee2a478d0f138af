"""Where a saved state of either loader stands, told without the loader."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dataloader2 import _state
from dataloader2._drop_in import saved
from dataloader2._envelope import saved_by
from reading_service._ranks.progress import Progress

_ANYWHERE = "any rank of any number"


@dataclass(frozen=True)
class StateSummary:
    """What `describe_state` finds.

    Attributes:
        loader: the class that saved the state, and that can continue it.
        format_version: of the stored form.
        epoch: the epoch that a resumed loader reads first.
        step: the batches of that epoch that are behind. None in a format that did not count them.
        inside_epoch: False if that epoch has not begun.
        seed: of a `DataLoader2`.
        ranks: how many there were, if the state depends on that.
        loads_on: on which ranks it can be continued, in words.
    """

    loader: str
    format_version: int
    epoch: int
    step: int | None
    inside_epoch: bool
    seed: int | None
    ranks: int | None
    loads_on: str


def describe_state(state: Mapping[str, Any]) -> StateSummary:
    """Where a result of either loader's `state_dict()` stands. Raises `ValueError` if it is damaged.

    >>> from dataloader2 import DataLoader
    >>> loader = DataLoader(range(5))
    >>> first = next(iter(loader))
    >>> summary = describe_state(loader.state_dict())
    >>> summary.epoch, summary.step, summary.loads_on
    (0, 1, 'one process')
    """
    if isinstance(state, Mapping) and saved_by(state) == "DataLoader":
        found = saved.decode(state)
        inside, ranks = found.place is not None, found.rank[1] if found.rank else None
        version, loads_on = state["format_version"], _ranks_of_drop_in(found)
        return StateSummary("DataLoader", version, found.epoch, found.step, inside, None, ranks, loads_on)
    pipes, version = _state.decode(state), state["format_version"]
    if (progress := pipes.progress) is None:
        return StateSummary("DataLoader2", version, pipes.epoch, 0, False, pipes.seed, None, _ANYWHERE)
    step, ranks = pipes.step if version > 1 else None, len(progress.positions)
    return StateSummary(
        "DataLoader2", version, pipes.epoch, step, True, pipes.seed, ranks, _ranks_of(progress)
    )


def _ranks_of_drop_in(state: saved.Saved) -> str:
    if "the sampler's seed" in state.settings or (state.rank is None and state.place is None):
        return _ANYWHERE
    if state.rank is None:
        return "one process"
    rank, ranks = state.rank
    if state.place is not None:
        return f"rank {rank} of {ranks}"
    return f"rank {rank} of any number, or any rank that has torch's DistributedSampler"


def _ranks_of(progress: Progress) -> str:
    ranks, lanes = len(progress.positions), progress.lanes
    if progress.only is not None:
        return f"rank {progress.only} of {ranks}"
    same = "one process" if ranks == 1 else f"{ranks} ranks"
    if progress.own_data is not None or progress.per_worker:
        return same
    others = "any number of ranks" if lanes is None else f"any number of ranks that divides {lanes}"
    return f"{same}. With a sharding point, and no buffer in the tail that explain() shows, on {others}"
