"""The base of formats whose files are text, which may be compressed or in any encoding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO, Any, TypeVar

from datapipes._formats.plain_text import is_plain_text, plain_text
from datapipes._sources.indexed.unpacked import UnpackedSource
from datapipes._store.codecs import codec_by_name
from datapipes._store.data_file import DataFile

T_co = TypeVar("T_co", covariant=True)


class TextSource(UnpackedSource[T_co]):
    """A file's plain bytes are its text as UTF-8."""

    _encoding: str

    def _may_be_empty(self, file: DataFile) -> bool:
        return codec_by_name(file.path) is None

    def _is_plain(self, start: bytes) -> bool:
        return is_plain_text(start, self._encoding)

    def _unpack(self, name: str, stream: IO[bytes]) -> Iterator[Any]:
        return plain_text(name, stream, self._encoding)
