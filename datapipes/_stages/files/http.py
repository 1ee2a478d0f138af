"""Stages that read files over HTTP."""

from __future__ import annotations

import inspect
import secrets
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from datapipes._core.context import ReadContext
from datapipes._core.item_stage import ItemStage
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, require
from datapipes._errors.errors import never_skipped
from datapipes._errors.masking import mask, masked, url_to_open
from datapipes._sources.next_files import NextFiles
from datapipes._store.download import Download
from datapipes._store.http_store import Http
from datapipes._store.portable import Portable
from datapipes._store.reading import CHUNK
from datapipes._store.store import Head
from datapipes._store.streams import StreamWrapper

# Older downloads of a pass give up their connections, and make new ones when they are read.
_CONNECTED = 16


class RemoteOpener(ItemStage[tuple[str, StreamWrapper]]):
    """Base of the stages that turn a URL into `(url, stream)`, and fetch the next files ahead."""

    _traits = Traits(Kind.ITEM)
    _token: str | None = None

    def _head(self, item: Any) -> Head | None:
        """The start of a file that is not needed yet, at the first try."""
        raise NotImplementedError

    def _open(self, item: Any, head: Head | None) -> tuple[str, StreamWrapper]:
        raise NotImplementedError

    def process(self, item: Any) -> tuple[str, StreamWrapper]:
        return self._open(item, None)

    def _prepare(self, consumers: list[Any]) -> None:
        super()._prepare(consumers)
        self._token = secrets.token_hex(16)

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        if type(self).process is not RemoteOpener.process:  # a user's subclass may open other URLs
            return self.process
        coming = NextFiles(ctx, self.datapipe, self._head, self._token)
        recent: deque[weakref.ref[Download]] = deque()

        def read(url: Any) -> Any:
            output = self._open(url, coming.take(url))
            if isinstance(raw := getattr(output[1], "raw", None), Download):
                recent.append(weakref.ref(raw))
                if len(recent) > _CONNECTED and (oldest := recent.popleft()()) is not None:
                    oldest.suspend()
            return output

        return read


class HttpReader(RemoteOpener):
    """Turn each URL into `(url, stream)`. Other keyword arguments, such as `headers`, go to `requests.get`.

    A broken download continues where it stopped. A server that has answered before is tried again through
    an outage, or just `retries` times in a row if that is given. `timeout` is the seconds of silence that
    break a connection, by default 60. A status such as 404 is not retried. `skip_on_error=True` is
    `on_error="skip"`. The login and the query are masked in the `url` that comes out.

    >>> lines = HttpReader(["https://example.com/a.txt"], timeout=10).readlines()
    """

    _stage_name = "read_from_http"

    def __init__(
        self,
        source_datapipe: Any,
        timeout: float | None = None,
        skip_on_error: bool = False,
        *,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> None:
        known = inspect.signature(require("requests", "http").Session.request).parameters
        if unknown := sorted(set(kwargs) - (set(known) - {"self", "method", "url"})):
            raise TypeError(f"Neither {self._stage_name}() nor requests.get() takes {unknown[0]}=.")
        if timeout is not None and not isinstance(timeout, tuple) and not timeout > 0:
            raise ValueError(f"timeout must be a number of seconds above 0, got {timeout!r}.")
        super().__init__(
            source_datapipe, on_error="skip" if skip_on_error and on_error == "raise" else on_error
        )
        # Not the engine's retries, which would repeat a 404.
        retries = None if retries is None else at_least(0, "retries", retries)
        options = self._options = {**kwargs, "timeout": timeout}
        self._store, self._once = Http(options, retries, self.on_error == "raise"), Http(options, 0, False)

    def _url(self, item: Any) -> str:
        if not isinstance(item, str):
            raise never_skipped(TypeError(f"Expected a URL, got {mask(repr(item)):.100}."))
        return url_to_open(item)

    def _head(self, item: Any) -> Head | None:
        return self._once.head(self._url(item))

    def _open(self, item: Any, head: Head | None) -> tuple[str, StreamWrapper]:
        name = masked(url := self._url(item))
        return name, Portable(self._store.open(url, head, CHUNK), name=name)


class OnlineReader(HttpReader):
    """`HttpReader`, but it refuses Google Drive links, which give a web page in place of a large file.

    >>> lines = OnlineReader(["https://example.com/a.txt"]).readlines()
    """

    _stage_name = "read_from_remote"

    def __init__(
        self,
        source_datapipe: Any,
        *,
        timeout: float | None = None,
        skip_on_error: bool = False,
        on_error: OnError = "raise",
        retries: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            source_datapipe, timeout, skip_on_error, on_error=on_error, retries=retries, **kwargs
        )

    def _url(self, item: Any) -> str:
        if isinstance(item, str) and urlsplit(item).hostname in ("drive.google.com", "docs.google.com"):
            raise ValueError(f"{item!r} is on Google Drive. Download it with the gdown package.")
        return super()._url(item)
