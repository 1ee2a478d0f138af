"""The table of media: how a file of images, audio or video is known, and which packages decode it."""

from __future__ import annotations

import re
from typing import NamedTuple

from datapipes._errors.checks import require

IMAGE_FORMATS = {
    **dict.fromkeys(["jpg", "jpeg"], "JPEG"),
    **dict.fromkeys(["ppm", "pgm", "pbm", "pnm"], "PPM"),
    **dict.fromkeys(["tif", "tiff"], "TIFF"),
    **{extension: extension.upper() for extension in ("png", "webp", "bmp", "gif")},
}


class Medium(NamedTuple):
    """A kind of file that has a stage of its own, such as `decode_image`."""

    name: str
    extensions: frozenset[str]
    signature: bytes  # a pattern for its first bytes
    extra: str
    modules: tuple[str, ...]

    def require(self) -> None:
        """Call it when a stage is made, so that no worker imports them, and no missing one is found late."""
        for module in self.modules:
            require(module, self.extra)


IMAGE = Medium(
    "image",
    frozenset(IMAGE_FORMATS),
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftypavi[fs]",
    "images",
    ("PIL.Image", "simplejpeg"),
)
AUDIO = Medium(
    "audio",
    frozenset({"wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff", "sph"}),
    rb"RIFF....WAVE|fLaC|OggS\0|ID3[\2-\4]\0|....ftypM4A ",
    "audio",
    ("soundfile", "soxr", "av"),
)
VIDEO = Medium(
    "video",
    frozenset({"mp4", "m4v", "mov", "mkv", "webm", "avi"}),
    rb"....ftyp(?:iso|mp4|avc|qt)|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "video",
    ("av",),
)


def media_type(name: str, data: bytes = b"") -> str | None:
    r"""Whether a file is an "image", "audio" or "video", by its extension or else its first bytes; or None.

    >>> media_type("a/b.FLAC"), media_type("", b"\x89PNG\r\n"), media_type("notes.txt")
    ('audio', 'image', None)
    """
    extension, media = name.rpartition(".")[2].lower() if "." in name else None, (IMAGE, AUDIO, VIDEO)
    named = [medium for medium in media if extension in medium.extensions]
    found = named or [medium for medium in media if re.match(medium.signature, data, re.DOTALL)]
    return found[0].name if found else None


def damaged(reason: object) -> OSError:
    return OSError(
        f"This file is truncated or damaged: {str(reason).rstrip('.')}. Replace it, or skip such files with "
        "on_error='skip'."
    )
