"""How tensors and arrays are pickled for another process. torch would write a view's whole storage."""

from __future__ import annotations

import mmap
import os
import pickle
from typing import Any

import numpy as np
import torch

from datapipes._torch_shim import DisableTorchFunctionSubclass

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPARED = 4096  # bytes at each end of a mapped file
# A class with one of these has more to it than values and attributes, or says itself how it is pickled.
_OWN_WAYS = ("__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__torch_dispatch__")


def is_simple(tensor: torch.Tensor) -> bool:
    """Whether a tensor is nothing but a dtype, a shape and values in this process's memory."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.requires_grad or tensor.is_nested:
        return False
    return not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or vars(tensor))


def reduce_as_integers(tensor: torch.Tensor) -> Any:
    """For a simple tensor of a dtype that NumPy lacks, some of which torch cannot unpickle."""
    return _viewed_as, (tensor.view(_SAME_SIZE[tensor.itemsize]), tensor.dtype)


def _viewed_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.view(dtype)


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """Through NumPy, which takes a tenth of the time."""
    if not is_simple(tensor):
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    try:
        return torch.from_numpy, (tensor.numpy(),)
    except TypeError:
        return reduce_as_integers(tensor)


def reduce_array(array: Any) -> Any:
    if array.dtype.isnative or array.dtype.hasobject:
        return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    # NumPy's own pickle would change the byte order.
    return np.ndarray.view, (array.view(array.dtype.newbyteorder("=")), array.dtype)


def is_thin_subclass(kind: type[torch.Tensor]) -> bool:
    added = [base for base in kind.__mro__ if base not in torch.Tensor.__mro__]
    return not any(name in vars(base) for base in added for name in _OWN_WAYS)


def reduce_subclass(tensor: torch.Tensor) -> Any:
    """A thin subclass, such as torchvision's `Image`, as a plain tensor, its class and its attributes."""
    with DisableTorchFunctionSubclass():
        dense = tensor.is_cpu and tensor.layout is torch.strided
        if dense and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized):
            return _rebuilt, (torch.Tensor.as_subclass(tensor, torch.Tensor), type(tensor), vars(tensor))
    return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _rebuilt(plain: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def reduce_mapped(array: Any) -> Any | None:
    """A `np.memmap`, or a view of one, as its place in its file if that is still there. Else None."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # A map in mode "c" may hold changes that its file does not.
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)) or whole.mode == "c":
        return None
    if not array.size or whole.filename is None or not _is_at_its_path(whole):
        return None
    place = os.fspath(whole.filename), "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    view = array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides
    return _mapped, (*place, type(array), array.flags.writeable, *view)


def _is_at_its_path(whole: Any) -> bool:
    """The file may have been removed or replaced since it was mapped."""
    try:
        again = np.memmap(whole.filename, np.uint8, "r", whole.offset, whole.nbytes)
    except (OSError, ValueError):
        return False
    ours = np.ndarray(whole.nbytes, np.uint8, whole.ravel(order="K"))
    return all(np.array_equal(ours[end], again[end]) for end in (slice(_COMPARED), slice(-_COMPARED, None)))


def _mapped(
    path: str, mode: Any, offset: int, size: int, kind: type, writeable: bool, shape: Any, *layout: Any
) -> Any:
    whole = np.memmap(path, np.uint8, mode, offset, size)
    dtype, start, strides = layout
    array: Any = np.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is np.memmap:
        vars(array).update(vars(whole))  # its file's name, and what `flush` needs
    array.flags.writeable = writeable
    return array
