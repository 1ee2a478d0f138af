"""The parts of a URL that prove who asks, as opposed to those that say what is asked for."""

from __future__ import annotations

import re

_LOGIN = re.compile(r"(?<=://)[^/?#]*@")
_PROOF = re.compile(
    r"[^=]*(sig|signature|hmac|credentials?|token|secret|api_?key|auth|jwt|password|keyid)=", re.I
)
# What S3, Google Cloud, CloudFront and Azure renew together with a signature.
_RENEWED = re.compile(r"x-amz-|x-goog-|response-|(expires|policy|key-pair-id|s[a-z]|sk[a-z]+|spr|srt)=", re.I)


def proofs(url: str) -> list[str]:
    """The login, and each parameter that is named like a signature or a token."""
    logins = _LOGIN.findall(url) if url.startswith("http") or re.search(r"://[^/]*:[^/]*@", url) else []
    return logins + list(filter(_PROOF.match, url.partition("?")[2].split("&")))


def unsigned(url: str) -> str:
    """A URL without what changes when it is signed anew.

    >>> unsigned("https://ann:pw@example.com/a?id=1&Expires=2&Signature=c2ln")
    'https://example.com/a?id=1'
    """
    if not proofs(url):
        return url
    address, _, query = _LOGIN.sub("", url).partition("?")
    kept = [each for each in query.split("&") if not (_PROOF.match(each) or _RENEWED.match(each))]
    return f"{address}?{'&'.join(kept)}".rstrip("?")
