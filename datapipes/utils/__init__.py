"""Helpers around pipes."""

from datapipes._io.streams import StreamWrapper, janitor
from datapipes._plan.drawing import to_graph
from datapipes._util.pinning import pin_memory_fn

__all__ = ["StreamWrapper", "janitor", "pin_memory_fn", "to_graph"]
