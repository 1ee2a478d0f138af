"""Stages that decode files by their extension."""

from __future__ import annotations

import codecs
import io
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch

from datapipes._core.item_stage import ItemStage
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, check_callable
from datapipes._errors.errors import add_note
from datapipes._formats import extensions
from datapipes._formats.array_files import read_tensors
from datapipes._formats.audio import read_audio
from datapipes._formats.limits import MAX_CONTENTS, MAX_MEMBER_BYTES
from datapipes._formats.media_types import AUDIO, IMAGE, VIDEO
from datapipes._formats.photos import read_image
from datapipes._formats.video import read_video
from datapipes._store.codecs import decompressed
from datapipes._store.errors import too_large
from datapipes._store.items import pair
from datapipes._store.reading import close
from datapipes._store.whole import read_whole


def extension_extract_fn(pathname: str) -> str:
    return os.path.splitext(pathname)[1][1:]


def _contents(value: Any, limit: int, what: str = "It", argument: str = "max_size") -> Any:
    """The rest of a stream, which is then closed. Other values stay as they are."""
    if not hasattr(value, "read"):
        return value
    try:
        if (contents := read_whole(value, limit)) is None:
            raise too_large(what, limit, argument)
        return contents
    finally:
        close(value)


class SampleDecoder(ItemStage[dict[str, Any]]):
    """Decode the files of each WebDataset sample by their extension, in any case. It never unpickles.

    Images, text, JSON, class numbers, `.npy` and `.npz` are known, also inside `.gz` and `.zst`. The rest
    stays bytes.

    Args:
        image: "tensor" (channels first), "array" (channels last) or "pil". Values are not scaled.
        audio: also decode sound files, to their float32 samples `[channels, time]` and their rate.
        video: also decode videos, to all their frames as uint8 `[frames, 3, height, width]`.
        mode: the Pillow mode that images are converted to, or None to keep each file's own.
        apply_exif_orientation: False takes the pixels as they are stored, and not as a viewer shows them.
        decoders: your own functions of bytes, by extension. The longest extension that fits wins.
        encoding: of text and JSON. The default is UTF-8, or UTF-16 after a byte order mark.
        max_size: the most bytes that a file may take once it is read, decompressed or turned into pixels.
        max_member_bytes: if given, it takes the place of `max_size` for what `.gz` and `.zst` files hold.

    >>> list(SampleDecoder([{"__key__": "a", ".cls": b"7", ".JSON": b"[1]", ".pkl": b"..."}]))
    [{'__key__': 'a', '.cls': 7, '.JSON': [1], '.pkl': b'...'}]
    """

    _stage_name = "decode"

    def __init__(
        self,
        datapipe: Any,
        image: Literal["tensor", "array", "pil"] = "tensor",
        *,
        audio: bool = False,
        video: bool = False,
        mode: str | None = "RGB",
        apply_exif_orientation: bool = True,
        decoders: Mapping[str, Callable[[bytes], Any]] | None = None,
        encoding: str | None = None,
        max_size: int = MAX_CONTENTS,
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
        self.max_size = at_least(1, "max_size", max_size)
        media = {IMAGE: partial(read_image, image, mode, max_size, apply_exif_orientation)}
        for wanted, medium, read in (audio, AUDIO, read_audio), (video, VIDEO, read_video):
            if wanted:
                medium.require()
                media[medium] = partial(read, max_size)
        self._decoders = extensions.decoders(media, encoding, max_size)
        for name, function in (decoders or {}).items():
            self._decoders[name.lstrip(".").lower()] = check_callable(f"decoders[{name!r}]", function)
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
                    value = _contents(value, self.max_size)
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
        rest, _, last = extension.rpartition(".")
        if rest and last in extensions.COMPRESSIONS:
            plain = decompressed("." + extension, io.BytesIO(data), extensions.COMPRESSIONS[last])
            argument = "max_size" if self.max_member_bytes == MAX_MEMBER_BYTES else "max_member_bytes"
            return self._value(rest, _contents(plain, getattr(self, argument), "Decompressed, it", argument))
        return data


def _float_image(max_size: int, data: bytes) -> Any:
    image = read_image("tensor", "RGB", max_size, True, data)
    if image.numel() * torch.get_default_dtype().itemsize > max_size:
        raise too_large("As floats, this image", max_size)
    return image / 255


class _DefaultHandler:
    def __init__(self, max_size: int) -> None:
        self._routes = extensions.decoders({IMAGE: partial(_float_image, max_size)}, None, max_size)
        self._routes["pt"] = partial(read_tensors, max_size)

    def __call__(self, key: str, data: bytes) -> Any:
        function = self._routes.get(key.lower())
        return None if function is None else function(data)


class RoutedDecoder(ItemStage[tuple[str, Any]]):
    """Turn `(path, stream)` into `(path, value)` with the first `handler(key_fn(path), data)` not None.

    Without handlers it knows the formats of `decode`, gives images as floats from 0 to 1, and loads `.pt`
    files with `weights_only=True`. Pickles, and all else that no handler takes, stay bytes. `max_size` is as
    in `decode`.

    >>> list(RoutedDecoder([("a.json", b"[1]"), ("b.pickle", b"...")]))
    [('a.json', [1]), ('b.pickle', b'...')]
    """

    _stage_name = "routed_decode"

    def __init__(
        self,
        datapipe: Any,
        *handlers: Callable[[Any, Any], Any],
        key_fn: Callable[[str], Any] = extension_extract_fn,
        max_size: int = MAX_CONTENTS,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        self.key_fn = check_callable("key_fn", key_fn)
        self.max_size = at_least(1, "max_size", max_size)
        self.handlers: tuple[Callable[[Any, Any], Any], ...] = ()
        self.add_handler(*handlers or [_DefaultHandler(max_size)])

    def add_handler(self, *handler: Callable[[Any, Any], Any]) -> None:
        """Put handlers ahead of the present ones."""
        self.handlers = (*(check_callable("A handler", function) for function in handler), *self.handlers)

    def process(self, item: Any) -> tuple[str, Any]:
        path, data = pair(item, '(path, stream) pairs, as open_files("b") gives')
        key, data = self.key_fn(path), _contents(data, self.max_size, str(path))
        for handler in self.handlers:
            if isinstance(handler, _DefaultHandler) and not isinstance(data, bytes):
                raise TypeError(f'{path!r} gave a {type(data).__name__}, not bytes. Use open_files("b").')
            if (value := handler(key, data)) is not None:
                return path, value
        return path, data
