"""Method forms of the stages that list, open and parse files."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from datapipes._core.methods.late import stages

if TYPE_CHECKING:
    from datapipes._core.skips import OnError
    from datapipes._sources.listing import Masks
    from datapipes._stages.files.tfrecord import TFRecordExample, TFRecordExampleSpec
    from datapipes._store.streams import StreamWrapper
    from datapipes.iter import IterDataPipe

# The defaults that the stages share with their method forms. They are here because this module loads first.
MAX_SIZE = 1 << 26  # of a line or row; a longer one is almost surely a file of another format
MAX_RECORD = 1 << 28  # a TFRecord may hold a whole video
MAX_CONTENTS = 1 << 30  # of what is held whole, and may take several times its size once it is parsed


def join_lines(lines: list[Any]) -> Any:
    newline: Any = b"\n" if isinstance(lines[0], bytes) else "\n"
    return newline.join(lines)


class ReaderMethods:
    """Mixed into `IterDataPipe`."""

    def list_files(
        self,
        masks: Masks = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
        include_hidden: bool | None = None,
        follow_symlinks: bool | None = None,
    ) -> IterDataPipe[str]:
        """Yield the files in each folder whose names fit `masks`. See `FileLister`."""
        return stages.FileLister(
            self,
            masks,
            recursive=recursive,
            abspath=abspath,
            non_deterministic=non_deterministic,
            length=length,
            include_hidden=include_hidden,
            follow_symlinks=follow_symlinks,
        )

    def shard_expand(self) -> IterDataPipe[str]:
        """Expand each `{low..high}` in each name. See `ShardExpander`."""
        return stages.ShardExpander(self)

    def open_files(
        self,
        mode: str = "r",
        encoding: str | None = None,
        length: int = -1,
        *,
        on_error: OnError = "raise",
        retries: int = 0,
    ) -> IterDataPipe[tuple[str, StreamWrapper]]:
        """Turn each path into `(path, stream)`. See `FileOpener`."""
        return stages.FileOpener(self, mode, encoding, length, on_error=on_error, retries=retries)

    def read_from_stream(
        self, chunk: int | None = None, *, max_size: int = MAX_CONTENTS, on_error: OnError = "raise"
    ) -> IterDataPipe[tuple[str, Any]]:
        """Read each stream whole, or in pieces of `chunk`. See `StreamReader`."""
        return stages.StreamReader(self, chunk, max_size=max_size, on_error=on_error)

    def check_hash(
        self,
        hash_dict: Mapping[str, str],
        hash_type: str = "sha256",
        rewind: bool = True,
        *,
        on_error: OnError = "raise",
    ) -> IterDataPipe[tuple[str, Any]]:
        """Raise for a file whose hash is not the one in `hash_dict`. See `HashChecker`."""
        return stages.HashChecker(self, hash_dict, hash_type, rewind, on_error=on_error)

    def readlines(
        self,
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = True,
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
    ) -> IterDataPipe[Any]:
        """Yield `(name, line)` for each line of each stream. See `LineReader`."""
        return stages.LineReader(
            self,
            skip_lines=skip_lines,
            strip_newline=strip_newline,
            decode=decode,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            max_size=max_size,
            on_error=on_error,
        )

    def lines_to_paragraphs(
        self, joiner: Callable[[list[Any]], Any] = join_lines, *, max_size: int = MAX_SIZE
    ) -> IterDataPipe[tuple[str, Any]]:
        """Join the lines between empty ones. See `ParagraphAggregator`."""
        return stages.ParagraphAggregator(self, joiner, max_size=max_size)

    def parse_csv(
        self,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        ragged: bool = False,
        skip_empty: bool = True,
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
        **fmtparams: Any,
    ) -> IterDataPipe[Any]:
        """Yield the rows of each CSV or TSV stream as lists. See `CSVParser`."""
        return stages.CSVParser(
            self,
            skip_lines=skip_lines,
            decode=decode,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            as_tuple=as_tuple,
            ragged=ragged,
            skip_empty=skip_empty,
            max_size=max_size,
            on_error=on_error,
            **fmtparams,
        )

    def parse_csv_as_dict(
        self,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        ragged: bool = False,
        skip_empty: bool = True,
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
        **fmtparams: Any,
    ) -> IterDataPipe[Any]:
        """Yield the rows of each CSV or TSV stream as dicts. See `CSVDictParser`."""
        return stages.CSVDictParser(
            self,
            skip_lines=skip_lines,
            decode=decode,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            ragged=ragged,
            skip_empty=skip_empty,
            max_size=max_size,
            on_error=on_error,
            **fmtparams,
        )

    def parse_json_files(
        self,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_size: int = MAX_CONTENTS,
        on_error: OnError = "raise",
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, Any]]:
        """Turn each JSON stream into `(name, value)`. See `JsonParser`."""
        return stages.JsonParser(
            self, encoding=encoding, errors=errors, max_size=max_size, on_error=on_error, **kwargs
        )

    def parse_jsonl(
        self,
        *,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
        **kwargs: Any,
    ) -> IterDataPipe[Any]:
        """Yield the JSON value on each line of each stream. See `JsonLinesParser`."""
        return stages.JsonLinesParser(
            self,
            skip_lines=skip_lines,
            encoding=encoding,
            errors=errors,
            return_path=return_path,
            max_size=max_size,
            on_error=on_error,
            **kwargs,
        )

    def load_from_tfrecord(
        self,
        spec: TFRecordExampleSpec | None = None,
        length: int = -1,
        *,
        max_size: int = MAX_RECORD,
        on_error: OnError = "raise",
    ) -> IterDataPipe[TFRecordExample]:
        """Yield the examples of each TFRecord stream. See `TFRecordLoader`."""
        return stages.TFRecordLoader(self, spec, length, max_size=max_size, on_error=on_error)

    def list_row_groups(self, *, on_error: OnError = "raise") -> IterDataPipe[Any]:
        """Turn each Parquet file into its row groups. See `RowGroupLister`."""
        return stages.RowGroupLister(self, on_error=on_error)

    def read_parquet(
        self,
        columns: Sequence[str] | None = None,
        *,
        batch_size: int | None = None,
        partitions: bool | Mapping[str, Any] = True,
        max_size: int = MAX_CONTENTS,
        on_error: OnError = "raise",
    ) -> IterDataPipe[Any]:
        """Yield the rows or record batches of Parquet files. See `ParquetReader`."""
        return stages.ParquetReader(
            self, columns, batch_size=batch_size, partitions=partitions, max_size=max_size, on_error=on_error
        )

    def dataframe(self, *args: Any, **kwargs: Any) -> IterDataPipe[Any]:
        """Retired. Use batch(n).map(pyarrow.RecordBatch.from_pylist)."""
        return stages.DataFrameMaker(self, *args, **kwargs)

    def load_parquet_as_df(self, *args: Any, **kwargs: Any) -> IterDataPipe[Any]:
        """Retired. Use read_parquet(batch_size=n)."""
        return stages.ParquetDataFrameLoader(self, *args, **kwargs)

    def list_files_by_ais(self, *args: Any, **kwargs: Any) -> IterDataPipe[Any]:
        """Retired. Use aistore.pytorch or list_files_by_s3()."""
        return stages.AISFileLister(self, *args, **kwargs)

    def load_files_by_ais(self, *args: Any, **kwargs: Any) -> IterDataPipe[Any]:
        """Retired. Use aistore.pytorch or load_files_by_s3()."""
        return stages.AISFileLoader(self, *args, **kwargs)

    def list_files_by_iopath(self, *args: Any, **kwargs: Any) -> IterDataPipe[Any]:
        """Retired. Use list_files_by_fsspec()."""
        return stages.IoPathFileLister(self, *args, **kwargs)

    def open_files_by_iopath(self, *args: Any, **kwargs: Any) -> IterDataPipe[Any]:
        """Retired. Use open_files_by_fsspec()."""
        return stages.IoPathFileOpener(self, *args, **kwargs)

    def save_by_iopath(self, *args: Any, **kwargs: Any) -> IterDataPipe[Any]:
        """Retired. Use save_by_fsspec()."""
        return stages.IoPathSaver(self, *args, **kwargs)

    def read_from_gdrive(
        self, *args: Any, timeout: float | None = None, skip_on_error: bool = False, **kwargs: Any
    ) -> IterDataPipe[Any]:
        """Retired. Use the gdown package and then open_files()."""
        return stages.GDriveReader(self, *args, timeout=timeout, skip_on_error=skip_on_error, **kwargs)
