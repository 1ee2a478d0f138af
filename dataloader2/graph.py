"""Looking at and editing the graph of a pipeline.

>>> from datapipes.iter import IterableWrapper, Mapper
>>> graph = traverse_dps(IterableWrapper(range(3)).map(str).batch(2))
>>> graph = remove_dp(graph, find_dps(graph, Mapper)[0])
>>> list(list_dps(graph)[0])
[[0, 1], [2]]
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from datapipes._core.base import level_of
from datapipes._core.graph import all_inputs, replace_inputs, walk_all
from datapipes._torch_shim import PIPES, TorchIterDataPipe, TorchMapDataPipe
from datapipes._torchdata.old_modules import add_old_modules
from reading_service.seed_generator import SeedGenerator

__all__ = [
    "DataPipe",
    "DataPipeGraph",
    "find_dps",
    "list_dps",
    "remove_dp",
    "replace_dp",
    "set_datapipes_seed",
    "set_graph_random_seed",
    "traverse_dps",
]

DataPipe = TorchIterDataPipe[Any] | TorchMapDataPipe[Any]
DataPipeGraph = dict[int, tuple[Any, "DataPipeGraph"]]


def traverse_dps(datapipe: Any) -> DataPipeGraph:
    """The graph as `{id(pipe): (pipe, graph of its inputs)}`. Nothing is pickled."""
    if not isinstance(datapipe, PIPES):
        raise TypeError(f"Expected a pipe, got {datapipe!r:.100}. Wrap it in IterableWrapper.")
    graphs: dict[int, DataPipeGraph] = {}
    for pipe in walk_all(datapipe):
        graphs[id(pipe)] = {id(found): (found, graphs.get(id(found), {})) for found in all_inputs(pipe)}
    return {id(datapipe): (datapipe, graphs[id(datapipe)])}


def list_dps(graph: DataPipeGraph, exclude_dps: Any = None) -> list[Any]:
    """Every pipe once, breadth first from the output, without `exclude_dps` and what feeds them."""
    excluded = [exclude_dps] if isinstance(exclude_dps, PIPES) else exclude_dps or []
    seen = {id(pipe) for root in excluded for pipe in walk_all(root)}
    found, waiting = [], deque(graph.values())
    while waiting:
        pipe, inputs = waiting.popleft()
        if id(pipe) not in seen:
            seen.add(id(pipe))
            found.append(pipe)
            waiting.extend(inputs.values())
    return found


def find_dps(graph: DataPipeGraph, dp_type: type) -> list[Any]:
    """The pipes of exactly this class."""
    return [pipe for pipe in list_dps(graph) if type(pipe) is dp_type]


def replace_dp(graph: DataPipeGraph, old_datapipe: Any, new_datapipe: Any) -> DataPipeGraph:
    """Make the consumers of one pipe read another. Changes them in place, and returns the new graph."""
    pipes = list_dps(graph)
    if not any(pipe is old_datapipe for pipe in pipes):
        raise ValueError(f"{old_datapipe!r} is not in this graph. Take it from list_dps or find_dps.")
    for pipe in list_dps(graph, new_datapipe):
        replace_inputs(pipe, lambda found: new_datapipe if found is old_datapipe else found)
    return traverse_dps(new_datapipe if pipes[0] is old_datapipe else pipes[0])


def remove_dp(graph: DataPipeGraph, datapipe: Any) -> DataPipeGraph:
    """Take out a pipe that has one input. Changes its consumers in place, and returns the new graph."""
    inputs = all_inputs(datapipe)
    if len(inputs) != 1:
        raise RuntimeError(
            f"{datapipe!r} has {len(inputs)} inputs, so nothing can take its place. Use replace_dp."
        )
    return replace_dp(graph, datapipe, inputs[0])


def set_datapipes_seed(
    datapipes: Iterable[Any], seed_generator: SeedGenerator, distributed_shared: bool
) -> None:
    """Call `set_seed` on the pipes that have it, for plain loops. A loader's own seed overrides this."""
    draw = seed_generator.generate_shared_seed if distributed_shared else seed_generator.generate_seed
    for pipe in datapipes:
        if hasattr(type(pipe), "set_seed"):
            pipe.set_seed(draw())


def set_graph_random_seed(datapipe: Any, seed_generator: SeedGenerator) -> Any:
    """Seed the pipes before a sharding point from the shared stream, and the others from the local one."""
    graph = traverse_dps(datapipe)
    points = [pipe for pipe in list_dps(graph) if level_of(pipe)]
    local = list_dps(graph, points)
    shared = [pipe for pipe in list_dps(graph) if not any(pipe is other for other in local)]
    set_datapipes_seed(shared, seed_generator, distributed_shared=True)
    set_datapipes_seed(local, seed_generator, distributed_shared=False)
    return datapipe


add_old_modules(__name__)
