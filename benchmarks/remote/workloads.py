"""The datasets. Each sample carries its number, so that a run shows whether it gave each once."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
import torch

import datapipes.iter as dp

PICTURE, TEXT, WINDOW = 20_000, 2_000, 1_024


@dataclass(frozen=True)
class Workload:
    name: str
    suffix: str
    files: int
    per_file: int
    batch: int
    peers: tuple[str, ...]

    @property
    def keys(self) -> list[str]:
        return [f"{self.name}/{number:05}{self.suffix}" for number in range(self.files)]

    def source(self, paths: Any, options: dict[str, Any]) -> Any:
        kind = {
            "tokens": dp.TokenSource,
            "tar": dp.TarSource,
            "jsonl": dp.JsonlSource,
            "parquet": dp.ParquetSource,
            "files": dp.FileSource,
        }
        return kind[self.name](paths, storage_options=options)

    def samples(self, file: int) -> Iterator[Any]:
        random = np.random.default_rng(file)
        for number in range(file * self.per_file, (file + 1) * self.per_file):
            if self.name == "tokens":
                yield np.append(divmod(number, 2**15), random.integers(0, 2**15, WINDOW - 2)).astype(np.int16)
            elif self.name == "jsonl":
                yield {"text": f"{number:08}" + random.bytes(TEXT // 8).hex() * 4}
            else:
                yield {
                    "data": b"%08d" % number + random.bytes(PICTURE // 4 if self.name == "files" else PICTURE)
                }

    def write(self, folder: Path) -> None:
        (folder / self.name).mkdir()
        paths = [str(folder / key) for key in self.keys]
        samples = (sample for file in range(self.files) for sample in self.samples(file))
        pattern = str(folder / self.name / f"%05d{self.suffix}")
        if self.name == "tar":
            dp.write_tar_shards(samples, pattern, max_samples=self.per_file)
            counts = {Path(path).name: self.per_file for path in paths}
            (folder / "tar/sizes.json").write_text(json.dumps(counts))
        elif self.name == "tokens":
            dp.write_tokens(samples, pattern, "int16", max_bytes=2 * WINDOW * self.per_file)
        for file, path in enumerate(paths if self.name not in ("tar", "tokens") else ()):
            rows = list(self.samples(file))
            if self.name == "parquet":
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=100)
            elif self.name == "jsonl":
                with pyarrow.output_stream(path, compression="zstd") as stream:
                    stream.write("\n".join(map(json.dumps, rows)).encode())
            else:
                Path(path).write_bytes(rows[0]["data"])
        self.source(folder / self.name, {}).build_index()

    def write_for_litdata(self, folder: Path) -> None:
        from litdata import TokensLoader
        from litdata.streaming import Cache

        is_tokens = self.name == "tokens"
        chunks = Cache(
            str(folder / f"litdata-{self.name}"),
            chunk_bytes="64MB",
            compression="zstd" if self.name == "jsonl" else None,
            item_loader=TokensLoader() if is_tokens else None,
        )
        samples = (sample for file in range(self.files) for sample in self.samples(file))
        for number, sample in enumerate(samples):
            chunks[number] = torch.from_numpy(sample) if is_tokens else sample
        chunks.done()
        chunks.merge()


WORKLOADS = [
    Workload("tar", ".tar", 24, 1_500, 64, ("webdataset", "datasets", "litdata")),
    Workload("parquet", ".parquet", 4, 5_000, 64, ("datasets",)),
    Workload("jsonl", ".jsonl.zst", 24, 8_000, 384, ("datasets", "litdata")),
    Workload("tokens", ".bin", 12, 32_768, 512, ("litdata",)),
    Workload("files", ".dat", 5_000, 1, 16, ("torch",)),
]


def numbered(tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tokens[:, 0] * 2**15 + tokens[:, 1], tokens


def collate(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The samples' numbers, and all their contents. Each loader has its own name for the one field."""
    if isinstance(samples[0], torch.Tensor):
        return numbered(torch.stack(samples).long())
    field = next(name for name in ("text", "data", ".data", "bytes") if name in samples[0])
    values = [sample[field].encode() if field == "text" else sample[field] for sample in samples]
    contents = torch.frombuffer(bytearray().join(values), dtype=torch.uint8)
    return torch.tensor([int(value[:8]) for value in values]), contents
