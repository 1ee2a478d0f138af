"""Names of torchdata 0.9 that were bound to projects which have ended. Each says what replaces it."""

from __future__ import annotations

from typing import Any, NoReturn

from datapipes._core.pipe import IterDataPipe


def retired(name: str, needed: str, replacement: str) -> NoReturn:
    """Raise the one error of all retired names."""
    raise NotImplementedError(
        f"{name} is retired: it needed {needed}, which is no longer kept up. Use {replacement}."
    )


class DataFrameMaker(IterDataPipe[Any]):
    """Retired. Use batch(n).map(pyarrow.RecordBatch.from_pylist)."""

    def __init__(
        self,
        source_dp: Any,
        dataframe_size: int = 1000,
        dtype: Any = None,
        dtype_generator: Any = None,
        columns: Any = None,
        device: str = "",
    ) -> None:
        retired("DataFrameMaker (dataframe)", "torcharrow", "batch(n).map(pyarrow.RecordBatch.from_pylist)")


class ParquetDataFrameLoader(IterDataPipe[Any]):
    """Retired. Use read_parquet(batch_size=n)."""

    def __init__(
        self,
        source_dp: Any,
        dtype: Any = None,
        columns: Any = None,
        device: str = "",
        use_threads: bool = False,
    ) -> None:
        retired("ParquetDataFrameLoader (load_parquet_as_df)", "torcharrow", "read_parquet(batch_size=n)")


class AISFileLister(IterDataPipe[Any]):
    """Retired. Use aistore.pytorch or list_files_by_s3()."""

    def __init__(self, source_datapipe: Any, url: str, length: int = -1) -> None:
        retired(
            "AISFileLister (list_files_by_ais)", "aistore.client", "aistore.pytorch or list_files_by_s3()"
        )


class AISFileLoader(IterDataPipe[Any]):
    """Retired. Use aistore.pytorch or load_files_by_s3()."""

    def __init__(self, source_datapipe: Any, url: str, length: int = -1) -> None:
        retired(
            "AISFileLoader (load_files_by_ais)", "aistore.client", "aistore.pytorch or load_files_by_s3()"
        )


class IoPathFileLister(IterDataPipe[Any]):
    """Retired. Use list_files_by_fsspec()."""

    def __init__(self, root: Any, masks: Any = "", *, pathmgr: Any = None, handler: Any = None) -> None:
        retired("IoPathFileLister (list_files_by_iopath)", "iopath", "list_files_by_fsspec()")


class IoPathFileOpener(IterDataPipe[Any]):
    """Retired. Use open_files_by_fsspec()."""

    def __init__(
        self, source_datapipe: Any, mode: str = "r", pathmgr: Any = None, handler: Any = None
    ) -> None:
        retired("IoPathFileOpener (open_files_by_iopath)", "iopath", "open_files_by_fsspec()")


class IoPathSaver(IterDataPipe[Any]):
    """Retired. Use save_by_fsspec()."""

    def __init__(
        self,
        source_datapipe: Any,
        mode: str = "w",
        filepath_fn: Any = None,
        *,
        pathmgr: Any = None,
        handler: Any = None,
    ) -> None:
        retired("IoPathSaver (save_by_iopath)", "iopath", "save_by_fsspec()")


class GDriveReader(IterDataPipe[Any]):
    """Retired. Use the gdown package and then open_files()."""

    def __init__(
        self,
        source_datapipe: Any,
        *,
        timeout: float | None = None,
        skip_on_error: bool = False,
        **kwargs: Any,
    ) -> None:
        retired(
            "GDriveReader (read_from_gdrive)",
            "Google Drive's old download page",
            "the gdown package and then open_files()",
        )
