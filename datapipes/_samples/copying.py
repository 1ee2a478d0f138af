"""Copies of users' samples, and of users' objects.

`copy_item` copies everything, and `copy_buffers` only the arrays, lists and dicts. An object such as a
dataset is copied by `copy_object`, attribute by attribute, with one of those or another rule.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Container, Iterable
from pathlib import PurePath
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import torch

from datapipes._samples.attributes import own_attributes, reachable
from datapipes._samples.buffers import DEEPEST, IMMUTABLE, is_array, is_changeable, parts_of
from datapipes._samples.nested import rebuild
from datapipes._torch_shim import PIPES

T = TypeVar("T")

# A longer collection is data, not a set of buffers.
_NESTED_UP_TO = 4096
# A larger array of a source is data, not an order.
_ORDER_BYTES = 1 << 27


def copy_item(item: Any, depth: int = DEEPEST) -> Any:
    """A deep copy, at a fraction of `copy.deepcopy`'s cost. What cannot be copied is returned as it is."""
    kind = type(item)
    if kind in IMMUTABLE:
        return item
    if kind is torch.Tensor:
        return item.clone()
    if (kind is np.ndarray or kind is np.memmap) and not item.dtype.hasobject:
        return item.copy(order="K")
    if depth:  # beyond that it may be a cycle, which deepcopy handles
        if kind is tuple or kind is list:
            flat = IMMUTABLE.issuperset(map(type, item))
            return kind(item if flat else [copy_item(part, depth - 1) for part in item])
        if kind is dict:
            return {key: copy_item(part, depth - 1) for key, part in item.items()}
    return item if isinstance(item, (*PIPES, PurePath)) else _deep_copy(item, ())


def copy_items(items: list[Any]) -> list[Any]:
    return items if IMMUTABLE.issuperset(map(type, items)) else [copy_item(item) for item in items]


def _deep_copy(value: T, shared: Iterable[object]) -> T:
    try:
        return copy.deepcopy(value, {id(each): each for each in shared})
    except Exception:  # such as an open file or a lock
        return value


def copy_buffers(
    value: Any, made: dict[int, Any], largest: int, keys: Container[Any] | None = None, depth: int = DEEPEST
) -> Any:
    """A sample with buffers of its own, which shares all other objects and arrays above `largest` bytes.

    `made` has, by id, what to put in place of a buffer. With `keys`, only those fields are copied.
    """
    if id(value) in made and not (made[id(value)] is value and parts_of(value)):
        return made[id(value)]
    if is_array(value):
        twin = copy_item(value) if value.nbytes <= largest else value
    elif depth and (parts := parts_of(value)) is not None:
        own = {
            key: new
            for key, part in list(parts.items())
            if type(part) not in IMMUTABLE
            and (keys is None or key in keys)
            and (new := copy_buffers(part, made, largest, None, depth - 1)) is not part
        }
        if own:
            twin = rebuild(value, {**parts, **own} if isinstance(value, list | tuple) else own)
        else:
            twin = copy.copy(value) if is_changeable(value) and id(value) not in made else value
    else:
        return value
    made[id(value)] = twin
    return twin


def shallow_copy(value: T) -> T:
    """A new object with the same attributes. It bypasses `__getstate__`, which users write for pickling."""
    twin = object.__new__(type(value))
    for name, part in vars(value).items():
        own_method = isinstance(part, MethodType) and part.__self__ is value  # it would act on the original
        vars(twin)[name] = MethodType(part.__func__, twin) if own_method else part
    return twin


def copy_object(source: T, rule: Callable[[Any], Any], always: bool = False) -> T:
    """A copy with `rule(value)` for each attribute.

    It is `source` itself where a copy is unsafe or, unless `always`, where the rule has copied nothing.
    """
    kind = type(source)
    # Such a class has more to it than its attributes, or would close what the copy shares.
    if hasattr(kind, "__del__") or getattr(kind, "__slots__", None):
        return source
    attributes = list(own_attributes(source).items())
    own = {name: new for name, value in attributes if (new := rule(value)) is not value}
    try:
        twin = shallow_copy(source) if own or (always and attributes) else source
    except TypeError:  # a subclass of a built-in type
        return source
    own_attributes(twin).update(own)
    return twin


# The rules, from the one that copies least.


def orders(value: Any) -> Any:
    """Copies a list or a row of numbers, which a pass might shuffle or empty in place."""
    is_row = type(value) is np.ndarray and value.ndim == 1 and value.nbytes <= _ORDER_BYTES
    return value.copy() if type(value) is list or is_row else value


def collections(value: Any, depth: int = 3) -> Any:
    """Copies a collection and the collections in it."""
    if not isinstance(value, list | dict | set | deque):
        return value
    twin = copy.copy(value)
    if depth and len(value) <= _NESTED_UP_TO and isinstance(twin, list | dict):
        for key, part in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
            if (own := collections(part, depth - 1)) is not part:
                twin[key] = own
    return twin


def everything(value: T, shared: Iterable[object] = ()) -> T:
    """Copies all but `shared` and memory maps. A value that cannot be copied whole is returned as it is."""
    maps = [found.value for found in reachable(value) if type(found.value) is np.memmap]
    return _deep_copy(value, [*shared, *maps])
