"""The numbers of samples that writers leave beside tar shards. They spare fetching the shards first."""

from __future__ import annotations

import json
import os
import threading
from typing import Any

from datapipes._store.data_file import DataFile, sibling_path
from datapipes._store.outages import is_outage


class ShardCounts:
    """Reads open_clip's `sizes.json`, once for each folder, and img2dataset's `NAME_stats.json`."""

    def __init__(self) -> None:
        self._sizes: dict[str, Any] = {}
        self._asking = threading.Lock()

    def of(self, file: DataFile) -> int | None:
        with self._asking:
            if (path := sibling_path(file.path, "sizes.json")) not in self._sizes:
                self._sizes[path] = _fields(file, path)
        count = self._sizes[path].get(os.path.basename(file.path.partition("?")[0]))
        if count is None:
            count = _fields(file, sibling_path(file.path, "{stem}_stats.json")).get("successes")
        return count if type(count) is int and count > 0 else None


def _fields(file: DataFile, url: str) -> dict[str, Any]:
    """Empty for a file that is missing or is something else, since a scan gives the count too."""
    assert file.storage is not None
    try:
        with file.storage.open(url) as stream:
            found = json.loads(stream.read(1 << 26))
    except (OSError, ValueError) as error:
        if is_outage(error):
            raise
        return {}
    return found if isinstance(found, dict) else {}
