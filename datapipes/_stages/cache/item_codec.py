"""An item as a JSON outline and the raw bytes of its arrays. Reading one never imports or unpickles anything.

In an outline a plain value stands for itself, and all else is a list that starts with its kind.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import pathlib
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray

from datapipes._formats.pillow_images import pillow_module

Bytes = NDArray[np.uint8]

_PLAIN = frozenset({type(None), bool, int, float, str})
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# Each of these is made again from its `str`.
_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    complex: complex,
    decimal.Decimal: decimal.Decimal,
    type(pathlib.Path()): pathlib.Path,
    **{kind: kind.fromisoformat for kind in (datetime.datetime, datetime.date, datetime.time)},
}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_TEXT_KINDS = {kind.__name__: make for kind, make in _FROM_TEXT.items()}


def encode(item: Any) -> tuple[Any, list[Bytes]]:
    """The outline, and the bytes that it refers to by number. They are views of the item's if possible."""
    buffers: list[Bytes] = []
    return _outline(item, buffers), buffers


def _stored(data: bytes | bytearray, buffers: list[Bytes]) -> int:
    buffers.append(np.frombuffer(data, np.uint8))
    return len(buffers) - 1


def _array_outline(value: Any, buffers: list[Bytes]) -> list[Any]:
    """The axes keep their order in memory, since an image is resized quickest with its channels last."""
    strides = list(map(abs, value.strides))
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    dense = np.asarray(np.asarray(value).transpose(order), order="C")
    buffers.append(dense.reshape(-1).view(np.uint8))
    dtype = (
        dense.dtype.str if dense.dtype.names is None else _outline(npy.dtype_to_descr(dense.dtype), buffers)
    )
    back = sorted(range(len(order)), key=order.__getitem__)
    return [dense.shape, back, len(buffers) - 1, dtype]


def _array(outline: list[Any], buffers: Sequence[Bytes]) -> NDArray[Any]:
    shape, axes, number, dtype = outline
    data = buffers[number] if buffers[number].flags.writeable else buffers[number].copy()
    dtype = dtype if type(dtype) is str else npy.descr_to_dtype(decode(dtype, buffers))
    return np.ndarray(shape, dtype, data).transpose(axes)


def _outline(value: Any, buffers: list[Bytes]) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list and _PLAIN.issuperset(map(type, value)):
        return ["plain", list(value)]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [_outline(part, buffers) for part in value]]
    if kind is dict:
        return ["dict", _outline(list(value), buffers), _outline(list(value.values()), buffers)]
    if kind is bytes or kind is bytearray:
        return [kind.__name__, _stored(value, buffers)]
    if kind is torch.Tensor and value.layout is torch.strided and value.is_cpu and not value.is_quantized:
        try:
            return ["tensor", _array_outline(value.numpy(force=True), buffers), None]
        except TypeError:  # NumPy lacks its type, such as bfloat16
            integers = value.detach().view(_INTEGERS[value.element_size()]).numpy()
            return ["tensor", _array_outline(integers, buffers), str(value.dtype).removeprefix("torch.")]
    if (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return ["scalar" if isinstance(value, np.generic) else "array", _array_outline(value, buffers)]
    return _rarer_outline(value, buffers)


def _rarer_outline(value: Any, buffers: list[Bytes]) -> Any:
    kind = type(value)
    if kind in _FROM_TEXT:
        return [kind.__name__, str(value)]
    if kind is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if isinstance(value, str) and kind.__module__.startswith("datapipes."):  # a name without its secrets
        return "".join(value)
    if "PIL.Image" in sys.modules and isinstance(value, pillow_module().Image):
        info = {key: part for key, part in value.info.items() if type(part) in (*_PLAIN, bytes)}
        palette = value.palette and [value.getpalette(value.palette.mode), value.palette.mode]
        return [
            "image",
            value.mode,
            value.size,
            palette,
            _outline(info, buffers),
            _stored(value.tobytes(), buffers),
        ]
    name = [kind.__module__, kind.__qualname__]
    if (form := _form_of(kind)) and _class_named(*name) is kind:
        parts = (
            {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            if form is vars
            else form(value)
        )
        return ["object", *name, _outline(parts, buffers)]
    fix = (
        "Move it to the CPU" if isinstance(value, torch.Tensor) and not value.is_cpu else "Turn it into them"
    )
    raise TypeError(
        f"cache() cannot keep this {kind.__name__}: {value!r:.80}. It unpickles nothing, so it keeps "
        "numbers, text, bytes, arrays, CPU tensors and Pillow images, in lists, tuples, dicts, or the named "
        f"tuples and dataclasses at the top of a module. {fix} in the stage before cache()."
    )


def _form_of(kind: Any) -> Callable[[Any], Any] | None:
    """What the parts of such an object are kept as. None for a class whose parts may not be all of it."""
    if not isinstance(kind, type):
        return None
    if dataclasses.is_dataclass(kind):
        return vars
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return tuple
    if kind is OrderedDict or issubclass(kind, UserDict):  # such as what a tokenizer of transformers gives
        return dict
    return list if kind.__name__ == "DataChunk" and issubclass(kind, list) else None


def _class_named(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module.replace("__mp_main__", "__main__"))
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def decode(outline: Any, buffers: Sequence[Bytes]) -> Any:
    """The item. Its arrays are views of `buffers`, but copies of those that are read-only."""
    if type(outline) is not list:
        return outline
    kind, first, *rest = outline
    if kind == "plain":
        return first
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind]([decode(part, buffers) for part in first])
    if kind == "dict":
        return dict(zip(decode(first, buffers), decode(rest[0], buffers)))
    if kind == "tensor":
        tensor = torch.from_numpy(_array(first, buffers))
        return tensor if rest[0] is None else tensor.view(vars(torch)[rest[0]])
    if kind in ("array", "scalar"):
        return _array(first, buffers) if kind == "array" else _array(first, buffers)[()]
    return _decode_rarer(kind, first, rest, buffers)


def _decode_rarer(kind: str, first: Any, rest: list[Any], buffers: Sequence[Bytes]) -> Any:
    if kind in ("bytes", "bytearray"):
        return (bytes if kind == "bytes" else bytearray)(buffers[first].data)
    if kind == "timedelta":
        return datetime.timedelta(first, *rest)
    if kind == "image":
        size, palette, info, number = rest
        image = pillow_module().frombytes(first, tuple(size), buffers[number].data)
        if palette:
            image.putpalette(*palette)
        image.info = decode(info, buffers)
        return image
    if kind != "object":
        return _TEXT_KINDS[kind](first)
    cls, parts = _class_named(first, rest[0]), decode(rest[1], buffers)
    if (form := _form_of(cls)) is None:
        raise LookupError(f"This program has no class {rest[0]}.")
    if form is not vars:
        return cls._make(parts) if form is tuple else cls(parts)
    if parts.keys() != {each.name for each in dataclasses.fields(cls)}:
        raise LookupError(f"The fields of {rest[0]} have changed.")
    value = object.__new__(cls)  # `__post_init__` has had its turn
    for name, part in parts.items():
        object.__setattr__(value, name, part)
    return value
