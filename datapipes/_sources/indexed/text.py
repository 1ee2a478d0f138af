"""The base of formats whose files are text, which may be compressed or in any encoding."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from typing import IO, Any, TypeVar

from datapipes._formats.text import Text, check_text_options
from datapipes._sources.indexed.unpacked import UnpackedSource
from datapipes._store.codecs import codec_by_magic, codec_by_name, decompressed
from datapipes._store.data_file import DataFile
from datapipes._store.items import Opened
from datapipes._store.local_file import encoding_of, is_utf8
from datapipes._store.reading import CHUNK, Prefixed, chunks, read_up_to

T_co = TypeVar("T_co", covariant=True)


def checked_encoding(encoding: str) -> str:
    """The one name of an encoding."""
    check_text_options(encoding, "strict")
    return "utf-8" if is_utf8(encoding) else codecs.lookup(encoding).name


class TextSource(UnpackedSource[T_co]):
    """A file's plain bytes are its text as UTF-8."""

    _encoding: str

    def _may_be_empty(self, file: DataFile) -> bool:
        return codec_by_name(file.path) is None

    def _is_plain(self, start: bytes) -> bool:
        return codec_by_magic(start) is None and is_utf8(encoding_of(start[:4], self._encoding))

    def _unpack(self, name: str, stream: IO[bytes]) -> Iterator[Any]:
        start, stream = _peeked(stream)
        if codec := codec_by_magic(start):
            start, stream = _peeked(decompressed(name, stream, codec))
        if is_utf8(encoding_of(start[:4], self._encoding)):
            return chunks(stream)
        # What cannot be decoded comes as surrogates. They are no UTF-8 either, so that line fails when read.
        text = Text(name, Opened(stream, False), self._encoding, "strict")
        return (piece.encode(errors="surrogatepass") for piece in text.chunks())


def _peeked(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes of a stream, and a stream that still has them."""
    start = read_up_to(stream, 8)
    return start, io.BufferedReader(Prefixed(start, stream), CHUNK)
