"""Which store a URL belongs to."""

from __future__ import annotations

from datapipes._store.fsspec_store import FileSystem
from datapipes._store.http_store import Http
from datapipes._store.object_stores import S3, Hub
from datapipes._store.store import Options, Store

_BY_PROTOCOL = {"http": Http, "https": Http, "s3": S3, "s3a": S3, "hf": Hub}
_recent: dict[tuple[type, int, int | None], Store] = {}


def storage_of(path: str, options: Options, retries: int | None = None) -> Store | None:
    """How to reach `path`, or None if it is local. `retries` takes the place of the policy for outages."""
    protocol, is_url, _ = path.partition("://")
    if not is_url:
        return None
    kind = _BY_PROTOCOL.get(protocol, FileSystem)
    # The files of a source share a store, and with it what that has found out about their server.
    # It keeps the options alive, so that their id stays theirs.
    if (store := _recent.get(key := (kind, id(options), retries))) is None:
        if len(_recent) >= 256:
            _recent.clear()
        store = _recent[key] = kind(options, retries)
    return store
