"""A sampler or an `IterableDataset`, and all that decides its next pass.

That is its *own state*, from a `state_dict` as torchdata's `StatefulDataLoader` has it, its `Memory`, and the
global generators.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from dataloader2._drop_in.draws import ALL, GlobalGenerators
from datapipes._core.base import has_method
from datapipes._state import plain_data
from datapipes._state.memory import Memory, Snapshot


@dataclass(frozen=True)
class Unsaved:
    """Stands for a `state_dict()` that could not be stored. Only saving the loader then fails."""

    reason: str


OwnState = str | Unsaved | None


class Rest(TypedDict):
    """A source between two passes."""

    own: OwnState
    memory: Snapshot
    globals: Snapshot


@dataclass
class OrderSource:
    """Its `items` are read in lists of `size`, or singly if that is None."""

    items: Any
    size: int | None
    drop_last: bool
    memory: Memory
    generators: GlobalGenerators
    opens_late: bool = False  # `iter` is called by the first read, as `BatchSampler` does
    draws_from: Sequence[int] = ALL  # fewer for one that draws from those only up to its first read
    asked: bool = True  # for its `state_dict`, if it has one

    def __post_init__(self) -> None:
        self.opens_late |= inspect.isgeneratorfunction(getattr(type(self.items), "__iter__", None))

    @property
    def epoch(self) -> int | None:
        """What its `set_epoch` was last given."""
        epoch = getattr(self.items, "epoch", None) if has_method(self.items, "set_epoch") else None
        return epoch if isinstance(epoch, int) else None

    def batches_of(self, items: int) -> int:
        size = self.size or 1
        return items // size if self.drop_last else -(-items // size)

    def own(self) -> OwnState:
        """Its own state outside a pass."""
        return own_state(self.items, in_pass=False) if self.asked else None

    def snapshot(self) -> Snapshot:
        """A persistent worker's copy keeps its epoch, while a new one starts with the training process's."""
        kept = self.generators.private and self.epoch is not None
        return self.memory.snapshot() | ({"source:epoch": str(self.epoch)} if kept else {})

    def at_rest(self) -> Rest:
        return Rest(own=self.own(), memory=self.snapshot(), globals=self.generators.snapshot(self.draws_from))

    def restore(self, rest: Rest) -> None:
        load_own_state(self.items, rest["own"], in_pass=False)
        self.memory.restore(rest["memory"])  # second, or the end of one pass might be where the next starts
        self.generators.restore(rest["globals"])


def tell_epoch(epoch: int | None, *takers: Any) -> None:
    """Call `set_epoch` once on each of them that has it."""
    for taker in {id(each): each for each in takers}.values():
        if has_method(taker, "set_epoch"):
            taker.set_epoch(epoch)


def is_stateful(value: object) -> bool:
    asked = has_method(value, "state_dict") and has_method(value, "load_state_dict")
    return asked and not _has_shuffle_buffer(getattr(value, "_ex_iterable", None))


def _has_shuffle_buffer(stage: object) -> bool:
    """A Hugging Face stream leaves the samples in such a buffer out of its state, so it must be replayed."""
    if stage is None or type(stage).__name__ == "BufferShuffledExamplesIterable":
        return stage is not None
    inputs = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return any(map(_has_shuffle_buffer, inputs))


def own_state(value: Any, in_pass: bool = True) -> OwnState:
    """The text of `value.state_dict()`, or None if it has none. One that `iter` makes is not there before."""
    if not is_stateful(value):
        return None
    made = False
    try:
        state, made = value.state_dict(), True
        return plain_data.dumps(state)
    except Exception as error:
        if not (made or in_pass):
            return None
        return Unsaved(
            f"{type(value).__name__}.state_dict() must return numbers, strings, bytes, arrays and containers "
            f"of them. Saving it raised {error!r:.130}"
        )


def load_own_state(value: Any, text: OwnState, in_pass: bool = True) -> None:
    if not isinstance(text, str):
        return
    if not is_stateful(value):
        raise ValueError(
            f"The state holds the result of a state_dict(), and {type(value).__name__} has no "
            "load_state_dict(). Use the dataset and sampler that it was saved with."
        )
    if in_pass or not isinstance(value, Iterator) or own_state(value, in_pass) is not None:
        value.load_state_dict(plain_data.loads(text))
