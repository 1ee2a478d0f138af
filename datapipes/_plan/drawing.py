"""A picture of a pipeline."""

from __future__ import annotations

from typing import Any

from datapipes._core.base import label
from datapipes._core.graph import all_inputs, walk, walk_all
from datapipes._errors.checks import require
from datapipes._plan.partition import Partition
from datapipes._torch_shim import AnyPipe, TorchIterDataPipe


def to_graph(dp: AnyPipe, *, debug: bool = False) -> Any:
    """A `graphviz.Digraph` of a pipeline, with its head, body and tail boxed. `debug` adds class names.

    >>> from datapipes.iter import IterableWrapper
    >>> "map(str)" in to_graph(IterableWrapper(range(3)).sharding_filter().map(str)).source
    True
    """
    graph = require("graphviz", "graph").Digraph(graph_attr={"rankdir": "TB"}, node_attr={"shape": "box"})
    pipes = walk_all(dp)
    names = {id(pipe): str(place) for place, pipe in enumerate(pipes)}
    part_of = dict(zip(map(id, walk(dp)), Partition(dp).parts())) if isinstance(dp, TorchIterDataPipe) else {}
    for part in ("head", "body", "tail", None):
        members = [pipe for pipe in pipes if part_of.get(id(pipe)) == part]
        if members:
            with graph.subgraph(name=f"cluster_{part}" if part else "look_ups") as box:
                box.attr(label=part or "", style="rounded", labeljust="l")
                for pipe in members:
                    box.node(names[id(pipe)], label(pipe) + f"\n{type(pipe).__qualname__}" * debug)
    for pipe in pipes:
        for source in all_inputs(pipe):
            graph.edge(names[id(source)], names[id(pipe)])
    return graph
