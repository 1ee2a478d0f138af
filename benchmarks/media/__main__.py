"""`python -m benchmarks.media`: speech and video on two workers, beside the peers that are installed.

The peers are lhotse, torchcodec (which needs the system's FFmpeg) and decord2. The default data is that of
`apt-get install asterisk-core-sounds-en-wav python3-imageio`.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice, product
from pathlib import Path

import psutil
import torch

from benchmarks.media import speech, video

# From the path of its data, an endless run of batches. Each is given as its seconds of speech or its clips.
Loader = Callable[[Path], Generator[float, None, None]]
_UNTIMED = 4


def processor_seconds() -> float:
    """Of this process and its workers."""
    this = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (this, *this.children(recursive=True)))


def rates(loader: Loader, data: Path, seconds: float) -> dict[str, float]:
    """The rate by processor time holds on a busy machine too."""
    with closing(loader(data)) as batches:
        list(islice(batches, _UNTIMED))
        start, used, total = time.perf_counter(), processor_seconds(), 0.0
        while (elapsed := time.perf_counter() - start) < seconds:
            total += next(batches)
        return {"second": total / elapsed, "processor-second": total / (processor_seconds() - used)}


def compare(title: str, loaders: dict[str, Loader], data: Path, args: argparse.Namespace) -> None:
    """The loaders take turns."""
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in loaders}
    for number in range(args.rounds):
        for name in list(loaders)[:: -1 if number % 2 else 1]:
            rounds[name].append(rates(loaders[name], data, args.seconds))
    for unit, (name, its) in product(rounds["ours"][0], rounds.items()):
        ratios = [ours[unit] / theirs[unit] for ours, theirs in zip(rounds["ours"], its)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        ratio = f"; ours gives {statistics.median(ratios):.2f} times that ({spread})"
        rate = statistics.median(each[unit] for each in its)
        print(f"{title}, {name}: {rate:,.1f} a {unit}{ratio * (name != 'ours')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speech", "video", "bytes"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of each round")
    parser.add_argument("--speech", type=Path, default=speech.RECORDINGS, help="a folder of WAV files")
    parser.add_argument("--footage", type=Path, default=video.FOOTAGE, help="a video of some seconds")
    parser.add_argument("--data", type=Path, help="a folder that keeps the data; by default a temporary one")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["DATAPIPES_CACHE_DIR"] = args.data or Path(name), f"{name}/cache"
        if args.only in (None, "speech"):
            if not (folder / "train.csv").exists():
                speech.write(args.speech, folder)
            for layout, loaders in speech.loaders().items():
                compare(f"Seconds of speech from {layout}", loaders, folder, args)
        if args.only in (None, "video"):
            for height in (256, 720):
                if not (clip := folder / f"clip{height}.mp4").exists():
                    video.write(args.footage, clip, height)
                compare(f"Clips of {height} rows", video.loaders(), clip, args)
        if args.only in (None, "bytes"):
            video.bytes_read(args.footage, folder)


if __name__ == "__main__":
    main()
