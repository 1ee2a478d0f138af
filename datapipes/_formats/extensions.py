"""How each file extension turns bytes into a value, and back. No format here can run code."""

from __future__ import annotations

import functools
import io
import json
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from datapipes._formats.array_files import read_npy, read_npz
from datapipes._formats.media_types import IMAGE_FORMATS, Medium
from datapipes._formats.pillow_images import write_image
from datapipes._store.codecs import compressed

Decoders = dict[str, Callable[[bytes], Any]]

TEXTS = ("txt", "text", "transcript")
JSONS = ("json", "jsn")
INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
# The compressions that may end an extension, as in ".txt.gz", and their codecs.
COMPRESSIONS = {"gz": "gz", "zst": "zst", "zstd": "zst"}


def read_text(encoding: str | None, data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding or json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        error.reason += "; name the right encoding with decode(encoding=...)"
        raise


def _read_json(encoding: str | None, data: bytes) -> Any:
    return json.loads(read_text(encoding, data))


def _read_integer(encoding: str | None, data: bytes) -> int:
    return int(data if data.isdigit() else read_text(encoding, data))


def decoders(media: Mapping[Medium, Callable[[bytes], Any]], encoding: str | None, max_size: int) -> Decoders:
    """The function for each extension, which is in lower case and has no dot."""
    return {
        **{extension: read for medium, read in media.items() for extension in medium.extensions},
        **dict.fromkeys(TEXTS, functools.partial(read_text, encoding)),
        **dict.fromkeys(JSONS, functools.partial(_read_json, encoding)),
        **dict.fromkeys(INTEGERS, functools.partial(_read_integer, encoding)),
        "npy": read_npy,
        "npz": functools.partial(read_npz, max_size),
    }


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}.")


def _array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def encode(extension: str, value: Any) -> bytes:
    """The bytes that `decoders` turns into `value` again. Bytes and streams are stored as they are."""
    if hasattr(value, "read"):
        value = value.read()
        value = value.encode() if isinstance(value, str) else value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    rest, _, kind = extension.lower().rpartition(".")
    if kind in COMPRESSIONS and rest:
        return compressed(encode(rest, value), COMPRESSIONS[kind])
    if kind in JSONS:
        return json.dumps(value, default=_plain).encode()
    if kind in INTEGERS:
        return b"%d" % (int(value) if isinstance(value, str) else operator.index(value))
    file = io.BytesIO()
    if kind == "npy":
        np.save(file, _array(value), allow_pickle=False)
    elif kind == "npz":
        arrays = {name: _array(array) for name, array in value.items()}
        if any(array.dtype.hasobject for array in arrays.values()):
            raise TypeError("Arrays of objects would be pickled. Store numbers or strings.")
        np.savez(file, **arrays)
    elif kind in IMAGE_FORMATS:
        return write_image(value, IMAGE_FORMATS[kind])
    elif isinstance(value, str):
        return value.encode()
    else:
        raise TypeError(
            f"No format stores a {type(value).__name__} as {extension!r}. Pass bytes or text, or use an "
            "extension such as cls, json, npy or png."
        )
    return file.getvalue()
