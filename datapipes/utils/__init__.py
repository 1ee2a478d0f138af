"""Helpers around pipes."""

from datapipes._plan.drawing import to_graph
from datapipes._samples.pinning import pin_memory_fn
from datapipes._store.streams import StreamWrapper, janitor

__all__ = ["StreamWrapper", "janitor", "pin_memory_fn", "to_graph"]
