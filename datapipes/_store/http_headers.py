"""What the status and headers of an HTTP response say about its body. Sections are those of RFC 9110."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from datetime import timezone
from email.utils import parsedate_to_datetime
from typing import Any

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(?:(\d{1,19})|\*)", re.IGNORECASE)
_SPENT_QUOTA = re.compile(r";\s*r=0;\s*t=(\d{1,9})")  # how the Hugging Face Hub says it
_ONE_RANGE = re.compile(r"bytes=(\d*)-(\d*)", re.IGNORECASE)


def _seconds(date: str | None) -> float | None:
    try:
        moment = parsedate_to_datetime(date or "")
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that the server asks to wait (10.2.3). A date is read by the server's own clock."""
    asked = (headers.get("Retry-After") or headers.get("retry-after") or "").strip()
    if asked.isdecimal():
        return float(asked)
    if spent := _SPENT_QUOTA.search(headers.get("RateLimit", "")):
        return float(spent[1])
    return max(0, (_seconds(asked) or 0) - (_seconds(headers.get("Date")) or time.time()))


def strong_validator(headers: Mapping[str, str]) -> str | None:
    """The value for `If-Range` (13.1.5): one that changes whenever a byte of the file does."""
    if etag := headers.get("ETag"):
        return None if etag.startswith("W/") else etag
    # Within the second of the response, the file may yet change again (8.8.2.2).
    modified, sent = _seconds(headers.get("Last-Modified")), _seconds(headers.get("Date"))
    return headers["Last-Modified"] if modified is not None and sent and sent - modified >= 1 else None


@dataclass(frozen=True)
class Version:
    """What tells one version of a file from another. None is unknown."""

    size: int | None = None
    etag: str | None = None
    modified: str | None = None

    @classmethod
    def of(cls, headers: Mapping[str, str], size: int | None) -> Version:
        return cls(size, headers.get("ETag") or None, headers.get("Last-Modified") or None)

    def contradicts(self, other: Version) -> bool:
        return any(None not in pair and pair[0] != pair[1] for pair in zip(astuple(self), astuple(other)))


@dataclass(frozen=True)
class Part:
    """The bytes of a file of `size` that a response holds: from `start` to before `stop`. None is unknown."""

    start: int
    stop: int | None
    size: int | None

    @classmethod
    def of(cls, response: Any) -> Part:
        """For a `requests` response with a file or a part of one (14.4, 15.3.7)."""
        length = response.raw.length_remaining
        if response.status_code != 206:
            return cls(0, length, length)
        stated = response.headers.get("Content-Range", "")
        if match := _CONTENT_RANGE.fullmatch(stated.strip()):
            start, stop, size = int(match[1]), int(match[2]) + 1, int(match[3]) if match[3] else None
            if start < stop and (size is None or stop <= size) and length in (None, stop - start):
                return cls(start, stop, size)
        raise ConnectionError(f"the server sent a part that does not fit its Content-Range, {stated!r}")

    @classmethod
    def of_answer(cls, response: Any, start: int, stop: int) -> Part:
        """For the answer to a request for these bytes. A part of just that length need not say more."""
        unlabelled = response.status_code == 206 and "Content-Range" not in response.headers
        return (
            cls(start, stop, None)
            if unlabelled and response.raw.length_remaining == stop - start
            else cls.of(response)
        )

    @classmethod
    def of_range(cls, response: Any, asked: str) -> Part:
        """For the answer to a caller's own `Range` header, where that range counts as the whole file."""
        if response.status_code == 206 and (match := _ONE_RANGE.fullmatch(asked.strip())):
            sent, (first, last) = cls.of(response), match.groups()
            assert sent.stop is not None
            end = sent.size or (int(last) + 1 if first and last else sent.stop)
            if first:
                wanted = int(first), min(end, int(last) + 1) if last else end
            else:
                wanted = max(0, end - int(last or 0)), end
            if (sent.start, sent.stop) != wanted:
                raise ConnectionError(f"the server sent {response.headers['Content-Range']!r} for {asked!r}")
            return cls(0, sent.stop - sent.start, sent.stop - sent.start)
        return cls(0, response.raw.length_remaining, response.raw.length_remaining)
