"""Stages that reshape, group, branch and mix items."""

from datapipes.iter.shaping.branching import Demultiplexer, Forker, RoundRobinDemultiplexer, UnZipper
from datapipes.iter.shaping.caching import InMemoryCacheHolder
from datapipes.iter.shaping.columns import Dropper, Flattener, IndexAdder, Rows2Columnar, Slicer
from datapipes.iter.shaping.expanding import BatchMapper, Repeater, Sampler, ShuffledFlatMapper
from datapipes.iter.shaping.grouping import BucketBatcher, Grouper, InBatchShuffler, MaxTokenBucketizer
from datapipes.iter.shaping.joining import (
    IterKeyZipper,
    MapKeyZipper,
    Multiplexer,
    MultiplexerLongest,
    ZipperLongest,
)
from datapipes.iter.shaping.mixing import SampleMultiplexer, mix
from datapipes.iter.shaping.overlapping import BatchAsyncMapper, ThreadPoolMapper
from datapipes.iter.shaping.packing import Packer
from datapipes.iter.shaping.padding import pad_collate
from datapipes.iter.shaping.splitting import RandomSplitter

__all__ = [
    "BatchAsyncMapper",
    "BatchMapper",
    "BucketBatcher",
    "Demultiplexer",
    "Dropper",
    "Flattener",
    "Forker",
    "Grouper",
    "InBatchShuffler",
    "InMemoryCacheHolder",
    "IndexAdder",
    "IterKeyZipper",
    "MapKeyZipper",
    "MaxTokenBucketizer",
    "Multiplexer",
    "MultiplexerLongest",
    "Packer",
    "RandomSplitter",
    "Repeater",
    "RoundRobinDemultiplexer",
    "Rows2Columnar",
    "SampleMultiplexer",
    "Sampler",
    "ShuffledFlatMapper",
    "Slicer",
    "ThreadPoolMapper",
    "UnZipper",
    "ZipperLongest",
    "mix",
    "pad_collate",
]
