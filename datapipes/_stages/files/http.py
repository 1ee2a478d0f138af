"""Stages that read files over HTTP."""

from __future__ import annotations

import inspect
import io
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
from datapipes._errors.masking import mask
from datapipes._store.download import Download
from datapipes._store.portable import Portable
from datapipes._store.streams import StreamWrapper

# Seconds of silence after which a connection counts as broken, so that a dead server is no hang.
_SILENCE = 60
# Older downloads of a pass give up their connections, and make new ones when they are read.
_CONNECTED = 16


class HttpReader(ItemStage[tuple[str, StreamWrapper]]):
    """Turn each URL into `(url, stream)`. Other keyword arguments, such as `headers`, go to `requests.get`.

    A broken download continues where it stopped. It fails after `retries` retries in a row without
    progress, each of which waits `timeout` seconds (by default 60) for the server. A status such as 404 is
    not retried. `skip_on_error=True` is `on_error="skip"`. A password, signature or token is masked in
    the `url` that comes out.

    >>> lines = HttpReader(["https://example.com/a.txt"], timeout=10).readlines()
    """

    _stage_name = "read_from_http"
    _traits = Traits(Kind.ITEM)

    def __init__(
        self,
        source_datapipe: Any,
        timeout: float | None = None,
        skip_on_error: bool = False,
        *,
        on_error: OnError = "raise",
        retries: int = 3,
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
        self._retries = at_least(0, "retries", retries)  # not the engine's, which would retry a 404
        self._options = {**kwargs, "timeout": _SILENCE if timeout is None else timeout}

    def process(self, item: Any) -> tuple[str, StreamWrapper]:
        if not isinstance(item, str):
            raise TypeError(f"Expected a URL, got {mask(repr(item)):.100}.")
        download = Download(item, self._retries, self._options)
        download.start()
        return download.name, Portable(io.BufferedReader(download), name=download.name)

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        recent: deque[weakref.ref[Download]] = deque()

        def read(url: Any) -> Any:
            output = self.process(url)
            recent.append(weakref.ref(output[1].raw))
            if len(recent) > _CONNECTED and (oldest := recent.popleft()()) is not None:
                oldest.suspend()
            return output

        return read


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
        retries: int = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            source_datapipe, timeout, skip_on_error, on_error=on_error, retries=retries, **kwargs
        )

    def process(self, item: Any) -> tuple[str, StreamWrapper]:
        if isinstance(item, str) and urlsplit(item).hostname in ("drive.google.com", "docs.google.com"):
            raise ValueError(f"{item!r} is on Google Drive. Download it with the gdown package.")
        return super().process(item)
