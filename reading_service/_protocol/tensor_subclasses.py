"""Pickles a tensor subclass, such as torchvision's `Image`, as a plain tensor, its class and its attributes.

torch's own way writes out the whole storage, and takes several times as long.
"""

from __future__ import annotations

import pickle
from typing import Any

import torch

from datapipes._torch_shim import DisableTorchFunctionSubclass

# A class with one of these has more to it than values and attributes, or says itself how it is pickled.
_OWN_WAYS = ("__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__torch_dispatch__")


def is_thin_subclass(kind: type[torch.Tensor]) -> bool:
    added = [base for base in kind.__mro__ if base not in torch.Tensor.__mro__]
    return not any(name in vars(base) for base in added for name in _OWN_WAYS)


def reduce_subclass(tensor: torch.Tensor) -> Any:
    with DisableTorchFunctionSubclass():
        dense = tensor.is_cpu and tensor.layout is torch.strided
        if dense and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized):
            return _rebuilt, (torch.Tensor.as_subclass(tensor, torch.Tensor), type(tensor), vars(tensor))
    return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _rebuilt(plain: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor
