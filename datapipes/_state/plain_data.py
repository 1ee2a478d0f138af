"""A source's own state as JSON text, so that it can be part of a position without a pickle."""

from __future__ import annotations

import base64
import json
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
_SCALARS = {int, float, str}


def dumps(value: Any) -> str:
    return json.dumps(_encode(value), separators=(",", ":"))


def loads(text: str) -> Any:
    return _decode(json.loads(text))


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Mapping):
        return ["dict", [[_encode(key), _encode(part)] for key, part in value.items()]]
    if isinstance(value, torch.Tensor):
        return ["tensor", _encode(value.numpy(force=True))]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return ["array", [value.dtype.str, value.shape, _encode(value.tobytes())]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, list(value if set(map(type, value)) <= _SCALARS else map(_encode, value))]
    raise TypeError(
        f"A stateful source's state_dict() holds a {type(value).__name__}, which cannot be saved without a "
        "pickle. Return numbers, strings, bytes, arrays and containers of them, or drop stateful=True."
    )


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    name, content = value
    if name == "bytes":
        return base64.b64decode(content)
    if name == "dict":
        return {_decode(key): _decode(part) for key, part in content}
    if name == "tensor":
        return torch.from_numpy(_decode(content))
    if name == "array":
        dtype, shape, data = content
        return np.frombuffer(_decode(data), dtype).reshape(shape).copy()
    return _COLLECTIONS[name](map(_decode, content))
