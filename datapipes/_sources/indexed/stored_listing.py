"""The listing of a folder of loose files, stored in it as an index, so that no machine has to list it."""

from __future__ import annotations

import json
import os
import zlib
from typing import Any
from urllib.parse import quote

import numpy as np

from datapipes._errors.masking import mask
from datapipes._formats.index_file import index_pieces, parse_index
from datapipes._sources.indexed.finding import Listed, is_http
from datapipes._store.atomic import FOLDER, atomic
from datapipes._store.data_file import data_file, remote_file
from datapipes._store.storage import storage_of
from datapipes._store.store import Status

_NAME = f"{FOLDER}/files.index"
_SECOND = 10**9


def store_listing(listed: Listed, options: dict[str, Any]) -> None:
    """The index has the folder as its stamp, and each file's path, size, date and ETag as deflated JSON."""
    rows = [[path, *listed.file(path).status[:3]] for path in listed.visible()]
    arrays = {"files": np.frombuffer(zlib.compress(json.dumps(rows).encode()), np.uint8)}
    folder = listed.path.rstrip("/")
    data = b"".join(index_pieces(mask(folder), arrays))
    if (storage := storage_of(folder, options)) is not None:
        storage.write(f"{folder}/{_NAME}", data)
    else:
        with atomic(os.path.join(folder, _NAME)) as file:
            file.write(data)


def stored_listing(url: str, options: dict[str, Any]) -> Listed | None:
    """One that was copied from another folder has its files' dates there, and so serves only over HTTP."""
    folder, storage = url.rstrip("/"), storage_of(url, options)
    if storage is None or any(mark in url for mark in "*?{"):
        return None
    try:
        stored = parse_index(b"".join(data_file(f"{folder}/{_NAME}", options).pieces()))
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # S3 may say the last of a missing key
        return None
    if stored is None or not (is_http(url) or stored.stamp == mask(folder)):
        return None
    files: dict[str, Any] = {}
    for path, size, modified, etag in json.loads(zlib.decompress(stored.arrays["files"].tobytes())):
        if is_http(url):  # which keeps whole seconds
            modified = modified and modified // _SECOND * _SECOND
        address = f"{folder}/{quote(path) if is_http(url) else path}"
        files[path] = remote_file(address, Status(size, modified, etag), storage)
    return Listed(url, files, (), folder)
