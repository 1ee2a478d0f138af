"""Finds what a user's dataset or function holds, wherever pickle would, without running any of its code.

That is in attributes, containers, closures, partials and classes, and in the variables of a script that its
functions name. Pickle sends imported code by name, so of that only a class's own data counts, and the random
generators among its module's variables. The walk passes over what pickle cannot take, and reads long
containers at pickle's speed.
"""

from __future__ import annotations

import argparse
import functools
import pickle
import sys
import tarfile
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from cloudpickle.cloudpickle import _extract_code_globals

from datapipes._random.held_generators import GENERATORS
from datapipes._samples.buffers import IMMUTABLE, per_type

_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LONG = 64  # entries. A longer container is left to pickle
# The insides of the standard library's objects are its own affair, but for these.
_OPEN_BOOKS = (SimpleNamespace, argparse.Namespace, tarfile.TarFile, UserDict, UserList, ChainMap)
_CLOSED_PACKAGES = sys.stdlib_module_names | {"numpy", "PIL", "reading_service"}


class _Place(NamedTuple):
    """Where a value is. Few paths are ever spelt, so each place has only its last step."""

    value: Any
    step: str
    holder: _Place | None

    def path(self) -> str:
        steps, place = [self.step], self.holder
        while place is not None:
            steps.append(place.step)
            place = place.holder
        return "".join(reversed(steps))


class Walk:
    """Finds the objects of some `kinds`. A long container that had none is passed over in later walks.

    >>> import random, types
    >>> dataset = types.SimpleNamespace(steps=[abs, types.SimpleNamespace(rng=random.Random())])
    >>> list(Walk(random.Random).through(dataset, "dataset"))
    ['dataset.steps[1].rng']
    """

    def __init__(self, kinds: type | tuple[type, ...] = object) -> None:
        self._kinds = kinds
        self._barren: dict[int, tuple[Any, int]] = {}  # by id: the container, and its length then

    def __reduce__(self) -> tuple[Any, ...]:
        return Walk, (self._kinds,)

    def through(self, root: object, name: str = "", skip: Iterable[object] = ()) -> dict[str, Any]:
        """What `root` is or holds, each once and under its path. The order is the same in every process.

        The paths start with `name`, by default that of the function or class. `skip` is not entered.
        """
        name = name or (root.__name__ if type(root) is FunctionType else type(root).__name__)
        seen = {id(each): each for each in skip if each is not root}
        return {place.path(): place.value for place in self._search([_Place(root, name, None)], seen)}

    def _search(self, start: Iterable[_Place], seen: dict[int, Any]) -> Iterator[_Place]:
        waiting = deque(start)
        while waiting:
            place = waiting.popleft()
            value = place.value
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), self._kinds):
                yield place
            parts = _parts(value)
            if (length := _length(value)) > _LONG:
                yield from self._search_long(place, length, seen)
            elif length:
                parts = [*_entries(value), *parts]
            waiting.extend(_Place(part, step, place) for step, part in parts if type(part) not in IMMUTABLE)

    def _search_long(self, place: _Place, length: int, seen: dict[int, Any]) -> list[_Place]:
        container = place.value
        if self._barren.get(id(container), (None, 0))[1] == length:
            return []
        objects = _Collector().objects_in(_values(container))
        found = list(self._search((_Place(each, f"[#{n}]", place) for n, each in enumerate(objects)), seen))
        if not found:
            self._barren[id(container)] = container, length
        return found


class _Collector(pickle.Pickler):
    """Pickles to nowhere, and stops at each object that is no plain value or built-in container."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=id), pickle.HIGHEST_PROTOCOL)
        self._objects: list[Any] = []

    def objects_in(self, values: list[Any]) -> list[Any]:
        if not IMMUTABLE.issuperset(map(type, values)):
            with suppress(RuntimeError):  # it is nested too deep, or another thread is changing it
                self.dump(values)
        return self._objects

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if _may_hold_more(value):
            self._objects.append(value)
        return int, ()


def _may_hold_more(value: object) -> bool:
    """False for the commonest data, which is not worth a visit."""
    kind = type(value)
    return not (kind is torch.Tensor or issubclass(kind, np.generic) or kind.__module__.startswith("pathlib"))


@per_type
def _container_type(kind: type) -> Any:
    """The built-in type that `kind` is or derives from, whose methods are used in place of the user's."""
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def _length(value: Any) -> int:
    if type(value) is np.ndarray:
        return value.size if value.dtype == object else 0
    base = _container_type(type(value))
    return 0 if base is None else base.__len__(value)


