"""The module paths of torchdata 0.9 and of our first release that have no file of their own."""

from __future__ import annotations

# torchdata's classes had longer names in their modules than in their packages, such as `HeaderIterDataPipe`.
LONG_ENDINGS = ("IterDataPipe", "MapDataPipe", "DataPipe")
RENAMED = {
    "HTTPReaderIterDataPipe": "HttpReader",
    "FlattenIterDataPipe": "Flattener",
    "SliceIterDataPipe": "Slicer",
    "ParquetDFLoaderIterDataPipe": "ParquetDataFrameLoader",
}

# For each path: the module that has taken over, and the exported names that the path had.
TABLE = {
    # torchdata 0.9
    "dataloader2.communication": ("dataloader2", ""),
    "dataloader2.communication.eventloop": ("dataloader2", ""),
    "dataloader2.communication.iter": ("dataloader2", ""),
    "dataloader2.communication.map": ("dataloader2", ""),
    "dataloader2.communication.messages": ("dataloader2", ""),
    "dataloader2.communication.protocol": ("dataloader2", ""),
    "dataloader2.communication.queue": ("dataloader2", ""),
    "dataloader2.error": ("dataloader2", "PauseIteration"),
    "dataloader2.graph.settings": ("dataloader2.graph", "set_datapipes_seed set_graph_random_seed"),
    "dataloader2.graph.utils": ("dataloader2.graph", "find_dps list_dps replace_dp remove_dp"),
    "dataloader2.random.distributed": ("dataloader2.random", "dist_share_seed"),
    "dataloader2.random.seed_generator": ("dataloader2.random", "SeedGenerator"),
    "dataloader2.reading_service": (
        "dataloader2",
        "ReadingServiceInterface CheckpointableReadingServiceInterface "
        "PrototypeMultiProcessingReadingService InProcessReadingService MultiProcessingReadingService "
        "DistributedReadingService SequentialReadingService",
    ),
    "dataloader2.shuffle_spec": ("dataloader2", "ShuffleSpec"),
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
    # Our first release
    "datapipes.iter.batching": ("datapipes._stages.batch.batching", "Batcher UnBatcher Collator"),
    "datapipes.iter.combining": ("datapipes._stages.combine.combining", "Zipper Concater Cycler"),
    "datapipes.iter.counting": ("datapipes._stages.order.counting", "Header Enumerator LengthSetter"),
    "datapipes.iter.devices": ("datapipes._stages.device.transfer", "PinMemory DeviceMover"),
    "datapipes.iter.mapping": (
        "datapipes._stages.transform.mapping",
        "Mapper RandomMapper Filter FlatMapper",
    ),
    "datapipes.iter.prefetching": ("datapipes._stages.device.prefetching", "Prefetcher"),
    "datapipes.iter.readers": (
        "datapipes.iter",
        "CSVDictParser CSVParser HuggingFaceHubReader JsonLinesParser JsonParser LineReader "
        "ParagraphAggregator FileLister ShardExpander FileOpener HashChecker StreamReader ParquetReader "
        "RowGroupLister AISFileLister AISFileLoader DataFrameMaker GDriveReader IoPathFileLister "
        "IoPathFileOpener IoPathSaver ParquetDataFrameLoader TFRecordExample TFRecordExampleSpec "
        "TFRecordLoader",
    ),
    "datapipes.iter.readers.crc32c": ("datapipes._formats.tfrecord", ""),
    "datapipes.iter.readers.csv_files": ("datapipes._stages.files.csv_files", "CSVParser CSVDictParser"),
    "datapipes.iter.readers.delimiters": ("datapipes._formats.delimiters", ""),
    "datapipes.iter.readers.huggingface": ("datapipes._sources.huggingface", "HuggingFaceHubReader"),
    "datapipes.iter.readers.json_files": ("datapipes._stages.files.json_files", "JsonParser JsonLinesParser"),
    "datapipes.iter.readers.lines": ("datapipes._stages.files.lines", "LineReader ParagraphAggregator"),
    "datapipes.iter.readers.listing": ("datapipes._sources.listing", "FileLister ShardExpander"),
    "datapipes.iter.readers.local_file": ("datapipes._store.local_file", ""),
    "datapipes.iter.readers.opening": (
        "datapipes._stages.files.opening",
        "FileOpener StreamReader HashChecker",
    ),
    "datapipes.iter.readers.parquet": ("datapipes._stages.files.parquet", "RowGroupLister ParquetReader"),
    "datapipes.iter.readers.retired": (
        "datapipes._torchdata.retired",
        "DataFrameMaker ParquetDataFrameLoader AISFileLister AISFileLoader IoPathFileLister "
        "IoPathFileOpener IoPathSaver GDriveReader",
    ),
    "datapipes.iter.readers.streaming": ("datapipes._store.items", ""),
    "datapipes.iter.readers.tf_example": ("datapipes._formats.tf_example", ""),
    "datapipes.iter.readers.tfrecord": (
        "datapipes._stages.files.tfrecord",
        "TFRecordExample TFRecordExampleSpec TFRecordLoader",
    ),
    "datapipes.iter.shaping": (
        "datapipes.iter",
        "Demultiplexer Forker RoundRobinDemultiplexer UnZipper InMemoryCacheHolder Dropper Flattener "
        "IndexAdder Rows2Columnar Slicer BatchMapper Repeater Sampler ShuffledFlatMapper BucketBatcher "
        "Grouper InBatchShuffler MaxTokenBucketizer IterKeyZipper MapKeyZipper Multiplexer "
        "MultiplexerLongest ZipperLongest SampleMultiplexer mix BatchAsyncMapper ThreadPoolMapper Packer "
        "pad_collate RandomSplitter",
    ),
    "datapipes.iter.shaping.branching": (
        "datapipes._stages.combine.branching",
        "Forker Demultiplexer RoundRobinDemultiplexer UnZipper",
    ),
    "datapipes.iter.shaping.caching": ("datapipes._stages.cache.memory", "InMemoryCacheHolder"),
    "datapipes.iter.shaping.columns": (
        "datapipes._stages.transform.columns",
        "Dropper Slicer Flattener Rows2Columnar IndexAdder",
    ),
    "datapipes.iter.shaping.expanding": (
        "datapipes._stages.transform.expanding",
        "Repeater BatchMapper ShuffledFlatMapper Sampler",
    ),
    "datapipes.iter.shaping.grouping": (
        "datapipes._stages.batch.grouping",
        "InBatchShuffler BucketBatcher MaxTokenBucketizer Grouper",
    ),
    "datapipes.iter.shaping.joining": (
        "datapipes._stages.combine.joining",
        "Multiplexer MultiplexerLongest ZipperLongest MapKeyZipper IterKeyZipper",
    ),
    "datapipes.iter.shaping.mixing": ("datapipes._stages.combine.mixing", "mix SampleMultiplexer"),
    "datapipes.iter.shaping.overlapping": (
        "datapipes._stages.transform.concurrent",
        "ThreadPoolMapper BatchAsyncMapper",
    ),
    "datapipes.iter.shaping.packing": ("datapipes._stages.tokens.packing", "Packer"),
    "datapipes.iter.shaping.padding": ("datapipes._stages.batch.padding", "pad_collate"),
    "datapipes.iter.shaping.splitting": ("datapipes._stages.order.splitting", "RandomSplitter"),
    "datapipes.iter.sharding": (
        "datapipes._stages.shard.sharding",
        "ShardingFilter ShardingRoundRobinDispatcher",
    ),
    "datapipes.iter.shuffling": ("datapipes._stages.order.shuffling", "Shuffler"),
    "datapipes.iter.sources": ("datapipes._sources.wrappers", "IterableWrapper MapToIterConverter"),
    "datapipes.iter.storage": (
        "datapipes.iter",
        "RarArchiveLoader TarArchiveLoader ZipArchiveLoader EndOnDiskCacheHolder OnDiskCacheHolder "
        "Bz2FileLoader Decompressor Extractor XzFileLoader RoutedDecoder SampleDecoder HttpReader "
        "OnlineReader FSSpecFileLister FSSpecFileOpener FSSpecSaver S3FileLister S3FileLoader WebDataset "
        "Saver write_tar_shards",
    ),
    "datapipes.iter.storage.archives": (
        "datapipes._stages.files.archives",
        "TarArchiveLoader ZipArchiveLoader RarArchiveLoader",
    ),
    "datapipes.iter.storage.caching": (
        "datapipes._stages.cache.disk",
        "OnDiskCacheHolder EndOnDiskCacheHolder",
    ),
    "datapipes.iter.storage.compression": (
        "datapipes._stages.files.compression",
        "Decompressor Extractor Bz2FileLoader XzFileLoader",
    ),
    "datapipes.iter.storage.decoding": ("datapipes._stages.files.decoding", "SampleDecoder RoutedDecoder"),
    "datapipes.iter.storage.http": ("datapipes._stages.files.http", "HttpReader OnlineReader"),
    "datapipes.iter.storage.remote": (
        "datapipes._stages.files.remote",
        "FSSpecFileLister FSSpecFileOpener FSSpecSaver S3FileLister S3FileLoader",
    ),
    "datapipes.iter.storage.samples": ("datapipes._stages.files.samples", "WebDataset"),
    "datapipes.iter.storage.saving": ("datapipes._stages.files.saving", "Saver write_tar_shards"),
    "datapipes.map.sources": ("datapipes._sources.lookup", "SequenceWrapper IterToMapConverter"),
    "datapipes.map.stages": (
        "datapipes._stages.lookup",
        "Mapper Batcher Concater Zipper UnZipper InMemoryCacheHolder Shuffler",
    ),
    "datapipes.utils.drawing": ("datapipes._plan.drawing", "to_graph"),
    "datapipes.utils.pinning": ("datapipes._samples.pinning", "pin_memory_fn"),
    "datapipes.utils.streams": ("datapipes._store.streams", "StreamWrapper janitor"),
}
