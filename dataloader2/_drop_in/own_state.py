"""The `state_dict` of a user's dataset, sampler or iterator, as torchdata's `StatefulDataLoader` has it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from datapipes._core.base import has_method
from datapipes._state import plain_data


@dataclass(frozen=True)
class Unsaved:
    """Stands for a `state_dict()` that could not be stored. Only saving the loader then fails."""

    reason: str


OwnState = str | Unsaved | None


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
