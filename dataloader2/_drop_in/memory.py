"""What a sampler or an `IterableDataset` remembers from one epoch to the next.

That is the generators that it holds, and the plain attributes that have changed since the loader was made,
such as an epoch's number or a list that is shuffled in place. It may also have a `state_dict` of its own.
"""

from __future__ import annotations

import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch

from datapipes._core.base import has_method
from datapipes._state import plain_data

# `plain_data` texts by path: "source.sampler.rng" for a generator, and "source.sampler:epoch" for an
# attribute. An object whose attributes are left out has an empty text.
Snapshot = dict[str, str]

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_NOT_SEARCHED = (int, float, str, type(None), type, ModuleType, torch.Tensor, random.SystemRandom)
_SCALARS = {int, float, bool, type(None)}
_MOST_VALUES = 2_000_000  # in one attribute. More is data, and not an order
_DEPTH, _MOST_MEMBERS = 3, 64  # how far the search goes into objects, and into lists of them


@dataclass(frozen=True)
class Unsaved:
    """Stands for a `state_dict()` that could not be stored. Only saving the loader then fails."""

    reason: str


def is_stateful(value: object) -> bool:
    asked = has_method(value, "state_dict") and has_method(value, "load_state_dict")
    return asked and not _has_shuffle_buffer(getattr(value, "_ex_iterable", None))


def _has_shuffle_buffer(stage: object) -> bool:
    """A Hugging Face stream leaves the samples in such a buffer out of its state, so it must be replayed."""
    if stage is None or type(stage).__name__ == "BufferShuffledExamplesIterable":
        return stage is not None
    inputs = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return any(map(_has_shuffle_buffer, inputs))


def own_state(value: Any) -> str | Unsaved | None:
    """The text of `value.state_dict()`, or None if it has none."""
    if not is_stateful(value):
        return None
    try:
        return plain_data.dumps(value.state_dict())
    except Exception as error:
        return Unsaved(
            f"{type(value).__name__}.state_dict() must return numbers, strings, bytes, arrays and containers "
            f"of them. Saving it raised {error!r:.130}"
        )


def load_own_state(value: Any, text: str | Unsaved | None) -> None:
    if isinstance(text, str):
        if not is_stateful(value):
            raise ValueError(
                f"The state holds the result of a state_dict(), and {type(value).__name__} has no "
                "load_state_dict(). Use the dataset and sampler that it was saved with."
            )
        value.load_state_dict(plain_data.loads(text))


