"""Pipes that are read in order."""

from datapipes._core.pipe import IterDataPipe
from datapipes._sources.huggingface import HuggingFaceHubReader
from datapipes._sources.image_folder import ImageFolderSource
from datapipes._sources.indexed.csv_source import CsvSource
from datapipes._sources.indexed.files import FileSource
from datapipes._sources.indexed.jsonl import JsonlSource
from datapipes._sources.indexed.mds import MdsSource
from datapipes._sources.indexed.parquet import ParquetSource
from datapipes._sources.indexed.tar import TarSource
from datapipes._sources.indexed.tokens import TokenSource
from datapipes._sources.listing import FileLister, ShardExpander
from datapipes._sources.wrappers import IterableWrapper, MapToIterConverter
from datapipes._stages.audio import AudioDecoder
from datapipes._stages.batch.batching import Batcher, Collator, UnBatcher
from datapipes._stages.batch.by_key import Grouper
from datapipes._stages.batch.grouping import BucketBatcher, InBatchShuffler, MaxTokenBucketizer
from datapipes._stages.batch.padding import pad_collate
from datapipes._stages.cache.disk import EndOnDiskCacheHolder, OnDiskCacheHolder
from datapipes._stages.cache.items import CacheHolder
from datapipes._stages.cache.memory import InMemoryCacheHolder
from datapipes._stages.combine.blending import blend
from datapipes._stages.combine.branching import Demultiplexer, Forker, RoundRobinDemultiplexer, UnZipper
from datapipes._stages.combine.combining import Concater, Cycler, Zipper
from datapipes._stages.combine.joining import (
    IterKeyZipper,
    MapKeyZipper,
    Multiplexer,
    MultiplexerLongest,
    ZipperLongest,
)
from datapipes._stages.combine.mixing import SampleMultiplexer, mix
from datapipes._stages.device.prefetching import Prefetcher
from datapipes._stages.device.transfer import DeviceMover, PinMemory
from datapipes._stages.files.archives import RarArchiveLoader, TarArchiveLoader, ZipArchiveLoader
from datapipes._stages.files.compression import Bz2FileLoader, Decompressor, Extractor, XzFileLoader
from datapipes._stages.files.csv_files import CSVDictParser, CSVParser
from datapipes._stages.files.decoding import RoutedDecoder, SampleDecoder
from datapipes._stages.files.http import HttpReader, OnlineReader
from datapipes._stages.files.json_files import JsonLinesParser, JsonParser
from datapipes._stages.files.lines import LineReader, ParagraphAggregator
from datapipes._stages.files.opening import FileOpener, HashChecker, StreamReader
from datapipes._stages.files.parquet import ParquetReader, RowGroupLister
from datapipes._stages.files.remote import (
    FSSpecFileLister,
    FSSpecFileOpener,
    FSSpecSaver,
    S3FileLister,
    S3FileLoader,
)
from datapipes._stages.files.samples import WebDataset
from datapipes._stages.files.saving import Saver, write_tar_shards
from datapipes._stages.files.tfrecord import TFRecordExample, TFRecordExampleSpec, TFRecordLoader
from datapipes._stages.images.decoding import ImageCropper, ImageDecoder
from datapipes._stages.images.normalizing import ImageNormalizer
from datapipes._stages.order.counting import Enumerator, Header, LengthSetter
from datapipes._stages.order.shuffling import Shuffler
from datapipes._stages.order.splitting import RandomSplitter
from datapipes._stages.shard.fullsync import FullSync
from datapipes._stages.shard.sharding import ShardingFilter, ShardingRoundRobinDispatcher
from datapipes._stages.sized.batching import SizeBatcher
from datapipes._stages.tokens.indexed_packing import IndexedPacker
from datapipes._stages.tokens.packing import Packer
from datapipes._stages.tokens.rows import cumulative_lengths
from datapipes._stages.tokens.tokenizing import TextTokenizer
from datapipes._stages.tokens.writing import write_tokens
from datapipes._stages.transform.columns import Dropper, Flattener, IndexAdder, Rows2Columnar, Slicer
from datapipes._stages.transform.concurrent import BatchAsyncMapper, ThreadPoolMapper
from datapipes._stages.transform.expanding import BatchMapper, Repeater, Sampler, ShuffledFlatMapper
from datapipes._stages.transform.mapping import Filter, FlatMapper, Mapper, RandomMapper
from datapipes._stages.video import VideoDecoder
from datapipes._torchdata.retired import (
    AISFileLister,
    AISFileLoader,
    DataFrameMaker,
    GDriveReader,
    IoPathFileLister,
    IoPathFileOpener,
    IoPathSaver,
    ParquetDataFrameLoader,
)

