"""Stages that decode files by their extension."""

from __future__ import annotations

import codecs
import functools
import io
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from datapipes._core.item_stage import ItemStage
from datapipes._core.methods.storage import MAX_MEMBER_BYTES, extension_extract_fn
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._formats import extensions
from datapipes._io.codecs import decompressed
from datapipes._io.items import pair
from datapipes._io.reading import chunks, close
from datapipes._util.checks import at_least, check_callable
from datapipes._util.errors import add_note


def _contents(value: Any) -> Any:
    """The rest of a stream, which is then closed. Other values stay as they are."""
    if not hasattr(value, "read"):
        return value
    try:
        return value.read()
    finally:
        close(value)


class SampleDecoder(ItemStage[dict[str, Any]]):
    """Decode the files of each WebDataset sample by their extension, in any case. It never unpickles.

    Images, text, JSON, class numbers, `.npy` and `.npz` are known, also inside `.gz`. The rest stays bytes.

    Args:
        image: "tensor" (channels first), "array" (channels last) or "pil". Values are not scaled.
        mode: the Pillow mode that images are converted to, or None to keep each file's own.
        decoders: your own functions of bytes, by extension. The longest extension that fits wins.
        encoding: of text and JSON. The default is UTF-8, or UTF-16 after a byte order mark.
        max_member_bytes: how large a `.gz` file may become.

    >>> list(SampleDecoder([{"__key__": "a", ".cls": b"7", ".JSON": b"[1]", ".pkl": b"..."}]))
    [{'__key__': 'a', '.cls': 7, '.JSON': [1], '.pkl': b'...'}]
    """

    _stage_name = "decode"

    def __init__(
        self,
        datapipe: Any,
        image: Literal["tensor", "array", "pil"] = "tensor",
        *,
        mode: str | None = "RGB",
        decoders: Mapping[str, Callable[[bytes], Any]] | None = None,
        encoding: str | None = None,
        max_member_bytes: int = MAX_MEMBER_BYTES,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        if image not in ("tensor", "array", "pil"):
            raise ValueError(f"image must be 'tensor', 'array' or 'pil', got {image!r}.")
        if mode not in (None, "1", "L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "I", "F"):
            raise ValueError(
                f"mode must be a Pillow mode such as 'RGB', 'RGBA' or 'L', or None, got {mode!r}."
            )
        if encoding is not None:
            codecs.lookup(encoding)
        self.max_member_bytes = at_least(0, "max_member_bytes", max_member_bytes)
        self._decoders = extensions.decoders(functools.partial(extensions.read_image, image, mode), encoding)
        for extension, function in (decoders or {}).items():
            self._decoders[extension.lstrip(".").lower()] = check_callable(
                f"decoders[{extension!r}]", function
            )
        self._traits = Traits(Kind.ITEM, user_code=bool(decoders))

    def process(self, item: Any) -> dict[str, Any]:
        if not isinstance(item, dict):
            raise TypeError(
                f"decode() needs samples, got {item!r:.100}. Put it after webdataset() and before batch()."
            )
        sample = {}
        for key, value in item.items():
            if isinstance(key, str) and not key.startswith("__"):
                try:
                    value = _contents(value)
                    if isinstance(value, bytes):
                        value = self._value(key.lstrip(".").lower(), value)
                except Exception as error:
                    add_note(error, f"The file is {item.get('__key__', '')}.{key.lstrip('.')}")
                    raise
            sample[key] = value
        return sample

    def _value(self, extension: str, data: bytes) -> Any:
        ending = extension
        while ending:
            if (function := self._decoders.get(ending)) is not None:
                return function(data)
            ending = ending.partition(".")[2]
        if extension.endswith(".gz"):
            return self._value(extension[:-3], self._gunzip(extension, data))
        return data

    def _gunzip(self, extension: str, data: bytes) -> bytes:
        plain = io.BytesIO()
        for piece in chunks(decompressed("." + extension, io.BytesIO(data), "gz")):
            plain.write(piece)
            if plain.tell() > self.max_member_bytes:
                raise ValueError(
                    f"It holds more than {self.max_member_bytes:,} bytes. If so, raise max_member_bytes=."
                )
        return plain.getvalue()


def _float_image(data: bytes) -> Any:
    return extensions.read_image("tensor", "RGB", data) / 255


def _tensors(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


_ROUTES = {**extensions.decoders(_float_image, None), "pt": _tensors}


def _default_handler(key: str, data: bytes) -> Any:
    function = _ROUTES.get(key.lower())
    return None if function is None else function(data)


class RoutedDecoder(ItemStage[tuple[str, Any]]):
    """Turn `(path, stream)` into `(path, value)` with the first `handler(key_fn(path), data)` not None.

    Without handlers it knows the formats of `decode`, gives images as floats from 0 to 1, and loads `.pt`
    files with `weights_only=True`. Pickles, and all else that no handler takes, stay bytes.

    >>> list(RoutedDecoder([("a.json", b"[1]"), ("b.pickle", b"...")]))
    [('a.json', [1]), ('b.pickle', b'...')]
    """

    _stage_name = "routed_decode"

    def __init__(
        self,
        datapipe: Any,
        *handlers: Callable[[Any, Any], Any],
        key_fn: Callable[[str], Any] = extension_extract_fn,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        self.key_fn = check_callable("key_fn", key_fn)
        self.handlers: tuple[Callable[[Any, Any], Any], ...] = ()
        self.add_handler(*handlers or [_default_handler])

    def add_handler(self, *handler: Callable[[Any, Any], Any]) -> None:
        """Put handlers ahead of the present ones."""
        self.handlers = (*(check_callable("A handler", function) for function in handler), *self.handlers)

    def process(self, item: Any) -> tuple[str, Any]:
        path, data = pair(item, '(path, stream) pairs, as open_files("b") gives')
        key, data = self.key_fn(path), _contents(data)
        for handler in self.handlers:
            if handler is _default_handler and not isinstance(data, bytes):
                raise TypeError(f'{path!r} gave a {type(data).__name__}, not bytes. Use open_files("b").')
            if (value := handler(key, data)) is not None:
                return path, value
        return path, data
