"""The training loop's side: it touches each batch and records which samples came."""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.rows import Row

_PAGE = 4096


class Consumer:
    """Labels go to a file, which the driver checks, so that neither time nor memory is spent on that here."""

    def __init__(self, row: Row, folder: Path) -> None:
        self.row = row
        self.counts: list[int] = []  # samples of each epoch
        self.arrivals: list[float] = []  # when each epoch's first batch came
        self._labels = (folder / "labels").open("wb")
        self._last: Any = None

    def epoch(self, loader: Iterable[Any]) -> None:
        count, write, split, step_seconds = 0, self._labels.write, self._split, self.row.step
        for batch in loader:
            if not count:
                self.arrivals.append(time.perf_counter())
            fields, labels = split(batch)
            for field in fields:  # a value from every page: mapping memory is not yet delivering it
                field.ravel()[:: _PAGE // field.itemsize].tobytes()
            write(labels.tobytes())
            count += labels.size
            if step_seconds:
                time.sleep(step_seconds)
        self.counts.append(count)
        self._last = batch if count else None

    def _split(self, batch: Any) -> tuple[list[np.ndarray], np.ndarray]:
        if self.row.data == "text":
            return [], np.array([number for _, number in batch], np.int64)
        if self.row.data == "ints":
            return [], _array(batch)
        if self.row.data == "tar" and isinstance(batch, dict):
            batch = batch[".jpg"], batch[".cls"]
        elif isinstance(batch, dict):
            batch = batch["input_ids"], batch["attention_mask"], batch["label"]
        *fields, labels = map(_array, batch)
        return fields, labels

    def finish(self, data: Any) -> None:
        """Raise unless the last batch is a whole, collated one and holds what its labels say."""
        self._labels.close()
        if self._last is None:
            raise ValueError("an epoch was empty")
        row, (fields, labels) = self.row, self._split(self._last)
        if labels.shape != ((row.batch,) if row.batch else ()):
            raise ValueError(f"the last batch has labels of shape {labels.shape}")
        if row.data == "tar" and (fields[0].shape, fields[0].dtype) != ((row.batch, 3, 32, 32), np.uint8):
            raise ValueError(f"the last batch has {fields[0].dtype} images of shape {fields[0].shape}")
        if fields and row.data != "tar":
            at = -1 if row.batch else ...
            for field, expected in zip(fields, self._split(data[int(labels[at])])[0]):
                if field.dtype != expected.dtype or not np.array_equal(field[at], expected):
                    raise ValueError(f"sample {labels[at]} differs from the dataset's")


def _array(value: Any) -> np.ndarray:
    return value.numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
