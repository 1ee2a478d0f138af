"""Keeps the secrets in URLs out of what is shown or saved. Any login and any query counts as one.

`mask` is for text, and `mask_error` for an exception. `masked` is for the name of an open stream, and
`revealed` gives that name's real URL back. Code that hands a URL to a library runs under `masking_errors`.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

MASK = "***"

_LOGIN = r"""
    # A password may hold a slash or a space, and a message may be cut off inside it.
    \b(?:https?|s?ftp|ssh|smb|webdav|s3a?)://
    (?P<password>(?!arn:)[^/:@\s\[]*:(?![0-9]+\b(?![^/?\#\s]*@))(?=[^\s/])
        (?:[^@\n]{0,512}(?:@[^/?\#\s@]*)*(?=@)|[^\s'"]+))
    # Over HTTP a lone user name is often a token. Elsewhere it is a user, a container or a repository.
    | \bhttps?://(?P<user>[^/?\#\s]+)(?=@)
    | (?<!github)://(?P<login>[^/?\#\s:]*:[^/?\#\s]*)(?=@)
"""
# Libraries also quote a URL's path alone. A query ends before the punctuation of a sentence.
_QUERY = r"""
    (?:\bhttps?://[^\s?;\#]*\?|/[^\s/?;\#]*[?;\#](?=[\w.%-]+=))
    (?!\*\*\*)(?P<query>\S+?)(?=[.,:;'")\]>}]{0,8}(?:\s|$)|::)
"""
_SECRETS = [re.compile(pattern, re.VERBOSE | re.IGNORECASE) for pattern in (_LOGIN, _QUERY)]
# These log the URLs that they are given.
_LOGGERS = ("urllib3.connection", "urllib3.connectionpool", "fsspec", "fsspec.http", "fsspec.cached", "s3fs")


def _covered(match: re.Match[str]) -> str:
    cover, part = MASK, match.lastgroup or 0
    if part == "query":  # it may be all that tells two files apart
        cover += hashlib.blake2b(match[part].encode(errors="replace"), digest_size=6).hexdigest()
    return match.string[match.start() : match.start(part)] + cover


def mask(text: str) -> str:
    """`text` without the login and the query of any URL in it.

    >>> mask("No answer from 'https://ann:hunter2@example.com/a.tar?part=1&sig=c2ln'.")
    "No answer from 'https://***@example.com/a.tar?***4abad97bbb70'."
    """
    if "=" in text or "://" in text:
        for secret in _SECRETS:
            text = secret.sub(_covered, text)
    return text


class MaskedName(str):
    """The name of an open stream or of a member in it, which remembers the URL that it starts with."""

    _url: str

    def __new__(cls, text: str, url: str) -> MaskedName:
        self = super().__new__(cls, text)
        self._url = url
        return self

    def __add__(self, rest: str) -> MaskedName:
        return MaskedName(str.__add__(self, rest), self._url)

    def with_secrets(self) -> tuple[Any, ...]:
        """The `__reduce__` for the way between a loader's own processes."""
        return MaskedName, (str.__str__(self), self._url)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)

    def __str__(self) -> str:
        return self

    def __copy__(self) -> MaskedName:
        return self

    def __deepcopy__(self, memo: object) -> MaskedName:
        return self


def masked(url: str) -> str:
    """The name of `url` in a sample.

    >>> member = masked("https://ann:hunter2@example.com/a.tar") + "/b.txt"
    >>> member, revealed(member)
    ('https://***@example.com/a.tar/b.txt', 'https://ann:hunter2@example.com/a.tar/b.txt')
    """
    return url if "://" not in url or (shown := mask(url)) == url else MaskedName(shown, url)


def revealed(name: T) -> T | str:
    """`name` with the secrets that `masked` took out. Any other value is returned as it is."""
    return name._url + name.removeprefix(mask(name._url)) if isinstance(name, MaskedName) else name


def url_to_open(name: str) -> str:
    """`revealed(name)`, or an error if the name has forgotten its secrets."""
    url = revealed(name)
    if f"://{MASK}@" in url or ("://" in url and f"?{MASK}" in url):
        raise ValueError(f"{url!r} is a masked name, and its {MASK} hides a secret. Pass the real URL.")
    return url


def mask_error(error: BaseException) -> None:
    """Take the secrets out of `error`, its notes and all errors that led to it, in place."""
    found: dict[int, BaseException] = {}
    waiting: list[Any] = [error]
    while waiting:
        if isinstance(link := waiting.pop(), BaseException) and id(link) not in found:
            found[id(link)] = link
            waiting += [link.__cause__, link.__context__, *link.args, *vars(link).values()]
            with suppress(Exception):
                waiting += getattr(link, "exceptions", ())
    for link in reversed(found.values()):  # an error may quote those that it holds
        with suppress(Exception):  # or fail to print itself
            _mask_one(link)


def _mask_value(value: Any) -> Any:
    if isinstance(value, BaseException):
        return value
    text = value if isinstance(value, str) else repr(value)
    return value if (shown := mask(text)) == text else shown


def _mask_one(error: BaseException) -> None:
    if notes := getattr(error, "__notes__", None):
        notes[:] = map(mask, notes)
    for holder in (error, getattr(error, "request", None), getattr(error, "response", None)):
        for field in ("url", "filename", "filename2", "strerror"):
            if isinstance(value := getattr(holder, field, None), str) and mask(value) != value:
                setattr(holder, field, mask(value))
    error.args = tuple(map(_mask_value, error.args))
    if (shown := mask(text := str(error))) != text:  # its class makes the text from other attributes
        kind, spelt = type(error), mask(repr(error))
        members = {"__str__": lambda _: shown, "__repr__": lambda _: spelt, "__module__": kind.__module__}
        error.__class__ = type(kind.__name__, (kind,), {**members, "__slots__": ()})


def _mask_record(record: logging.LogRecord) -> bool:
    if (shown := mask(message := record.getMessage())) != message:
        record.msg, record.args = shown, ()
    if record.exc_info and record.exc_info[1] is not None:
        mask_error(record.exc_info[1])
    return True


@functools.cache
def _mask_logs() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_mask_record)


@contextmanager
def masking_errors() -> Iterator[None]:
    """Mask what the block raises, and from now on what urllib3, fsspec and s3fs log."""
    _mask_logs()
    try:
        yield
    except Exception as error:
        mask_error(error)
        raise
