"""Sparse tar members, which leave out their runs of zeros. A map says where the stored parts belong.

GNU tar has four ways to store the map: in the header (its own format), in pax records (versions 0.0 and 0.1),
and before the data (1.0, which bsdtar also writes, unasked).
"""

from __future__ import annotations

import bisect
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

from datapipes._formats.tar_blocks import BLOCK, number
from datapipes._store.members import ExactStream

Read = Callable[[int], bytes]

# Room for some 40,000 parts at least.
_LONGEST_MAP = 2**20


class SparseMap(NamedTuple):
    size: int  # with the zeros
    parts: list[tuple[int, int]]  # the offset and the length of each

    def expanding(self, archive: str, read: Read) -> Read:
        """A `read` of the whole member, from a `read` of its stored parts."""
        bounds = [bound for offset, length in self.parts for bound in (offset, offset + length)] + [self.size]

        def piece(start: int, stop: int) -> bytes:
            turn = bisect.bisect(bounds, start)
            return (read if turn % 2 else bytes)(min(stop, bounds[turn]) - start)

        return io.BufferedReader(ExactStream(archive, self.size, piece)).read


def _map_blocks(read: Read) -> Iterator[bytes]:
    for _ in range(_LONGEST_MAP // BLOCK):
        if len(block := read(BLOCK)) < BLOCK:
            raise ValueError("its sparse map is cut short")
        yield block
    raise ValueError(f"a sparse map of more than {_LONGEST_MAP:,} bytes")


def _in_header(header: bytes, read: Read) -> list[int]:
    fields, continued, blocks = [header[386:482]], header[482], _map_blocks(read)
    while continued:
        fields.append((block := next(blocks))[:504])
        continued = block[504]
    return [number(field[at : at + 12]) for field in fields for at in range(0, len(field), 12)]


def _before_data(read: Read) -> tuple[list[int], int]:
    """The map's numbers, and how many bytes it took."""
    lines, taken, blocks = [b""], 0, _map_blocks(read)
    while len(lines) < 2 or len(lines) < 2 + 2 * int(lines[0]):
        lines += (lines.pop() + next(blocks)).split(b"\n")
        taken += BLOCK
    return list(map(int, lines[1 : 1 + 2 * int(lines[0])])), taken


def read_map(header: bytes, pax: dict[bytes, bytes], stored: int, read: Read) -> tuple[SparseMap, int]:
    """A member's map, and how many of its `stored` bytes are left to read. Raises ValueError for damage."""
    if header[156] == ord("S"):
        size, numbers = number(header[483:495]), _in_header(header, read)
    else:
        size = int(pax.get(b"GNU.sparse.realsize") or pax.get(b"GNU.sparse.size", b""))
        if pax.get(b"GNU.sparse.major") == b"1":
            numbers, taken = _before_data(read)
            stored -= taken
        else:
            numbers = [int(each) for each in pax.get(b"GNU.sparse.map", b"").split(b",") if each]
    parts = [(offset, length) for offset, length in zip(numbers[::2], numbers[1::2]) if length]
    bounds = [0, *(bound for offset, length in parts for bound in (offset, offset + length)), size]
    if bounds != sorted(bounds) or sum(length for _, length in parts) != stored:
        raise ValueError("its sparse map does not fit its size")
    return SparseMap(size, parts), stored
