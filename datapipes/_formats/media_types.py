"""Which decoder a file is for."""

from __future__ import annotations

import re

from datapipes._formats.extensions import AUDIO, IMAGE, VIDEO

_SIGNATURES = {
    IMAGE: rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftypavi[fs]",
    AUDIO: rb"RIFF....WAVE|fLaC|OggS\0|ID3[\2-\4]\0|....ftypM4A ",
    VIDEO: rb"....ftyp(?:iso|mp4|avc|qt)|\x1a\x45\xdf\xa3|RIFF....AVI ",
}


def media_type(name: str, data: bytes = b"") -> str | None:
    r"""Whether a file is an "image", "audio" or "video", by its extension or else its first bytes; or None.

    >>> media_type("a/b.FLAC"), media_type("", b"\x89PNG\r\n"), media_type("notes.txt")
    ('audio', 'image', None)
    """
    extension = name.rpartition(".")[2].lower() if "." in name else None
    named = [medium for medium in _SIGNATURES if extension in medium.extensions]
    found = named or [medium for medium, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)]
    return found[0].name if found else None
