"""Clips of 16 frames, every fourth from a random start, at 224 by 224 pixels."""

from __future__ import annotations

import importlib.util
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import psutil
import torch

from benchmarks.remote.bucket import serving
from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper, TarSource, write_tar_shards

FOOTAGE = Path("/usr/lib/python3/dist-packages/imageio/resources/images/cockatoo.mp4")
FRAMES, STRIDE, RATE, SIZE, BATCH, WORKERS = 16, 4, 30, 224, 2, 2
_CLIPS = 10**6


def write(footage: Path, path: Path, height: int) -> None:
    """At most ten seconds of H.264 with a key frame every two, as on video sites."""
    with av.open(footage) as source, av.open(path, "w") as target:
        stream = target.add_stream("libx264", RATE, {"g": str(2 * RATE), "preset": "veryfast"})
        stream.height, stream.width = height, height * 16 // 18 * 2
        for number, frame in enumerate(itertools.islice(source.decode(video=0), 10 * RATE)):
            frame = frame.reformat(stream.width, stream.height, "yuv420p")
            frame.pts, frame.time_base, frame.pict_type = number, 1 / stream.codec_context.framerate, 0
            target.mux(stream.encode(frame))
        target.mux(stream.encode())


def _counted(loader: Any) -> Iterator[float]:
    for clips in loader:
        assert clips.shape == (BATCH, FRAMES, 3, SIZE, SIZE) and clips.dtype == torch.uint8
        yield BATCH


def ours(path: Path) -> Iterator[float]:
    paths = IterableWrapper([str(path)] * _CLIPS).sharding_filter()
    pipe = paths.decode_video(FRAMES, SIZE, RATE / STRIDE).batch(BATCH).collate()
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(WORKERS), seed=0) as loader:
        yield from _counted(loader)


def _numbers(count: int) -> list[int]:
    first = random.randrange(count - (FRAMES - 1) * STRIDE)
    return list(range(first, first + FRAMES * STRIDE, STRIDE))


def by_decord(path: str) -> torch.Tensor:
    import decord

    reader = decord.VideoReader(path, width=SIZE, height=SIZE, num_threads=1)
    return torch.from_numpy(reader.get_batch(_numbers(len(reader))).asnumpy()).permute(0, 3, 1, 2)


def by_torchcodec(path: str) -> torch.Tensor:
    """Its own `Resize` is slower than resizing afterwards."""
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    frames = decoder.get_frames_at(_numbers(len(decoder))).data
    return torch.nn.functional.interpolate(frames, (SIZE, SIZE), mode="bilinear", antialias=True)


class Clips(torch.utils.data.Dataset):
    def __init__(self, load: Callable[[str], torch.Tensor], path: Path) -> None:
        self.load, self.path = load, str(path)

    def __len__(self) -> int:
        return _CLIPS

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.load(self.path)


def under_torch(load: Callable[[str], torch.Tensor], path: Path) -> Iterator[float]:
    yield from _counted(torch.utils.data.DataLoader(Clips(load, path), BATCH, num_workers=WORKERS))


def loaders() -> dict[str, Any]:
    peers = {"decord": by_decord, "torchcodec": by_torchcodec}
    found = {
        name: partial(under_torch, load) for name, load in peers.items() if importlib.util.find_spec(name)
    }
    return {"ours": ours, **found}


def _lengthen(short: Path, long: Path) -> tuple[list[int], list[int]]:
    """Repeats it for ten minutes, and gives the packets' sizes and the numbers of the key frames."""
    with av.open(short) as source, av.open(long, "w") as target:
        stream = target.add_stream_from_template(source.streams[0])
        packets = [packet for packet in source.demux() if packet.size]
        lap, laps = sum(packet.duration for packet in packets), 600 * RATE // len(packets)
        for shift, packet in itertools.product(range(0, laps * lap, lap), packets):
            copy = av.Packet(bytes(packet))
            copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, packet.duration
            copy.time_base, copy.is_keyframe, copy.stream = packet.time_base, packet.is_keyframe, stream
            target.mux(copy)
    packets *= laps
    return [each.size for each in packets], [
        number for number, each in enumerate(packets) if each.is_keyframe
    ]


def bytes_read(footage: Path, folder: Path) -> None:
    """For a clip of a long video in a tar. It needs the packets from the key frame before it to its end."""
    write(footage, folder / "short.mp4", 256)
    span = (FRAMES - 1) * STRIDE + 1
    for kind in ("mp4", "mkv"):
        sizes, keys = _lengthen(folder / "short.mp4", long := folder / f"long.{kind}")
        # Matroska's index has some 30 bytes for a key frame.
        index = long.stat().st_size - sum(sizes) if kind == "mp4" else 30 * len(keys)
        (shard,) = write_tar_shards([{kind: long.read_bytes()}], folder / f"{kind}-%d.tar")
        with serving(folder, 0, 1e10) as bucket:
            places = {
                "local": (shard, lambda: psutil.Process().io_counters().read_chars),
                "remote": (f"{bucket.url}/bucket/{kind}-0.tar", lambda: bucket.sent.value),
            }
            for place, (path, counter) in places.items():
                source, needed, shown = TarSource([path]), [], []
                list(source.decode_video(1, 32))  # loads the tar's index
                for first in random.Random(0).sample(range(len(sizes) - span), 20):
                    before = counter()
                    list(source.decode_video(FRAMES, 32, RATE / STRIDE, first / RATE))
                    read, key = counter() - before - index, max(key for key in keys if key <= first)
                    needed.append(read / sum(sizes[key : first + span]))
                    shown.append(read / sum(sizes[first : first + span]))
                print(
                    f"A clip of {sum(sizes) / 1e6:.0f} MB of {kind} in a {place} tar: the index of "
                    f"{index / 1e3:.0f} KB and {statistics.mean(needed):.2f} times the packets that it needs "
                    f"(at most {max(needed):.2f}), or {statistics.mean(shown):.2f} times those of its own "
                    f"span (at most {max(shown):.2f})"
                )
