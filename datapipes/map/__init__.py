"""Pipes that are looked up by index."""

from datapipes._core.pipe import MapDataPipe
from datapipes._sources.lookup import IterToMapConverter, SequenceWrapper
from datapipes._stages.lookup import (
    Batcher,
    Concater,
    InMemoryCacheHolder,
    Mapper,
    Shuffler,
    UnZipper,
    Zipper,
)

__all__ = [
    "Batcher",
    "Concater",
    "InMemoryCacheHolder",
    "IterToMapConverter",
    "MapDataPipe",
    "Mapper",
    "SequenceWrapper",
    "Shuffler",
    "UnZipper",
    "Zipper",
]
