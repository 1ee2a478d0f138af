"""Keeps the secrets in URLs (passwords, signatures and tokens) out of what is shown or saved.

`mask` is for text, and `mask_error` for an exception. `masked` is for a name that goes into a sample, and
`revealed` gives that name's real URL back. Code that hands a URL to a library runs under `masking_errors`.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import re
from collections.abc import Callable, Iterator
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
# A parameter is known by the end of its name. Its value ends before the punctuation of a sentence.
_PARAMETER = r"""
    [?&;\#][\w.%-]{0,64}?
    (?:(?P<proof>sig|signature|hmac|credentials?|access_?(?:key_?)?id|(?<![a-z])pass|passw(?:or)?d|pwd)
        |token|secret|key|auth|authorization|jwt|sas|policy|session_?(?:id)?|ticket|code(?==[^&\s]{20}))
    =(?!\*\*\*)(?P<value>[^&\#\s]+?)(?=[.,:;'")\]>}]{0,8}(?:[&\#\s]|$)|::)
"""
_SECRET = re.compile(f"{_LOGIN}|{_PARAMETER}", re.VERBOSE | re.IGNORECASE)
# These log the URLs that they are given.
_LOGGERS = ("urllib3.connection", "urllib3.connectionpool", "fsspec", "fsspec.http", "fsspec.cached", "s3fs")


def _covered(match: re.Match[str]) -> str:
    cover, part = MASK, match.lastgroup or 0
    if part == "value" and not match["proof"]:  # a token may be all that tells two files apart
        cover += hashlib.blake2b(match[part].encode(errors="replace"), digest_size=6).hexdigest()
    return match.string[match.start() : match.start(part)] + cover


def mask(text: str) -> str:
    """`text` without the secrets of any URL in it.

    >>> mask("No answer from 'https://ann:hunter2@example.com/a.tar?part=1&sig=c2ln'.")
    "No answer from 'https://***@example.com/a.tar?part=1&sig=***'."
    """
    return _SECRET.sub(_covered, text) if "=" in text or "://" in text else text


class MaskedName(str):
    """A string without secrets that remembers them, as do the strings that its methods make of it."""

    _secrets: tuple[tuple[str, str], ...]  # each masked part and the real one, from left to right
    _to_open: bool

    def __new__(
        cls, text: str, secrets: tuple[tuple[str, str], ...] = (), to_open: bool = False
    ) -> MaskedName:
        self = super().__new__(cls, text)
        self._secrets, self._to_open = secrets, to_open
        return self

    def with_secrets(self) -> tuple[Any, ...]:
        """The `__reduce__` for the way between a loader's own processes."""
        return MaskedName, (str.__str__(self), self._secrets, self._to_open)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.with_secrets() if self._to_open else (str, (str.__str__(self),))

    def __str__(self) -> str:
        return self

    def __copy__(self) -> MaskedName:
        return self

    def __deepcopy__(self, memo: object) -> MaskedName:
        return self


def _remembering(method: Callable[..., Any]) -> Callable[..., Any]:
    def derive(name: MaskedName, *arguments: Any, **keywords: Any) -> Any:
        def adopt(text: Any) -> Any:
            keeps = isinstance(text, str) and MASK in text
            return MaskedName(text, name._secrets, name._to_open) if keeps else text

        made = method(name, *arguments, **keywords)
        return type(made)(map(adopt, made)) if isinstance(made, tuple) else adopt(made)

    return derive


_METHODS = (
    "__add__",
    "__getitem__",
    "partition",
    "removeprefix",
    "removesuffix",
    "replace",
    "rpartition",
    "rstrip",
    "strip",
)
for _method in _METHODS:
    setattr(MaskedName, _method, _remembering(getattr(str, _method)))


def masked(url: str, to_open: bool = False) -> str:
    """The name of `url` in a sample. Only a name that is still `to_open` keeps its secrets when pickled.

    >>> member = masked("https://example.com/a.tar?sig=c2ln") + "/b.txt"
    >>> member, revealed(member)
    ('https://example.com/a.tar?sig=***/b.txt', 'https://example.com/a.tar?sig=c2ln/b.txt')
    """
    if isinstance(url, MaskedName):
        return MaskedName(str.__str__(url), url._secrets, to_open)
    if "://" not in url or (shown := mask(url)) == url:
        return url
    return MaskedName(shown, tuple((_covered(match), match[0]) for match in _SECRET.finditer(url)), to_open)


def revealed(name: T) -> T | str:
    """`name` with the secrets that `masked` took out. Any other value is returned as it is."""
    if not isinstance(name, MaskedName):
        return name
    text = str.__str__(name)
    for shown, real in name._secrets:
        text = text.replace(shown, real, 1)
    return text


def url_to_open(name: str) -> str:
    """`revealed(name)`, or an error if the name has forgotten its secrets."""
    url = revealed(name)
    if f"://{MASK}@" in url or ("://" in url and f"={MASK}" in url):
        raise ValueError(
            f"{url!r} has lost the secret behind its {MASK}, as happens in an f-string or a text file. "
            "Pass it on as it was listed, or give the credentials as arguments and not in the URL."
        )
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