__all__ = [
    "AISFileLister",
    "AISFileLoader",
    "AudioDecoder",
    "BatchAsyncMapper",
    "BatchMapper",
    "Batcher",
    "BucketBatcher",
    "Bz2FileLoader",
    "CSVDictParser",
    "CSVParser",
    "CacheHolder",
    "Collator",
    "Concater",
    "CsvSource",
    "Cycler",
    "DataFrameMaker",
    "Decompressor",
    "Demultiplexer",
    "DeviceMover",
    "Dropper",
    "EndOnDiskCacheHolder",
    "Enumerator",
    "Extractor",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FSSpecSaver",
    "FileLister",
    "FileOpener",
    "FileSource",
    "Filter",
    "FlatMapper",
    "Flattener",
    "Forker",
    "FullSync",
    "GDriveReader",
    "Grouper",
    "HashChecker",
    "Header",
    "HttpReader",
    "HuggingFaceHubReader",
    "ImageCropper",
    "ImageDecoder",
    "ImageFolderSource",
    "ImageNormalizer",
    "InBatchShuffler",
    "InMemoryCacheHolder",
    "IndexAdder",
    "IndexedPacker",
    "IoPathFileLister",
    "IoPathFileOpener",
    "IoPathSaver",
    "IterDataPipe",
    "IterKeyZipper",
    "IterableWrapper",
    "JsonLinesParser",
    "JsonParser",
    "JsonlSource",
    "LengthSetter",
    "LineReader",
    "MapKeyZipper",
    "MapToIterConverter",
    "Mapper",
    "MaxTokenBucketizer",
    "MdsSource",
    "Multiplexer",
    "MultiplexerLongest",
    "OnDiskCacheHolder",
    "OnlineReader",
    "Packer",
    "ParagraphAggregator",
    "ParquetDataFrameLoader",
    "ParquetReader",
    "ParquetSource",
    "PinMemory",
    "Prefetcher",
    "RandomMapper",
    "RandomSplitter",
    "RarArchiveLoader",
    "Repeater",
    "RoundRobinDemultiplexer",
    "RoutedDecoder",
    "RowGroupLister",
    "Rows2Columnar",
    "S3FileLister",
    "S3FileLoader",
    "SampleDecoder",
    "SampleMultiplexer",
    "Sampler",
    "Saver",
    "ShardExpander",
    "ShardingFilter",
    "ShardingRoundRobinDispatcher",
    "ShuffledFlatMapper",
    "Shuffler",
    "SizeBatcher",
    "Slicer",
    "StreamReader",
    "TFRecordExample",
    "TFRecordExampleSpec",
    "TFRecordLoader",
    "TarArchiveLoader",
    "TarSource",
    "TextTokenizer",
    "ThreadPoolMapper",
    "TokenSource",
    "UnBatcher",
    "UnZipper",
    "VideoDecoder",
    "WebDataset",
    "XzFileLoader",
    "ZipArchiveLoader",
    "Zipper",
    "ZipperLongest",
    "blend",
    "cumulative_lengths",
    "mix",
    "pad_collate",
    "write_tar_shards",
    "write_tokens",
]
