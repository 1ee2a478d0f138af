"""Pipes that are read in order."""

from datapipes._core.pipe import IterDataPipe
from datapipes.iter import readers, shaping, storage
from datapipes.iter.batching import Batcher, Collator, UnBatcher
from datapipes.iter.combining import Concater, Cycler, Zipper
from datapipes.iter.counting import Enumerator, Header, LengthSetter
from datapipes.iter.devices import DeviceMover, PinMemory
from datapipes.iter.mapping import Filter, FlatMapper, Mapper, RandomMapper
from datapipes.iter.prefetching import Prefetcher
from datapipes.iter.readers import *  # noqa: F403
from datapipes.iter.shaping import *  # noqa: F403
from datapipes.iter.sharding import ShardingFilter, ShardingRoundRobinDispatcher
from datapipes.iter.shuffling import Shuffler
from datapipes.iter.sources import IterableWrapper, MapToIterConverter
from datapipes.iter.storage import *  # noqa: F403
from datapipes.iter.util.distributed import FullSync

__all__ = [
    "Batcher",
    "Collator",
    "Concater",
    "Cycler",
    "DeviceMover",
    "Enumerator",
    "Filter",
    "FlatMapper",
    "FullSync",
    "Header",
    "IterDataPipe",
    "IterableWrapper",
    "LengthSetter",
    "MapToIterConverter",
    "Mapper",
    "PinMemory",
    "Prefetcher",
    "RandomMapper",
    "ShardingFilter",
    "ShardingRoundRobinDispatcher",
    "Shuffler",
    "UnBatcher",
    "Zipper",
]
__all__ += readers.__all__
__all__ += shaping.__all__
__all__ += storage.__all__
