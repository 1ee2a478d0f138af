"""Names of torchdata 0.9 that were bound to projects which have ended. Each says what replaces it.

A class here keeps its old signature, so that an old call gets that answer and not a `TypeError`.
"""

from __future__ import annotations

from typing import Any, NoReturn

from datapipes._core.item_stage import ItemStage
from datapipes._core.pipe import IterDataPipe
from datapipes._core.traits import Kind, Traits

# For each class: its method, what it needed, and what to use.
_RETIRED = {
    "DataFrameMaker": ("dataframe", "torcharrow", "batch(n).map(pyarrow.RecordBatch.from_pylist)"),
    "ParquetDataFrameLoader": ("load_parquet_as_df", "torcharrow", "read_parquet(batch_size=n)"),
    "AISFileLister": ("list_files_by_ais", "aistore.client", "aistore.pytorch or list_files_by_s3()"),
    "AISFileLoader": ("load_files_by_ais", "aistore.client", "aistore.pytorch or load_files_by_s3()"),
    "IoPathFileLister": ("list_files_by_iopath", "iopath", "list_files_by_fsspec()"),
    "IoPathFileOpener": ("open_files_by_iopath", "iopath", "open_files_by_fsspec()"),
    "IoPathSaver": ("save_by_iopath", "iopath", "save_by_fsspec()"),
    "GDriveReader": ("read_from_gdrive", "Google Drive's old download page", "gdown, and then open_files()"),
}


class _Retired(IterDataPipe[Any]):
    """Takes a stage's docstring and its error from the table."""

    _retired_name: str

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__ == __name__:  # users' subclasses inherit
            cls._retired_name = cls.__name__
            cls.__doc__ = f"Retired. Use {_RETIRED[cls.__name__][2]}."

    def _refuse(self) -> NoReturn:
        method, needed, replacement = _RETIRED[self._retired_name]
        raise NotImplementedError(
            f"{self._retired_name} ({method}) is retired: it needed {needed}, which is no longer kept up. "
            f"Use {replacement}."
        )


class DataFrameMaker(_Retired):
    def __init__(
        self,
        source_dp: Any,
        dataframe_size: int = 1000,
        dtype: Any = None,
        dtype_generator: Any = None,
        columns: Any = None,
        device: str = "",
    ) -> None:
        self._refuse()


class ParquetDataFrameLoader(_Retired):
    def __init__(
        self,
        source_dp: Any,
        dtype: Any = None,
        columns: Any = None,
        device: str = "",
        use_threads: bool = False,
    ) -> None:
        self._refuse()


class AISFileLister(_Retired):
    def __init__(self, source_datapipe: Any, url: str, length: int = -1) -> None:
        self._refuse()


class AISFileLoader(_Retired):
    def __init__(self, source_datapipe: Any, url: str, length: int = -1) -> None:
        self._refuse()


class IoPathFileLister(_Retired):
    def __init__(self, root: Any, masks: Any = "", *, pathmgr: Any = None, handler: Any = None) -> None:
        self._refuse()


class IoPathFileOpener(_Retired):
    def __init__(
        self, source_datapipe: Any, mode: str = "r", pathmgr: Any = None, handler: Any = None
    ) -> None:
        self._refuse()


class IoPathSaver(_Retired):
    def __init__(
        self,
        source_datapipe: Any,
        mode: str = "w",
        filepath_fn: Any = None,
        *,
        pathmgr: Any = None,
        handler: Any = None,
    ) -> None:
        self._refuse()


class GDriveReader(_Retired, ItemStage[Any]):
    # It refuses only at a download, so that a pipeline whose files are in a disk cache still runs.
    _stage_name = "read_from_gdrive"
    _traits = Traits(Kind.ITEM)

    def __init__(
        self,
        source_datapipe: Any,
        *,
        timeout: float | None = None,
        skip_on_error: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(source_datapipe)

    def process(self, item: Any) -> NoReturn:
        self._refuse()