def _values(container: Any) -> list[Any]:
    if type(container) is np.ndarray:
        return container.ravel().tolist()
    base = _container_type(type(container))
    return list(dict.values(container) if base is dict else base.__iter__(container))


def _entries(container: Any) -> list[tuple[str, Any]]:
    values = _values(container)
    keys = list(dict.keys(container)) if issubclass(type(container), dict) else range(len(values))
    return [
        (f"[{key!r}]" if type(key) in IMMUTABLE else f"[#{number}]", value)
        for number, (key, value) in enumerate(zip(keys, values))
        if type(value) not in IMMUTABLE
    ]


def _parts(value: Any) -> list[tuple[str, Any]]:
    """What `value` holds apart from a container's entries, each with the step that leads to it."""
    kind = type(value)
    if kind is MethodType:
        return [(".__self__", value.__self__), (".__func__", value.__func__)]
    if kind is BuiltinMethodType:
        return [(".__self__", value.__self__)]
    if kind is functools.partial:
        named = {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif kind is FunctionType:
        named = _variables(value)
    elif issubclass(kind, type):
        named = _class_attributes(value)
    elif _is_closed(kind):
        return []
    else:
        named = {**_attributes(value), "__class__": kind}
    return [(f".{name}", part) for name, part in named.items()]


@per_type
def _is_closed(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, (ModuleType, torch.Tensor)) or package == "dataloader2":
        return True
    return package in _CLOSED_PACKAGES and not issubclass(kind, _OPEN_BOOKS)


@per_type
def slots_of(kind: type) -> list[tuple[str, Any]]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return [(name, slot) for name, slot in members if type(slot) is MemberDescriptorType]


def own_attributes(value: object) -> dict[str, Any]:
    """`vars(value)`, or an empty dict, without asking a proxy."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _attributes(value: object) -> dict[str, Any]:
    kind, named = type(value), dict(own_attributes(value))
    for name, slot in slots_of(kind):
        with suppress(AttributeError):
            named[name] = slot.__get__(value)
    if str(kind.__module__).startswith("datapipes."):  # users' objects are in our public attributes
        return {name: part for name, part in named.items() if not name.startswith("_")}
    named.pop("_stage_plan", None)  # of a user's subclass of a stage
    return named


def _class_attributes(kind: type) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if _is_closed(base) or str(base.__module__).startswith(("torch.", "datapipes.")):
            continue
        if imported := _is_imported(base):
            named |= _generators_among(own_attributes(sys.modules[base.__module__]))
        for name, member in vars(base).items():
            if type(member) in (staticmethod, classmethod, property):
                member = member.fget if type(member) is property else member.__func__
            if not (imported if type(member) is FunctionType else name.startswith("__")):
                named[name] = member
    return named


def _is_imported(code: Any) -> bool:
    """Whether pickle sends this function or class by its name."""
    found: Any = sys.modules.get(code.__module__) if code.__module__ != "__main__" else None
    for name in code.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return (found.__func__ if type(found) in (staticmethod, classmethod) else found) is code


def _generators_among(variables: dict[str, Any]) -> dict[str, Any]:
    if str(variables.get("__name__")).partition(".")[0] in _CLOSED_PACKAGES:
        return {}
    return {name: value for name, value in variables.copy().items() if issubclass(type(value), GENERATORS)}


def _variables(function: FunctionType) -> dict[str, Any]:
    """A function's defaults and closure, and the variables that cloudpickle would send along with it."""
    named = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            named[name] = cell.cell_contents
    script = function.__globals__
    if _is_imported(function):
        variables = _generators_among(script)
    else:
        variables = {name: script.get(name) for name in sorted(_extract_code_globals(function.__code__))}
    return {**variables, **vars(function), **named}
