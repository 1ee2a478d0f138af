"""The module paths of torchdata 0.9 that have no file of their own."""

from __future__ import annotations

# torchdata's classes had longer names in their modules than in their packages, such as `HeaderIterDataPipe`.
LONG_ENDINGS = ("IterDataPipe", "MapDataPipe", "DataPipe")
RENAMED = {
    "HTTPReaderIterDataPipe": "HttpReader",
    "FlattenIterDataPipe": "Flattener",
    "SliceIterDataPipe": "Slicer",
    "ParquetDFLoaderIterDataPipe": "ParquetDataFrameLoader",
}

# The method forms that 0.9 added to torch's pipes.
METHODS = """
    add_index async_map_batches bucketbatch check_hash cycle decompress drop end_caching enumerate extract
    flatmap flatten fullsync header in_batch_shuffle in_memory_cache lines_to_paragraphs list_files_by_fsspec
    list_files_by_s3 load_files_by_s3 load_from_bz2 load_from_rar load_from_tar load_from_tfrecord
    load_from_xz load_from_zip map_batches max_token_bucketize mux_longest on_disk_cache open_files_by_fsspec
    parse_csv parse_csv_as_dict parse_json_files pin_memory prefetch random_split read_from_gdrive
    read_from_http read_from_remote readlines repeat round_robin_demux rows2columnar save_by_fsspec
    save_to_disk set_length shard_expand sharding_round_robin_dispatch shuffled_flatmap slice threadpool_map
    to_iter_datapipe to_map_datapipe unzip webdataset zip_longest zip_with_iter zip_with_map
"""

