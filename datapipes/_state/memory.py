"""What a sampler or an iterable remembers from one pass to the next, so that a pass can be read again.

That is the generators that it holds, its numbers and rows of numbers, and the order of its lists, in its own
attributes and in those of the objects that it holds, at any depth. Numbers and orders count only where they
have changed since the `Memory` was made: the rest is the program's to decide, like a sampler's rank.
"""

from __future__ import annotations

import operator
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from datapipes._random.held_generators import GENERATORS, get_state, is_own_generator, set_state
from datapipes._samples.holdings import Walk
from datapipes._state import plain_data

# `plain_data` texts by path: "source.sampler.rng" for a generator, "source.sampler:epoch" for a value, and
# "source:files@" for a list's order. An empty text stands for a change that cannot be stored.
Snapshot = dict[str, str]

_NUMBERS = frozenset({int, float, bool})
_MOST_VALUES = 2_000_000  # in one row. More is data, and not an order
_MOST_MEMBERS = 1024  # of a collection whose members are searched. More are samples
# These have checkpoints of their own, or hold nothing of the user's.
_CLOSED = (type, ModuleType, torch.Tensor, torch.nn.Module, torch.optim.Optimizer, *GENERATORS)
_ABSENT = object()


def generator_state(generator: Any) -> str:
    return plain_data.dumps(get_state(generator))


def set_generator_state(generator: Any, text: str) -> None:
    set_state(generator, plain_data.loads(text))


class _Holder(NamedTuple):
    """An object or a dict, and the values in it by name."""

    path: str
    owner: Any
    values: dict[str, Any]


class Memory:
    """Watches the objects in `roots`, by name, and those that they hold. It never looks into `ignored`.

    >>> sampler = SimpleNamespace(state={"passes": 0})
    >>> memory = Memory({"sampler": sampler})
    >>> sampler.state["passes"] += 1
    >>> memory.snapshot()
    {'sampler.state:passes': '1'}
    >>> memory.restore({})
    >>> sampler.state
    {'passes': 0}
    """

    def __init__(self, roots: dict[str, Any], ignored: object = None) -> None:
        self.roots, self._ignored = roots, ignored
        self._walk = Walk(GENERATORS)
        first = {
            f"{path}:{name}": value for path, _, values in self._holders() for name, value in values.items()
        }
        self._first = {key: _kept(value) for key, value in first.items() if _is_kept(value)}
        self._filled = {key for key, value in first.items() if not _is_vacant(value)}

    def generators(self) -> Snapshot:
        return {path: generator_state(generator) for path, generator in self._generators().items()}

    def snapshot(self) -> Snapshot:
        snapshot = self.generators()
        for path, _, values in self._holders():
            # A flag may say that something was opened, which a new process has yet to do.
            opened = any(
                f"{path}:{name}" not in self._filled and not (_is_vacant(value) or _is_stored(value))
                for name, value in values.items()
            )
            for name, value in values.items():
                key = f"{path}:{name}"
                first = self._first.get(key, _ABSENT)
                if (opened and type(value) is bool) or _same(value, first):
                    continue
                if _is_stored(value):
                    snapshot[key] = plain_data.dumps(value)
                elif _is_row(value) and type(first) is list and (order := _order(value, first)) is not None:
                    snapshot[key + "@"] = plain_data.dumps(order)
                elif first is not _ABSENT:
                    snapshot[key] = ""
        return snapshot

    def restore_generators(self, snapshot: Snapshot) -> None:
        for path, generator in self._generators().items():
            if snapshot.get(path):
                set_generator_state(generator, snapshot[path])

    def restore(self, snapshot: Snapshot) -> None:
        """What the snapshot lacks goes back to what it was when the `Memory` was made."""
        stored: dict[str, dict[str, str]] = {}
        for key, text in snapshot.items():
            path, _, name = key.rpartition(":" if ":" in key else ".")
            stored.setdefault(path, {})[name if ":" in key else "." + name] = text
        for path, owner, values in self._holders():
            for name, value in values.items():
                first = self._first.get(key := f"{path}:{name}", _ABSENT)
                if first is not _ABSENT and snapshot.get(key) != "" and not _same(value, first):
                    _assign(owner, name, _kept(first))
        for path, owner, values in self._holders():
            for name, text in stored.get(path, {}).items():
                if text and name.startswith("."):
                    if values.get(name[1:]) is None:  # a generator that is made when it is first needed
                        _assign(owner, name[1:], _generator_for(plain_data.loads(text)))
                elif text and name.endswith("@"):
                    first, order = self._first.get(f"{path}:{name[:-1]}"), plain_data.loads(text)
                    if type(first) is list and max(order, default=-1) < len(first):
                        _assign(owner, name[:-1], [first[place] for place in order])
                elif text:
                    _assign(owner, name, plain_data.loads(text))
        self.restore_generators(snapshot)

    def _generators(self) -> dict[str, Any]:
        found = {path: value for path, value in self._reached() if is_own_generator(value)}
        known = set(map(id, found.values()))
        for name, root in self.roots.items():  # those in closures, classes and long lists
            for path, value in self._walk.through(root, f"{name}~", skip=[self._ignored]).items():
                if is_own_generator(value) and id(value) not in known:
                    found[path] = value
                    known.add(id(value))
        return found

    def _holders(self) -> Iterator[_Holder]:
        for path, value in self._reached():
            if (values := _values_in(value)) is not None:
                own = {
                    name: part for name, part in values.items() if part is None or part is not self._ignored
                }
                yield _Holder(path, value, own)

    def _reached(self) -> Iterator[tuple[str, Any]]:
        """Each object once, with the shortest path to it. It is entered after the caller has had it."""
        seen = {id(self._ignored): self._ignored}
        waiting = deque(self.roots.items())
        while waiting:
            path, value = waiting.popleft()
            if id(value) in seen or value is None or type(value) in _NUMBERS or type(value) is str:
                continue
            seen[id(value)] = value
            yield path, value
            members: Any = (_values_in(value) or {}).items()
            if type(value) in (list, tuple, deque) and len(value) <= _MOST_MEMBERS:
                members = enumerate(value)
            waiting.extend((f"{path}.{name}", member) for name, member in members)


