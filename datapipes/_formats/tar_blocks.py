"""The 512-byte blocks of a tar archive: their numbers, their checksums and pax's records."""

from __future__ import annotations

from collections.abc import Iterator
from zlib import adler32

BLOCK = 512
_ADLER = 65521


def number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base 256, for 8 GiB and more
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    if digits and not digits.isdigit():
        raise ValueError(field)
    return int(digits or b"0", 8)


def is_header(block: bytes) -> bool:
    """Whether the checksum holds. The low half of Adler-32 is 1 + the sum of the bytes, computed in C."""
    if len(block) < BLOCK:
        return False
    field = block[148:156]
    try:
        others = number(field) - 8 * ord(" ") + sum(field)
    except ValueError:
        return False
    if adler32(block) & 0xFFFF == (others + 1) % _ADLER:
        return True
    return others == sum(memoryview(block).cast("b"))  # some old programs add signed bytes


def pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of an extended header."""
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        stop = start + int(data[start:space])
        if not space < stop <= len(data) or data[stop - 1] != ord("\n"):
            raise ValueError("a pax record has the wrong length")
        key, _, value = data[space + 1 : stop - 1].partition(b"=")
        yield key, value
        start = stop
