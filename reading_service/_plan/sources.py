"""What the loader asks of a graph's sources as a whole."""

from __future__ import annotations

from typing import Any

from datapipes._core.graph import Kind, all_inputs, kind_of, label, walk


def forward_epoch(root: Any, epoch: int) -> None:
    """Call `set_epoch` on the wrapped objects and map-style pipes that have it."""
    streams = set(map(id, walk(root)))
    targets = [vars(pipe).get("iterable") if id(pipe) in streams else pipe for pipe in walk(root, all_inputs)]
    for target in {id(target): target for target in targets if id(target) not in streams}.values():
        if hasattr(type(target), "set_epoch"):
            target.set_epoch(epoch)


def contents(root: Any) -> list[list[Any]]:
    """The name, length and a digest of each indexed source. Readers that divide them must agree on these."""
    sources = [
        pipe for pipe in walk(root) if kind_of(pipe) is Kind.SOURCE and hasattr(type(pipe), "_contents")
    ]
    return [[label(pipe), *found] for pipe in sources if (found := pipe._contents()) is not None]


def disagreement(who: str, ours: list[list[Any]], theirs: list[list[Any]]) -> RuntimeError:
    ours_, theirs_ = next(((a, b) for a, b in zip(ours, theirs) if a != b), (["a source", -1], ["", -1]))
    how = (
        f"{ours_[1]} items against {theirs_[1]}"
        if ours_[1] != theirs_[1]
        else "other items, or another order"
    )
    return RuntimeError(
        f"{who} disagree about {ours_[0]}: {how}. Dividing it would repeat some samples and lose others. "
        "Build it the same way everywhere, with sorted(...) and a pipe's shuffle(). If each rank has its own "
        "data, use DistributedReadingService(shard=False)."
    )
