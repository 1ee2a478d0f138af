"""What the loader asks of a graph's sources as a whole."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DistributedSampler, Subset

from datapipes._core.base import Pipe, has_method, is_stage, kind_of, label, traits_of, wrapped_by
from datapipes._core.context import is_indexed
from datapipes._core.datasets import has_index, sample_digest
from datapipes._core.graph import walk, walk_all
from datapipes._core.map_stage import MapStage
from datapipes._core.traits import Kind
from datapipes._random.global_rng import seed_all, state_access
from datapipes._random.rng_streams import surely_followed
from datapipes._random.seeds import derive
from datapipes._torch_shim import IterPipe, TorchIterDataPipe, derives


def sources_of(root: IterPipe) -> list[Pipe[Any]]:
    return [pipe for pipe in walk(root) if is_stage(pipe) and kind_of(pipe) is Kind.SOURCE]


def forward_epoch(root: IterPipe, epoch: int) -> None:
    """Call `set_epoch` on the wrapped objects and map-style pipes that have it."""
    for target in epoch_takers(root):
        tell_epoch(target, epoch)


def tell_epoch(target: Any, epoch: int) -> None:
    access = state_access()
    restore = functools.partial(access.load, access.save())
    surely_followed(functools.partial(_set_epoch, target, epoch), restore)


def can_be_read_early(root: IterPipe) -> bool:
    """Whether workers may start the next epoch before they know that it will be wanted."""
    # An iterable may keep its place in itself, and work that is thrown away would leave it in mid-pass.
    iterates = any(
        kind_of(pipe) in (Kind.SOURCE, Kind.OPAQUE) and traits_of(pipe).user_code and not is_indexed(pipe)
        for pipe in walk(root)
    )
    # A source may keep its epoch in shared memory, where a worker that is ahead would change it for all.
    return not iterates and not epoch_takers(root)


def divided_by_sampler(root: IterPipe, ranks: int) -> IterPipe | None:
    """The source, if any, whose `DistributedSampler` gives each of so many ranks its share."""
    for pipe in walk(root):
        found = wrapped_by(pipe)
        for _ in range(3):  # a loader holds a batch sampler, and that a sampler
            if isinstance(found, DistributedSampler) and found.num_replicas == ranks:
                return pipe
            held = getattr(found, "__dict__", {})
            found = held["batch_sampler"] if held.get("batch_sampler") is not None else held.get("sampler")
    return None


def epoch_takers(root: IterPipe) -> list[Any]:
    pipes = walk_all(root)
    all_iterable = all(isinstance(pipe, TorchIterDataPipe) for pipe in pipes)
    streams = set(map(id, pipes if all_iterable else walk(root)))
    targets = [wrapped_by(pipe) if id(pipe) in streams else pipe for pipe in pipes]
    return [each for each in datasets_with("set_epoch", targets) if id(each) not in streams]


def datasets_with(method: str, outermost: list[Any]) -> list[Any]:
    """Those that have this method, among these datasets and those that they wrap. One speaks for its own."""
    distinct: dict[int, Any] = {}
    targets = [each for each in reversed(outermost) if each is not None]
    while targets:
        if id(target := targets.pop()) not in distinct:
            distinct[id(target)] = target
            if not has_method(target, method):
                targets += reversed(_wrapped_datasets(target))
    return [each for each in distinct.values() if has_method(each, method)]


def _wrapped_datasets(source: Any) -> list[Any]:
    found: list[Any] = []
    if any(derives(source, kind) for kind in (Subset, ConcatDataset, ChainDataset, MapStage)):
        for name in ("dataset", "datapipe", "datasets", "datapipes"):
            inner = getattr(source, name, None)
            found += inner if name.endswith("s") and isinstance(inner, list | tuple) else [inner]
    return found


def _set_epoch(source: Any, epoch: int) -> None:
    """Every process calls this on its own copy, some more often than others, and all must get one order."""
    changed: list[str] = []
    for _ in range(2):
        before = _orders(source)
        seed_all(derive(epoch), 0)
        source.set_epoch(epoch)
        changed = [key[0] for key, order in _orders(source).items() if before.get(key, order) != order]
        if not changed:
            return
    raise RuntimeError(
        f"{type(source).__name__}.set_epoch({epoch}) gives {changed[0]!r} another order each time it is "
        "called, so workers and resumes would repeat some samples and lose others. Make the order from the "
        "epoch alone, starting from an unshuffled list, or use a pipe's shuffle()."
    )


def _orders(source: Any) -> dict[tuple[str, int], int]:
    """By name and length, a digest of each list or array in a source that is read by index."""
    return {
        (name, len(value)): sample_digest(value)
        for name, value in (getattr(source, "__dict__", {}) if has_index(source) else {}).items()
        if isinstance(value, list)
        or (isinstance(value, np.ndarray) and value.ndim)
        or (type(value) is torch.Tensor and value.ndim == 1 and value.is_cpu and not value.is_sparse)
    }


def contents(root: IterPipe) -> list[list[Any]]:
    """The name, length and a digest of each indexed source. Readers that divide them must agree on these."""
    return [[label(pipe), *found] for pipe in sources_of(root) if (found := pipe._contents()) is not None]


def disagreement(who: str, ours: list[list[Any]], theirs: list[list[Any]]) -> RuntimeError:
    """For two results of `contents` that differ."""
    differing = ((*one[:2], other[1]) for one, other in zip(ours, theirs) if one != other)
    name, length, other = next(differing, ("a source", 0, 0))
    how = "other items, or another order" if length == other else f"{length} items against {other}"
    return other_data(who, str(name), how)


def other_data(who: str, source: str, how: str) -> RuntimeError:
    return RuntimeError(
        f"{who} disagree about {source}: {how}. Dividing it would repeat some samples and lose others. "
        "Build it the same way everywhere, with sorted(...) and a pipe's shuffle(). If each rank has its own "
        "data, use DistributedReadingService(shard=False)."
    )
