"""The `Fetch` of a container or of a user's map-style dataset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from datapipes._core.dataset_reader import load_singly, load_together, loads_together
from datapipes._core.index import Fetch
from datapipes._core.lazy_fetch import LazyFetch
from datapipes._core.map_stage import reads_lazily
from datapipes._errors.errors import blame
from datapipes._samples.copying import copies_of


def dataset_fetch(dataset: Any, keys: list[Any], stage: str, user_code: bool, copies: bool) -> Fetch:
    """The samples at `keys`. With `copies`, those that are kept share nothing with the dataset."""
    keep = copies_of if copies else list
    if reads_lazily(dataset):  # it makes its own copies

        def looked_up(start: int, stop: int) -> Iterator[Any]:
            given = start
            try:
                for sample in dataset._items(keys[start:stop]):
                    given += 1
                    yield sample
            except Exception as error:
                raise blame(error, stage, (stage, "index", keys[given]))  # noqa: B904

        return LazyFetch(looked_up, lent=False)
    if loads_together(dataset):
        return lambda start, stop: keep(load_together(dataset, keys[start:stop], stage))
    if user_code:
        return LazyFetch(lambda start, stop: load_singly(dataset, keys[start:stop], stage), copies)
    return lambda start, stop: keep([dataset[key] for key in keys[start:stop]])
