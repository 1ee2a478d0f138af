"""The body of an HTTP response, as a stream that continues where a broken connection stopped."""

from __future__ import annotations

import io
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from datapipes._io.reading import CHUNK
from datapipes._util.checks import require
from datapipes._util.errors import add_note
from datapipes._util.retry import retry

T = TypeVar("T")

# Any other status would come back the same.
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class Download(io.RawIOBase):
    """Never joins two versions of a file: a new response must have the first one's size and validators."""

    def __init__(self, url: str, retries: int, options: dict[str, Any]) -> None:
        self.name, self._retries, self._options = url, retries, options
        self._response: Any = None
        self._version: tuple[int | None, str | None, str | None] | None = None  # size, ETag, date
        self._received = 0
        self._ended = False
        self._ahead = b""  # received, and not yet read
        self._busy = threading.Lock()

    def readable(self) -> bool:
        return True

    def start(self) -> None:
        """Fetch the first bytes. For a small file that is all of it, and no connection stays open."""
        while len(self._ahead) < CHUNK and not self._ended:
            self._ahead += self._retrying(lambda: self._receive(CHUNK))

    def readinto(self, buffer: Any) -> int:
        with self._busy:
            if not self._ahead and not self._ended:
                self._ahead = self._retrying(lambda: self._receive(CHUNK))
            data, self._ahead = self._ahead[: len(buffer)], self._ahead[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)

    def suspend(self) -> None:
        """Give up the connection until the next read, unless it is in use or could not be continued."""
        if any(self._version or ()) and self._busy.acquire(blocking=False):
            self._disconnect()
            self._busy.release()

    def close(self) -> None:
        self._disconnect()
        self._ahead = b""
        super().close()

    def _disconnect(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            response.close()

    def _retrying(self, action: Callable[[], T]) -> T:
        requests, urllib3 = require("requests", "http"), require("urllib3", "http")
        broken = (requests.ConnectionError, requests.Timeout, urllib3.exceptions.HTTPError, ConnectionError)

        def wait_after(error: Exception) -> float | None:
            self._disconnect()
            if isinstance(error, requests.HTTPError) and error.response.status_code in _PASSING_STATUSES:
                asked = error.response.headers.get("Retry-After", "")
                return min(int(asked), 30) if asked.isdecimal() else 0
            return 0 if isinstance(error, broken) else None

        try:
            return retry(action, self._retries, wait_after)
        except Exception as error:
            self._disconnect()
            if not isinstance(error, broken):
                raise
            if self._version is None:
                add_note(error, f"{self.name} was tried {self._retries + 1} times. See retries=, timeout=.")
                raise
            raise ConnectionError(
                f"The download of {self.name!r} is cut short at byte {self._received:,}, after "
                f"{self._retries} retries: {error}. Raise retries=, or check the server."
            ) from error

    def _receive(self, count: int) -> bytes:
        if self._response is None:
            self._connect()
        assert self._version is not None
        data, size = self._response.raw.read(count, decode_content=False), self._version[0]
        if not data and size is not None and self._received < size:
            raise ConnectionError(f"the body ended before its {size:,} bytes")
        self._received += len(data)
        if not data or self._received == size:
            self._ended = True
            self._disconnect()
        return bytes(data)

    def _connect(self) -> None:
        requests = require("requests", "http")
        headers = requests.structures.CaseInsensitiveDict({"Accept-Encoding": "identity"})
        headers.update(self._options.get("headers") or {})
        ranged = self._received > 0 and "Range" not in headers  # within a user's own range we skip instead
        if ranged:
            headers["Range"] = f"bytes={self._received}-"
        self._response = response = requests.get(
            self.name, **{**self._options, "headers": headers, "stream": True}
        )
        response.raise_for_status()
        if response.status_code >= 300:
            raise OSError(f"{self.name!r} answered {response.status_code}, not the file. Allow redirects.")
        length = response.headers.get("Content-Length", "")
        start, size = 0, int(length) if length.isdecimal() else None
        if ranged and response.status_code == 206:
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
            if span is None or int(span[1]) > self._received:
                raise self._refuse("the server sent another part than was asked for")
            start, size = int(span[1]), None if span[2] == "*" else int(span[2])
        version = (size, response.headers.get("ETag"), response.headers.get("Last-Modified"))
        if not self._received:
            self._version = version
        assert self._version is not None
        if self._received:
            known = [(old, new) for old, new in zip(self._version, version) if None not in (old, new)]
            if not known:
                raise self._refuse("the server gives no size, ETag or date to show that it is the same file")
            if any(old != new for old, new in known):
                raise self._refuse("the file changed on the server")
        while start < self._received:  # the server does not do ranges
            skipped = response.raw.read(min(CHUNK, self._received - start), decode_content=False)
            if not skipped:
                raise ConnectionError("the body ended early")
            start += len(skipped)

    def _refuse(self, reason: str) -> OSError:
        self._disconnect()
        return OSError(f"Cannot continue {self.name!r} at byte {self._received:,}: {reason}. Start it again.")
