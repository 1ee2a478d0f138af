"""Tells each stage of a loader's private graph what it needs to know about its place."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from datapipes._core.graph import Facts, Kind, inputs, kind_of, walk

# Seeding the global generators costs more than a line of text does, so such records share a seeding.
# A resume replays up to one run, so anything that may be a whole file or a batch is seeded alone.
RUN_LENGTH = 64


def annotate(root: Any) -> list[Any]:
    """Give every pipe of a cloned graph its `Facts`, and return the pipes in slot order."""
    pipes = walk(root)
    consumers: dict[int, list[Any]] = defaultdict(list)
    records: set[int] = set()  # pipes whose items are the small parts of something larger
    for pipe in pipes:
        kind, sources = kind_of(pipe), inputs(pipe)
        for source in sources:
            consumers[id(source)].append(pipe)
        streams = kind in (Kind.EXPAND, Kind.OPAQUE) or (kind is Kind.SOURCE and pipe._replayed)
        if streams or (kind is not Kind.BATCH and any(id(source) in records for source in sources)):
            records.add(id(pipe))
    expanded: set[int] = set()  # pipes whose items a later stage takes apart
    for pipe in reversed(pipes):
        if kind_of(pipe) is Kind.EXPAND or id(pipe) in expanded:
            expanded.update(map(id, inputs(pipe)))
    number = 0
    for slot, pipe in enumerate(pipes):
        number += affects_data(pipe)
        in_runs = id(pipe) in records and id(pipe) not in expanded
        vars(pipe)["_facts"] = Facts(slot, number, RUN_LENGTH if in_runs else 1)
    for pipe in pipes:
        if kind_of(pipe) is not Kind.OPAQUE:
            pipe._planned(consumers[id(pipe)])
    return pipes


def affects_data(pipe: Any) -> bool:
    """False for stages that can be added or removed without changing the samples or a saved state."""
    return kind_of(pipe) not in (Kind.PASS, Kind.DEVICE)