def generator_state(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return plain_data.dumps(generator.get_state())
    if isinstance(generator, random.Random):
        return plain_data.dumps(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return plain_data.dumps(generator.bit_generator.state)
    return plain_data.dumps(generator.get_state(legacy=False))


def set_generator_state(generator: Any, text: str) -> None:
    state = plain_data.loads(text)
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _generator_for(state: Any) -> Any:
    """A new generator of the kind that has such a state."""
    if not isinstance(state, dict):
        return torch.Generator() if isinstance(state, torch.Tensor) else random.Random()
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](0)
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


class Memory:
    """Watches the objects in `roots`, by name, and those that they hold. It never looks into `ignored`."""

    def __init__(self, roots: dict[str, Any], ignored: object = None) -> None:
        self.roots, self._ignored = roots, ignored
        self._initial = {
            f"{path}:{name}": text
            for path, holder in self._found()
            for name, text in self._attributes(holder).items()
        }

    def generators(self) -> Snapshot:
        return {path: generator_state(each) for path, each in self._found() if isinstance(each, _GENERATORS)}

    def snapshot(self) -> Snapshot:
        snapshot = self.generators()
        for path, holder in self._found():
            texts = self._attributes(holder)
            changed = {
                name: text for name, text in texts.items() if text != self._initial.get(f"{path}:{name}", "")
            }
            if None in changed.values():  # it has opened something, and a flag may say so
                changed = {name: text for name, text in changed.items() if name == "epoch"}
                snapshot[path] = ""
            snapshot.update({f"{path}:{name}": text for name, text in changed.items() if text is not None})
        return snapshot

    def restore_generators(self, snapshot: Snapshot) -> None:
        for path, each in self._found():
            if isinstance(each, _GENERATORS) and path in snapshot:
                set_generator_state(each, snapshot[path])

    def restore(self, snapshot: Snapshot) -> None:
        """Attributes that the snapshot lacks go back to what they were when the loader was made."""
        for path, holder in list(self._found()):
            if not isinstance(holder, _GENERATORS):
                self._restore_attributes(path, holder, snapshot)
        self.restore_generators(snapshot)

    def _restore_attributes(self, path: str, holder: Any, snapshot: Snapshot) -> None:
        present, attributes = self._attributes(holder), vars(holder)
        opened = path in snapshot or any(
            text is None and self._initial.get(f"{path}:{name}", "") for name, text in present.items()
        )
        for key, text in (snapshot if opened else {**self._initial, **snapshot}).items():
            owner, _, name = key.rpartition(":")
            if owner != path or text is None or f"{path}.{name}" in snapshot:
                continue
            if present.get(name, "") not in (None, text) and not isinstance(attributes.get(name), str):
                _assign(holder, name, plain_data.loads(text))
        for key, text in snapshot.items():  # generators that it makes when it first needs them
            owner, _, name = key.rpartition(".")
            if owner == path and ":" not in name and text and attributes.get(name) is None and not opened:
                attributes[name] = _generator_for(plain_data.loads(text))

    def _found(self) -> Iterator[tuple[str, Any]]:
        """The generators and the iterable objects, each once, with the shortest path to it."""
        seen = {id(self._ignored), id(torch.default_generator)}
        waiting = deque((name, root, 0) for name, root in self.roots.items())
        while waiting:
            path, value, depth = waiting.popleft()
            if id(value) in seen or isinstance(value, _NOT_SEARCHED):
                continue
            seen.add(id(value))
            if isinstance(value, _GENERATORS):
                yield path, value
            elif type(value) in (list, tuple, dict):
                if 0 < depth <= _DEPTH and len(value) <= _MOST_MEMBERS:
                    members = value.values() if isinstance(value, dict) else value
                    waiting.extend((f"{path}.{n}", each, depth + 1) for n, each in enumerate(members))
            elif depth <= _DEPTH and hasattr(value, "__dict__"):
                if isinstance(value, Iterable):
                    yield path, value
                waiting.extend((f"{path}.{name}", each, depth + 1) for name, each in vars(value).items())

    def _attributes(self, holder: Any) -> dict[str, str | None]:
        """The text of each attribute, or None where it is not plain data. Names and paths are left out."""
        if isinstance(holder, _GENERATORS):
            return {}
        values = dict(vars(holder))
        if has_method(holder, "set_epoch") and isinstance(getattr(holder, "epoch", None), int):
            values["epoch"] = holder.epoch  # it may be a property
        return {
            name: plain_data.dumps(value) if _size(value, _DEPTH) <= _MOST_VALUES else None
            for name, value in values.items()
            if not isinstance(value, (str, *_GENERATORS)) and (value is None or value is not self._ignored)
        }


def _size(value: Any, depth: int) -> float:
    """About how many numbers `value` holds; infinite unless it is plain data."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, np.integer | np.floating):
        return 1
    if kind is str:
        return 1 + len(value) / 8
    if kind is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
        return len(value)
    if kind is torch.Tensor and value.ndim == 1 and value.dtype is torch.int64 and value.is_cpu:
        return len(value) if value.layout is torch.strided else np.inf
    if kind not in (list, tuple, set, deque, dict, defaultdict) or not depth or len(value) > _MOST_VALUES:
        return np.inf
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    if set(map(type, parts)) <= _SCALARS:
        return len(parts)
    total = 0.0
    for part in parts:
        if (total := total + _size(part, depth - 1)) > _MOST_VALUES:
            break
    return total


def _assign(holder: Any, name: str, value: Any) -> None:
    """A container is filled in place: others may hold it too, and it may have a factory or a bound."""
    present = vars(holder).get(name)
    if name == "epoch" and name not in vars(holder) and has_method(holder, "set_epoch"):
        holder.set_epoch(value)
    elif isinstance(present, list | deque) and isinstance(value, list | deque):
        present.clear()
        present.extend(value)
    elif isinstance(present, dict) and isinstance(value, dict):
        present.clear()
        present.update(value)
    else:
        vars(holder)[name] = value
