"""A value as one run of bytes, and back. Reading one never imports or unpickles anything.

The bytes are the size of an *outline*, the outline as JSON, and the raw contents of the value's arrays. In an
outline a plain value stands for itself, and all else is a list of its kind and its parts.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import json
import pathlib
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray

from datapipes._formats.pillow_images import pillow_module
from datapipes._torch_shim import DataChunk

Bytes = NDArray[np.uint8]

_PLAIN = frozenset({type(None), bool, int, float, str})
_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    complex: complex,
    decimal.Decimal: decimal.Decimal,
    type(pathlib.Path()): pathlib.Path,
    **{kind: kind.fromisoformat for kind in (datetime.datetime, datetime.date, datetime.time)},
}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_ALIGNMENT = 16  # of each array, and the bytes that hold the outline's size


def encode(value: Any) -> Bytes:
    """New bytes, which share no memory with `value`. Raises `TypeError` for what they cannot hold."""
    raw: list[Any] = []
    size = 0

    def outline(value: Any) -> Any:
        nonlocal size
        if type(value) in _PLAIN:
            return value
        if type(value) is list and _PLAIN.issuperset(map(type, value)):
            return ["plain", value]
        if type(value) is memoryview:
            start, padding = size, bytes(-value.nbytes % _ALIGNMENT)
            raw.extend([value, padding])
            size += value.nbytes + len(padding)
            return ["raw", start, start + value.nbytes]
        kind, parts = _taken_apart(value)
        return [kind, *map(outline, parts)]

    text = json.dumps(outline(value), separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return np.frombuffer(bytearray().join([len(text).to_bytes(_ALIGNMENT, "little"), text, *raw]), np.uint8)


def decode(data: Bytes) -> Any:
    """The value, whose arrays are views of `data`. Raises `LookupError` if a user's class has changed."""
    end = _ALIGNMENT + int.from_bytes(data[:_ALIGNMENT].data, "little")

    def value(outline: Any) -> Any:
        if type(outline) is not list:
            return outline
        kind, *parts = outline
        if kind == "plain":
            return parts[0]
        if kind == "raw":
            return data.data[end + parts[0] : end + parts[1]]
        return _MAKERS[kind](*map(value, parts))

    return value(json.loads(str(data[_ALIGNMENT:end].data, "ascii")))


def _taken_apart(value: Any) -> tuple[str, Iterable[Any]]:
    """A key of `_MAKERS`, and the arguments from which that makes the value again."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset, DataChunk):
        return kind.__name__, value
    if kind is dict:
        return "dict", (list(value), list(value.values()))
    if kind is bytes or kind is bytearray:
        return kind.__name__, [memoryview(value)]
    if kind is torch.Tensor and value.layout is torch.strided and value.is_cpu and not value.is_quantized:
        try:
            return "tensor", [value.numpy(force=True)]
        except TypeError:  # NumPy lacks its type, such as bfloat16
            integers = value.detach().view(_INTEGERS[value.element_size()]).numpy()
            return "tensor", (integers, str(value.dtype).removeprefix("torch."))
    if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        # The axes keep their order in memory, since an image is resized quickest with its channels last.
        order = sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis]))
        dense = np.asarray(value.transpose(order), order="C")
        dtype = dense.dtype.str if dense.dtype.names is None else npy.dtype_to_descr(dense.dtype)
        axes = sorted(range(value.ndim), key=order.__getitem__)
        return "array", (dense.reshape(-1).view(np.uint8).data, dtype, list(dense.shape), axes)
    if isinstance(value, np.generic):
        return "scalar", [np.asarray(value)]
    if kind in _FROM_TEXT:
        return kind.__name__, [str(value)]
    if kind is datetime.timedelta:
        return "timedelta", (value.days, value.seconds, value.microseconds)
    if isinstance(value, str) and kind.__module__.startswith("datapipes."):  # a name without its secrets
        return "str", ["".join(value)]
    if "PIL.Image" in sys.modules and isinstance(value, pillow_module().Image):
        info = {key: part for key, part in value.info.items() if type(part) in (*_PLAIN, bytes)}
        palette = value.palette and [value.getpalette(value.palette.mode), value.palette.mode]
        return "image", (value.mode, value.size, value.tobytes(), palette, info)
    if (form := _form_of(kind)) and _class_named(kind.__module__, kind.__qualname__) is kind:
        return "object", (kind.__module__, kind.__qualname__, form(value))
    fix = "Move it to the CPU" if getattr(value, "is_cpu", True) is False else "Turn it into them"
    raise TypeError(
        f"cache() cannot keep this {kind.__name__}: {value!r:.80}. It unpickles nothing, so it keeps "
        "numbers, text, bytes, arrays, CPU tensors and Pillow images, in lists, tuples, dicts, or the named "
        f"tuples and dataclasses at the top of a module. {fix} in the stage before cache()."
    )


def _attributes(value: Any) -> dict[str, Any]:
    fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return fields | getattr(value, "__dict__", {})


def _form_of(kind: Any) -> Callable[[Any], Any] | None:
    """What the parts of such an object are kept as. None for a class whose parts may not be all of it."""
    if not isinstance(kind, type):
        return None
    if dataclasses.is_dataclass(kind):
        return _attributes
    if issubclass(kind, tuple) and hasattr(kind, "_asdict"):
        return kind._asdict
    return dict if kind is OrderedDict or issubclass(kind, UserDict) else None  # as tokenizers give


def _class_named(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module.replace("__mp_main__", "__main__"))
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _object(module: str, name: str, parts: dict[Any, Any]) -> Any:
    form = _form_of(kind := _class_named(module, name))
    if form is dict:
        return kind(parts)
    if form is _attributes and all(each.name in parts for each in dataclasses.fields(kind)):
        value = object.__new__(kind)  # `__post_init__` has had its turn
        for field, part in parts.items():
            object.__setattr__(value, field, part)
        return value
    if form is not None and tuple(parts) == getattr(kind, "_fields", None):
        return kind._make(parts.values())
    raise LookupError(f"The class {name} is gone, or has other fields.")


def _array(raw: memoryview, dtype: Any, shape: list[int], axes: list[int]) -> NDArray[Any]:
    return np.ndarray(shape, npy.descr_to_dtype(dtype), raw).transpose(axes)


def _tensor(array: NDArray[Any], dtype: str | None = None) -> torch.Tensor:
    return torch.from_numpy(array) if dtype is None else torch.from_numpy(array).view(vars(torch)[dtype])


def _image(mode: str, size: tuple[int, int], pixels: bytes, palette: Any, info: dict[str, Any]) -> Any:
    image = pillow_module().frombytes(mode, size, pixels)
    if palette:
        image.putpalette(*palette)
    image.info = info
    return image


def _collection(kind: Any) -> Callable[..., Any]:
    return lambda *parts: kind(parts)


_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: _collection(kind) for kind in (list, tuple, set, frozenset, DataChunk)},
    **{kind.__name__: kind for kind in (str, bytes, bytearray, datetime.timedelta)},
    **{kind.__name__: make for kind, make in _FROM_TEXT.items()},
    "dict": lambda keys, values: dict(zip(keys, values)),
    "array": _array,
    "scalar": lambda array: array[()],
    "tensor": _tensor,
    "image": _image,
    "object": _object,
}
