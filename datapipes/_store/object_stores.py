"""S3 and the Hugging Face Hub. Their file systems list, write and sign, and our HTTP client reads.

A request through s3fs takes five times the processor time of ours, and neither file system says which version
of a file it has read.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from datapipes._errors.checks import require
from datapipes._errors.errors import ChangedDataError
from datapipes._errors.masking import mask
from datapipes._store.filesystems import locate
from datapipes._store.fsspec_store import FileSystem
from datapipes._store.http_store import Http
from datapipes._store.outages import is_outage
from datapipes._store.store import Head, Options, Status, changed

T = TypeVar("T")

# A signed address is used for so many seconds. It lasts far longer, so that it outlives an outage.
_USED_SECONDS, _SIGNED_SECONDS = 60, 3600
_MOST_ADDRESSES = 4096
_LOGIN = ("key", "secret", "token", "username", "password")
# With any other option, such as a proxy or a key for encryption, s3fs makes all requests.
_SIGNABLE = {*_LOGIN, "anon", "profile", "endpoint_url", "use_ssl", "region_name", "max_pool_connections"}


class _Addresses:
    """The recent HTTP addresses of files. They hold signatures, so they are not pickled."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Addresses, ()

    def get(self, url: str) -> str | None:
        made, address = self._known.get(url, (0, None))
        return address if time.monotonic() - made < _USED_SECONDS else None

    def put(self, url: str, address: str) -> str:
        if len(self._known) >= _MOST_ADDRESSES:
            self._known.clear()
        self._known[url] = time.monotonic(), address
        return address


class S3(FileSystem):
    def __init__(self, options: Options, retries: int | None = None) -> None:
        super().__init__(options, retries)
        nested = {**options.get("client_kwargs", {}), **options.get("config_kwargs", {})}
        names = {*options, *nested} - {"client_kwargs", "config_kwargs"}
        bundle = os.environ.get("AWS_CA_BUNDLE")
        self._http = Http({"verify": bundle} if bundle else {}, retries) if names <= _SIGNABLE else None
        self._addresses, self._has_worked = _Addresses(), False

    def _identity(self, options: Options) -> str:
        """Keys change by the hour, and choose no file."""
        return super()._identity({name: value for name, value in options.items() if name not in _LOGIN})

    def _locate(self, url: str) -> tuple[Any, str]:
        # botocore would sign addresses by a retired method, and add retries of its own to ours.
        config = {"signature_version": "s3v4", "retries": {"total_max_attempts": 1}}
        return locate(url, {**self.options, "config_kwargs": config | self.options.get("config_kwargs", {})})

    def _signed(self, url: str, direct: Callable[[Http, str], T], by_s3fs: Callable[[], T]) -> T:
        """What a signed address refuses, s3fs explains or can do, as for a bucket in another region."""
        if (http := self._http) is None or not url.partition("://")[2].partition("/")[2].rpartition("/")[2]:
            return by_s3fs()
        try:
            result = direct(http, self._addresses.get(url) or self._addresses.put(url, self._sign(url)))
        except ChangedDataError as error:
            raise changed(url, "changed or been removed") from error
        except Exception as error:
            if is_outage(error):
                raise
        else:
            self._has_worked = True
            return result
        result = by_s3fs()
        self._http = http if self._has_worked else None
        return result

    def _sign(self, url: str) -> str:
        filesystem, path = self._locate(url)
        return str(filesystem.sign(path, _SIGNED_SECONDS))

    def status(self, url: str) -> Status:
        status = super().status(url)
        # Some tools mark a folder by an empty object of its name.
        if not status.size and self.below(url).files:
            raise IsADirectoryError(mask(url))
        return status

    def pieces(self, url: str, start: int, stop: int, status: Status) -> Iterator[bytes]:
        by_s3fs = super().pieces
        yield self._signed(
            url,
            lambda http, address: http.read(address, start, stop, status),
            lambda: b"".join(by_s3fs(url, start, stop, status)),
        )

    def head(self, url: str) -> Head:
        by_s3fs = super().head
        head = self._signed(url, lambda http, address: http.head(address), lambda: by_s3fs(url))
        return head if head.status.has_ranges else by_s3fs(url)


class Hub(FileSystem):
    """The Hub allows few calls of its API, and not many more for the address of a file."""

    def __init__(self, options: Options, retries: int | None = None) -> None:
        super().__init__(options, retries)
        self._addresses = _Addresses()  # at the network that delivers large files, where they never change
        self._anonymous = Http({}, retries)

    def is_object_store(self, url: str) -> bool:
        return True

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
                self._addresses.put(version, response.url)
            return True

        if (address := self._addresses.get(version := f"{url} {status.etag}")) is not None:
            return self._anonymous.pieces(address, start, stop, status, lambda response: True)
        address = self._call(url, lambda filesystem, path: filesystem.url(path))
        headers = require("huggingface_hub.utils", "huggingface").build_hf_headers(
            token=self.options.get("token")
        )
        return Http({"headers": headers}, self._retries).pieces(address, start, stop, status, is_same)
