"""Format 1 of `DataLoader.state_dict()`.

It has no keys of generators, so its epoch ends with the seeds that it began with. Its loader read an indexed
source as an `IterableDataset`, whole in each worker.
"""

from __future__ import annotations

from typing import Any


def upgraded(fields: dict[str, Any], indexed_source: bool) -> dict[str, Any]:
    """`indexed_source` says that the dataset of the loader which is to continue it is one."""
    fields = {**fields, "told": None, "keys": {}}
    if not indexed_source or fields["source"] != "_IterDataPipeSerializationWrapper":
        return fields
    fields["seeding"] = fields["seeding"] and fields["seeding"] | {"shared": None}
    if (place := fields["place"]) is None:
        return fields
    streams = place.get("lanes") or [place["stream"]]
    if len(streams) > 1:  # that epoch gave each sample more than once, and is refused
        return fields
    keys = {
        **dict.fromkeys(("own_start", "drew", "digest", "mark", "tasks", "layout")),
        "draws": [],
        "failures": [],
        "waiting": [],
        "first_step": 0,
        "taken": 0,
        "start": {},
        "count": fields["step"],
        "ended": (streams[0] or {}).get("ended", False),
    }
    sampler = "SequentialSampler"
    settings = fields["settings"] | {"the sampler or iterable dataset": sampler}
    return fields | {"source": sampler, "rest": None, "place": {"stream": keys}, "settings": settings}
