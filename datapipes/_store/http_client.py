"""GET requests on connections that a process shares. What users send stays with its origin."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from http.cookiejar import DefaultCookiePolicy
from typing import Any

from datapipes._errors.checks import require
from datapipes._store.outages import server_of
from datapipes._store.side_by_side import MOST_REQUESTS

# Seconds to connect, and then of silence, until a connection counts as broken.
_TIMEOUTS, _FIRST_TIMEOUTS = (10, 60), (5, 20)  # the latter for a host that has never answered
# All that follows a redirect to another origin.
HARMLESS_HEADERS = ("accept", "accept-encoding", "connection", "if-range", "range", "user-agent")
_SETTINGS = ("proxies", "verify", "cert")
_MOST_HOSTS = 32  # with open connections
# An answer of up to so many bytes is read to its end, so that its connection can serve again.
_DRAINED = 1 << 16


@functools.cache
def _session() -> Any:
    requests = require("requests", "http")

    class Session(requests.Session):  # type: ignore[name-defined]
        def rebuild_auth(self, request: Any, response: Any) -> None:
            if self.should_strip_auth(response.request.url, request.url):
                for name in [name for name in request.headers if name.lower() not in HARMLESS_HEADERS]:
                    del request.headers[name]
                with suppress(KeyError):
                    request._cookies.clear("")  # those of cookies=, which belong to every domain
                request.prepare_cookies(request._cookies)
                request.hooks = {}  # by which an `auth=` answers challenges
            super().rebuild_auth(request, response)

    session = Session()
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # it serves all stores
    adapter = requests.adapters.HTTPAdapter(_MOST_HOSTS, 2 * MOST_REQUESTS)
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session


if hasattr(os, "register_at_fork"):  # a connection must not serve two processes
    os.register_at_fork(after_in_child=_session.cache_clear)


class Client:
    """`options` are those of `requests.get`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.signature: Callable[[str], dict[str, str]] = lambda url: {}  # more headers for each request
        # Both take longer than the request itself, so they are kept for the latest hosts.
        self._settings = functools.lru_cache(_MOST_HOSTS)(self._settings_for)
        self._prepared = functools.lru_cache(_MOST_HOSTS)(self._prepare)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.options,)

    def _settings_for(self, origin: str) -> dict[str, Any]:
        proxies, verify, cert = map(self.options.get, _SETTINGS)
        return _session().merge_environment_settings(origin, dict(proxies or {}), True, verify, cert)

    def _prepare(self, url: str) -> Any:
        others = (*_SETTINGS, "timeout", "allow_redirects", "stream")
        given = {name: value for name, value in self.options.items() if name not in others}
        given["headers"] = {"Accept-Encoding": "identity", **(given.get("headers") or {})}
        return _session().prepare_request(require("requests", "http").Request("GET", url, **given))

    def get(self, url: str, headers: dict[str, Any]) -> Any:
        """A response whose body is not read yet. Pass it to `release` afterwards."""
        origin = "/".join(url.partition("?")[0].split("/", 3)[:3])
        if callable(self.options.get("auth")) or self.options.get("cookies"):  # they may go by the path
            request = self._prepare(url)
        else:
            (request := self._prepared(origin).copy()).prepare_url(url, self.options.get("params"))
        request.headers.update(headers, **self.signature(url))
        send = functools.partial(
            _session().send,
            request,
            timeout=self.options.get("timeout")
            or (_TIMEOUTS if server_of(url).has_answered else _FIRST_TIMEOUTS),
            allow_redirects=self.options.get("allow_redirects", True),
            **self._settings(origin),
        )
        try:
            return send()
        except OSError as error:  # a server may close an idle connection at the moment of its next use
            was_closed = require("urllib3", "http").exceptions.ProtocolError
            if not (error.args and isinstance(error.args[0], was_closed)):
                raise
        return send()


def release(response: Any) -> None:
    """Give up a response that is in good order."""
    if (left := response.raw.length_remaining) is not None and left <= _DRAINED:
        response.raw.drain_conn()
    response.close()


def is_broken(error: Exception) -> bool:
    """Whether an error says that a connection has failed."""
    errors = require("requests", "http").exceptions
    kinds = errors.ConnectionError, errors.Timeout, errors.ChunkedEncodingError, ConnectionError
    return isinstance(error, (*kinds, require("urllib3", "http").exceptions.HTTPError))
