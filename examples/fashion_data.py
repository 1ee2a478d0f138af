"""Fashion-MNIST (Zalando Research, MIT licence) as NumPy arrays, for the examples and benchmarks.

On Debian and Ubuntu, ``apt-get install dataset-fashion-mnist`` puts the files in ``DEFAULT_DIRECTORY``.
"""

from __future__ import annotations

import gzip
import math
import os
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEFAULT_DIRECTORY = "/usr/share/datasets/fashion-mnist"

_PREFIXES = {"train": "train", "test": "t10k"}
_UNSIGNED_BYTE = 0x08  # The IDX code for the element type.


def load(directory: str | os.PathLike[str], split: str) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the images, shaped (N, 28, 28), and the labels of the ``"train"`` or ``"test"`` split."""
    if split not in _PREFIXES:
        raise ValueError(f"split must be 'train' or 'test', got {split!r}")
    images = _read_idx(Path(directory, f"{_PREFIXES[split]}-images-idx3-ubyte.gz"), dimensions=3)
    labels = _read_idx(Path(directory, f"{_PREFIXES[split]}-labels-idx1-ubyte.gz"), dimensions=1)
    if len(images) != len(labels):
        raise ValueError(f"{directory} holds {len(images)} images but {len(labels)} labels; fetch it again")
    return images, labels.astype(np.int64)


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist. Install Debian's dataset-fashion-mnist package, "
            "or pass the directory that holds the four Fashion-MNIST .gz files."
        )
    data = bytearray(gzip.decompress(path.read_bytes()))  # Writable, which torch.from_numpy asks for.
    header = 4 + 4 * dimensions
    if len(data) < header or data[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
        raise ValueError(f"{path} is not an IDX file of bytes with {dimensions} dimensions; fetch it again")
    shape = struct.unpack_from(f">{dimensions}I", data, 4)
    if len(data) - header != math.prod(shape):
        raise ValueError(f"{path} holds {len(data) - header} bytes for the shape {shape}; fetch it again")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)
