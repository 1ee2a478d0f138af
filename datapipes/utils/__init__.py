"""Helpers around pipes."""

from datapipes.utils.drawing import to_graph
from datapipes.utils.pinning import pin_memory_fn
from datapipes.utils.streams import StreamWrapper, janitor

__all__ = ["StreamWrapper", "janitor", "pin_memory_fn", "to_graph"]
