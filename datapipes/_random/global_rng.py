"""Seed, save and load the global generators of `random`, NumPy and torch.

The public `getstate` calls build 625 Python objects each and cost 60 µs together, more than a small
batch. The two Mersenne Twisters are plain C arrays, so we copy their bytes instead (3 µs), but only
after checking on scratch generators that the bytes are where we expect them.
"""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import struct
import sys
from typing import Any

import numpy as np
import torch

from datapipes._random import cuda_rng

_WORDS, _HALF = 624, 312
_TWISTER_BYTES = (_WORDS + 1) * 4  # its words and the place of the next one
_GAUSS_BYTES = 16  # NumPy's spare normal draw: a flag, padding and a double
_NO_GAUSS = bytes(_GAUSS_BYTES)
_RAW: Any = np.random.PCG64(0).random_raw(1).data.format
_STEP, _SPREAD, _128_BITS = 0x9E3779B97F4A7C15, 0xDA942042E4DD58B5F39CC0605CEDC835, 2**128 - 1
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.random_sample.__self__  # type: ignore[attr-defined]
_TORCH = torch.default_generator
_CUDA = cuda_rng.GENERATORS
_bit_generator = np.random.get_bit_generator  # type: ignore[attr-defined]


class PublicState:
    """Seeds, saves and loads through the documented calls. Works everywhere."""

    def __init__(self) -> None:
        self._source = np.random.PCG64(0)
        self._source_state: Any = self._source.state

    def seed(self, key: int, number: int) -> None:
        """Start the three generators on the streams that belong to `number` under `key`."""
        self.seed_each((key, key, key), number)

    def seed_each(self, keys: tuple[int, int, int], number: int) -> None:
        """`seed`, with a key for each of Python's, NumPy's and torch's generators."""
        python, numpy, torchs = (key + number * _STEP for key in keys)
        random.setstate((3, (*self._words(python)[:_WORDS], _WORDS), None))
        if type(_bit_generator()) is np.random.MT19937:
            np.random.set_state(("MT19937", self._words(numpy)[_WORDS:], _WORDS, 0, 0.0))
        else:
            np.random.seed(self._words(numpy)[-1])
        _TORCH.manual_seed(torchs & 0xFFFFFFFF)  # all that torch uses; 2**32 numbers in a row differ
        cuda_rng.seed()

    def _words(self, value: int) -> Any:
        """Filling the twisters from PCG64 beats their own seeding, of which NumPy's takes only 32 bits."""
        self._source_state["state"]["state"] = value * _SPREAD & _128_BITS
        self._source.state = self._source_state
        return self._source.random_raw(_WORDS).view(np.uint32).tolist()

    def save(self) -> Any:
        """The states of Python's, NumPy's, torch's and the CUDA generators, in that order."""
        return random.getstate(), np.random.get_state(legacy=False), _TORCH.get_state(), cuda_rng.save()

    def load(self, state: Any) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        _TORCH.set_state(state[2])
        cuda_rng.load(state[3])


