"""Finding the stages that make a stream differ from one epoch to the next."""

from __future__ import annotations

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from datapipes._core.base import has_method, kind_of, traits_of
from datapipes._core.graph import is_built_in, walk
from datapipes._core.traits import Kind
from datapipes._sources.wrappers import IterableWrapper
from datapipes._stages.batch.grouping import MaxTokenBucketizer
from datapipes._stages.combine.mixing import Mixer
from datapipes._torch_shim import IterPipe


def varies(pipe: IterPipe) -> bool:
    """Whether this one stage, ours or not, takes a seed or an epoch from the loader and acts on it."""
    if isinstance(pipe, IterableWrapper):
        source = pipe.iterable
        draws = isinstance(source, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        return draws or has_method(source, "set_epoch")
    if kind_of(pipe) is Kind.ITEM and is_built_in(pipe):
        return traits_of(pipe).takes_rng
    if isinstance(pipe, Mixer):
        return pipe.seed is None
    if isinstance(pipe, MaxTokenBucketizer):
        return pipe.shuffles
    if has_method(pipe, "set_shuffle"):
        return bool(getattr(pipe, "_enabled", True))
    return has_method(pipe, "set_seed") or has_method(pipe, "set_epoch")


def is_shuffled(root: IterPipe) -> bool:
    """Whether the samples are known to come in another order in each epoch."""
    return any(varies(stage) and kind_of(stage) is not Kind.ITEM for stage in walk(root))
