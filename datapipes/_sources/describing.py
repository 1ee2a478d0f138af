"""What kind of dataset a path holds, and the source that reads it."""

from __future__ import annotations

import inspect
from collections import Counter
from typing import Any

from datapipes._errors.masking import mask
from datapipes._formats import mds
from datapipes._sources.image_folder import EXTENSIONS, ImageFolderSource
from datapipes._sources.indexed.csv_source import CsvSource
from datapipes._sources.indexed.files import FileSource, listings
from datapipes._sources.indexed.finding import Listed, check_paths, data_paths, kind_of_file
from datapipes._sources.indexed.jsonl import JsonlSource
from datapipes._sources.indexed.mds import MdsSource
from datapipes._sources.indexed.parquet import ParquetSource
from datapipes._sources.indexed.source import Source
from datapipes._sources.indexed.splits import ALL, is_split, splits_of, usual_name
from datapipes._sources.indexed.tar import TarSource
from datapipes._sources.indexed.tokens import TokenSource

# Where a folder has several, the first is the data: img2dataset leaves Parquet and JSON beside its shards.
_SOURCES: dict[str, Any] = {
    "mds": MdsSource,
    "tar": TarSource,
    "parquet": ParquetSource,
    "tokens": TokenSource,
    "jsonl": JsonlSource,
    "csv": CsvSource,
    "images": ImageFolderSource,
    "files": FileSource,
}
_FORMATS = {kind: name for name, source in _SOURCES.items() for kind in source.extensions}


class DatasetInfo:
    """What a listing shows of the data at `path`: a file, a folder, a pattern, a URL or a list of them.

    The format follows from the extensions. `split` narrows the files to one split; by default all count.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for name in ("train", "test"):
    ...         _ = pathlib.Path(folder, f"{name}.csv").write_text("x\\n1\\n2\\n")
    ...     info = DatasetInfo(folder, split="test")
    ...     info.format, info.splits, info.bytes, len(info.source()), info.source().fields()
    ('csv', ['test', 'train'], 6, 2, {'x': 'int64'})
    """

    def __init__(
        self, path: Any, split: str | None = None, storage_options: dict[str, Any] | None = None
    ) -> None:
        self._paths, self._split, self._options = check_paths(path), split, dict(storage_options or {})
        listed = listings(self._paths, self._options)
        #: One of "mds", "tar", "parquet", "tokens", "jsonl", "csv", "images" (by class) and "files".
        self.format: str = _format_of(listed)
        #: The splits that the names state, in sorted order.
        self.splits: list[str] = sorted(
            {name for each in listed for name in _splits(each, self.format) if name}
        )
        files = self._made({}, allow_pickle=True, length=1)._found().files
        #: The names of the data files, without their sidecars.
        self.files: list[str] = [file.name for file in files]
        #: Their size, as they are stored.
        self.bytes: int = sum(file.size for file in files)
        self._has_documents = all(file.partner for file in files)

    @property
    def code(self) -> str:
        """A call that makes a source of the data: of the chosen split, or else of the training split."""
        paths = list(map(mask, self._paths))
        arguments = [repr(paths[0] if len(paths) == 1 else paths)]
        if self.format == "tokens" and not self._has_documents:
            arguments += ["dtype='uint16'"] * (kind_of_file(self.files[0]) != ".npy") + ["length=1024"]
        if self._split or self.splits:
            usual = next((name for name in self.splits if name.startswith("train")), ALL)
            arguments.append(f"split={self._split or usual!r}")
        return f"{_SOURCES[self.format].__name__}({', '.join(arguments)})"

    def source(self, **arguments: Any) -> Source[Any]:
        """A new source of `files`. `on_error` is left out for a format that has no damaged items."""
        return self._made(arguments, on_error=arguments.pop("on_error", "raise"))

    def _made(self, arguments: dict[str, Any], **optional: Any) -> Any:
        """Of the `optional` arguments, the source gets those that it takes."""
        kind, paths = _SOURCES[self.format], self._paths[0] if len(self._paths) == 1 else self._paths
        taken = {name: optional[name] for name in optional.keys() & inspect.signature(kind).parameters}
        return kind(
            paths, **{"split": self._split or ALL, "storage_options": self._options} | taken | arguments
        )


def _format_of(listed: list[Listed]) -> str:
    if [path for each in listed for path in each.visible()] == [mds.INDEX]:
        return "mds"
    paths = [
        path for each in listed for path in (each.files if each.folder is None else data_paths(each, ()))
    ]
    counts = Counter(_FORMATS.get(kind_of_file(path), "files") for path in paths)
    formats = [name for name in _SOURCES if name != "files" and counts[name]]
    # A few tables among many pictures or sounds only describe those.
    if formats and (formats[0] in ("mds", "tar", "parquet") or 3 * counts["files"] <= 2 * len(paths) + 2):
        return formats[0]
    images = [path for path in paths if path.lower().endswith(EXTENSIONS)]
    classes = {path.rpartition("/")[0] for path in images if not is_split(path.rpartition("/")[0])} - {""}
    by_class = len(listed) == 1 and not listed[0].pattern and len(classes) > 1
    return "images" if by_class and 2 * len(images) > len(paths) else "files"


def _splits(listed: Listed, form: str) -> list[str | None]:
    if listed.folder is None:
        return []
    if form == "images":
        top = {path.partition("/")[0] for path in listed.files if path.count("/") > 1}
        return [usual_name(name) for name in top if is_split(name)]
    return splits_of(data_paths(listed, _SOURCES[form].extensions, loose=form == "files"))
