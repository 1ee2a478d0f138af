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

    def __init__(self, members: Members, stream: Any, codec: str | None, closer: ExitStack) -> None:
        """A `codec` of None says that `stream` is a plain local file, which needs no copy."""
        self._members, self._stream, self._codec, self._closer = members, stream, codec, closer
        self._first = stream.tell() if can_seek(stream) else None
        self._targets: dict[int, tar.Member] | None = None

    def member(self, number: int, name: str) -> list[Any]:
        """The file that the header `number` links to. A link to a folder gives nothing."""
        members, stream = self._members, self._stream
        if self._first is None:
            fix = "Pack it with tar --dereference --hard-dereference, or save it with save_to_disk() first"
            raise members.refusal(name, f"is a link, and the archive's stream cannot seek. {fix}")
        at = stream.tell()
        try:
            if self._targets is None:
                self._plain = stream
                if self._codec is not None or self._first:
                    stream.seek(self._first)
                    read = tar.open_tar(members.archive, stream, self._codec or "")
                    copy = temporary_copy(members.archive, iter(partial(read, CHUNK), b""))
                    self._plain = self._closer.enter_context(copy)
                self._targets = {
                    each.number: each for each in tar.scan(members.archive, self._plain, sparse=True)
                }
            if (target := self._targets.get(number)) is None:
                return []
            if target.size == tar.MISSING:
                raise members.refusal(name, tar.DANGLING)
            self._plain.seek(target.start)
            return [members.taken(name, target.size, self._plain.read)]
        finally:
            stream.seek(at)


def tar_members(members: Members, stream: Any, codec: str) -> Iterator[Any]:
    """`(path, stream)` for each file and each link to one, or a `Failure` for a member that is refused."""
    archive, local = members.archive, _plain_local_file(stream, codec)
    with ExitStack() as closer:
        links = _Links(members, local or stream, None if local else codec, closer)
        read = local.read if local else tar.open_tar(archive, stream, codec)
        for number, (kind, name, stored) in enumerate(tar.headers(archive, read, sparse=True)):
            try:
                if kind is tar.FILE:
                    yield members.taken(name, stored, read, local)
                    continue
                if isinstance(kind, SparseMap):
                    yield members.taken(name, kind.size, kind.expanding(archive, read))
                    continue
                if isinstance(kind, tar.Link):
                    yield from links.member(number, name)
            except ValueError as error:
                if not hasattr(error, "member"):
                    raise
                yield Failure(error)
            members.copy(name, stored, read, len)
