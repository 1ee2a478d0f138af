"""The one policy for a request that fails: whether to try again, when, and for how long."""

from __future__ import annotations

import logging
import math
import tarfile
import threading
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

from datapipes._errors import retry
from datapipes._errors.errors import NEVER_SKIPPED, ChangedDataError, add_note, never_skipped
from datapipes._errors.masking import mask, masking_errors
from datapipes._store.http_headers import retry_after
from datapipes._threads.watchdog import present_timeout

T = TypeVar("T")

# For so many seconds a server that has answered before is tried, where no service's time-out says otherwise.
PATIENCE = 60.0
# A server that asks for more seconds than these would look like a hang.
LONGEST_RETRY_AFTER = 600
# Any other status would come back the same. 202 says that the file is not ready.
PASSING_STATUSES = (202, 408, 425, 429, 500, 502, 503, 504)
_LONGEST_PAUSE = 4.0
# A host that has never answered gets so many more tries, within so many seconds.
_FEW_RETRIES, _FEW_SECONDS = 3, 5.0
# Of a service's time-out. The error that names the server must come before the one that names the worker.
_SHARE_OF_TIMEOUT = 0.8
_LOGGED_AFTER = 2.0  # seconds of failures
_FINAL = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ChangedDataError),
    *(ValueError, TypeError, AttributeError, ImportError, NotImplementedError, MemoryError),
    *(FileExistsError, LookupError, tarfile.TarError, zipfile.BadZipFile),
)
_log = logging.getLogger("datapipes")


class Cancelled(BaseException):
    """Ends a fetch that nobody waits for any more."""


class Errand(NamedTuple):
    """For whom a thread fetches. It goes along with the work, from one thread to the next."""

    patience: float
    cancelled: threading.Event | None = None  # only where the bytes are not needed yet
    turn: int = 0  # work goes in this order, and 0 is for what somebody waits for

    def sleep(self, seconds: float) -> None:
        if self.cancelled is None:
            time.sleep(seconds)
        elif self.cancelled.wait(seconds):
            raise Cancelled

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        before, _thread.errand = _thread.errand, self
        try:
            check_wanted()
            return work(*arguments)
        finally:
            _thread.errand = before


class _Thread(threading.local):
    errand: Errand | None = None


_thread = _Thread()


def present_errand() -> Errand:
    if _thread.errand is not None:
        return _thread.errand
    timeout = present_timeout()
    return Errand(PATIENCE if timeout is None else _SHARE_OF_TIMEOUT * timeout)


def check_wanted() -> None:
    if (errand := _thread.errand) is not None and errand.cancelled is not None and errand.cancelled.is_set():
        raise Cancelled


@dataclass
class Server:
    """What this process knows of a host or a bucket."""

    has_answered: bool = False
    failing_since: float | None = None
    failed_at: float = 0
    logged: bool = False  # the present outage

    def failed(self, now: float) -> float:
        """Note a failure, and return when the outage began. So two threads in a row wait as long as one."""
        if self.failing_since is None or now - self.failed_at > 2 * _LONGEST_PAUSE:
            self.failing_since, self.logged = now, False
        self.failed_at = now
        return self.failing_since


_servers: dict[str, Server] = {}
_MOST_SERVERS = 4096  # a list of pictures on the web names millions


def server_of(url: str) -> Server:
    origin = "/".join(url.split("/", 3)[:3])
    if (server := _servers.get(origin)) is None:
        if len(_servers) >= _MOST_SERVERS:
            _servers.clear()
        server = _servers[origin] = Server()
    return server


def _answer_in(error: BaseException | None) -> tuple[int | None, Any]:
    """The status and the headers of the response behind an error. Each library keeps them elsewhere."""
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):  # botocore
            found = response.get("ResponseMetadata", {})
            return found.get("HTTPStatusCode"), found.get("HTTPHeaders") or {}
        holder = error if response is None else response
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(holder, name, None), int) and 200 <= status < 600:
                return status, getattr(holder, "headers", None) or {}
        error = error.__cause__
    return None, {}


def _is_local(url: str) -> bool:
    """Whether no link of a URL, which may be one of fsspec's chains, leaves this machine."""
    protocols = [link.partition("://")[0] for link in url.split("::") if "://" in link]
    return set(protocols) <= {"file", "local", "memory", "zip", "tar"}


def is_outage(error: Exception) -> bool:
    return NEVER_SKIPPED in vars(error)


def persistently(
    action: Callable[[], T],
    url: str,
    retries: int | None = None,
    is_broken: Callable[[Exception], bool] = lambda error: not isinstance(error, _FINAL),
    trusts: bool = True,
) -> T:
    """`action()`, which asks the server of `url`, tried again `retries` times or else through an outage.

    `is_broken` tells whether an error without a status may pass. Unless it `trusts` the server, only a
    success counts as an answer: some hosts in a list from the web fail for ever.
    """
    if retries is None and _is_local(url):
        retries = 0
    server, errand, began, failures = server_of(url), present_errand(), time.monotonic(), 0

    def wait_after(error: Exception) -> float | None:
        nonlocal failures
        status, headers = _answer_in(error)
        if not (is_broken(error) if status is None else status in PASSING_STATUSES):
            return None
        server.has_answered |= trusts and status is not None
        asked, now, failures = retry_after(headers), time.monotonic(), failures + 1
        if asked > LONGEST_RETRY_AFTER:
            limit = f"a download waits at most {LONGEST_RETRY_AFTER}"
            give_up(error, f"Its Retry-After asks for {asked:,.0f} seconds, and {limit}.")
        lasted = now - min(began, server.failed(now))
        if retries is not None:
            spent = failures > retries
        elif server.has_answered:
            spent = failures > most or (failures > 1 and lasted > errand.patience)
        else:
            spent = failures > _FEW_RETRIES or now - began > _FEW_SECONDS
        if spent:
            give_up(error, f"{url} was tried {failures} times in {now - began:.0f} s.")
        if lasted + asked > _LOGGED_AFTER and server.has_answered and not server.logged:
            server.logged = True
            _log.warning(mask(f"{url} fails ({error!r:.200}). Trying for up to {errand.patience:.0f} s."))
        return asked

    def give_up(error: Exception, note: str) -> NoReturn:
        add_note(error, note)
        if not isinstance(error, OSError) and not _is_local(url):
            cause, error = error, ConnectionError(f"Cannot reach {url}: {error!r}. {note}")
            error.__cause__ = cause
        # With retries=, the user has said when a file counts as lost.
        raise never_skipped(error) if server.has_answered and retries is None else error

    most = _FEW_RETRIES + math.ceil(min(errand.patience, 1e9) / (_LONGEST_PAUSE / 2))
    with masking_errors():
        result = retry.retry(
            action,
            most + (retries or 0) + 1,
            wait_after,
            pauses=(retry.FIRST_PAUSE, _LONGEST_PAUSE),
            sleep=errand.sleep,
        )
    server.has_answered, server.failing_since = True, None
    return result
