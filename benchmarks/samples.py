"""The datasets that every loader gets. A sample's label is its index, so that delivery can be checked."""

from __future__ import annotations

import hashlib
import io
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import files
from benchmarks.rows import Row


class Ints(torch.utils.data.Dataset):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return index + 1


class Tensors(Ints):
    """Slices of a pool of `distinct` samples."""

    def __init__(self, length: int, distinct: int, shape: tuple[int, ...], dtype: Any = np.float32) -> None:
        super().__init__(length)
        self.distinct = distinct
        self.pool = torch.from_numpy(np.arange(distinct * np.prod(shape), dtype=dtype).reshape(-1, *shape))

    def __getitem__(self, index: int) -> Any:
        return self.pool[index % self.distinct], index


class Tokens(Tensors):
    def __init__(self, length: int) -> None:
        super().__init__(length, 1024, (512,), np.int64)
        self.masks = self.pool % 2

    def __getitem__(self, index: int) -> Any:
        slot = index % self.distinct
        return {"input_ids": self.pool[slot], "attention_mask": self.masks[slot], "label": index}


class Waiting(Tensors):
    def __init__(self, length: int, seconds: float) -> None:
        super().__init__(length, 1024, (32,))
        self.seconds = seconds

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds)
        return super().__getitem__(index)


class Uneven(Tensors):
    """One sample in 64 costs 200 times the others. Hashing releases the GIL, so threads can compete."""

    def __getitem__(self, index: int) -> Any:
        hashlib.pbkdf2_hmac("sha256", b"sample", b"salt", 100 if index % 64 else 20_000)
        return super().__getitem__(index)


class Jpegs(Ints):
    def __init__(self, length: int, paths: list[str]) -> None:
        super().__init__(length)
        self.files = [Path(path).read_bytes() for path in paths]

    def __getitem__(self, index: int) -> Any:
        image = Image.open(io.BytesIO(self.files[index % len(self.files)]))
        pixels = np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR))
        scaled = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        scaled /= 255
        return torch.from_numpy(scaled), index


def parse_line(line: str) -> tuple[str, int]:
    """The `map` of the text rows."""
    number, _, text = line.partition("\t")
    return text.lower(), int(number)


def make(row: Row, folder: Path) -> Any:
    """The row's map-style dataset, or its list of files."""
    count = row.samples
    return {
        "images": lambda: Tensors(count, 64, (3, 224, 224)),
        "tokens": lambda: Tokens(count),
        "rows": lambda: Tensors(count, 4096, (32,)),
        "jpeg": lambda: Jpegs(count, files.paths(row, folder)),
        "latency": lambda: Waiting(count, 0.005),
        "brief": lambda: Waiting(count, 0.0005),
        "ints": lambda: Ints(count),
        "uneven": lambda: Uneven(count, 1024, (32,)),
        "tar": lambda: files.paths(row, folder),
        "text": lambda: files.paths(row, folder),
    }[row.data]()
