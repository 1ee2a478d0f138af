"""Method forms of the stages that deal with archives, remote stores, caches and writing."""

from __future__ import annotations


class StorageMethods:
    """Mixed into `IterDataPipe`."""
