"""What indexed sources need of a remote file: its version, all its bytes, or some of them.

HTTP goes through `requests`, and every other protocol through fsspec.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import IO, Any, NamedTuple, TypeVar

from datapipes._errors.checks import require
from datapipes._errors.masking import mask, masking_errors
from datapipes._errors.retry import retry, unless_refused
from datapipes._store.download import Download
from datapipes._store.filesystems import RemoteFile, locate
from datapipes._store.reading import CHUNK

T = TypeVar("T")
Options = dict[str, Any]

# A run of days must outlast a server's bad half minute.
RETRIES = 6
_SILENCE = 60.0  # seconds without a byte from an HTTP server
_BLOCK_SIZE = 16 << 20  # of one request for a part of an object


class Status(NamedTuple):
    size: int
    modified: int | None = None  # nanoseconds since 1970
    etag: str | None = None
    salt: str = ""  # tells apart versions that the fields above may not
    has_ranges: bool = True  # a part can be fetched alone


class Http:
    """`options` are those of `requests.get`."""

    def __init__(self, options: Options) -> None:
        self._options = {"timeout": _SILENCE, **options}

    def _asking_for(self, start: int, stop: int) -> Options:
        headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{stop - 1}"}
        return {**self._options, "headers": {**(self._options.get("headers") or {}), **headers}}

    def status(self, url: str) -> Status:
        """Asks for one byte, because an address that is signed for GET refuses HEAD."""
        requests = require("requests", "http")

        def ask() -> Any:
            with requests.get(url, stream=True, **self._asking_for(0, 1)) as response:
                if response.status_code in (404, 410):
                    raise FileNotFoundError(f"{mask(url)} answered {response.status_code}: no such file.")
                if response.status_code in (401, 403):
                    raise PermissionError(
                        f"{mask(url)} answered {response.status_code}. Pass what the server needs, as in "
                        "storage_options={'headers': {'Authorization': ...}}."
                    )
                if response.status_code not in (200, 206, 416):  # the last is for a file of no bytes
                    raise OSError(f"{mask(url)} answered {response.status_code}, not the file.")
                return response

        with masking_errors():
            response = retry(ask, RETRIES, unless_refused)
        headers, has_ranges = response.headers, response.status_code != 200
        size = headers.get("Content-Range" if has_ranges else "Content-Length", "").rpartition("/")[2]
        if response.status_code == 416:
            size = "0"
        if not size.isdecimal():
            raise OSError(f"The server does not give the size of {mask(url)}. Stream it with HttpReader.")
        try:
            modified = _nanoseconds(parsedate_to_datetime(headers.get("Last-Modified", "")))
        except ValueError:
            modified = None
        return Status(int(size), modified, headers.get("ETag"), has_ranges=has_ranges)

    def stream(self, url: str) -> IO[bytes]:
        return io.BufferedReader(Download(url, RETRIES, self._options), CHUNK)

    def read(self, url: str, start: int, stop: int) -> bytes:
        with io.BufferedReader(Download(url, RETRIES, self._asking_for(start, stop)), CHUNK) as stream:
            return stream.read(stop - start + 1)  # one more, to notice a server that ignores the range

    def write(self, url: str, data: bytes) -> None:
        raise ValueError(
            f"Cannot write {mask(url)} over HTTP. Call build_index() on the server, with the folder's path."
        )


class FileSystem:
    """`options` are those of the fsspec file system. It is looked up for each use: none survives a fork."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def _call(self, url: str, action: Callable[[Any, str], T]) -> T:
        filesystem, path = locate(url, self._options)
        filesystem.invalidate_cache()  # or it would answer from an earlier listing
        with masking_errors():
            return retry(lambda: action(filesystem, path), RETRIES, unless_refused)

    def status(self, url: str) -> Status:
        info = self._call(url, lambda filesystem, path: filesystem.info(path))
        if info["type"] == "directory":
            raise IsADirectoryError(mask(url))
        return _status(info)

    def below(self, url: str) -> tuple[str, dict[str, Status]]:
        """The path that the file system has for a folder or pattern, and the files that it stands for."""

        def find(filesystem: Any, path: str) -> tuple[str, dict[str, Status]]:
            is_pattern = any(char in path for char in "*?[") and not filesystem.isdir(path)
            found = filesystem.glob(path, detail=True) if is_pattern else {path: {"type": "directory"}}
            for name, info in list(found.items()):
                if info["type"] == "directory" and not (is_pattern and "**" in path):
                    found.update(filesystem.find(name, detail=True))
            files = {name: info for name, info in found.items() if info["type"] != "directory"}
            return path, {name: _status(info) for name, info in files.items() if not name.endswith("/")}

        return self._call(url, find)

    def stream(self, url: str) -> Any:
        return self._call(url, lambda *_: RemoteFile(url, "rb", {"block_size": _BLOCK_SIZE}, self._options))

    def read(self, url: str, start: int, stop: int) -> bytes:
        return self._call(url, lambda filesystem, path: filesystem.cat_file(path, start=start, end=stop))

    def write(self, url: str, data: bytes) -> None:
        def put(filesystem: Any, path: str) -> None:
            if not filesystem.async_impl:  # object stores have no folders
                filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            filesystem.pipe_file(path, data)

        self._call(url, put)


Storage = Http | FileSystem


def storage_of(path: str, options: Options) -> Storage | None:
    """How to reach `path`, or None if it is local."""
    if path.startswith(("http://", "https://")):
        return Http(options)
    return FileSystem(options) if "://" in path else None


def _status(info: dict[str, Any]) -> Status:
    """File systems agree only on the name of the size."""
    etag = next(filter(None, map(info.get, ("ETag", "etag", "generation", "blob_id"))), None)
    names = ("LastModified", "last_modified", "mtime", "created")
    modified = next(
        (info[name] for name in names if isinstance(info.get(name), datetime | int | float)), None
    )
    return Status(int(info["size"]), None if modified is None else _nanoseconds(modified), etag and str(etag))


def _nanoseconds(time: datetime | float) -> int:
    return int((time.timestamp() if isinstance(time, datetime) else time) * 10**6) * 1000
