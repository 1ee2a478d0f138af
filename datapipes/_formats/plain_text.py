"""A text file of any compression and encoding as plain UTF-8, in which a source can find offsets."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from typing import IO, Any

from datapipes._formats.text import Text, check_text_options
from datapipes._store.codecs import codec_by_magic, decompressed
from datapipes._store.items import Opened
from datapipes._store.local_file import encoding_of, is_utf8
from datapipes._store.reading import CHUNK, Prefixed, chunks, read_up_to


def encoding_name(encoding: str) -> str:
    """The one spelling of an encoding, for the names of indexes."""
    check_text_options(encoding, "strict")
    return "utf-8" if is_utf8(encoding) else codecs.lookup(encoding).name


def is_plain_text(start: bytes, encoding: str) -> bool:
    return codec_by_magic(start) is None and is_utf8(encoding_of(start[:4], encoding))


def plain_text(name: str, stream: IO[bytes], encoding: str) -> Iterator[Any]:
    """The plain bytes, in pieces."""
    start, stream = _peeked(stream)
    if codec := codec_by_magic(start):
        start, stream = _peeked(decompressed(name, stream, codec))
    if is_utf8(encoding_of(start[:4], encoding)):
        return chunks(stream)
    # What cannot be decoded comes as surrogates. They are no UTF-8 either, so that line fails when read.
    text = Text(name, Opened(_NotUtf8(name, stream, encoding), False), encoding, "strict")
    return (piece.encode(errors="surrogatepass") for piece in text.chunks())


class _NotUtf8:
    """A stream that raises at its end if it was UTF-8 beyond ASCII, which another encoding hardly ever is."""

    def __init__(self, name: str, stream: IO[bytes], encoding: str) -> None:
        self._name, self._stream, self._encoding = name, stream, encoding
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._ascii = self._utf8 = True

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        try:
            if self._utf8:
                self._ascii &= self._decoder.decode(data, final=not data).isascii()
        except UnicodeDecodeError:
            self._utf8 = False
        if not data and self._utf8 and not self._ascii:
            raise ValueError(
                f"{self._name} is UTF-8 text, which encoding={self._encoding!r} would garble. An encoding "
                "applies to all files. Save them all as UTF-8, or concat() one source for each encoding."
            )
        return data


def _peeked(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes of a stream, and a stream that still has them."""
    start = read_up_to(stream, 8)
    return start, io.BufferedReader(Prefixed(start, stream), CHUNK)
