"""What a user's dataset or function holds: its attributes, their attributes, and the variables it names."""

from __future__ import annotations

import argparse
import functools
import os
import sys
import tarfile
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from datapipes._torch_shim import TorchIterDataPipe

# The search goes breadth first and is cut short, since a dataset may lead to millions of objects.
_MOST_FOUND, _MOST_ENTRIES, _DEEPEST = 2000, 32, 7
# The insides of the standard library's objects are its own affair, but for these.
_OPEN_BOOKS = (SimpleNamespace, argparse.Namespace, tarfile.TarFile)
_CLOSED = (type, ModuleType, torch.Tensor, np.ndarray)
_READING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_OURS = ("datapipes.", "reading_service.")
_OUR_NAMES = ("_stage_plan", "_inherited_iter", "_learnt")  # on users' subclasses of our pipes
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "datapipes"}


class Attribute(NamedTuple):
    path: str  # as a user would write it, such as `Photos.transform.rng`
    value: Any
    holder: Any  # the object or function that has it, through any lists and dicts
    name: str  # by which the holder knows it, or the list or dict that it is in


def reachable(root: object) -> Iterator[Attribute]:
    """`root` and what it holds, nearest first, but not the iterable pipes before it."""
    waiting, seen = deque([(Attribute(_title(root), root, None, ""), 0)]), set()
    for _ in range(_MOST_FOUND):
        if not waiting:
            return
        found, depth = waiting.popleft()
        yield found
        if depth < _DEEPEST and id(found.value) not in seen and not (depth and _is_stream(found.value)):
            seen.add(id(found.value))
            waiting.extend((inner, depth + 1) for inner in _inside(found))


def _title(value: Any) -> str:
    return value.__name__ if type(value) is FunctionType else type(value).__name__


def _is_stream(value: object) -> bool:
    return TorchIterDataPipe in type(value).__mro__


def is_a(value: object, kinds: Any) -> bool:
    """`isinstance`, without asking a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def _inside(found: Attribute) -> list[Attribute]:
    path, value = found.path, found.value
    kind = type(value)
    if kind is list or kind is tuple:
        entries = enumerate(value[:_MOST_ENTRIES])
        return [found._replace(path=f"{path}[{key}]", value=part) for key, part in entries]
    if issubclass(kind, dict):
        pairs = list(islice(dict.items(value), _MOST_ENTRIES))
        return [found._replace(path=f"{path}[{key!r:.40}]", value=part) for key, part in pairs]
    if kind is MethodType:
        owner = Attribute(type(value.__self__).__name__, value.__self__, None, "")
        return [owner, found._replace(value=value.__func__)]
    if kind is functools.partial:
        parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif kind is FunctionType:
        return _variables(value)
    elif issubclass(kind, _CLOSED) or (_is_standard(kind) and not issubclass(kind, _OPEN_BOOKS)):
        return []
    elif str(kind.__module__).startswith(_OURS):
        public = [(name, part) for name, part in own_attributes(value).items() if not name.startswith("_")]
        return [Attribute(_title(part), part, value, name) for name, part in public]
    else:
        parts = {**_class_values(kind), **own_attributes(value)}
        parts = {name: part for name, part in parts.items() if name not in _OUR_NAMES}
    methods = [getattr(kind, name, None) for name in _READING_METHODS]
    return [Attribute(f"{path}.{name}", part, value, name) for name, part in parts.items()] + [
        each for method in methods if type(method) is FunctionType for each in _variables(method)
    ]


def own_attributes(value: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _is_standard(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


def _class_values(kind: type) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(kind).items()
        if not name.startswith("_") and not hasattr(type(value), "__get__")
    }


def _variables(function: FunctionType) -> list[Attribute]:
    """A function's closure and defaults, and what it names in its own and other modules, but a library's."""
    code, module = function.__code__, str(function.__module__)
    if module.partition(".")[0] in _LIBRARIES:
        return []
    names = names_in(code)
    named = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            named[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    named.update(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())))
    for name, value in list(named.items()):
        if value is os and ("environ" in names or "getenv" in names):
            named[f"{name}.environ"] = os.environ
        elif type(value) is ModuleType and value.__name__.partition(".")[0] not in _LIBRARIES:
            named.update({f"{name}.{inner}": vars(value)[inner] for inner in names if inner in vars(value)})
    return [
        Attribute(path, value, function, path.rpartition(".")[2])
        for path, value in named.items()
        if not is_a(value, (type, ModuleType))
    ]


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that a function names, also in its comprehensions and inner functions."""
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in names_in(each))
    return [*code.co_names, *inner]


def uses_of(found: Attribute) -> list[list[str]]:
    """For each function that uses this attribute after its holder was set up, all the names in it."""
    methods = list(map(names_in, code_of(found.holder)))
    if type(found.holder) is FunctionType:  # the names leave out its closure
        return methods
    return [names for names in methods if found.name in names] if methods else [[]]


def code_of(holder: object) -> list[CodeType]:
    """Of a function, or of the methods that run once an object is set up."""
    if type(holder) is FunctionType:
        return [holder.__code__]
    if holder is None or _is_standard(type(holder)) or type(holder) is functools.partial:
        return []
    setting_up = ("__init__", "__post_init__", "__del__", "__getstate__", "__setstate__", "set_epoch")
    return [
        method.__code__
        for kind in type(holder).__mro__
        for name, member in vars(kind).items()
        if name not in setting_up
        and type(method := member.fget if isinstance(member, property) else member) is FunctionType
    ]
