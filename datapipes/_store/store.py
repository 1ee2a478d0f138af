"""What the library needs of any place that has remote files."""

from __future__ import annotations

import hashlib
import io
import secrets
from collections.abc import Iterator
from datetime import datetime
from typing import IO, Any, NamedTuple

import cloudpickle

from datapipes._errors.errors import ChangedDataError
from datapipes._errors.masking import mask
from datapipes._store.range_stream import RangeStream
from datapipes._store.reading import CHUNK

Options = dict[str, Any]

# A file of up to this size is fetched by one request. Of a larger one, several parts are in flight.
SMALL_FILE = 4 << 20


class Status(NamedTuple):
    size: int
    modified: int | None = None  # nanoseconds since 1970
    etag: str | None = None
    salt: str = ""  # tells apart versions that the fields above may not
    has_ranges: bool = True  # a part can be fetched alone

    def is_still(self, now: Status) -> bool:
        return now.size == self.size and (
            now.etag == self.etag if self.etag else now.modified == self.modified
        )


class Head(NamedTuple):
    """The first bytes of a file, or all of them."""

    data: bytes
    status: Status


class Listing(NamedTuple):
    root: str  # the folder or pattern, spelled as the paths are
    files: dict[str, tuple[str, Status]]  # by path, the URL and the status


class Store:
    """The files behind one kind of URL, as some options give them. All threads may share it, and it pickles.

    Each call is tried again by the policy in `outages`, or else `retries` times. Errors show no secret.
    """

    def __init__(self, options: Options, retries: int | None = None) -> None:
        self.options, self._retries = options, retries
        self.identity = self._identity(options)

    def _identity(self, options: Options) -> str:
        """A digest of the options, since a header or a parameter can choose another file at one URL."""
        try:
            return hashlib.sha256(cloudpickle.dumps(sorted(options.items()))).hexdigest() if options else ""
        except Exception:  # such as a live session
            return secrets.token_hex(16)

    def status(self, url: str) -> Status:
        """Raises `FileNotFoundError` or `IsADirectoryError`."""
        raise NotImplementedError

    def below(self, url: str) -> Listing:
        """The files in a folder, at any depth, or those that fit a pattern."""
        raise NotImplementedError

    def pieces(self, url: str, start: int, stop: int, status: Status) -> Iterator[bytes]:
        """These bytes of the version with this `status`, or a `ChangedDataError`."""
        raise NotImplementedError

    def read(self, url: str, start: int, stop: int, status: Status) -> bytes:
        return b"".join(self.pieces(url, start, stop, status))

    def head(self, url: str) -> Head:
        """The start of the present version."""
        status = self.status(url)
        return Head(self.read(url, 0, status.size, status) if 0 < status.size <= SMALL_FILE else b"", status)

    def open(self, url: str, head: Head | None = None) -> IO[bytes]:
        """The present version, or the one that begins with `head`."""
        data, status = head or self.head(url)
        if len(data) == status.size:
            return io.BytesIO(data)

        def read(start: int, stop: int) -> bytes:
            try:
                return self.read(url, start, stop, status)
            except ChangedDataError:
                raise OSError(f"{mask(url)!r} has changed while it was read. Start it again.") from None

        return io.BufferedReader(RangeStream(read, status.size, data), CHUNK)

    def write(self, url: str, data: bytes) -> None:
        raise NotImplementedError


def changed(name: str, what: str = "changed") -> ChangedDataError:
    return ChangedDataError(
        f"{mask(name)} has {what} since the source listed it, so its index no longer fits. Leave the "
        "files alone while they are read, and make a new source to read them as they are now."
    )


def nanoseconds(time: datetime | float) -> int:
    return int((time.timestamp() if isinstance(time, datetime) else time) * 10**6) * 1000
