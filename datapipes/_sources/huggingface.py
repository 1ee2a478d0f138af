"""The source that reads Hugging Face datasets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from datapipes._core.base import unknown_length
from datapipes._errors.checks import require
from datapipes._sources.listing import as_path
from datapipes._sources.wrappers import IterableWrapper


class _Loaded:
    """Calls `load_dataset` on each pass, in the process that reads."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self._path, self._options = path, options

    def __iter__(self) -> Iterator[Any]:
        loaded = require("datasets", "huggingface").load_dataset(self._path, **self._options)
        if isinstance(loaded, Mapping):  # iterating it would give the names of the splits
            if len(loaded) != 1:
                raise ValueError(f"{self._path} has the splits {list(loaded)}. Choose one with split=.")
            [loaded] = loaded.values()
        return iter(loaded)


class HuggingFaceHubReader(IterableWrapper[Any]):
    """Yield the rows of `datasets.load_dataset(dataset, **config_kwargs)`, with `streaming=True` by default.

    A dataset with several splits needs `split=`. A resume reads it again from the start; for random access,
    wrap a loaded dataset in `IterableWrapper`.

    >>> pipe = HuggingFaceHubReader("json", data_files="train.jsonl")  # nothing is read yet
    """

    _stage_name = "HuggingFaceHubReader"

    def __init__(self, dataset: str, **config_kwargs: Any) -> None:
        require("datasets", "huggingface")
        super().__init__(_Loaded(as_path(dataset), {"streaming": True, **config_kwargs}))
        self.dataset = dataset
        self.config_kwargs = config_kwargs

    def _detail(self) -> str:
        return str(self.dataset)

    def __len__(self) -> int:
        raise unknown_length(self)
