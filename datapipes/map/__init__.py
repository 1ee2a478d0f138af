"""Pipes that are looked up by index."""

from datapipes._core.pipe import MapDataPipe
from datapipes.map.sources import IterToMapConverter, SequenceWrapper
from datapipes.map.stages import Batcher, Concater, InMemoryCacheHolder, Mapper, Shuffler, UnZipper, Zipper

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
