"""Files on the file systems that fsspec knows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, TypeVar

from datapipes._errors.errors import add_note
from datapipes._errors.masking import mask
from datapipes._store.filesystems import locate, url_maker
from datapipes._store.outages import persistently
from datapipes._store.store import Listing, Status, Store, changed, nanoseconds

T = TypeVar("T")


class FileSystem(Store):
    """`options` are those of the file system. It is looked up for each use: none survives a fork."""

    def _locate(self, url: str) -> tuple[Any, str]:
        return locate(url, self.options)

    def _call(self, url: str, action: Callable[[Any, str], T]) -> T:
        filesystem, path = self._locate(url)
        try:
            return persistently(lambda: action(filesystem, path), url, self._retries)
        except (PermissionError, FileNotFoundError) as error:
            add_note(error, f"While asking for {mask(url)}. Check the URL, the keys and storage_options.")
            raise

    def _forget(self, filesystem: Any, path: str) -> None:
        """Or it would answer from an earlier listing."""
        filesystem.invalidate_cache()

    def status(self, url: str) -> Status:
        def ask(filesystem: Any, path: str) -> Any:
            self._forget(filesystem, path)
            return filesystem.info(path)

        if (info := self._call(url, ask))["type"] == "directory":
            raise IsADirectoryError(mask(url))
        return _status(info)

    def below(self, url: str) -> Listing:
        def find(filesystem: Any, path: str) -> Listing:
            filesystem.invalidate_cache()
            is_pattern = any(char in path for char in "*?[") and not filesystem.isdir(path)
            found = filesystem.glob(path, detail=True) if is_pattern else {path: {"type": "directory"}}
            for name, info in list(found.items()):
                if info["type"] == "directory" and not (is_pattern and "**" in path):
                    found.update(filesystem.find(name, detail=True))
            url_of = url_maker(url, path)
            files = {
                name: (url_of(name), _status(info))
                for name, info in found.items()
                if info["type"] != "directory" and not name.endswith("/") and (is_pattern or name != path)
            }
            return Listing(path, files)

        return self._call(url, find)

    def pieces(self, url: str, start: int, stop: int, status: Status) -> Iterator[bytes]:
        """A file system does not say which version it has read, so that is asked afterwards."""

        def read(filesystem: Any, path: str) -> bytes:
            data: bytes = filesystem.cat_file(path, start=start, end=stop)
            if not status.is_still(FileSystem.status(self, url)):
                raise changed(url)
            if len(data) != stop - start:
                raise ConnectionError(f"Asked for {stop - start:,} bytes of {url}, got {len(data):,}.")
            return data

        try:
            yield self._call(url, read)
        except FileNotFoundError as error:
            raise changed(url, "been removed") from error

    def write(self, url: str, data: bytes) -> None:
        def put(filesystem: Any, path: str) -> None:
            if not filesystem.async_impl:  # object stores have no folders
                filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            filesystem.pipe_file(path, data)

        self._call(url, put)


def _status(info: dict[str, Any]) -> Status:
    """File systems agree only on the name of the size. Google's `etag` also changes with the metadata."""
    etag = next(filter(None, map(info.get, ("generation", "ETag", "etag", "blob_id"))), None)
    names = ("LastModified", "last_modified", "mtime", "created")
    modified: Any = next(
        (info[name] for name in names if isinstance(info.get(name), datetime | int | float)), None
    )
    digest = (info.get("lfs") or {}).get("sha256", "")  # of a large file on the Hugging Face Hub
    return Status(int(info["size"]), modified and nanoseconds(modified), etag and str(etag), digest)
