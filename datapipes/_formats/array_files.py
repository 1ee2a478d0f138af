"""NumPy's and torch's files. Both libraries allocate what a header asks for, so that is checked first."""

from __future__ import annotations

import io
import math
import zipfile
from typing import Any

import numpy as np
import torch

from datapipes._formats.zip import open_member
from datapipes._store.errors import too_large


def read_npy(data: bytes) -> Any:
    file, npy = io.BytesIO(data), np.lib.format
    # Version 3 differs from 2 only in the encoding of field names.
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    size, left = math.prod(shape) * dtype.itemsize, len(data) - file.tell()
    if min(shape, default=0) < 0 or (size > left and not dtype.hasobject):
        raise ValueError(
            f"The array of shape {shape} takes {size:,} bytes, but the file has {left:,}. It is cut short or "
            "damaged."
        )
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _opened_zip(data: bytes, max_size: int) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(data))
    if sum(info.file_size for info in archive.infolist()) > max_size:
        raise too_large("Unpacked, it", max_size)
    return archive


def read_npz(max_size: int, data: bytes) -> dict[str, Any]:
    arrays = {}
    with _opened_zip(data, max_size) as archive:
        for info in archive.infolist():
            with open_member(archive, info) as member:
                contents = member.read(info.file_size)
            is_array = contents.startswith(np.lib.format.MAGIC_PREFIX)
            arrays[info.filename.removesuffix(".npy")] = read_npy(contents) if is_array else contents
    return arrays


def read_tensors(max_size: int, data: bytes) -> Any:
    if data.startswith(b"PK\x03\x04"):  # torch's format since 1.6. The older one cannot be compressed
        _opened_zip(data, max_size).close()
    return torch.load(io.BytesIO(data), weights_only=True)