class _RawState(PublicState):
    def __init__(self, gauss_offset: int) -> None:
        super().__init__()
        self._bits = _bit_generator()  # keeps the viewed memory alive
        self._views = a, b, _ = _views(_PYTHON, _NUMPY, self._bits, gauss_offset)
        # Each twister's place, and its words as the 64-bit numbers that fill them.
        self._parts = a[:4].cast("i"), a[4:].cast(_RAW), b[-4:].cast("i"), b[:-4].cast(_RAW)
        self._start, self._raw = _source_view(self._source), self._source.random_raw

    def seed_each(self, keys: tuple[int, int, int], number: int) -> None:
        step = number * _STEP
        self._start[:] = ((keys[0] + step) * _SPREAD & _128_BITS).to_bytes(16, "little")
        data = self._raw(_WORDS).data
        python_place, python_words, numpy_place, numpy_words = self._parts
        python_words[:] = data[:_HALF]
        if keys[1] != keys[0]:
            self._start[:] = ((keys[1] + step) * _SPREAD & _128_BITS).to_bytes(16, "little")
            data = self._raw(_WORDS).data
        numpy_words[:] = data[_HALF:]
        python_place[0] = numpy_place[0] = _WORDS
        self._views[2][:] = _NO_GAUSS
        _PYTHON.gauss_next = None
        _TORCH.manual_seed((keys[2] + step) & 0xFFFFFFFF)
        if _CUDA:
            cuda_rng.seed()

    def save(self) -> Any:
        a, b, c = self._views
        cuda = cuda_rng.save() if _CUDA else None
        return (a.tobytes(), _PYTHON.gauss_next), (b.tobytes(), c.tobytes()), _TORCH.get_state(), cuda

    def load(self, state: Any) -> None:
        a, b, c = self._views
        (a[:], _PYTHON.gauss_next), (b[:], c[:]), torch_state, cuda = state
        _TORCH.set_state(torch_state)
        if _CUDA:
            cuda_rng.load(cuda)


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _views(python: Any, numpy: Any, bits: Any, gauss_offset: int) -> tuple[memoryview, ...]:
    return (
        _memory(id(python) + object.__basicsize__, _TWISTER_BYTES),
        _memory(bits.ctypes.state_address, _TWISTER_BYTES),
        _memory(id(numpy) + gauss_offset, _GAUSS_BYTES),
    )


def _source_view(source: Any) -> memoryview:
    """The state of a PCG64, whose first field points to it."""
    return _memory(ctypes.c_size_t.from_address(source.ctypes.state_address).value, 16)


def _source_is_as_expected() -> bool:
    source = np.random.PCG64(1)
    pointer = ctypes.c_size_t.from_address(source.ctypes.state_address).value
    inside = id(source) <= pointer <= id(source) + type(source).__basicsize__ - 16
    return inside and _source_view(source) == source.state["state"]["state"].to_bytes(16, "little")


@functools.cache
def _checked_gauss_offset() -> int | None:
    """Where a `RandomState` keeps its spare normal, or None unless all layouts are as expected."""
    room = random.Random.__basicsize__ - object.__basicsize__
    if sys.implementation.name != "cpython" or room < _TWISTER_BYTES or not _source_is_as_expected():
        return None
    python, bits = random.Random(1), np.random.MT19937(1)
    numpy = np.random.RandomState(bits)
    numpy.standard_normal()
    state: Any = numpy.get_state()
    _, words, place, flag, gauss = state
    offset = bytes(_memory(id(numpy), type(numpy).__basicsize__)).find(struct.pack("d", gauss)) - 8
    if offset < 0:
        return None
    a, b, c = map(bytes, _views(python, numpy, bits, offset))
    *python_words, python_place = python.getstate()[1]
    matches = (
        a == struct.pack("i624I", python_place, *python_words)
        and b == struct.pack("624Ii", *words, place)
        and struct.unpack("id", c) == (flag, gauss)
    )
    return offset if matches else None


_checked_gauss_offset()  # now, so that neither the first batch nor each forked worker waits for it


def state_access() -> PublicState:
    """The quickest safe way to save and load the generators that are global now."""
    offset = _checked_gauss_offset()
    if offset is None or type(_bit_generator()) is not np.random.MT19937:
        return PublicState()
    return _RawState(offset)


def same_state(ours: Any, theirs: Any) -> bool:
    """Compares what two calls of `save` gave for one generator."""
    if type(ours) is tuple:
        return ours == theirs
    if type(ours) is torch.Tensor:  # `torch.equal` takes twice as long
        return ours.numpy().tobytes() == theirs.numpy().tobytes()
    return pickle.dumps(ours) == pickle.dumps(theirs)


def seed_all(key: int, number: int) -> None:
    """Seed the three generators once. To do it often, keep a `state_access()`."""
    state_access().seed(key, number)
