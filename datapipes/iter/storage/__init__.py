"""Stages for archives, remote stores, caches and writing."""

from datapipes.iter.storage.archives import RarArchiveLoader, TarArchiveLoader, ZipArchiveLoader
from datapipes.iter.storage.caching import EndOnDiskCacheHolder, OnDiskCacheHolder
from datapipes.iter.storage.compression import Bz2FileLoader, Decompressor, Extractor, XzFileLoader
from datapipes.iter.storage.decoding import RoutedDecoder, SampleDecoder
from datapipes.iter.storage.http import HttpReader, OnlineReader
from datapipes.iter.storage.remote import (
    FSSpecFileLister,
    FSSpecFileOpener,
    FSSpecSaver,
    S3FileLister,
    S3FileLoader,
)
from datapipes.iter.storage.samples import WebDataset
from datapipes.iter.storage.saving import Saver, write_tar_shards

__all__ = [
    "Bz2FileLoader",
    "Decompressor",
    "EndOnDiskCacheHolder",
    "Extractor",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FSSpecSaver",
    "HttpReader",
    "OnDiskCacheHolder",
    "OnlineReader",
    "RarArchiveLoader",
    "RoutedDecoder",
    "S3FileLister",
    "S3FileLoader",
    "SampleDecoder",
    "Saver",
    "TarArchiveLoader",
    "WebDataset",
    "XzFileLoader",
    "ZipArchiveLoader",
    "write_tar_shards",
]
