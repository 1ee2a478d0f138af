"""Writes the input files, with none of the libraries under test."""

from __future__ import annotations

import io
import tarfile
from pathlib import Path

import numpy as np

from benchmarks.rows import SHARDS, Row

_PHOTOS = 16


def paths(row: Row, folder: Path) -> list[str]:
    """The files that `write` made for a row."""
    return sorted(map(str, (folder / row.name).iterdir()))


def write(row: Row, folder: Path) -> None:
    """Make the row's files, if it reads any."""
    folder = folder / row.name
    folder.mkdir()
    rng, each = np.random.default_rng(0), row.samples // SHARDS
    if row.data == "jpeg":
        for number in range(_PHOTOS):
            (folder / f"{number:02}.jpg").write_bytes(_photo(rng, 500, 375))
    elif row.data == "text":
        for shard in range(SHARDS):
            numbers = range(shard * each, (shard + 1) * each)
            lines = (f"{number}\t{'Some words of a Sentence. ' * (1 + number % 5)}\n" for number in numbers)
            (folder / f"{shard}.txt").write_text("".join(lines), encoding="utf-8")
    elif row.data == "tar":
        photos = [_photo(rng, 32, 32) for _ in range(_PHOTOS)]
        for shard in range(SHARDS):
            with tarfile.open(folder / f"{shard}.tar", "w") as archive:
                for number in range(shard * each, (shard + 1) * each):
                    for extension, data in ("jpg", photos[number % _PHOTOS]), ("cls", b"%d" % number):
                        member = tarfile.TarInfo(f"{number:08}.{extension}")
                        member.size = len(data)
                        archive.addfile(member, io.BytesIO(data))


def _photo(rng: np.random.Generator, width: int, height: int) -> bytes:
    """Smooth patches with grain, which compress about as a photograph does."""
    from PIL import Image

    patches = Image.fromarray(rng.integers(20, 236, (height // 12, width // 12, 3), dtype=np.uint8))
    pixels = np.asarray(patches.resize((width, height))) + rng.normal(0, 6, (height, width, 1))
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()
