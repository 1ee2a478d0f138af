"""The datasets from which whole batches can be taken without asking them for each row."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sized
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from datapipes._core.map_stage import MapStage
from datapipes._formats.tables import Column, arrow_columns, batch_of
from datapipes._random.permutation import Places
from datapipes._samples.collate import Allocate, collate
from datapipes._samples.gathering import Gatherer, array_gatherer, end_to_end, lazily, side_by_side
from datapipes._sources.selection.selectable import Selectable
from datapipes._sources.tables import TableRows, is_instance
from datapipes._torch_shim import derives


def gatherer_of(source: Any) -> Gatherer | None:
    """How to take whole batches from a dataset, if its rows can be known without asking for each."""
    if isinstance(source, np.ndarray | torch.Tensor):
        return array_gatherer(source)
    if derives(source, Selectable):
        gather = source._own_index().gather
        return gather and (lambda places, allocate: gather(places)(0, len(places), allocate))
    if isinstance(source, TableRows):
        return lazily(lambda: functools.partial(batch_of, source.columns()))
    if derives(source, MapStage) and _reads_as(source, MapStage):
        return source._gatherer(gatherer_of)
    if _reads_as(source, TensorDataset):
        return side_by_side([array_gatherer(tensor) for tensor in source.tensors])
    if _reads_as(source, Subset):
        return _subset_gatherer(source)
    if _reads_as(source, ConcatDataset):
        return end_to_end(
            list(map(gatherer_of, source.datasets)), np.diff([0, *source.cumulative_sizes]).tolist()
        )
    if _reads_as(source, StackDataset):
        keys = list(source.datasets) if isinstance(source.datasets, dict) else None
        return side_by_side(
            list(map(gatherer_of, source.datasets.values() if keys else source.datasets)), keys
        )
    if is_instance(source, "datasets", "Dataset") and _reads_as(source, sys.modules["datasets"].Dataset):
        return lazily(lambda: _hugging_face_gatherer(source))
    return None


def _reads_as(source: object, base: type) -> bool:
    """Whether `source` is a `base` whose subclass, if any, has not changed how it is read."""
    names = ("__getitem__", "__getitems__", "_getitem")
    return isinstance(source, base) and all(
        getattr(type(source), name, None) is getattr(base, name, None) for name in names
    )


def _subset_gatherer(subset: Subset[Any]) -> Gatherer | None:
    inner, indices = gatherer_of(subset.dataset), subset.indices
    if inner is None:
        return None
    length = len(cast(Sized, subset.dataset))

    def gather(places: Places, allocate: Allocate | None) -> Any:
        is_array = isinstance(indices, np.ndarray | torch.Tensor)
        rows = (
            np.asarray(indices)[places]
            if is_array
            else np.array([indices[place] for place in places.tolist()])
        )
        if rows.dtype.kind not in "iu" or rows.ndim != 1 or rows.min() < 0 or rows.max() >= length:
            return None
        return inner(rows.astype(np.int64, copy=False), allocate)

    return gather


def _hugging_face_gatherer(dataset: Any) -> Gatherer:
    """Plain columns come straight from its Arrow table. It formats and decodes any others itself."""
    datasets, form = sys.modules["datasets"], dataset.format
    names = [name for name in dataset.column_names if name in form["columns"]]
    plain = all(isinstance(dataset.features[name], datasets.Value | datasets.ClassLabel) for name in names)
    columns = arrow_columns(dataset.data.table.select(names)) if plain else {}
    as_tensors = (
        form["type"] == "torch" and not form["format_kwargs"] and all(map(_has_numbers, columns.values()))
    )
    order: Any = getattr(dataset, "_indices", NotImplemented)  # that `shuffle`, `select` and `filter` leave
    if (
        not columns
        or order is NotImplemented
        or form["output_all_columns"]
        or not (as_tensors or not form["type"])
    ):
        return functools.partial(_formatted, dataset)
    rows = None if order is None else order.column(0).to_numpy().astype(np.int64)

    def gather(places: Places, allocate: Allocate | None) -> Any:
        batch = batch_of(columns, places if rows is None else rows[places], allocate)
        if as_tensors:  # that format has no float64
            return {name: each.float() if each.is_floating_point() else each for name, each in batch.items()}
        return batch

    return gather


def _has_numbers(column: Column) -> bool:
    return column.numbers is not None


def _formatted(dataset: Any, places: Places, allocate: Allocate | None) -> Any:
    """`__getitems__` takes such a batch apart into rows, which collation would put together again."""
    batch = dataset[places.tolist()]
    if not isinstance(batch, dict) or any(len(values) != len(places) for values in batch.values()):
        return None
    return {
        name: values.contiguous() if type(values) is torch.Tensor else collate(allocate, list(values))
        for name, values in batch.items()
    }
