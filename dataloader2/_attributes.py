"""What a pipeline has in place of the `dataset` and the `batch_size` of torch's loader."""

from __future__ import annotations

from datapipes._core.base import batching_of, kind_of, wrapped_by
from datapipes._core.batching import Batching
from datapipes._core.graph import inputs, walk
from datapipes._core.traits import Kind
from datapipes._torch_shim import IterPipe

_RESHAPING = (Kind.EXPAND, Kind.OPAQUE)


def _last_batch(pipe: IterPipe) -> IterPipe | None:
    """The `batch` whose lists the outputs are made of, one for one."""
    while kind_of(pipe) is not Kind.BATCH:
        if kind_of(pipe) in _RESHAPING or len(found := inputs(pipe)) != 1:
            return None
        pipe = found[0]
    return pipe


def batching_at_end(pipe: IterPipe) -> Batching | None:
    stage = _last_batch(pipe)
    return None if stage is None else batching_of(stage)


def samples_of(pipe: IterPipe) -> object:
    """The one object that a pipeline wraps, unless its items are taken apart, as a list of files is."""
    stage = _last_batch(pipe)
    samples = pipe if stage is None else inputs(stage)[0]
    stages = walk(samples)
    sources = [each for each in stages if not inputs(each)]
    if len(sources) > 1 or any(kind_of(each) in _RESHAPING for each in stages):
        return samples
    wrapped = wrapped_by(sources[0])
    return samples if wrapped is None else wrapped
