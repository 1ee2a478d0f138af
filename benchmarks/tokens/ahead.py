"""Three Megatron files, blended and packed to 2,048. Each function gives the token counts of batches."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.tokens.corpora import EOS, WEIGHTS, read_lengths

LENGTH, BATCH = 2048, 8


def our_loader(folder: Path, weights: dict[str, float], workers: int) -> Any:
    from dataloader2 import DataLoader2, MultiProcessingReadingService
    from datapipes.iter import TokenSource, blend

    sources = {
        name: TokenSource(folder / f"{name}.bin").shuffle().pack_indexed(LENGTH, eos_id=EOS)
        for name in weights
    }
    pipe = blend(sources, weights).sharding_filter().batch(BATCH).collate()
    return DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers, "fork"), seed=0)


def ours(folder: Path, workers: int) -> Iterator[int]:
    with our_loader(folder, WEIGHTS, workers) as loader:
        for batch in loader:
            yield batch["input_ids"].numel()


class _Packed:
    """One file's rows, from a memory map and tables that are made once."""

    def __init__(self, path: Path) -> None:
        self.tokens, lengths = np.asarray(np.memmap(path, np.uint16, "r")), read_lengths(path)
        order = np.random.default_rng(0).permutation(len(lengths))
        self.offsets, self.lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
        self.ends = np.cumsum(self.lengths + 1)
        self.rows = int(self.ends[-1]) // LENGTH

    def row(self, number: int) -> dict[str, torch.Tensor]:
        tokens, documents, positions = (np.full(LENGTH, EOS, np.int64) for _ in range(3))
        document = first = int(self.ends.searchsorted(number * LENGTH, "right"))
        filled, skipped = 0, number * LENGTH - int(self.ends[first] - self.lengths[first] - 1)
        while filled < LENGTH:
            start, left = int(self.offsets[document]) + skipped, int(self.lengths[document]) - skipped
            count = min(left + 1, LENGTH - filled)
            tokens[filled : filled + min(left, count)] = self.tokens[start : start + min(left, count)]
            documents[filled : filled + count] = document - first + 1
            positions[filled : filled + count] = np.arange(count)
            document, filled, skipped = document + 1, filled + count, 0
        fields = {"input_ids": tokens, "document_ids": documents, "position_ids": positions}
        return {name: torch.from_numpy(field) for name, field in fields.items()}


class _Blended(torch.utils.data.Dataset[Any]):
    def __init__(self, folder: Path, size: int = 1_000_000) -> None:
        self.parts = [_Packed(folder / f"{name}.bin") for name in WEIGHTS]
        self.which = np.random.default_rng(0).choice(len(WEIGHTS), size, p=list(WEIGHTS.values()))
        self.places = sum((np.cumsum(self.which == n) - 1) * (self.which == n) for n in range(len(WEIGHTS)))

    def __len__(self) -> int:
        return len(self.which)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        part = self.parts[self.which[index]]
        return part.row(int(self.places[index]) % part.rows)


def torch_loader(folder: Path, workers: int) -> Iterator[int]:
    for batch in torch.utils.data.DataLoader(_Blended(folder), BATCH, num_workers=workers):
        yield batch["input_ids"].numel()


def litdata(folder: Path, workers: int) -> Iterator[int]:
    """From its own format, as fixed windows: no new packing in each lap, and no document or position ids."""
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming.cache import Cache

    for name in WEIGHTS:
        if not (converted := folder / f"litdata-{name}").exists():
            converted.mkdir()
            cache = Cache(str(converted), chunk_size=LENGTH * 4096, item_loader=TokensLoader())
            tokens, lengths = np.fromfile(folder / f"{name}.bin", np.uint16), read_lengths(folder / name)
            for number, document in enumerate(np.split(tokens, lengths.cumsum()[:-1])):
                cache[number] = np.append(document, np.uint16(EOS))
            cache.done()
            cache.merge()
    parts = [
        StreamingDataset(str(folder / f"litdata-{name}"), item_loader=TokensLoader(LENGTH), shuffle=True)
        for name in WEIGHTS
    ]
    mixed = CombinedStreamingDataset(parts, weights=list(WEIGHTS.values()), iterate_over_all=False)
    loader = StreamingDataLoader(mixed, batch_size=BATCH, num_workers=workers, persistent_workers=workers > 0)
    while True:
        for batch in loader:
            yield batch.numel()