# For each path: the module that has taken over, and the exported names that the path had.
TABLE = {
    "dataloader2.graph.settings": ("dataloader2.graph", "set_datapipes_seed set_graph_random_seed"),
    "dataloader2.graph.utils": ("dataloader2.graph", "find_dps list_dps replace_dp remove_dp"),
    "dataloader2.random.distributed": ("dataloader2.random", "dist_share_seed"),
    "dataloader2.random.seed_generator": ("dataloader2.random", "SeedGenerator"),
    "dataloader2.utils.dispatch": ("dataloader2.utils", ""),
    "dataloader2.utils.worker": ("dataloader2.utils", "WorkerInfo process_init_fn process_reset_fn"),
    "datapipes.iter.load": ("datapipes.iter", ""),
    "datapipes.iter.load.aisio": ("datapipes.iter", "AISFileListerIterDataPipe AISFileLoaderIterDataPipe"),
    "datapipes.iter.load.fsspec": (
        "datapipes.iter",
        "FSSpecFileListerIterDataPipe FSSpecFileOpenerIterDataPipe FSSpecSaverIterDataPipe",
    ),
    "datapipes.iter.load.huggingface": ("datapipes.iter", "HuggingFaceHubReaderIterDataPipe"),
    "datapipes.iter.load.iopath": (
        "datapipes.iter",
        "IoPathFileListerIterDataPipe IoPathFileOpenerIterDataPipe IoPathSaverIterDataPipe",
    ),
    "datapipes.iter.load.online": (
        "datapipes.iter",
        "HTTPReaderIterDataPipe GDriveReaderDataPipe OnlineReaderIterDataPipe",
    ),
    "datapipes.iter.load.s3io": ("datapipes.iter", "S3FileListerIterDataPipe S3FileLoaderIterDataPipe"),
    "datapipes.iter.transform": ("datapipes.iter", ""),
    "datapipes.iter.transform.bucketbatcher": (
        "datapipes.iter",
        "InBatchShufflerIterDataPipe BucketBatcherIterDataPipe MaxTokenBucketizerIterDataPipe",
    ),
    "datapipes.iter.transform.callable": (
        "datapipes.iter",
        "BatchMapperIterDataPipe FlatMapperIterDataPipe ShuffledFlatMapperIterDataPipe "
        "DropperIterDataPipe SliceIterDataPipe FlattenIterDataPipe BatchAsyncMapperIterDataPipe "
        "ThreadPoolMapperIterDataPipe",
    ),
    "datapipes.iter.util.bz2fileloader": ("datapipes.iter", "Bz2FileLoaderIterDataPipe"),
    "datapipes.iter.util.cacheholder": (
        "datapipes.iter",
        "InMemoryCacheHolderIterDataPipe OnDiskCacheHolderIterDataPipe EndOnDiskCacheHolderIterDataPipe",
    ),
    "datapipes.iter.util.combining": (
        "datapipes.iter",
        "IterKeyZipperIterDataPipe MapKeyZipperIterDataPipe RoundRobinDemultiplexerIterDataPipe "
        "UnZipperIterDataPipe",
    ),
    "datapipes.iter.util.converter": ("datapipes.map", "IterToMapConverterMapDataPipe"),
    "datapipes.iter.util.cycler": ("datapipes.iter", "CyclerIterDataPipe RepeaterIterDataPipe"),
    "datapipes.iter.util.dataframemaker": (
        "datapipes.iter",
        "DataFrameMakerIterDataPipe ParquetDFLoaderIterDataPipe",
    ),
    "datapipes.iter.util.decompressor": (
        "datapipes._stages.files.compression",
        "CompressionType DecompressorIterDataPipe ExtractorIterDataPipe",
    ),
    "datapipes.iter.util.hashchecker": ("datapipes.iter", "HashCheckerIterDataPipe"),
    "datapipes.iter.util.header": ("datapipes.iter", "HeaderIterDataPipe LengthSetterIterDataPipe"),
    "datapipes.iter.util.indexadder": ("datapipes.iter", "EnumeratorIterDataPipe IndexAdderIterDataPipe"),
    "datapipes.iter.util.jsonparser": ("datapipes.iter", "JsonParserIterDataPipe"),
    "datapipes.iter.util.mux_longest": ("datapipes.iter", "MultiplexerLongestIterDataPipe"),
    "datapipes.iter.util.paragraphaggregator": ("datapipes.iter", "ParagraphAggregatorIterDataPipe"),
    "datapipes.iter.util.plain_text_reader": (
        "datapipes.iter",
        "LineReaderIterDataPipe CSVParserIterDataPipe CSVDictParserIterDataPipe",
    ),
    "datapipes.iter.util.prefetcher": ("datapipes.iter", "PrefetcherIterDataPipe PinMemoryIterDataPipe"),
    "datapipes.iter.util.protobuf_template": ("datapipes.iter", ""),
    "datapipes.iter.util.randomsplitter": ("datapipes.iter", "RandomSplitterIterDataPipe"),
    "datapipes.iter.util.rararchiveloader": ("datapipes.iter", "RarArchiveLoaderIterDataPipe"),
    "datapipes.iter.util.rows2columnar": ("datapipes.iter", "Rows2ColumnarIterDataPipe"),
    "datapipes.iter.util.samplemultiplexer": ("datapipes.iter", "SampleMultiplexerDataPipe"),
    "datapipes.iter.util.saver": ("datapipes.iter", "SaverIterDataPipe"),
    "datapipes.iter.util.shardexpander": ("datapipes.iter", "ShardExpanderIterDataPipe"),
    "datapipes.iter.util.sharding": ("datapipes.iter", "ShardingRoundRobinDispatcherIterDataPipe"),
    "datapipes.iter.util.tararchiveloader": ("datapipes.iter", "TarArchiveLoaderIterDataPipe"),
    "datapipes.iter.util.tfrecordloader": (
        "datapipes.iter",
        "TFRecordExampleSpec TFRecordExample TFRecordLoaderIterDataPipe",
    ),
    "datapipes.iter.util.webdataset": ("datapipes.iter", "WebDatasetIterDataPipe"),
    "datapipes.iter.util.xzfileloader": ("datapipes.iter", "XzFileLoaderIterDataPipe"),
    "datapipes.iter.util.zip_longest": ("datapipes.iter", "ZipperLongestIterDataPipe"),
    "datapipes.iter.util.ziparchiveloader": ("datapipes.iter", "ZipArchiveLoaderIterDataPipe"),
    "datapipes.map.load": ("datapipes.map", ""),
    "datapipes.map.load.transform": ("datapipes.map", ""),
    "datapipes.map.transform": ("datapipes.map", ""),
    "datapipes.map.util": ("datapipes.map", ""),
    "datapipes.map.util.cacheholder": ("datapipes.map", "InMemoryCacheHolderMapDataPipe"),
    "datapipes.map.util.converter": ("datapipes.iter", "MapToIterConverterIterDataPipe"),
    "datapipes.map.util.unzipper": ("datapipes.map", "UnZipperMapDataPipe"),
    "datapipes.utils.common": ("datapipes._store.streams", "validate_pathname_binary_tuple"),
    "datapipes.utils.janitor": ("datapipes.utils", "janitor"),
    "datapipes.utils.pin_memory": ("datapipes.utils", "pin_memory_fn"),
}
