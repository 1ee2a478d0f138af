"""Which values cannot be changed in place, and where an array's memory is."""

from __future__ import annotations

from typing import Any

import torch

IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, range, type(None)})


def address_of(array: Any) -> int:
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.__array_interface__["data"][0]
