"""Stages that yield the members of tar, zip and rar archives."""

from __future__ import annotations

import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

from datapipes._core.base import unknown_length
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, require
from datapipes._errors.errors import Failure
from datapipes._formats import zip as zip_format
from datapipes._formats.limits import MAX_MEMBER_BYTES
from datapipes._formats.tar_stream import tar_members
from datapipes._store.errors import unreadable
from datapipes._store.items import binary, named_stream
from datapipes._store.members import Members, losing
from datapipes._store.reading import close, unwrapped
from datapipes._store.streams import StreamWrapper
from datapipes._store.whole import seekable


@contextmanager
def naming(archive: str, what: str) -> Iterator[None]:
    """Archive libraries meet damage with errors of a dozen types, none of which names the file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise unreadable(archive, f"{what} ({type(error).__name__}: {error})") from error


class ArchiveLoader(ExpandStage[tuple[str, StreamWrapper]]):
    """Base of the stages that turn `(path, stream)` into `(path/member, stream)` for each regular file."""

    _traits = Traits(Kind.EXPAND)
    _unit = "member"

    def __init__(
        self,
        datapipe: Any,
        length: int = -1,
        *,
        max_member_bytes: int = MAX_MEMBER_BYTES,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        self.length = at_least(-1, "length", length)
        self.max_member_bytes = at_least(0, "max_member_bytes", max_member_bytes)

    def __len__(self) -> int:
        if self.length == -1:
            raise unknown_length(self)
        return self.length

    def expand(self, item: Any) -> Iterator[Any]:
        path, stream = named_stream(item)
        members = Members(str(path), self.max_member_bytes)
        try:
            yield from self._members(members, stream)
        except Exception as error:
            losing(members.prefix, error)
            raise
        finally:
            close(stream)

    def _members(self, members: Members, stream: Any) -> Iterator[Any]:
        raise NotImplementedError


class TarArchiveLoader(ArchiveLoader):
    """Yield `(path/member, stream)` for each file in each tar archive, plain or in gzip, bzip2, xz or zstd.

    A member stays readable after the reader has moved on. A link gives the file that it points to. A member
    that is larger than `max_member_bytes`, or whose name climbs out of the archive, is an error, and so is an
    archive without its end marker.

    >>> import io, tarfile
    >>> with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
    ...     tar.addfile(tarfile.TarInfo("empty.txt"))
    >>> [(path, member.read()) for path, member in TarArchiveLoader([("a.tar", file.getvalue())])]
    [('a.tar/empty.txt', b'')]
    """

    _stage_name = "load_from_tar"

    def __init__(
        self,
        datapipe: Any,
        mode: str = "r:*",
        length: int = -1,
        *,
        max_member_bytes: int = MAX_MEMBER_BYTES,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, length, max_member_bytes=max_member_bytes, on_error=on_error)
        if not isinstance(mode, str) or not re.fullmatch(r"r([:|](\*|tar|gz|bz2|xz|zst|))?", mode):
            raise ValueError(f"mode must be 'r:*', 'r:', 'r:gz', 'r:bz2', 'r:xz' or 'r:zst', got {mode!r}.")
        self.mode = mode

    def _members(self, members: Members, stream: Any) -> Iterator[Any]:
        archive, codec = members.archive, "*" if self.mode == "r" else self.mode[2:].replace("tar", "")
        if isinstance(opened := unwrapped(stream), tarfile.TarFile):  # from decompress()
            stream, codec = opened.fileobj, ""
            stream.seek(0)
        return tar_members(members, binary(archive, stream), codec)


def _listed(
    members: Members, infos: list[Any], open_member: Callable[[Any], Any], is_link: Callable[[Any], bool]
) -> Iterator[Any]:
    """The members of an archive with a directory, where one bad member does not harm the next."""
    for info in infos:
        name, size = info.filename, info.file_size
        path = members.prefix + name
        try:
            path = members.path(name, size)
            if is_link(info):
                fix = 'Pack the files themselves, or leave links out with on_error="skip"'
                raise members.refusal(name, f"is a link. {fix}")
            with naming(members.archive, f"the member {name!r} failed"), open_member(info) as member:
                _, contents = members.taken(name, size, member.read)
                if member.read(1):  # the checksum is compared at the end
                    raise ValueError("it is longer than the archive says")
        except (OSError, ValueError) as error:
            yield Failure(losing(path, error))
        else:
            yield path, contents


class ZipArchiveLoader(ArchiveLoader):
    """Yield `(path/member, stream)` for each file in each zip archive, as `TarArchiveLoader` does.

    A stream that cannot seek, such as a download, is first copied to a temporary file.

    >>> import io, zipfile
    >>> with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
    ...     archive.writestr("b.txt", "hi")
    >>> [(path, member.read()) for path, member in ZipArchiveLoader([("a.zip", file.getvalue())])]
    [('a.zip/b.txt', b'hi')]
    """

    _stage_name = "load_from_zip"

    def _members(self, members: Members, stream: Any) -> Iterator[Any]:
        archive = unwrapped(stream)
        try:
            if not isinstance(archive, zipfile.ZipFile):  # decompress() has opened it already
                stream = seekable(members.archive, binary(members.archive, stream))
                with naming(members.archive, "it is not a zip archive, or is cut short"):
                    archive = zipfile.ZipFile(stream)
            files = list(filterfalse(zip_format.is_folder, archive.infolist()))
            yield from _listed(members, files, partial(zip_format.open_member, archive), zip_format.is_link)
        finally:
            close(stream)


class RarArchiveLoader(ArchiveLoader):
    """Yield `(path/member, stream)` for each file in each rar archive, as `TarArchiveLoader` does.

    It needs the `rarfile` package and, for compressed members, the program `unrar`, `unar`, `7z` or `bsdtar`.

    >>> from datapipes.iter import IterableWrapper
    >>> members = IterableWrapper(["a.rar"]).open_files("b").load_from_rar()
    """

    _stage_name = "load_from_rar"

    def __init__(
        self,
        datapipe: Any,
        *,
        length: int = -1,
        max_member_bytes: int = MAX_MEMBER_BYTES,
        on_error: OnError = "raise",
    ) -> None:
        require("rarfile", "rar")
        super().__init__(datapipe, length, max_member_bytes=max_member_bytes, on_error=on_error)

    def _members(self, members: Members, stream: Any) -> Iterator[Any]:
        rarfile, name = require("rarfile", "rar"), members.archive
        stream = seekable(name, binary(name, stream))
        blocks: list[Any] = []
        try:
            with naming(name, "it is not a rar archive, or is cut short"):
                archive = rarfile.RarFile(stream, info_callback=blocks.append, errors="strict")
            files = [info for info in archive.infolist() if not info.is_dir()]
            yield from _listed(members, files, archive.open, lambda info: info.is_symlink())
            if not any(block.type == rarfile.RAR_BLOCK_ENDARC for block in blocks):
                raise unreadable(name, "it is cut short or encrypted; its end marker is missing")
        finally:
            close(stream)
