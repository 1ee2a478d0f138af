"""Helpers around pipes."""

from datapipes.utils.drawing import to_graph
from datapipes.utils.streams import StreamWrapper, janitor

__all__ = ["StreamWrapper", "janitor", "to_graph"]
