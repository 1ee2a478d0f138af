"""Clips of 16 frames, every fourth from a random start, at 224 by 224 pixels."""

from __future__ import annotations

import importlib.util
import io
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper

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


def ours(folder: Path) -> Iterator[float]:
    paths = IterableWrapper([str(folder / "clip.mp4")] * _CLIPS).sharding_filter()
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


def under_torch(load: Callable[[str], torch.Tensor], folder: Path) -> Iterator[float]:
    yield from _counted(
        torch.utils.data.DataLoader(Clips(load, folder / "clip.mp4"), BATCH, num_workers=WORKERS)
    )


def loaders() -> dict[str, Any]:
    peers = {"decord": by_decord, "torchcodec": by_torchcodec}
    found = {
        name: partial(under_torch, load) for name, load in peers.items() if importlib.util.find_spec(name)
    }
    return {"ours": ours, **found}


class _Metered(io.FileIO):
    reads = total = 0

    def read(self, size: int = -1) -> bytes:
        data = super().read(size)
        self.reads, self.total = self.reads + 1, self.total + len(data)
        return data


def bytes_read(footage: Path, folder: Path) -> None:
    """Of ten minutes of video. A clip needs the packets from the key frame before it to its last frame."""
    write(footage, folder / "short.mp4", 256)
    for name in ("long.mp4", "long.mkv"):
        with av.open(folder / "short.mp4") as source, av.open(folder / name, "w") as target:
            stream = target.add_stream_from_template(source.streams[0])
            packets = [packet for packet in source.demux() if packet.size]
            lap, sizes = sum(packet.duration for packet in packets), []
            for shift, packet in itertools.product(range(0, 600 * RATE // len(packets) * lap, lap), packets):
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, packet.duration
                copy.time_base, copy.is_keyframe, copy.stream = packet.time_base, packet.is_keyframe, stream
                sizes.append(copy.size)
                target.mux(copy)
        size, span = (folder / name).stat().st_size, (FRAMES - 1) * STRIDE + 1
        with av.open(folder / name) as container:  # Matroska's index has some 30 bytes for a key frame
            keys = [number for number, packet in enumerate(container.demux()) if packet.is_keyframe]
        index = size - sum(sizes) if name.endswith("mp4") else 30 * len(keys)
        own, needed, reads = [], [], []
        for first in random.Random(0).sample(range(len(sizes) - span), 40):
            file = _Metered(folder / name)
            list(IterableWrapper([file]).decode_video(FRAMES, 32, RATE / STRIDE, first / RATE))
            key = max(number for number in keys if number <= first)
            own.append((file.total - index) / sum(sizes[first : first + span]))
            needed.append((file.total - index) / sum(sizes[key : first + span]))
            reads.append(file.reads)
        print(
            f"A clip of {name} ({size / 1e6:.0f} MB): the index of {index / 1e3:.0f} KB and "
            f"{statistics.mean(needed):.2f} times the packets that it needs (at most {max(needed):.2f}), or "
            f"{statistics.mean(own):.2f} times those of its own span (at most {max(own):.2f}), in "
            f"{statistics.median(reads):.0f} reads"
        )
