"""The module path under which torchdata had these names."""

from __future__ import annotations

from datapipes._stages.shard.fullsync import FullSync, PrefetchTimeoutError

__all__ = ["FullSync", "PrefetchTimeoutError"]

FullSyncIterDataPipe = FullSync
