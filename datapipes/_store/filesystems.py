"""Finds, opens and writes files on the file systems that fsspec knows."""

from __future__ import annotations

import functools
import io
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from datapipes._errors.checks import require
from datapipes._errors.masking import masked, masking_errors, url_to_open
from datapipes._store.atomic import partial_name
from datapipes._store.http_client import HARMLESS_HEADERS
from datapipes._store.portable import Portable

# fsspec chains file systems with "::". Nothing can follow these, so in their paths it is part of a name.
_LAST_LINK = re.compile(r"(?:^|::)(?:(?:s3a?|gs|gcs|az|abfss?|memory|file|https?)://|\.{0,2}/)")
_COLONS = "\0\0"  # stands for "::" while fsspec takes a URL apart


def _escaped(url: str) -> str:
    cut = match.end() if (match := _LAST_LINK.search(url)) else len(url)
    return url[:cut] + url[cut:].replace("::", _COLONS)


def first_link(url: str) -> tuple[str, str]:
    """The first URL of a chain, and the rest.

    >>> first_link("zip://a.txt::s3://bucket/b.zip"), first_link("s3://bucket/a::b")
    (('zip://a.txt', '::s3://bucket/b.zip'), ('s3://bucket/a::b', ''))
    """
    cut = len(_escaped(url).partition("::")[0])
    return url[:cut], url[cut:]


def url_maker(root: str, path: str) -> Callable[[str], str]:
    """From a path that a file system lists to its URL. `path` is how it spells the URL `root`.

    >>> url_maker("abfss://data@account/web/*.tar", "data/web/*.tar")("data/web/a.tar")
    'abfss://data@account/web/a.tar'
    >>> url_maker("zip://data::data.zip", "data")("data/a"), url_maker("sftp://host/a/", "/a")("/a/b")
    ('zip://data/a::data.zip', 'sftp://host/a/b')
    """
    first, chain = first_link(root) if "://" in root.partition("::")[0] else (root, "")
    protocol, separator, place = first.partition("://")
    # What the two spellings have in common at their ends stays. What comes before that is exchanged.
    given, spelled = place.rstrip("/").split("/"), path.rstrip("/").split("/")
    while given and spelled and given[-1] == spelled[-1]:
        del given[-1], spelled[-1]
    start, replaced = "/".join(given), "/".join(spelled)

    def url(name: str) -> str:
        if not separator or re.match(r"[\w+.-]+://", name):
            return name
        rest = name.removeprefix(replaced)
        return f"{protocol}://{start}{'/' * bool(start and rest[:1] != '/')}{rest}{chain}"

    return url


@functools.cache
def _redirect_guard() -> Any:
    """Has fsspec's HTTP client leave users' headers behind at a redirect to another origin, as ours does."""

    async def strip(session: Any, context: Any, redirect: Any) -> None:
        old = redirect.url
        if old.join(type(old)(redirect.response.headers.get("Location", ""))).origin() != old.origin():
            for name in {name for name in redirect.headers if name.lower() not in HARMLESS_HEADERS}:
                redirect.headers.popall(name, None)

    guard = require("aiohttp", "fsspec").TraceConfig()
    guard.on_request_redirect.append(strip)
    return guard


def _guarded(options: dict[str, Any]) -> dict[str, Any]:
    client = options.get("client_kwargs", {})
    traces = [*client.get("trace_configs", ()), _redirect_guard()]
    return {**options, "client_kwargs": {**client, "trace_configs": traces}}


def locate(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The file system that `options` configure for `url`, and the path on it."""
    if url.startswith(("http://", "https://")):
        options = _guarded(options)
    elif chained := re.search(r"::(https?)://", url):
        options = {**options, chained[1]: _guarded(options.get(chained[1], {}))}
    with masking_errors():
        filesystem, path = require("fsspec.core", "fsspec").url_to_fs(_escaped(url_to_open(url)), **options)
    return filesystem, path.replace(_COLONS, "::")


class RemoteFile(Portable):
    """An open file whose errors show no secret, even if it is read outside a stage."""

    def __init__(self, url: str, mode: str, open_options: dict[str, Any], options: dict[str, Any]) -> None:
        # Kept, since some file systems, such as zip, close their files when collected.
        self._filesystem, path = locate(url, options)
        with masking_errors():
            super().__init__(self._filesystem.open(path, mode, **open_options), name=masked(url))

    read = masking_errors()(Portable.read)
    readline = masking_errors()(Portable.readline)
    readlines = masking_errors()(Portable.readlines)
    __next__ = masking_errors()(Portable.__next__)

    @masking_errors()
    def readinto(self, buffer: Any) -> Any:
        return self.file_obj.readinto(buffer)

    def __iter__(self) -> Iterator[Any]:
        with masking_errors():
            yield from super().__iter__()


def write(
    url: str, mode: str, pieces: Sequence[Any], open_options: dict[str, Any], options: dict[str, Any]
) -> None:
    """Write or append `pieces`. If writing fails, the file that was there stays."""
    filesystem, path = locate(url, options)
    open_options = dict(open_options)
    text = {name: open_options.pop(name, None) for name in ("encoding", "errors", "newline")}
    codec = require("fsspec.core", "fsspec").get_compression(path, open_options.pop("compression", None))
    target, uploads = path, _is_object_store(filesystem)
    with masking_errors():
        if not uploads:
            filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
            if "w" in mode:
                target = posixpath.join(posixpath.dirname(path), partial_name())
        # Text and compression are done in memory: a wrapper that fails closes its file, which publishes it.
        file = filesystem.open(target, mode[0] + "b", **open_options)
        try:
            if "b" not in mode:
                continues = "a" in mode and bool(file.tell() or getattr(file, "size", 0))
                pieces = [_encoded(pieces, text, continues)]
            for piece in [_compressed(pieces, codec)] if codec else pieces:
                file.write(piece)
            file.close()
            if target != path:
                filesystem.mv(target, path)
        except BaseException:
            with suppress(Exception):
                _abandon(file) if uploads else file.close()
            if target != path:
                with suppress(Exception):
                    filesystem.rm_file(target)
            raise


def _is_object_store(filesystem: Any) -> bool:
    """Such a store has no folders, and publishes an upload when its file is closed or collected."""
    while (inner := vars(filesystem).get("fs")) is not None:  # behind a cache or a `dir://`
        filesystem = inner
    return bool(filesystem.async_impl)


def _abandon(upload: Any) -> None:
    try:
        upload.discard()
    finally:
        upload.closed = True


class _Buffer(io.BytesIO):
    def close(self) -> None:
        """Outlives the wrapper that writes to it."""


def _encoded(pieces: Sequence[str], options: dict[str, Any], continues: bool) -> bytes:
    buffer = _Buffer()
    start = buffer.seek(int(continues))  # only text at the start gets a byte order mark
    with io.TextIOWrapper(buffer, **options) as text:
        text.writelines(pieces)
    return buffer.getvalue()[start:]


def _compressed(pieces: Sequence[Any], codec: str) -> bytes:
    file = require("fsspec.compression", "fsspec").compr[codec](buffer := _Buffer(), mode="w")
    for piece in pieces:
        file.write(piece)
    file.close()
    return buffer.getvalue()
