"""Names of torchdata 0.9 that were bound to projects which have ended. Each says what replaces it."""

from __future__ import annotations

from typing import Any, NoReturn

from datapipes._core.item_stage import ItemStage
from datapipes._core.pipe import IterDataPipe
from datapipes._core.traits import Kind, Traits


def _refuse(name: str, method: str, needed: str, replacement: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} ({method}) is retired: it needed {needed}, which is no longer kept up. Use {replacement}."
    )


def _retired(name: str, method: str, needed: str, replacement: str) -> type[IterDataPipe[Any]]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _refuse(name, method, needed, replacement)

    __init__.__doc__ = f"Retired. Use {replacement}."
    setattr(IterDataPipe, method, __init__)
    return type(
        name, (IterDataPipe,), {"__init__": __init__, "__doc__": __init__.__doc__, "__module__": __name__}
    )


_ARROW, _AIS = "torcharrow", "aistore.client"
DataFrameMaker = _retired(
    "DataFrameMaker", "dataframe", _ARROW, "batch(n).map(pyarrow.RecordBatch.from_pylist)"
)
ParquetDataFrameLoader = _retired(
    "ParquetDataFrameLoader", "load_parquet_as_df", _ARROW, "read_parquet(batch_size=n)"
)
AISFileLister = _retired("AISFileLister", "list_files_by_ais", _AIS, "aistore.pytorch or list_files_by_s3()")
AISFileLoader = _retired("AISFileLoader", "load_files_by_ais", _AIS, "aistore.pytorch or load_files_by_s3()")
IoPathFileLister = _retired("IoPathFileLister", "list_files_by_iopath", "iopath", "list_files_by_fsspec()")
IoPathFileOpener = _retired("IoPathFileOpener", "open_files_by_iopath", "iopath", "open_files_by_fsspec()")
IoPathSaver = _retired("IoPathSaver", "save_by_iopath", "iopath", "save_by_fsspec()")


class GDriveReader(ItemStage[Any]):
    """Retired. Use gdown, and then open_files()."""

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
        _refuse(
            "GDriveReader",
            self._stage_name,
            "Google Drive's old download page",
            "gdown, and then open_files()",
        )
