"""Reads tar headers in one pass: ustar, GNU and pax.

The standard library builds an object with some twenty fields for every header, which costs more than
decoding a small image, and it takes a file that is cut between two members for a whole one.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator

from datapipes._errors.errors import warn
from datapipes._formats.tar_blocks import BLOCK, is_header, number, pax_records
from datapipes._formats.tar_sparse import SparseMap, read_map
from datapipes._store.codecs import StrayBytesError, codec_by_magic, decompressed
from datapipes._store.errors import unreadable
from datapipes._store.reading import CHUNK, Prefixed, read_up_to

FILE, LINK, OTHER = "file", "link", "other"

_ZEROS = bytes(BLOCK)
_REGULAR = frozenset(b"0\x007")
_LINKS = frozenset(b"12")
_WITHOUT_DATA = frozenset(b"123456")
_EXTENSIONS = frozenset(b"xXgLK")  # headers that describe the next one
_SPARSE, _CONTINUED = b"SM"
_LONGEST_EXTENSION = 2**20
_SPARSE_KEYS = frozenset(b"GNU.sparse." + key for key in (b"name", b"size", b"realsize", b"major", b"map"))
_USTAR, _USTAR_AT = re.compile(b"ustar"), 257


def _pax_fields(data: bytes) -> dict[bytes, bytes]:
    """The records that are of use here. Version 0.0 of sparse members repeats two keys in place of a map."""
    records = list(pax_records(data))
    fields = {key: value for key, value in records if key in (b"path", b"size") or key in _SPARSE_KEYS}
    if numbers := [value for key, value in records if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes")]:
        fields[b"GNU.sparse.map"] = b",".join(numbers)
    return fields


def codec_of(start: bytes) -> str:
    """The compression that an archive's first block shows, or "" for none."""
    return "" if is_header(start) else codec_by_magic(start) or ""


def open_tar(name: str, stream: object, codec: str) -> Callable[[int], bytes]:
    """The `read` of the archive's plain bytes. `codec` is "" for none, or "*" to go by the first bytes."""
    start = read_up_to(stream, BLOCK)
    codec = codec_of(start) if codec == "*" else codec
    plain = io.BufferedReader(Prefixed(start, stream), CHUNK)
    return (decompressed(name, plain, codec) if codec else plain).read


def headers(
    archive: str, read: Callable[[int], bytes], sparse: bool = False
) -> Iterator[tuple[str | SparseMap, str, int]]:
    """Yield each member's kind, name and size. The caller reads that many bytes before it asks again.

    The kind of a sparse member is its map. It is an error unless the caller says that it handles `sparse`.
    """
    name = None
    extended: dict[bytes, bytes] = {}
    while (block := read(BLOCK)) != _ZEROS:
        try:
            if not is_header(block):
                raise ValueError("wrong checksum")
            flag, size = block[156], number(block[124:136])
            if flag in _EXTENSIONS:
                if size > _LONGEST_EXTENSION:
                    raise ValueError(f"an extended header of {size:,} bytes")
                data = read(size + -size % BLOCK)[:size]
                if flag == ord("L"):
                    extended[b"path"] = data.partition(b"\0")[0]
                elif flag in b"xX":
                    extended.update(_pax_fields(data))
                continue
            path = block[:100].partition(b"\0")[0]
            if block[345] and block[257:263] == b"ustar\0":
                path = block[345:500].partition(b"\0")[0] + b"/" + path
            if extended:
                path, size = extended.get(b"path") or path, int(extended.get(b"size") or size)
                if size < 0:
                    raise ValueError("a negative size")
                if not _SPARSE_KEYS.isdisjoint(extended):
                    flag, path = _SPARSE, extended.get(b"GNU.sparse.name") or path
            if flag == _SPARSE:
                parts, size = read_map(block, extended, size, read)
            if extended:
                extended = {}
        except ValueError as error:
            raise _bad_header(archive, name, block, error) from None
        name = path.decode("utf-8", "surrogateescape")
        if flag in _REGULAR and not name.endswith("/"):
            yield FILE, name, size
        elif flag in _WITHOUT_DATA:
            size = 0
            yield LINK if flag in _LINKS else OTHER, name, 0
        elif flag == _SPARSE and sparse:
            yield parts, name, size
        elif flag in (_SPARSE, _CONTINUED):
            raise OSError(
                f"The member {name!r} of {archive!r} is sparse or continues another volume, which is not "
                "supported. Pack the archive again without --sparse and --multi-volume."
            )
        else:
            yield OTHER, name, size
        read(-size % BLOCK)
    _check_end(archive, read)
    if extended:
        raise unreadable(archive, "its last member is missing")


def _has_header(data: bytes) -> bool:
    """Whether a header starts at a multiple of 512, or one with a magic number at any place."""
    places = [found.start() - _USTAR_AT for found in _USTAR.finditer(data, _USTAR_AT)]
    return any(is_header(data[at : at + BLOCK]) for at in (*range(0, len(data), BLOCK), *places))


def _check_end(archive: str, read: Callable[[int], bytes]) -> None:
    """Read what follows the first block of zeros, which also makes a decompressor check its checksum.

    Stray bytes do no harm. But the zeros may be damage, or another archive may follow, and then members would
    be lost. That shows in a header, in compressed data, or in a second end marker after the stray bytes.
    """
    last, stray = b"", False
    try:
        while piece := read(CHUNK):
            if piece.count(0) < len(piece):
                if _has_header(last + piece) or (not stray and codec_by_magic(piece.lstrip(b"\0"))):
                    raise _more_follows(archive)
                stray = True
            last = (last + piece)[-2 * BLOCK - len(piece) % BLOCK :]
    except StrayBytesError:
        warn(f"Bytes that are not compressed data follow the end of {archive!r}, and are left out.")
    if stray and last == 2 * _ZEROS:
        raise _more_follows(archive)


def _more_follows(archive: str) -> OSError:
    return OSError(
        f"Cannot read {archive!r}: data follows its end marker, so it is damaged or is several "
        "archives in a row. Fetch it again, or join archives with tar --concatenate."
    )


def _bad_header(archive: str, last: str | None, block: bytes, error: ValueError) -> OSError:
    if last is None:
        return unreadable(archive, "it is not a tar archive, or is cut short" if block else "it is empty")
    if len(block) < BLOCK:
        return unreadable(archive, f"it is cut short after the member {last!r}; its end marker is missing")
    return unreadable(archive, f"the header after the member {last!r} is damaged ({error})")
