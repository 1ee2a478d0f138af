"""Where the tokens are in a `.npy` file, and the documents in a `.bin` file with Megatron's `.idx`."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from datapipes._random.permutation import Places
from datapipes._store.errors import unreadable

IDX_MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the dtype's code, and the counts of sequences and of document marks.
IDX_HEADER = struct.Struct("<9sQBQQ")
IDX_DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
# NumPy itself refuses a header of more than 10,000 bytes.
NPY_HEADER_SIZE = 10_240
# llm.c's files begin with 256 int32 values: a magic number, a version and the number of tokens.
_LLM_C_HEADER_SIZE = 1024
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_NO_TOKENS = {
    b"PK\3\4": "a zip archive, as torch.save() writes",
    b"version https://git-lfs": "a pointer of Git LFS, so fetch it with 'git lfs pull'",
}


def header_layout(name: str, start: bytes, size: int) -> tuple[np.dtype[Any], int] | None:
    """The dtype and the first token's offset in a file of `size` bytes, or None if it has no header."""
    if start.startswith(npy.MAGIC_PREFIX):
        return _npy_layout(name, start, size)
    for magic, what in _NO_TOKENS.items():
        if start.startswith(magic):
            raise unreadable(name, f"it holds no tokens: it is {what}")
    magic_number, version, count = struct.unpack_from("<iiI", start.ljust(12, b"\0"))
    if (code := _LLM_C_DTYPES.get((magic_number, version))) is None:
        return None
    _check_size(name, _LLM_C_HEADER_SIZE + count * np.dtype(code).itemsize, size)
    return np.dtype(code), _LLM_C_HEADER_SIZE


def _check_size(name: str, promised: int, size: int) -> None:
    if promised != size:
        raise unreadable(name, f"its header promises {promised:,} bytes, and it has {size:,}")


def _npy_layout(name: str, start: bytes, size: int) -> tuple[np.dtype[Any], int]:
    stream = io.BytesIO(start)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except Exception as error:  # the header is Python source, so many kinds can come
        raise unreadable(name, f"its .npy header is damaged ({error})") from error
    if dtype.kind not in "iu":
        raise ValueError(
            f"{name} holds {dtype} values, and tokens are integers. Save it with astype('int32')."
        )
    if by_column and len(shape) > 1:
        raise ValueError(f"{name} is stored column by column. Save numpy.ascontiguousarray() of it.")
    _check_size(name, stream.tell() + int(np.prod(shape)) * dtype.itemsize, size)
    return dtype, stream.tell()


def idx_dtype(name: str, start: bytes) -> np.dtype[Any]:
    """The dtype of the tokens that an `.idx` file describes, from its first bytes."""
    if len(start) < IDX_HEADER.size or not start.startswith(IDX_MAGIC):
        raise unreadable(name, "it is not Megatron's index, which begins with MMIDIDX, or is cut short")
    _, version, code, _, _ = IDX_HEADER.unpack_from(start)
    if version != 1:
        raise unreadable(name, f"it has version {version} of Megatron's format, and only 1 is known")
    if code not in IDX_DTYPES:
        raise unreadable(name, f"its dtype code {code} is none of the integer types {sorted(IDX_DTYPES)}")
    return IDX_DTYPES[code]


def checked_idx_dtype(
    name: str, read: Callable[[int, int], bytes], size: int, bin_size: int
) -> np.dtype[Any]:
    """As `idx_dtype`, for an `.idx` file that is whole and fits its `.bin` file. It reads little of it."""
    dtype = idx_dtype(name, start := read(0, IDX_HEADER.size))
    sequences, count = IDX_HEADER.unpack_from(start)[3:]
    promised = IDX_HEADER.size + 12 * sequences + 8 * count
    if size != promised + sequences:
        _check_size(name, promised, size)
    elif any(read(promised, size)):  # a multimodal index ends in each sequence's mode, which is 0 for text
        raise ValueError(
            f"{name} marks some sequences as other than text, such as images, which are no tokens."
        )
    described = 0
    if sequences:
        lengths_end, offsets_end = IDX_HEADER.size + 4 * sequences, IDX_HEADER.size + 12 * sequences
        length, offset = struct.unpack(
            "<iq", read(lengths_end - 4, lengths_end) + read(offsets_end - 8, offsets_end)
        )
        described = offset + length * dtype.itemsize
    if described != bin_size:
        raise ValueError(
            f"{name} does not match its .bin file: it describes {described:,} bytes of tokens, and that file "
            f"has {bin_size:,}. Fetch or write both again."
        )
    return dtype


def idx_pieces(lengths: NDArray[Any], dtype: np.dtype[Any]) -> list[bytes]:
    """The `.idx` file of documents with these lengths, each of which is one sequence."""
    code = next(code for code, each in IDX_DTYPES.items() if each == dtype)
    offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize
    arrays = lengths.astype("<i4"), offsets.astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")
    return [
        IDX_HEADER.pack(IDX_MAGIC, 1, code, len(lengths), len(lengths) + 1),
        *map(np.ndarray.tobytes, arrays),
    ]


def document_bounds(name: str, data: bytes, bin_size: int) -> Places:
    """The number of each document's first token, and last the number of tokens, from a whole `.idx` file."""
    width = checked_idx_dtype(name, lambda start, stop: data[start:stop], len(data), bin_size).itemsize
    sequences, count = IDX_HEADER.unpack_from(data)[3:]
    lengths = np.frombuffer(data, "<i4", sequences, IDX_HEADER.size)
    offsets = np.frombuffer(data, "<i8", sequences, IDX_HEADER.size + 4 * sequences)
    marks = np.frombuffer(data, "<i8", count, IDX_HEADER.size + 12 * sequences)
    bounds = np.zeros(sequences + 1, np.int64)
    np.cumsum(lengths, out=bounds[1:])
    if lengths.min(initial=0) < 0 or not np.array_equal(offsets, bounds[:-1] * width):
        raise unreadable(name, "its offsets do not follow from its lengths")
    if not count or marks[0] != 0 or marks[-1] != sequences or (marks[1:] < marks[:-1]).any():
        raise unreadable(name, f"its document marks do not rise from 0 to its {sequences:,} sequences")
    return bounds[marks]
