"""Reads tar headers in one pass: ustar, GNU and pax.

The standard library builds an object with some twenty fields for every header, which costs more than
decoding a small image, and it takes a file that is cut between two members for a whole one.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from zlib import adler32

from datapipes._io.codecs import codec_by_magic, decompressed
from datapipes._io.errors import unreadable
from datapipes._io.reading import CHUNK, Prefixed, read_up_to

_BLOCK = 512
FILE, LINK, OTHER = "file", "link", "other"

_ZEROS = bytes(_BLOCK)
_REGULAR = frozenset(b"0\x007")
_LINKS = frozenset(b"12")
_WITHOUT_DATA = frozenset(b"123456")
_EXTENSIONS = frozenset(b"xXgLK")  # headers that describe the next one
_LONGEST_EXTENSION = 2**20
_ADLER = 65521


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base 256, for 8 GiB and more
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    if digits and not digits.isdigit():
        raise ValueError(field)
    return int(digits or b"0", 8)


def _is_header(block: bytes) -> bool:
    """Whether the checksum holds. The low half of Adler-32 is 1 + the sum of the bytes, computed in C."""
    if len(block) < _BLOCK:
        return False
    field = block[148:156]
    try:
        others = _number(field) - 8 * ord(" ") + sum(field)
    except ValueError:
        return False
    if adler32(block) & 0xFFFF == (others + 1) % _ADLER:
        return True
    return others == sum(memoryview(block).cast("b"))  # some old programs add signed bytes


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records, start = {}, 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        stop = start + int(data[start:space])
        if not space < stop <= len(data) or data[stop - 1] != ord("\n"):
            raise ValueError("a pax record has the wrong length")
        key, _, records[key] = data[space + 1 : stop - 1].partition(b"=")
        start = stop
    return records


def open_tar(name: str, stream: object, codec: str) -> Callable[[int], bytes]:
    """The `read` of the archive's plain bytes. `codec` is "" for none, or "*" to go by the first bytes."""
    start = read_up_to(stream, _BLOCK)
    if codec == "*":
        codec = "" if _is_header(start) else codec_by_magic(start) or ""
    plain = io.BufferedReader(Prefixed(start, stream), CHUNK)
    return (decompressed(name, plain, codec) if codec else plain).read


def headers(archive: str, read: Callable[[int], bytes]) -> Iterator[tuple[str, str, int]]:
    """Yield each member's kind, name and size. The caller reads that many bytes before it asks again."""
    name = None
    extended: dict[bytes, bytes] = {}
    while (block := read(_BLOCK)) != _ZEROS:
        try:
            if not _is_header(block):
                raise ValueError("wrong checksum")
            flag, size = block[156], _number(block[124:136])
            if flag in _EXTENSIONS:
                if size > _LONGEST_EXTENSION:
                    raise ValueError(f"an extended header of {size:,} bytes")
                data = read(size + -size % _BLOCK)[:size]
                if flag == ord("L"):
                    extended[b"path"] = data.partition(b"\0")[0]
                elif flag in b"xX":
                    extended.update(_pax_records(data))
                continue
            path = block[:100].partition(b"\0")[0]
            if block[345] and block[257:263] == b"ustar\0":
                path = block[345:500].partition(b"\0")[0] + b"/" + path
            if extended:
                path, size = extended.get(b"path") or path, int(extended.get(b"size") or size)
                if size < 0:
                    raise ValueError("a negative size")
                if any(key.startswith(b"GNU.sparse.") for key in extended):
                    flag = ord("S")
                extended = {}
        except ValueError as error:
            raise _bad_header(archive, name, block, error) from None
        name = path.decode("utf-8", "surrogateescape")
        if flag in _REGULAR and not name.endswith("/"):
            yield FILE, name, size
        elif flag in _WITHOUT_DATA:
            size = 0
            yield LINK if flag in _LINKS else OTHER, name, 0
        elif flag in b"SM":
            raise OSError(
                f"The member {name!r} of {archive!r} is sparse or continues another volume, which is not "
                "supported. Pack the archive again without --sparse and --multi-volume."
            )
        else:
            yield OTHER, name, size
        read(-size % _BLOCK)
    # Reading to the end also makes a decompressor check its checksum.
    while rest := read(CHUNK):
        if rest.count(0) < len(rest):
            raise OSError(
                f"Cannot read {archive!r}: data follows its end marker, so it is damaged or is several "
                "archives in a row. Fetch it again, or join archives with tar --concatenate."
            )
    if extended:
        raise unreadable(archive, "its last member is missing")


def _bad_header(archive: str, last: str | None, block: bytes, error: ValueError) -> OSError:
    if last is None:
        return unreadable(archive, "it is not a tar archive, or is cut short" if block else "it is empty")
    if len(block) < _BLOCK:
        return unreadable(archive, f"it is cut short after the member {last!r}; its end marker is missing")
    return unreadable(archive, f"the header after the member {last!r} is damaged ({error})")
