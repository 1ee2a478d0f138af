"""S3 and the Hugging Face Hub. Their file systems list, write and log in, and our HTTP client reads.

A request through s3fs takes over twice the processor time of ours, and neither file system says which
version of a file it has read.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qs, quote

from datapipes._errors.checks import require
from datapipes._errors.masking import mask
from datapipes._store.filesystems import locate
from datapipes._store.fsspec_store import FileSystem
from datapipes._store.http_store import Http
from datapipes._store.outages import is_outage
from datapipes._store.store import Head, Options, Status

# Credentials and signed addresses are used for so many seconds at most. Both last far longer.
_USED_SECONDS = 60
_MOST_ADDRESSES = 4096
_LOGIN = ("key", "secret", "token", "username", "password")
# With any other option, such as a proxy or a key for encryption, s3fs makes all requests.
_SIGNABLE = {*_LOGIN, "anon", "profile", "endpoint_url", "use_ssl", "region_name", "max_pool_connections"}


def _period() -> int:
    return int(time.monotonic() // _USED_SECONDS)


class S3(FileSystem):
    def __init__(self, options: Options, retries: int | None = None) -> None:
        super().__init__(options, retries)
        nested = {**options.get("client_kwargs", {}), **options.get("config_kwargs", {})}
        names = {*options, *nested} - {"client_kwargs", "config_kwargs"}
        self._is_direct = None if names <= _SIGNABLE else False  # None until a request has shown it

    def _identity(self, options: Options) -> str:
        """Keys change by the hour, and choose no file."""
        return super()._identity({name: value for name, value in options.items() if name not in _LOGIN})

    def _locate(self, url: str) -> tuple[Any, str]:
        # botocore would sign addresses by a retired method, and add retries of its own to ours.
        config = {"signature_version": "s3v4", "retries": {"total_max_attempts": 1}}
        return locate(url, {**self.options, "config_kwargs": config | self.options.get("config_kwargs", {})})

    def _direct(self, url: str) -> tuple[Http, str]:
        """The client for an object, and its address."""
        bucket, _, key = url.partition("://")[2].partition("/")
        if self._is_direct is False or bucket.startswith("arn:") or not key.rpartition("/")[2]:
            raise NotImplementedError
        http, address = _bucket(self, bucket, _period())
        return http, address + quote(key)

    @contextmanager
    def _or_else_by_s3fs(self) -> Iterator[None]:
        """What our request is refused, s3fs explains or can do, as for a bucket in another region."""
        try:
            yield
            self._is_direct = True
        except Exception as error:
            if is_outage(error):
                raise

    def status(self, url: str) -> Status:
        status = super().status(url)
        # Some tools mark a folder by an empty object of its name.
        if not status.size and self.below(url).files:
            raise IsADirectoryError(mask(url))
        return status

    def pieces(self, url: str, start: int, stop: int, status: Status) -> Iterator[bytes]:
        with self._or_else_by_s3fs():
            http, address = self._direct(url)
            for piece in http.pieces(address, start, stop, status):
                start += len(piece)
                yield piece
            return
        yield from super().pieces(url, start, stop, status)
        self._is_direct = bool(self._is_direct)

    def head(self, url: str) -> Head:
        with self._or_else_by_s3fs():
            http, address = self._direct(url)
            if (head := http.head(address)).status.has_ranges:
                return head
        return super().head(url)


@functools.lru_cache(64)
def _bucket(store: S3, name: str, period: int) -> tuple[Http, str]:
    """A client that signs as s3fs would, and the bucket's address. A forked worker inherits them."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from fsspec.asyn import sync

    filesystem, path = store._locate(f"s3://{name}/_")
    address, _, query = filesystem.sign(path).partition("?")
    bundle = os.environ.get("AWS_CA_BUNDLE")
    http = Http({"verify": bundle} if bundle else {}, store._retries)
    if scope := parse_qs(query).get("X-Amz-Credential"):
        credentials = sync(filesystem.loop, filesystem.s3._get_credentials().get_frozen_credentials)
        region, service = scope[0].split("/")[-3:-1]

        def signature(url: str) -> dict[str, str]:
            S3SigV4Auth(credentials, service, region).add_auth(request := AWSRequest("GET", url))
            return dict(request.headers)

        http.client.signature = signature
    return http, address.removesuffix("_")


# By a file's URL and version, its address at the network that delivers large files, where they never change.
_delivered: dict[tuple[str, str, str | None, int], str] = {}


class Hub(FileSystem):
    """The Hub allows few calls of its API, and not many more for the address of a file."""

    def __init__(self, options: Options, retries: int | None = None) -> None:
        super().__init__(options, retries)
        self._anonymous = Http({}, retries)

    def _forget(self, filesystem: Any, path: str) -> None:
        filesystem.invalidate_cache(path)

    def pieces(self, url: str, start: int, stop: int, status: Status) -> Iterator[bytes]:
        def is_same(response: Any) -> bool:
            """The API is asked only if the ETag is none of the file's digests in its listing."""
            headers = (response.history or [response])[0].headers
            tag = (headers.get("X-Linked-Etag") or response.headers.get("ETag", "")).removeprefix("W/")
            if tag.strip('"') not in ("", status.etag, status.salt) and not status.is_still(self.status(url)):
                return False
            if response.history and "Authorization" not in response.request.headers and "?" in response.url:
                if len(_delivered) >= _MOST_ADDRESSES:
                    _delivered.clear()
                _delivered[version] = response.url
            return True

        if (address := _delivered.get(version := (self.identity, url, status.etag, _period()))) is not None:
            return self._anonymous.pieces(address, start, stop, status, lambda response: True)
        address = self._call(url, lambda filesystem, path: filesystem.url(path))
        headers = require("huggingface_hub.utils", "huggingface").build_hf_headers(
            token=self.options.get("token")
        )
        return Http({"headers": headers}, self._retries).pieces(address, start, stop, status, is_same)
