"""Files on web servers, and on all stores that give an address on one."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import IO, Any

from datapipes._errors.masking import mask
from datapipes._store.download import Download, check_status
from datapipes._store.http_client import Client, is_broken, release
from datapipes._store.http_headers import Part
from datapipes._store.outages import check_wanted, persistently
from datapipes._store.reading import CHUNK
from datapipes._store.store import SMALL_FILE, Head, Options, Status, Store, changed, nanoseconds

# So much of a body is held at a time, and between two such pieces a fetch can be called off.
_PIECE = 1 << 20


class Http(Store):
    """`options` are those of `requests.get`. `retries` and `trusts` are as for `persistently`."""

    def __init__(self, options: Options, retries: int | None = None, trusts: bool = True) -> None:
        super().__init__(options, retries)
        self.client, self._trusts = Client(options), trusts

    def _persistently(self, action: Callable[[], Any], url: str) -> Any:
        return persistently(action, url, self._retries, is_broken, self._trusts)

    def status(self, url: str) -> Status:
        """Asks for one byte, because an address that is signed for GET refuses HEAD."""

        def ask() -> Any:
            release(response := self.client.get(url, {"Range": "bytes=0-0"}))
            if response.status_code in (404, 410):
                raise FileNotFoundError(f"{url} answered {response.status_code}: no such file.")
            if response.status_code in (401, 403):
                raise PermissionError(
                    f"{url} answered {response.status_code}. Pass what the server needs, as in "
                    "storage_options={'headers': {'Authorization': ...}}."
                )
            if response.status_code != 416:  # for a file of no bytes
                check_status(response)
            return response

        response = self._persistently(ask, url)
        headers, has_ranges = response.headers, response.status_code != 200
        size = headers.get("Content-Range" if has_ranges else "Content-Length", "").rpartition("/")[2]
        if response.status_code == 416:
            size = "0"
        if not size.isdecimal():
            raise OSError(f"The server does not give the size of {mask(url)}. Stream it with HttpReader.")
        return _status(headers, int(size))._replace(has_ranges=has_ranges)

    def pieces(
        self, url: str, start: int, stop: int, status: Status, is_same: Callable[[Any], bool] | None = None
    ) -> Iterator[bytes]:
        """Each response shows its version, so that costs no request. `is_same` may judge it otherwise."""
        response: Any = None
        at = end = start  # of the response's next byte, and after its last
        has_failed = False

        def connect() -> None:
            nonlocal response, at, end
            response = self.client.get(url, {"Range": f"bytes={start}-{stop - 1}"})
            if response.status_code in (404, 410, 416):
                raise changed(url, "changed" if response.status_code == 416 else "been removed")
            check_status(response)
            part = Part.of_answer(response, start, stop)
            now = _status(response.headers, status.size if part.size is None else part.size)
            if not (
                status.is_still(now) if is_same is None else now.size == status.size and is_same(response)
            ):
                raise changed(url)
            at, end = part.start, status.size if part.stop is None else part.stop
            if not at <= start < end:
                raise ConnectionError("the server sent another part than was asked for")

        def receive() -> bytes:
            nonlocal response, at, has_failed
            try:
                if response is None:
                    connect()
                # `read` is quicker, but a cut loses what it has gathered.
                read = response.raw.read1 if has_failed else response.raw.read
                while at <= start:
                    if not (data := read(min(_PIECE, min(stop, end) - at), decode_content=False)):
                        raise ConnectionError("the body ended early")
                    at += len(data)
            except BaseException:
                if response is not None:
                    response.close()
                response, has_failed = None, True
                raise
            if at == min(stop, end):
                release(response)
                response = None
            return data[len(data) - (at - start) :]

        try:
            while start < stop:
                check_wanted()
                start += len(piece := self._persistently(receive, url))
                yield piece
        finally:
            if response is not None:
                response.close()

    def _download(self, url: str) -> Download:
        return Download(url, self.client, lambda action: self._persistently(action, url))

    def head(self, url: str) -> Head:
        with self._download(url) as download:
            return _head_of(download, SMALL_FILE)

    def open(self, url: str, head: Head | None = None, most: int = SMALL_FILE) -> IO[bytes]:
        """A file that has more than `most` bytes and does not come in parts is read on one connection."""
        if head is None or not head.status.has_ranges:
            download = self._download(url)
            if not (head := _head_of(download, most)).status.has_ranges:
                return io.BufferedReader(download)
            download.close()
        return super().open(url, head)

    def write(self, url: str, data: bytes) -> None:
        raise ValueError(
            f"Cannot write {mask(url)} over HTTP. Call build_index() on the server, with the folder's path."
        )


def _head_of(download: Download, most: int) -> Head:
    """Start a download. It lacks `has_ranges` if more than `most` bytes come in one piece."""
    download.fetch_up_to(CHUNK)
    if (size := download.size or 0) <= SMALL_FILE and download.fetch_up_to(most):
        return Head(data := download.fetched(), Status(len(data)))
    if size > SMALL_FILE and download.ranged_headers is not None:
        return Head(download.fetched(), _status(download.ranged_headers, size))
    return Head(b"", Status(size, has_ranges=False))


def _status(headers: Any, size: int) -> Status:
    try:
        modified = nanoseconds(parsedate_to_datetime(headers.get("Last-Modified", "")))
    except ValueError:
        modified = None
    return Status(size, modified, headers.get("ETag"))
