"""How each file extension turns bytes into a value, and back. No format here can run code."""

from __future__ import annotations

import functools
import gzip
import io
import json
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from datapipes._formats.jpeg import quick_jpeg
from datapipes._util.checks import require

Decoders = dict[str, Callable[[bytes], Any]]

IMAGE_FORMATS = {
    **dict.fromkeys(["jpg", "jpeg"], "JPEG"),
    **dict.fromkeys(["ppm", "pgm", "pbm", "pnm"], "PPM"),
    **dict.fromkeys(["tif", "tiff"], "TIFF"),
    **{extension: extension.upper() for extension in ("png", "webp", "bmp", "gif")},
}
TEXTS = ("txt", "text", "transcript")
JSONS = ("json", "jsn")
INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
# Files are often misnamed, so the contents choose the format, but never one that starts another program.
_OPENED = tuple(dict.fromkeys(IMAGE_FORMATS.values()))
_DEEP_MODES = ("I", "F")


@functools.cache
def _pillow() -> Any:
    return require("PIL.Image", "images")


def _open_image(data: bytes) -> Any:
    pillow = _pillow()
    try:
        image = pillow.open(io.BytesIO(data), formats=_OPENED)
    except pillow.UnidentifiedImageError:
        raise ValueError(f"Not an image: its {len(data):,} bytes start with {data[:12]!r}.") from None
    image.load()
    return image


def read_image(form: str, mode: str | None, data: bytes) -> Any:
    image = None if form == "pil" else quick_jpeg(_pillow(), data)
    if image is None:
        image = _open_image(data)
    if mode is not None and image.mode != mode:
        if image.mode.startswith(_DEEP_MODES) and not mode.startswith(_DEEP_MODES):
            raise ValueError(
                f"Turning this image of mode {image.mode} into {mode} would clip its values to 255. "
                "Use decode(mode=None) to keep them."
            )
        image = image.convert(mode)
    if form == "pil":
        return image
    if image.mode == "RGB":  # the usual case, without the slow array interface
        array: Any = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, 3)
    else:
        array = np.asarray(image)
        # Pillow stores True as 255, and some TIFF files are big-endian. torch takes neither.
        native = array.dtype.newbyteorder("=")
        array = array.view(np.uint8) > 0 if array.dtype == bool else array.astype(native, copy=False)
    if form == "array":
        return array.copy()
    return torch.from_numpy((array[None] if array.ndim == 2 else array.transpose(2, 0, 1)).copy())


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


def _read_npy(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _read_npz(data: bytes) -> dict[str, Any]:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def decoders(image: Callable[[bytes], Any], encoding: str | None) -> Decoders:
    """The function for each extension, which is in lower case and has no dot."""
    return {
        **dict.fromkeys(IMAGE_FORMATS, image),
        **dict.fromkeys(TEXTS, functools.partial(read_text, encoding)),
        **dict.fromkeys(JSONS, functools.partial(_read_json, encoding)),
        **dict.fromkeys(INTEGERS, functools.partial(_read_integer, encoding)),
        "npy": _read_npy,
        "npz": _read_npz,
    }


def _image_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = (value.permute(1, 2, 0) if value.ndim == 3 else value).numpy(force=True)
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype not in (np.uint8, np.uint16, bool):
        raise TypeError(f"An image must hold uint8 values, not {value.dtype}. Convert it, or use '.npy'.")
    return _pillow().fromarray(value[..., 0] if value.shape[2:] == (1,) else value)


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
    if kind == "gz" and rest:
        return gzip.compress(encode(rest, value), mtime=0)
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
        image = _image_of(value)
        if not isinstance(image, _pillow().Image):
            raise TypeError(f"Expected an image or its bytes, got {value!r:.100}.")
        image.save(file, IMAGE_FORMATS[kind], **({"quality": 95} if kind in ("jpg", "jpeg", "webp") else {}))
    elif isinstance(value, str):
        return value.encode()
    else:
        raise TypeError(
            f"No format stores a {type(value).__name__} as {extension!r}. Pass bytes or text, or use an "
            "extension such as cls, json, npy or png."
        )
    return file.getvalue()
