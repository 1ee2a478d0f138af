"""Stages that list, open and parse files."""

from datapipes.iter.readers.csv_files import CSVDictParser, CSVParser
from datapipes.iter.readers.huggingface import HuggingFaceHubReader
from datapipes.iter.readers.json_files import JsonLinesParser, JsonParser
from datapipes.iter.readers.lines import LineReader, ParagraphAggregator
from datapipes.iter.readers.listing import FileLister, ShardExpander
from datapipes.iter.readers.opening import FileOpener, HashChecker, StreamReader
from datapipes.iter.readers.parquet import ParquetReader, RowGroupLister
from datapipes.iter.readers.retired import (
    AISFileLister,
    AISFileLoader,
    DataFrameMaker,
    GDriveReader,
    IoPathFileLister,
    IoPathFileOpener,
    IoPathSaver,
    ParquetDataFrameLoader,
)
from datapipes.iter.readers.tfrecord import TFRecordExample, TFRecordExampleSpec, TFRecordLoader

__all__ = [
    "AISFileLister",
    "AISFileLoader",
    "CSVDictParser",
    "CSVParser",
    "DataFrameMaker",
    "FileLister",
    "FileOpener",
    "GDriveReader",
    "HashChecker",
    "HuggingFaceHubReader",
    "IoPathFileLister",
    "IoPathFileOpener",
    "IoPathSaver",
    "JsonLinesParser",
    "JsonParser",
    "LineReader",
    "ParagraphAggregator",
    "ParquetDataFrameLoader",
    "ParquetReader",
    "RowGroupLister",
    "ShardExpander",
    "StreamReader",
    "TFRecordExample",
    "TFRecordExampleSpec",
    "TFRecordLoader",
]
