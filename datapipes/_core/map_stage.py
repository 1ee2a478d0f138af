"""Looking up samples by index, in users' datasets and in our map-style stages, whose base is here."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeGuard, TypeVar

from torch.utils.data import StackDataset, Subset

from datapipes._core.chains import Chained
from datapipes._core.datasets import View
from datapipes._core.lazy_fetch import Fetch, LazyFetch
from datapipes._core.pipe import MapDataPipe
from datapipes._errors.errors import add_note, blame
from datapipes._samples.copying import copies_of, copy_item
from datapipes._samples.gathering import Gatherer
from datapipes._torch_shim import derives

T_co = TypeVar("T_co", covariant=True)


def in_range(index: Any, length: int) -> int:
    """`index` counted from the start."""
    if not -length <= operator.index(index) < length:
        raise IndexError(f"Index {index} is out of range for {length} items.")
    return operator.index(index) % length


class MapStage(Chained, View, MapDataPipe[T_co]):
    """A built-in map-style stage. It defines `_items(indices)`: one item is looked up as a list of one."""

    _input_names: ClassVar[tuple[str, ...]] = ("datapipe", "datapipes")
    datapipe: Any = None
    datapipes: tuple[Any, ...] = ()  # in its place, in a stage with several inputs
    deepcopy = True  # False takes the samples of a dataset as they come

    def _look_up(self, source: Any, indices: Sequence[Any]) -> Iterator[Any]:
        """An input's items at `indices`, as this stage's own, and each made when it is asked for."""
        if reads_lazily(source):
            return iter(source._items(indices))
        items = load_together(source, indices) if loads_together(source) else load_singly(source, indices)
        return map(copy_item, items) if self.deepcopy else iter(items)

    def _items(self, indices: Sequence[Any]) -> Iterable[T_co]:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> T_co:
        (item,) = self._items([index])
        return item

    def __getitems__(self, indices: Sequence[Any]) -> list[T_co]:
        return (
            list(self._items(indices)) if reads_lazily(self) else [copy_item(self[each]) for each in indices]
        )

    def __len__(self) -> int:
        return len(self.datapipe)

    def _gatherer(self, of: Callable[[Any], Gatherer | None]) -> Gatherer | None:
        """How to take whole batches, given how to take them `of` an input. None for most stages."""
        return None

    def _parts(self) -> Sequence[object]:
        return self.datapipes or [self.datapipe]


def reads_lazily(source: object) -> TypeGuard[MapStage[Any]]:
    """Whether this is one of our map-style stages, and no user's subclass with a `__getitem__` of its own."""
    return derives(source, MapStage) and type(source).__getitem__ is MapStage.__getitem__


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


def loads_together(dataset: Any) -> bool:
    """Whether to call `__getitems__`. torch allows it to be None, and its own wrappers' may be mere loops."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is Subset.__getitems__:
        return type(dataset).__getitem__ is Subset.__getitem__ and loads_together(dataset.dataset)
    if method is StackDataset.__getitems__:
        parts = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
        return type(dataset).__getitem__ is StackDataset.__getitem__ and any(map(loads_together, parts))
    return method is not None and dataset.__getitems__ is not None


def load_together(dataset: Any, keys: Sequence[Any], stage: str | None = None) -> list[Any]:
    """The samples by `__getitems__`. Errors are blamed on `stage`, if there is one."""
    try:
        items = list(dataset.__getitems__(list(keys)))
        if len(items) != len(keys):
            raise ValueError(f"__getitems__ must return a list of {len(keys)} samples, not {len(items)}.")
    except Exception as error:
        if stage is None:
            raise
        error = blame(error, stage)
        add_note(error, f"__getitems__ was given the indices {keys}.")
        raise error
    return items


def load_singly(dataset: Any, keys: Sequence[Any], stage: str | None = None) -> Iterator[Any]:
    """The samples by `__getitem__`, each when it is asked for."""
    try:
        for key in keys:
            yield dataset[key]
    except Exception as error:
        if stage is None:
            raise
        raise blame(error, stage, (stage, "index", key))  # noqa: B904
