"""Reads tar headers in one pass: ustar, GNU and pax.

The standard library builds an object with some twenty fields for every header, which costs more than
decoding a small image, and it takes a file that is cut between two members for a whole one.
"""

from __future__ import annotations

import io
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from datapipes._formats.tar_blocks import BLOCK, is_header, number, pax_records
from datapipes._formats.tar_sparse import SparseMap, read_map
from datapipes._store.codecs import StrayBytesError, codec_by_magic, decompressed
from datapipes._store.errors import unreadable
from datapipes._store.reading import CHUNK, Prefixed, read_up_to

FILE, OTHER = "file", "other"
MISSING = -1  # the size of a link whose target is not in the archive
DANGLING = (
    "is a link to a file that the archive does not have. Pack it with tar --dereference --hard-dereference, "
    'or leave the member out with on_error="skip"'
)

_ZEROS = bytes(BLOCK)
_REGULAR = frozenset(b"0\x007")
_HARD_LINK, _SYMBOLIC_LINK = b"12"
_WITHOUT_DATA = frozenset(b"123456")
_EXTENSIONS = frozenset(b"xXgLK")  # headers that describe the next one
_SPARSE, _CONTINUED = b"SM"
_LONGEST_EXTENSION = 2**20
_SPARSE_KEYS = frozenset(b"GNU.sparse." + key for key in (b"name", b"size", b"realsize", b"major", b"map"))
_USED_KEYS = _SPARSE_KEYS | {b"path", b"linkpath", b"size"}
_LONG_NAMES = {ord("L"): b"path", ord("K"): b"linkpath"}
_USTAR, _USTAR_AT = re.compile(b"ustar"), 257
_LONGEST_CHAIN = 40  # of links, as on Linux
_REPORT_EVERY = 1024  # members


class Link(NamedTuple):
    target: str  # from the top of the archive
    is_hard: bool


class Member(NamedTuple):
    """A file in an uncompressed archive. A link has the place and the size of its target."""

    name: str
    start: int
    size: int
    number: int  # among all that `headers` yields


def _pax_fields(data: bytes) -> dict[bytes, bytes]:
    """The records that are of use here. Version 0.0 of sparse members repeats two keys in place of a map."""
    records = list(pax_records(data))
    fields = {key: value for key, value in records if key in _USED_KEYS}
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
) -> Iterator[tuple[str | SparseMap | Link, str, int]]:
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
                if flag in _LONG_NAMES:
                    extended[_LONG_NAMES[flag]] = data.partition(b"\0")[0]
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
            target, extended = extended.get(b"linkpath"), {}
        except ValueError as error:
            raise _bad_header(archive, name, block, error) from None
        name = path.decode("utf-8", "surrogateescape")
        if flag in _REGULAR and not name.endswith("/"):
            yield FILE, name, size
        elif flag in _WITHOUT_DATA:
            size = 0
            yield _link(flag, name, target or block[157:257].partition(b"\0")[0]) or OTHER, name, 0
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


def _link(flag: int, name: str, target: bytes) -> Link | None:
    if flag not in (_HARD_LINK, _SYMBOLIC_LINK):
        return None
    folder = "" if flag == _HARD_LINK else posixpath.dirname(name)
    path = posixpath.join(folder, target.decode("utf-8", "surrogateescape"))
    return Link(posixpath.normpath(path), flag == _HARD_LINK)


def scan(
    archive: str, stream: IO[bytes], report: Callable[[int], None] | None = None, sparse: bool = False
) -> list[Member]:
    """The files of an uncompressed archive, from its headers alone. Links to folders are left out.

    With `sparse`, such a member is left out too, where it would be an error.
    """
    found: list[Member] = []
    links: dict[int, Link] = {}
    end = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    for count, (kind, name, size) in enumerate(headers(archive, stream.read, sparse)):
        start = stream.tell()
        if stream.seek(size, os.SEEK_CUR) > end:
            raise unreadable(archive, f"it is cut short in the member {name!r}")
        if isinstance(kind, Link):
            links[count] = kind
        if kind is FILE or count in links:
            found.append(Member(name, start, size, count))
        if report and not count % _REPORT_EVERY:
            report(start)
    return list(_resolved(found, links)) if links else found


def _resolved(members: list[Member], links: dict[int, Link]) -> Iterator[Member]:
    """As when the archive is unpacked: a hard link goes to the last file of that name before it."""
    by_name: dict[str, Member] = {}
    hard: dict[int, Member | None] = {}
    folders = {"."}
    for member in members:
        if (link := links.get(member.number)) and link.is_hard:
            hard[member.number] = by_name.get(link.target)
        by_name[name := posixpath.normpath(member.name)] = member
        while (name := posixpath.dirname(name)) not in folders:
            folders.add(name)
    for member in members:
        target: Member | None = member
        link = None
        for _ in range(_LONGEST_CHAIN):
            if target is None or target.number not in links:
                break
            link = links[target.number]
            target = hard[target.number] if link.is_hard else by_name.get(link.target)
        if target is not None and target.number not in links:
            yield member._replace(start=target.start, size=target.size)
        elif link and (link.is_hard or link.target not in folders):
            yield member._replace(size=MISSING)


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
    with suppress(StrayBytesError):  # after the compressed data, where they do as little harm
        while piece := read(CHUNK):
            if piece.count(0) < len(piece):
                if _has_header(last + piece) or (not stray and codec_by_magic(piece.lstrip(b"\0"))):
                    raise _more_follows(archive)
                stray = True
            last = (last + piece)[-2 * BLOCK - len(piece) % BLOCK :]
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