def _values_in(owner: Any) -> dict[str, Any] | None:
    """The attributes of a user's object, or the entries of a dict, by name. None for anything else."""
    kind = type(owner)
    if issubclass(kind, dict):
        if dict.__len__(owner) > _MOST_MEMBERS:
            return None
        return {_entry_name(key): value for key, value in dict.items(owner) if type(key) in (str, int)}
    package = str(kind.__module__).partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in ("numpy", "dataloader2", "reading_service")
    if issubclass(kind, _CLOSED) or (foreign and kind is not SimpleNamespace and package != "argparse"):
        return None
    values = {}
    for base in reversed(kind.__mro__):
        for name, member in vars(base).items():
            if type(member) is MemberDescriptorType and "__slots__" in vars(base):
                with suppress(AttributeError):
                    values[name] = member.__get__(owner)
            elif type(member) in _NUMBERS and not name.startswith("__"):  # a default, as in `passes = 0`
                values[name] = member
    with suppress(AttributeError):
        values |= object.__getattribute__(owner, "__dict__")
    if package == "datapipes":  # users' objects are in our public attributes
        return {name: value for name, value in values.items() if not name.startswith("_")}
    if _epoch_is_a_property(owner) and isinstance(owner.epoch, int):
        values["epoch"] = owner.epoch
    return values


def _entry_name(key: str | int) -> str:
    return f"#{key}" if isinstance(key, int) else key.replace(":", ";")


def _epoch_is_a_property(owner: Any) -> bool:
    return isinstance(getattr(type(owner), "epoch", None), property) and hasattr(type(owner), "set_epoch")


def _is_number(value: object) -> bool:
    return type(value) in _NUMBERS or issubclass(type(value), np.integer | np.floating)


def _is_row(value: Any) -> bool:
    kind = type(value)
    if kind in (list, deque, set):
        return len(value) <= _MOST_VALUES
    if kind is np.ndarray:
        return value.ndim <= 1 and value.size <= _MOST_VALUES and value.dtype.kind in "biuf"
    if kind is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested:
        kinds = (torch.int32, torch.int64, torch.float32, torch.float64)
        return value.ndim <= 1 and value.numel() <= _MOST_VALUES and value.dtype in kinds
    return False


def _is_numeric(row: Any) -> bool:
    return type(row) not in (list, deque, set) or all(map(_is_number, row))


def _is_kept(value: object) -> bool:
    """None too, since `load_state_dict` may leave there a place for the next pass to start at."""
    return value is None or _is_number(value) or _is_row(value)


def _is_stored(value: object) -> bool:
    return _is_number(value) or (_is_row(value) and _is_numeric(value))


def _is_vacant(value: Any) -> bool:
    return value is None or (type(value) in (list, dict) and not value)


def _kept(value: Any) -> Any:
    """A copy that later changes in place leave alone."""
    if type(value) is torch.Tensor:
        return value.detach().clone()
    return list(value) if type(value) is deque else value.copy() if _is_row(value) else value


def _same(value: Any, first: Any) -> bool:
    if type(first) is list:
        if type(value) not in (list, deque) or len(value) != len(first):
            return False
        identical = all(map(operator.is_, value, first))
        return identical or (_is_numeric(value) and _is_numeric(first) and list(value) == first)
    if type(value) is not type(first):
        return False
    if type(first) is torch.Tensor:
        return _is_row(value) and torch.equal(value, first)
    return np.array_equal(value, first) if type(first) is np.ndarray else bool(value == first)


def _order(row: Any, first: list[Any]) -> list[int] | None:
    """The place in `first` of each member of `row`, unless it has new ones."""
    places = {id(member): place for place, member in enumerate(first)}
    return [places[id(member)] for member in row] if all(id(member) in places for member in row) else None


def _assign(owner: Any, name: str, value: Any) -> None:
    """A container is filled in place: others may hold it too, and it may have a factory or a bound."""
    present = (_values_in(owner) or {}).get(name)
    if isinstance(present, list | deque) and isinstance(value, list | deque):
        present.clear()
        present.extend(value)
    elif isinstance(present, dict) and isinstance(value, dict):
        present.clear()
        present.update(value)
    elif isinstance(present, torch.Tensor) and present.is_shared() and present.shape == np.shape(value):
        present.copy_(torch.as_tensor(value))
    elif isinstance(owner, dict):
        keys = {_entry_name(key): key for key in owner if type(key) in (str, int)}
        owner[keys.get(name, int(name[1:]) if name[:1] == "#" and name[1:].isdigit() else name)] = value
    elif name == "epoch" and _epoch_is_a_property(owner):
        owner.set_epoch(value)
    else:
        object.__setattr__(owner, name, value)


def _generator_for(state: Any) -> Any:
    """A new generator of the kind that has such a state."""
    if not isinstance(state, dict):
        return torch.Generator() if isinstance(state, torch.Tensor) else random.Random()
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](0)
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)
