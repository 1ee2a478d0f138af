"""Helpers around pipes."""

from datapipes._formats.media_types import media_type
from datapipes._plan.drawing import to_graph
from datapipes._samples.pinning import pin_memory_fn
from datapipes._stages.cache.machine import clear_cache, list_cache
from datapipes._store.streams import StreamWrapper, janitor

__all__ = ["StreamWrapper", "clear_cache", "janitor", "list_cache", "media_type", "pin_memory_fn", "to_graph"]
