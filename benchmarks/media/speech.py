"""Padded batches of 200 seconds of speech, from FLAC at 16 kHz with durations like LibriSpeech's."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import CsvSource, IterableWrapper, TarSource, pad_collate, write_tar_shards

RECORDINGS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
RATE, BUDGET, WORKERS, BUCKETS = 16_000, 200, 2, 30
# Each file is listed several times, to make an epoch of about seven hours.
_FILES, _LISTED, _SHARDS = 200, 2000, 4


def write(recordings: Path, folder: Path) -> None:
    """The same utterances as loose files and as tar shards, with our manifest and with Lhotse's."""
    paths = sorted(recordings.glob("*.wav"))[:100]
    speech = torch.cat(list(IterableWrapper(paths).decode_audio(RATE))).numpy()
    rng, rows = np.random.default_rng(0), []
    for number in range(_FILES):
        seconds = np.clip(rng.normal(14.5, 1.4) if rng.random() < 0.72 else rng.uniform(1.5, 13), 1.5, 20)
        samples = np.roll(speech, rng.integers(len(speech)))[: int(seconds * RATE)]
        soundfile.write(
            path := folder / f"{number}.flac", 0.8 * samples + rng.normal(0, 1e-3, len(samples)), RATE
        )
        rows.append((path, len(samples) / RATE))
    rows *= _LISTED // _FILES
    (folder / "train.csv").write_text("path,duration\n" + "".join(f"{path},{s}\n" for path, s in rows))
    members = ({"flac": path.read_bytes(), "json": {"duration": s}} for path, s in rows)
    write_tar_shards(members, folder / "shards/%d.tar", max_samples=_LISTED // _SHARDS)
    if importlib.util.find_spec("lhotse"):
        _write_for_lhotse(folder, [path for path, _ in rows])


def _write_for_lhotse(folder: Path, paths: list[Path]) -> None:
    from lhotse import CutSet, Recording

    cuts = CutSet.from_cuts(Recording.from_file(path, str(n)).to_cut() for n, path in enumerate(paths))
    cuts.to_file(folder / "cuts.jsonl.gz")
    # Its writer would code every file again, so one lap is written, and its shard is listed several times.
    (folder / "shar").mkdir()
    cuts.subset(first=_FILES).to_shar(folder / "shar", {"recording": "flac"}, shard_size=_FILES)


def _of_ours(source: Any, sizes: str, column: str) -> Iterator[float]:
    batches = source.shuffle().batch_by_size(BUDGET, sizes).sharding_filter()
    pipe = batches.decode_audio(RATE, input_col=column).collate(partial(pad_collate, with_lengths=True))
    service = MultiProcessingReadingService(WORKERS, persistent_workers=True)
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            yield batch[column][1].sum().item() / RATE


def ours_from_files(folder: Path) -> Iterator[float]:
    return _of_ours(CsvSource(folder / "train.csv"), "duration", "path")


def ours_from_shards(folder: Path) -> Iterator[float]:
    return _of_ours(TarSource(folder / "shards"), ".json.duration", ".flac")


class _Audio(torch.utils.data.Dataset):
    def __getitem__(self, cuts: Any) -> Any:
        from lhotse.dataset import AudioSamples

        return AudioSamples()(cuts)


def _sampler(cuts: Any) -> Any:
    from lhotse.dataset import DynamicBucketingSampler

    options = {"num_buckets": BUCKETS, "buffer_size": 1000, "num_cuts_for_bins_estimate": _FILES}
    return DynamicBucketingSampler(cuts.repeat(), max_duration=BUDGET, shuffle=True, **options)


def lhotse_from_files(folder: Path) -> Iterator[float]:
    from lhotse import load_manifest_lazy

    sampler = _sampler(load_manifest_lazy(folder / "cuts.jsonl.gz"))
    for _, lengths in torch.utils.data.DataLoader(_Audio(), None, sampler=sampler, num_workers=WORKERS):
        yield lengths.sum().item() / RATE


def lhotse_from_shards(folder: Path) -> Iterator[float]:
    from lhotse import CutSet
    from lhotse.dataset import IterableDatasetWrapper

    fields = {name: list(map(str, folder.glob(f"shar/{name}.*"))) * _SHARDS for name in ("cuts", "recording")}
    dataset = IterableDatasetWrapper(_Audio(), _sampler(CutSet.from_shar(fields, split_for_dataloading=True)))
    for _, lengths in torch.utils.data.DataLoader(dataset, None, num_workers=WORKERS):
        yield lengths.sum().item() / RATE


def loaders() -> dict[str, dict[str, Any]]:
    pairs = {
        "files": (ours_from_files, lhotse_from_files),
        "tar shards": (ours_from_shards, lhotse_from_shards),
    }
    names = ["ours", *["Lhotse"] * bool(importlib.util.find_spec("lhotse"))]
    return {layout: dict(zip(names, pair)) for layout, pair in pairs.items()}
