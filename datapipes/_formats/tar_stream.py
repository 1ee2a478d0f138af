"""The members of a tar archive in one pass, each as a stream of its own."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

from datapipes._errors.errors import Failure
from datapipes._formats import tar
from datapipes._formats.tar_blocks import BLOCK
from datapipes._formats.tar_sparse import SparseMap
from datapipes._store.members import Members
from datapipes._store.reading import CHUNK, can_seek, unwrapped
from datapipes._store.whole import temporary_copy


def _plain_local_file(stream: Any, codec: str) -> IO[bytes] | None:
    """`stream` with a large buffer, if it is an uncompressed archive on a disk."""
    file = unwrapped(stream)
    if not (isinstance(file, io.BufferedReader) and isinstance(file.raw, io.FileIO) and file.seekable()):
        return None
    if tar.codec_of(file.peek(BLOCK)[:BLOCK]) if codec == "*" else codec:
        return None
    raw = io.FileIO(file.fileno(), closefd=False)
    raw.seek(file.tell())
    return io.BufferedReader(raw, CHUNK)


class _Links:
    """Finds what links point to. That has gone by, or is still to come, so the archive is read once more."""

    def __init__(self, members: Members, stream: Any, codec: str, closer: ExitStack) -> None:
        self._members, self._stream, self._codec, self._closer = members, stream, codec, closer
        self._first = stream.tell() if can_seek(stream) else None
        self._copy: IO[bytes] | None = None
        self._targets: dict[int, tar.Member] = {}

    def member(self, number: int, name: str) -> Iterator[Any]:
        """The file that the header `number` links to. A link to a folder gives nothing."""
        members = self._members
        if self._first is None:
            fix = "Pack it with tar --dereference --hard-dereference, or save it with save_to_disk() first"
            raise members.refusal(name, f"is a link, and the archive's stream cannot seek. {fix}")
        copy = self._copy or self._scanned(self._first)
        if (target := self._targets.get(number)) is not None:
            if target.size == tar.MISSING:
                raise members.refusal(name, tar.DANGLING)
            path = members.path(name, target.size)
            copy.seek(target.start)
            yield path, members.contents(path, name, target.size, copy.read)

    def _scanned(self, first: int) -> IO[bytes]:
        archive, stream = self._members.archive, self._stream
        at = stream.tell()
        stream.seek(first)
        try:
            pieces = iter(partial(tar.open_tar(archive, stream, self._codec), CHUNK), b"")
            self._copy = self._closer.enter_context(temporary_copy(archive, pieces))
        finally:
            stream.seek(at)
        self._targets = {each.number: each for each in tar.scan(archive, self._copy, sparse=True)}
        return self._copy


def tar_members(members: Members, stream: Any, codec: str) -> Iterator[Any]:
    """`(path, stream)` for each file and each link to one, or a `Failure` for a member that is refused."""
    archive, local = members.archive, _plain_local_file(stream, codec)
    with ExitStack() as closer:
        links = _Links(members, local or stream, codec, closer)
        read = local.read if local else tar.open_tar(archive, stream, codec)
        for number, (kind, name, stored) in enumerate(tar.headers(archive, read, sparse=True)):
            try:
                if kind is tar.FILE:
                    path = members.path(name, stored)
                    lazy = local and members.in_place(path, name, stored, local)
                    yield path, lazy or members.contents(path, name, stored, read)
                    continue
                if isinstance(kind, SparseMap):
                    path = members.path(name, kind.size)
                    yield path, members.contents(path, name, kind.size, kind.expanding(read))
                    continue
                if isinstance(kind, tar.Link):
                    yield from links.member(number, name)
            except ValueError as error:
                if not hasattr(error, "member"):
                    raise
                yield Failure(error)
            members.copy(name, stored, read, len)
