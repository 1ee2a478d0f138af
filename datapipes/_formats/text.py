"""Text files as chunks or lines, in bounded memory."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from datapipes._errors.errors import Failure
from datapipes._store.errors import too_long
from datapipes._store.items import Opened
from datapipes._store.local_file import ENCODING_FIX, encoding_of, is_utf8
from datapipes._store.reading import CHUNK, read_up_to

# Bytes that cannot be decoded become lone surrogates, which no decoder gives for valid input.
# So the error can name its line, and `on_error` can skip that line alone.
_MARKING, _MARK = "datapipes.mark", "\udbff"
_MARKED_BYTES = re.compile("[\udc00-\udcff]+")
# How gzip, bzip2, xz, zstd and zip files start. No text does.
_PACKED = re.compile(rb"\x1f\x8b|BZh[1-9]1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18|PK\x03\x04")
_TAR_MARKS, _TAR_MARK_AT = (b"ustar\0", b"ustar  \0"), 257
_ALL_FILES = "An encoding applies to all files, so read those in UTF-8 apart."


def _mark(error: Any) -> tuple[str, int]:
    return _MARK + "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_MARKING, _mark)


def check_text_options(encoding: str | None, errors: str) -> None:
    """Refuse an unknown encoding or error handler now, not at the first odd byte."""
    "".encode(encoding or "utf-8")
    codecs.lookup_error(errors)


class Text:
    """One file as chunks or lines in which every line break is `\\n`; with `decode=False`, maybe as bytes.

    LF and CRLF end a line. So does a lone CR, unless `lone_cr` is off and the file's start has an LF.
    """

    def __init__(
        self,
        name: Any,
        source: Opened,
        encoding: str | None,
        errors: str,
        decode: bool = True,
        lone_cr: bool = True,
    ) -> None:
        self.name, self._lone_cr, self._splits_at_cr = name, lone_cr, False
        start = read_up_to(source.file, CHUNK)
        if not isinstance(start, str) and _PACKED.match(start):
            raise ValueError(
                f"{name} is compressed. Open it with mode 'b', and put decompress() after that, or "
                "load_from_zip() for a zip archive."
            )
        if not isinstance(start, str) and start.startswith(_TAR_MARKS, _TAR_MARK_AT):
            raise ValueError(
                f"{name} is a tar archive. Open it with mode 'b' and put load_from_tar() after that, or "
                "leave it out with masks=."
            )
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
        self._decodes = not (self.binary or is_str)
        if self.binary and self.encoding in ("utf-16", "utf-32"):
            raise ValueError(f"{name} is {self.encoding} text, so its bytes have no lines. Pass decode=True.")
        if not self._decodes:
            start = start.removeprefix("\ufeff" if is_str else codecs.BOM_UTF8)
        self._chunks: Iterator[Any] = chain([start], iter(partial(source.file.read, CHUNK), start[:0]))
        if self._decodes:
            errors = source.errors or errors if errors == "strict" else errors
            self._chunks = codecs.iterdecode(self._chunks, self.encoding, errors.replace("strict", _MARKING))
        self._cr: Any = b"\r" if self.binary else "\r"
        self._lf: Any = b"\n" if self.binary else "\n"

    def chunks(self) -> Iterator[Any]:
        """Pieces of the file. None ends between the two characters of a CRLF."""
        cr, lf = self._cr, self._lf
        held = cr[:0]
        by_cr: bool | None = self._lone_cr or None  # whether a lone CR ends a line, once that is known
        try:
            for chunk in chain(self._chunks, [None]):
                if chunk is None:
                    chunk = held
                else:
                    chunk, held = held + chunk, cr * chunk.endswith(cr)
                    chunk = chunk[: len(chunk) - len(held)]
                if by_cr is None and (lf in chunk or cr in chunk):
                    by_cr = self._splits_at_cr = lf not in chunk
                elif by_cr and not self._lone_cr and lf in chunk:
                    raise ValueError(
                        f"{self.name} ends its first lines with CR, and others with LF. Use one."
                    )
                if cr in chunk and not self.binary:
                    chunk = chunk.replace("\r\n", "\n").replace("\r", "\n" if by_cr else "\r")
                yield chunk
        except UnicodeDecodeError as error:  # from a stream that does its own decoding
            error.reason += f" in {self.name}. {ENCODING_FIX}, where it is opened. {_ALL_FILES}"
            raise

    def undecodable(self, text: str, first_line: int) -> UnicodeDecodeError | None:
        """The error for the first bytes in `text` that could not be decoded, if there are any."""
        if not self._decodes or (at := text.find(_MARK)) < 0:
            return None
        marked = _MARKED_BYTES.match(text, at + 1)
        bad = bytes(ord(char) - 0xDC00 for char in (marked[0] if marked else ""))
        before = text[text.rfind("\n", 0, at) + 1 : at].encode(errors="replace")
        line, encoding = first_line + text.count("\n", 0, at), self.encoding.removesuffix("-sig")
        fix = f"{ENCODING_FIX}, or errors='replace'. {_ALL_FILES}"
        reason = f"line {line} of {self.name} is not {encoding} text. {fix}"
        after = text[at + 1 + len(bad) :].partition("\n")[0].encode(errors="replace")
        return UnicodeDecodeError(encoding, before + bad + after, len(before), len(before) + len(bad), reason)

    def lines(self, skip: int, max_size: int, keep_ends: bool = False) -> Iterator[list[Any] | Failure]:
        """The lines after the first `skip`, in lists, with a `Failure` in place of each bad one."""
        number = 1  # of the next line
        ends = (self._cr + self._lf) * keep_ends
        for lines, suspect in self._split(max_size, keep_ends):
            start, first, number = number, max(number, skip + 1), number + len(lines)
            del lines[: first - start]
            if not suspect:
                yield lines
                continue
            for place, line in enumerate(lines, first):
                if line is None or len(line.rstrip(ends)) > max_size:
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
            mark = self._cr if self.binary and self._splits_at_cr else self._lf
            if end := 1 + chunk.rfind(mark):
                text = empty.join([*begun, chunk[:end]])
                if self.binary and not keep_ends and b"\r" in text:
                    text = text.replace(b"\r\n", self._lf)
                lines = text.split(mark)
                del lines[-1], lines[:refused]
                suspect = len(text) > max_size or (not self.binary and _MARK in text)
                yield [line + mark for line in lines] if keep_ends else lines, suspect
                begun, size, refused = [], 0, False
            if not refused:
                begun.append(chunk[end:])
                size += len(chunk) - end
                if size > max_size + chunk.endswith(self._cr):
                    begun, refused = [], True
                    yield [None], True
        if size and not refused:
            last = empty.join(begun)
            yield [last if keep_ends else last.removesuffix(self._cr)], True
