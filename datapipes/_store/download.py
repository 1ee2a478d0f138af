"""The body of an HTTP response, as a stream that continues where a broken connection stopped.

Invariants: the bytes given are the start of one version of the file, and the stream ends only where that
version does. So a later response is used only if it has the same strong validator (RFC 9110, 15.3.7.3), or
if it starts again from the first byte and repeats all that was given.
"""

from __future__ import annotations

import io
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import google_crc32c

from datapipes._errors.checks import require
from datapipes._errors.errors import never_skipped
from datapipes._errors.masking import masked
from datapipes._store.http_client import Client, is_broken, release
from datapipes._store.http_headers import Part, Version, strong_validator
from datapipes._store.outages import check_wanted, is_outage
from datapipes._store.reading import CHUNK


def check_status(response: Any) -> None:
    """Raise unless the response holds the file, or a part of it."""
    if response.status_code not in (200, 203, 206):
        release(response)
        response.raise_for_status()
        fix = "Allow redirects." if response.is_redirect else "Check the URL."
        raise require("requests", "http").HTTPError(
            f"{response.url!r} answered {response.status_code}, not the file. {fix}", response=response
        )


class Download(io.RawIOBase):
    """The file at `url`. `persistently` runs each step, and tries it again where it makes no progress."""

    def __init__(self, url: str, client: Client, persistently: Callable[[Callable[[], None]], None]) -> None:
        self._response: Any = None
        self.name = masked(url)
        self._url, self._client, self._persistently = url, client, persistently
        self.ranged_headers: Any = None  # the file's, if any part of just this version can be asked for
        self._part = Part(0, None, None)  # what the open response holds
        self._version: Version | None = None
        self._validator: str | None = None  # None if the rest cannot be asked for by itself
        self._encoding = ""
        self._received = self._checksum = 0
        self._connected_at = 0  # how many bytes had been received before the open response
        self._ended = self._has_failed = False
        self._ahead = bytearray()  # received, and not yet read
        self._busy = threading.Lock()

    def readable(self) -> bool:
        return True

    @property
    def size(self) -> int | None:
        return None if self._version is None else self._version.size

    def fetch_up_to(self, count: int) -> bool:
        """Have so many bytes at hand, and return whether the file ends within them."""
        while len(self._ahead) < count and not self._ended:
            self._fetch()
        return self._ended

    def fetched(self) -> bytes:
        return bytes(self._ahead)

    def readinto(self, buffer: Any) -> int:
        with self._busy:
            while not self._ahead and not self._ended:
                self._fetch()
            count = min(len(buffer), len(self._ahead))
            buffer[:count] = self._ahead if count == len(self._ahead) else self._ahead[:count]
            del self._ahead[:count]
        return count

    def suspend(self) -> None:
        """Give up the connection until the next read, unless it is in use or the answer may not repeat."""
        if self._version not in (None, Version()) and self._busy.acquire(blocking=False):
            self._disconnect()
            self._busy.release()

    def close(self) -> None:
        self._disconnect()
        self._ahead = bytearray()
        super().close()

    def _disconnect(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            response.close()

    def _fetch(self) -> None:
        check_wanted()
        try:
            self._persistently(self._receive)
        except OSError as error:
            if self._version is None or not is_broken(error):
                raise
            cut = ConnectionError(
                f"The download of {self.name!r} is cut short at byte {self._received:,}: {error}."
            )
            raise (never_skipped(cut) if is_outage(error) else cut) from error

    def _receive(self) -> None:
        """Add bytes to `_ahead`, or finish a response."""
        try:
            if self._response is None:
                self._connect()
            if not self._ended:
                self._read()
        except BaseException:
            self._has_failed = True
            self._disconnect()
            raise

    def _read(self) -> None:
        assert self._version is not None
        stop, size = self._part.stop, self._version.size
        count = CHUNK if stop is None else min(CHUNK, stop - self._received)
        data = self._next_bytes(count) if count else b""
        if size is not None and self._received + len(data) > size:
            raise self._changed()
        self._ahead += data
        self._received += len(data)
        self._checksum = google_crc32c.extend(self._checksum, data)
        if not data or self._received == stop == size:
            self._ended = self._is_complete()
            self._disconnect()

    def _next_bytes(self, most: int) -> bytes:
        """`read` is quicker for small chunks, but a cut loses what it has gathered, and so all progress."""
        raw = self._response.raw
        data: bytes = (raw.read1 if self._has_failed else raw.read)(most, decode_content=False)
        return data

    def _is_complete(self) -> bool:
        """At the end of a response: whether the file ends here, or the rest must be asked for."""
        assert self._version is not None
        size, stop, advanced = self._version.size, self._part.stop, self._received > self._connected_at
        if self._received == size:
            return True
        if self._received == stop and advanced:  # a server may send less than the rest (15.3.7)
            return False
        if size is not None or stop is not None:
            raise ConnectionError("the body ended early")
        if self._response.raw.chunked:
            return True
        # Only the closed connection ends this body, and a cut looks the same, even one in the headers.
        if not self._received:
            raise ConnectionError("the response has neither a length nor a body")
        return not (advanced and self._validator and self._response.headers.get("Accept-Ranges") == "bytes")

    def _connect(self) -> None:
        given = self._client.options.get("headers") or {}
        own_range = next((value for name, value in given.items() if name.lower() == "range"), None)
        continues = bool(self._received and self._validator)
        headers = {"Range": f"bytes={self._received}-", "If-Range": self._validator} if continues else {}
        self._response = response = self._client.get(self._url, headers)
        if continues and response.status_code == 416:
            at_end = response.headers.get("Content-Range", "").lower() == f"bytes */{self._received}"
            if not at_end or self._has_changed(Version.of(response.headers, self._received)):
                return self._start_again()
            self._ended = True
            return self._disconnect()
        check_status(response)
        part = Part.of_range(response, own_range) if own_range else Part.of(response)
        version = Version.of(response.headers, part.size)
        if self._received and self._has_changed(version):
            raise self._changed()
        if part.start > self._received or (part.start and not continues):
            raise self._refuse("the server sent another part than was asked for")
        if part.stop is not None and part.stop < self._received:
            raise ConnectionError("the server sent only bytes that it had sent before")
        if part.start and not self._is_same_file(version):
            return self._start_again()
        repeated = self._skip(self._received - part.start)
        if not part.start:
            if repeated != self._checksum:
                raise self._changed()
            self._validator = None if own_range else strong_validator(response.headers)
            self._encoding = response.headers.get("Content-Encoding", "")
            has_ranges = (
                self._validator and not self._encoding and response.headers.get("Accept-Ranges") == "bytes"
            )
            self.ranged_headers = response.headers if has_ranges else None
        if self._received and self._version is not None:
            size = self._version.size if part.size is None else part.size
            version = replace(self._version if part.start else version, size=size)
        self._version, self._part, self._connected_at = version, part, self._received

    def _has_changed(self, version: Version) -> bool:
        return self._version is not None and self._version.contradicts(version)

    def _is_same_file(self, version: Version) -> bool:
        """Some servers ignore `If-Range`, so a part must repeat the ETag. It need not repeat the date."""
        assert self._version is not None
        encoding = self._response.headers.get("Content-Encoding", self._encoding)
        return version.etag == self._version.etag and encoding == self._encoding

    def _start_again(self) -> None:
        """The answer to a range request proves nothing, so ask for the whole file."""
        self._disconnect()
        self._validator = None
        self._connect()

    def _skip(self, count: int) -> int:
        """Read past bytes that were received before, and return their checksum."""
        checksum = 0
        while count:
            if not (data := self._next_bytes(min(CHUNK, count))):
                raise ConnectionError("the body ended early")
            count, checksum = count - len(data), google_crc32c.extend(checksum, data)
        return checksum

    def _changed(self) -> OSError:
        return self._refuse("the file changed on the server")

    def _refuse(self, reason: str) -> OSError:
        return OSError(f"Cannot continue {self.name!r} at byte {self._received:,}: {reason}. Start it again.")
