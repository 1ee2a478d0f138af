"""Finding the stages that make a stream differ from one epoch to the next."""

from __future__ import annotations

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from datapipes._core.base import has_method, kind_of, traits_of
from datapipes._core.graph import is_built_in, walk
from datapipes._core.traits import Kind
from datapipes._samples.holdings import own_attributes
from datapipes._sources.tables import is_instance
from datapipes._sources.wrappers import IterableWrapper
from datapipes._stages.batch.grouping import MaxTokenBucketizer
from datapipes._stages.combine.mixing import Mixer
from datapipes._torch_shim import IterPipe

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def varies(pipe: IterPipe) -> bool:
    """Whether this one stage, ours or not, takes a seed or an epoch from the loader and acts on it."""
    if isinstance(pipe, IterableWrapper):
        return isinstance(pipe.iterable, _RANDOM_SAMPLERS) or has_method(pipe.iterable, "set_epoch")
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
    """Whether the samples are known to come in a random order. Taking an epoch does not show that."""
    return any(map(_shuffles, walk(root)))


def _shuffles(stage: IterPipe) -> bool:
    if isinstance(stage, IterableWrapper):
        return _is_random(stage.iterable)
    takes_seed = has_method(stage, "set_shuffle") or has_method(stage, "set_seed")
    return varies(stage) and kind_of(stage) is not Kind.ITEM and (takes_seed or is_built_in(stage))


def _is_random(source: object) -> bool:
    """A random sampler or a shuffled Hugging Face stream, also inside a batch sampler or another stream."""
    held = own_attributes(source)
    if isinstance(source, _RANDOM_SAMPLERS) or held.get("shuffle") is True:  # as in `DistributedSampler`
        return True
    if is_instance(source, "datasets.iterable_dataset", "BufferShuffledExamplesIterable"):
        return True
    inner = [held.get(name) for name in ("sampler", "batch_sampler", "_ex_iterable", "ex_iterable")]
    return any(_is_random(each) for each in [*inner, *held.get("ex_iterables", ())] if each is not None)
