"""Text files as chunks or lines, in bounded memory."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from datapipes._errors.errors import Failure
from datapipes._store.codecs import codec_by_magic
from datapipes._store.errors import too_long
from datapipes._store.items import Opened
from datapipes._store.local_file import ENCODING_FIX, encoding_of, is_utf8
from datapipes._store.reading import CHUNK, read_up_to

# Bytes that cannot be decoded become lone surrogates, which no decoder gives for valid input.
# So the error can name its line, and `on_error` can skip that line alone.
_MARKING, _MARK = "datapipes.mark", "\udbff"
_MARKED_BYTES = re.compile("[\udc00-\udcff]+")


def _mark(error: Any) -> tuple[str, int]:
    return _MARK + "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_MARKING, _mark)


def check_text_options(encoding: str | None, errors: str) -> None:
    """Refuse an unknown encoding or error handler now, not at the first odd byte."""
    "".encode(encoding or "utf-8")
    codecs.lookup_error(errors)


class Text:
    """One file as chunks or lines in which every line break is `\\n`; with `decode=False`, maybe as bytes."""

    def __init__(
        self, name: Any, source: Opened, encoding: str | None, errors: str, decode: bool = True
    ) -> None:
        self.name = name
        start = read_up_to(source.file, CHUNK)
        self._decoder: Any = None
        self._compressed = not isinstance(start, str) and codec_by_magic(start) is not None
        is_str = isinstance(start, str)
        theirs = getattr(source.file, "encoding", None) if is_str else source.encoding
        both_stated = not is_utf8(encoding) and (is_str or not is_utf8(theirs))
        if both_stated and theirs and encoding and codecs.lookup(theirs).name != codecs.lookup(encoding).name:
            raise ValueError(
                f"{name} was opened as {theirs} text, which conflicts with encoding={encoding!r}. "
                "State the encoding once, or open the file with mode 'b'."
            )
        self.binary = not (is_str or decode or source.is_text)
        self.encoding = (
            "utf-8" if is_str else encoding_of(start[:4], theirs if is_utf8(encoding) else encoding)
        )
        if self.binary:
            if self.encoding in ("utf-16", "utf-32"):
                raise ValueError(
                    f"{name} is {self.encoding} text, so its bytes have no lines. Pass decode=True."
                )
            start = start.removeprefix(codecs.BOM_UTF8)
        elif is_str:
            start = start.removeprefix("\ufeff")
        else:
            errors = source.errors or errors if errors == "strict" else errors
            self._decoder = codecs.getincrementaldecoder(self.encoding)(
                _MARKING if errors == "strict" else errors
            )
        self._chunks = chain([start], iter(partial(source.file.read, CHUNK), start[:0]))

    def chunks(self) -> Iterator[Any]:
        """Pieces of the file. None ends between the two bytes of a CRLF."""
        if self.binary:
            held = b""
            for chunk in self._chunks:
                chunk, held = held + chunk, b"\r" * chunk.endswith(b"\r")
                yield chunk[: len(chunk) - len(held)]
            yield held
            return
        decoder = io.IncrementalNewlineDecoder(self._decoder, translate=True)
        try:
            yield from map(decoder.decode, self._chunks)
        except UnicodeDecodeError as error:  # from a stream that does its own decoding
            error.reason += f" in {self.name}. {ENCODING_FIX}, where it is opened"
            raise
        yield decoder.decode("" if self._decoder is None else b"", final=True)

    def undecodable(self, text: str, first_line: int) -> UnicodeDecodeError | None:
        """The error for the first bytes in `text` that could not be decoded, if there are any."""
        if self._decoder is None or (at := text.find(_MARK)) < 0:
            return None
        marked = _MARKED_BYTES.match(text, at + 1)
        bad = bytes(ord(char) - 0xDC00 for char in (marked[0] if marked else ""))
        before = text[text.rfind("\n", 0, at) + 1 : at].encode(errors="replace")
        line, encoding = first_line + text.count("\n", 0, at), self.encoding.removesuffix("-sig")
        reason = f"line {line} of {self.name} is not {encoding} text. {ENCODING_FIX}, or errors='replace'."
        if self._compressed:
            reason = f"{self.name} is compressed. Open it with mode 'b', and put decompress() after that."
        after = text[at + 1 + len(bad) :].partition("\n")[0].encode(errors="replace")
        return UnicodeDecodeError(encoding, before + bad + after, len(before), len(before) + len(bad), reason)

    def lines(self, skip: int, max_size: int, keep_ends: bool = False) -> Iterator[list[Any] | Failure]:
        """The lines after the first `skip`, in lists, with a `Failure` in place of each bad one."""
        number = 1  # of the next line
        for lines, suspect in self._split(max_size, keep_ends):
            first, number = max(number, skip + 1), number + len(lines)
            lines = lines[len(lines) - (number - first) :] if number > first else []
            if not suspect:
                yield lines
                continue
            for place, line in enumerate(lines, first):
                if line is None or len(line.rstrip(b"\r\n" if self.binary else "\n")) > max_size:
                    yield Failure(too_long(f"Line {place}", self.name, max_size))
                else:
                    error = self.undecodable(line, place)
                    yield [line] if error is None else Failure(error)

    def _split(self, max_size: int, keep_ends: bool) -> Iterator[tuple[list[Any], bool]]:
        """Lists of lines, and whether each needs a closer look. None is a line that outgrew the limit."""
        empty: Any = b"" if self.binary else ""
        begun: list[Any] = []  # the pieces of a line that has not ended yet
        size, refused = 0, False
        for chunk in self.chunks():
            end = 1 + (max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) if self.binary else chunk.rfind("\n"))
            if end:
                text = empty.join([*begun, chunk[:end]])
                if self.binary:
                    lines = text.splitlines(keep_ends)
                else:  # str.splitlines also cuts at form feeds and the like
                    lines = io.StringIO(text).readlines() if keep_ends else text.split("\n")[:-1]
                suspect = len(text) > max_size or (not self.binary and _MARK in text)
                yield lines[1:] if refused else lines, suspect
                begun, size, refused = [], 0, False
            if not refused:
                begun.append(chunk[end:])
                size += len(chunk) - end
                if size > max_size:
                    begun, refused = [], True
                    yield [None], True
        if size and not refused:
            yield [empty.join(begun)], True
