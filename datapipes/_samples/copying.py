"""Copies of users' samples, and of users' objects.

`copy_item` copies all of a sample that could change. An object such as a dataset is copied by `copy_object`,
attribute by attribute, with a rule.
"""

from __future__ import annotations

import array
import copy
import enum
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from datapipes._samples.buffers import IMMUTABLE, per_type
from datapipes._samples.holdings import Walk, own_attributes, slots_of
from datapipes._torch_shim import PIPES

T = TypeVar("T")
Made = dict[int, Any]  # the copies so far, by the id of what each is a copy of

# A longer collection is data, not a set of buffers.
_NESTED_UP_TO = 4096
# A larger array of a source is data, not an order.
_ORDER_BYTES = 1 << 27
_WORTH_PINNING = 1 << 16  # bytes
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, functools.partial, torch.nn.Module)
_VALUES = (PurePath, enum.Enum, BaseException, np.number, np.bool_, str, bytes)
_NEVER_COPIED = (*_CODE, *_VALUES, *PIPES, torch.nn.Parameter)
_MAKING = ("__new__", "__copy__", "__reduce__", "__reduce_ex__")  # by which a class has its own way to copy
_flat = IMMUTABLE.issuperset


def copy_item(item: Any) -> Any:
    """A sample that shares no array, tensor or image with `item`, nor a container or object that can change.

    Streams, read-only arrays, code and what cannot be copied stay as they are. What a sample holds twice is
    one object in the copy too.
    """
    if (kind := type(item)) in IMMUTABLE or (kind is tuple and _flat(map(type, item))):
        return item
    try:
        return _copier(kind)(item, {})
    except RecursionError:
        return item


def copies_of(items: Iterable[Any]) -> list[Any]:
    """Each item is copied before the next is made."""
    copies = []
    for item in items:
        # A call for each line of a text would cost a tenth of the time.
        for part in item if type(item) is tuple else (item,):
            if type(part) not in IMMUTABLE:
                item = copy_item(item)
                break
        copies.append(item)
    return copies


def _copy(value: Any, made: Made) -> Any:
    if type(value) in IMMUTABLE:
        return value
    if id(value) not in made:
        made[id(value)] = _copier(type(value))(value, made)
    return made[id(value)]


@per_type
def _copier(kind: type) -> Callable[[Any, Made], Any]:
    exact: dict[type, Callable[[Any, Made], Any]] = {tuple: _tuple, list: _list, dict: _dict}
    if kind in exact:
        return exact[kind]
    if issubclass(kind, torch.Tensor) and not issubclass(kind, _NEVER_COPIED):
        return _tensor
    if issubclass(kind, np.ndarray | np.void):
        return _array
    if (pillow := sys.modules.get("PIL.Image")) is not None and issubclass(kind, pillow.Image):
        return _image
    if hasattr(kind, "__array__") and hasattr(kind, "__deepcopy__"):  # such as pandas' hidden memory
        return lambda value, _: _deep_copy(value, ())
    # A copy of an object with `__del__` would close what both hold.
    is_stream = any(hasattr(kind, name) for name in ("read", "__next__", "__del__"))
    if is_stream or issubclass(kind, _NEVER_COPIED):
        return _same
    # `copy.copy` would go through `__getstate__`, which may leave attributes out, and through `__getattr__`.
    plain = all(getattr(kind, name, None) is getattr(object, name, None) for name in _MAKING)
    return functools.partial(_object, shallow_copy if plain and not slots_of(kind) else copy.copy)


def _same(value: Any, made: Made) -> Any:
    return value


def _tuple(value: tuple[Any, ...], made: Made) -> Any:
    return tuple([part if type(part) in IMMUTABLE else _copy(part, made) for part in value])


def _list(value: list[Any], made: Made) -> Any:
    if _flat(map(type, value)):
        return value.copy()
    twin = made[id(value)] = []
    twin += [_copy(part, made) for part in value]
    return twin


def _dict(value: dict[Any, Any], made: Made) -> Any:
    twin = made[id(value)] = value.copy()
    for key, part in twin.items():  # another thread may be adding to `value`
        if type(part) not in IMMUTABLE:
            twin[key] = _copy(part, made)
    return twin


def _tensor(value: torch.Tensor, made: Made) -> Any:
    if value.requires_grad:  # a copy would be another node of the graph
        return value
    if torch.cuda.is_initialized() and _is_large_and_pinned(value):
        twin = torch.empty_like(value, pin_memory=True).copy_(value)
    else:
        twin = value.clone()
    if type(twin) is not type(value):  # its `__torch_function__` gives plain tensors
        twin = twin.as_subclass(type(value))
    if value.__dict__:
        made[id(value)] = twin
        twin.__dict__.update({name: _copy(part, made) for name, part in vars(value).items()})
    return twin


def _is_large_and_pinned(tensor: torch.Tensor) -> bool:
    dense = tensor.is_cpu and tensor.layout is torch.strided
    return dense and tensor.nbytes >= _WORTH_PINNING and tensor.is_pinned()


def _array(value: Any, made: Made) -> Any:
    if not value.flags.writeable:
        return value
    twin = value.copy("K")
    if value.dtype == object:
        for place in np.ndindex(value.shape):
            twin[place] = _copy(value[place], made)
    return twin


def _image(value: Any, made: Made) -> Any:
    if getattr(value, "fp", None) is not None:  # a stream, whose pixels have not been read
        return value
    twin = value.copy()
    vars(twin).update({name: getattr(value, name) for name in ("format", "filename") if hasattr(value, name)})
    return twin


def _object(shallow: Callable[[Any], Any], value: Any, made: Made) -> Any:
    """Any other container or object: a `shallow` copy, with copies of what it holds."""
    kind = type(value)
    if isinstance(value, tuple):
        return kind._make(_tuple(value, made)) if hasattr(kind, "_make") else value
    is_container = isinstance(value, list | dict | set | deque | bytearray | array.array)
    if not (is_container or own_attributes(value) or slots_of(kind)):
        return value
    try:
        twin = made[id(value)] = shallow(value)
    except Exception:
        return value
    if twin is not value:
        made[~id(twin)] = list(_replace_parts(twin, made))  # `made` goes by ids, so these must stay alive
    return twin


def _replace_parts(twin: Any, made: Made) -> Iterator[Any]:
    """Put copies in place of what `twin` holds, and yield what was there."""
    if isinstance(twin, dict):
        for key, part in list(dict.items(twin)):
            dict.__setitem__(twin, key, _copy(part, made))
            yield part
    elif isinstance(twin, list | deque):
        base: Any = list if isinstance(twin, list) else deque
        for place, part in enumerate(list(base.__iter__(twin))):
            base.__setitem__(twin, place, _copy(part, made))
            yield part
    attributes = own_attributes(twin)
    for name, part in list(attributes.items()):
        attributes[name] = _copy(part, made)
        yield part
    for _, slot in slots_of(type(twin)):
        with suppress(AttributeError):
            slot.__set__(twin, _copy(part := slot.__get__(twin), made))
            yield part


def _deep_copy(value: T, shared: Iterable[object]) -> T:
    try:
        return copy.deepcopy(value, {id(each): each for each in shared})
    except Exception:  # such as an open file or a lock
        return value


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
        twin = shallow_copy(source) if own or (always and hasattr(source, "__dict__")) else source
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
    return _deep_copy(value, [*shared, *Walk(np.memmap).through(value).values()])
