"""Train a small 3D network on random clips from tar shards, stop on two ranks, and finish on one.

torchrun --nproc-per-node 2 examples/video_classification.py runs/video --steps 10
python examples/video_classification.py runs/video

It first cuts short videos out of --footage, in which the view pans in one of four directions. No single
frame tells which. The default footage is a cockatoo from imageio's sample files (BSD 2-Clause):
apt-get install python3-imageio
"""

import argparse
import io
import os
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from datapipes.iter import IterableWrapper, TarSource, write_tar_shards

FOOTAGE = "/usr/lib/python3/dist-packages/imageio/resources/images/cockatoo.mp4"
PANS = [(0, 1), (0, -1), (1, 0), (-1, 0)]
FRAMES, RATE, SIDE, SPEED = 10, 20, 32, 4  # of a stored video. SPEED is in pixels a frame


def panned(footage: np.ndarray, count: int, seed: int) -> Iterator[dict]:
    rng, reach = np.random.default_rng(seed), FRAMES * SPEED // 2
    for number in range(count):
        pan, start = np.array(PANS[number % 4]), rng.integers(len(footage) - FRAMES)
        middle = rng.integers(reach, np.array(footage.shape[1:3]) - SIDE - reach)
        with av.open(file := io.BytesIO(), "w", "mp4") as video:
            stream = video.add_stream("libx264", RATE, {"preset": "veryfast"}, height=SIDE, width=SIDE)
            for n, frame in enumerate(footage[start : start + FRAMES]):
                top, left = middle + pan * (n * SPEED - reach)
                view = frame[top : top + SIDE, left : left + SIDE].copy()
                video.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
            video.mux(stream.encode())
        yield {"mp4": file.getvalue(), "cls": number % 4}


def write_shards(path: str, folder: Path, count: int) -> None:
    """The test videos are other views of the same footage."""
    (frames,) = IterableWrapper([path]).decode_video(48, (90, 160), RATE, start=0)
    footage = frames.permute(0, 2, 3, 1).numpy()
    write_tar_shards(panned(footage, count, 0), folder / "train/%02d.tar", max_samples=32)
    write_tar_shards(panned(footage, count // 4, 1), folder / "test/%02d.tar")


def make_network() -> nn.Module:
    layers = [nn.Conv3d(1, 16, (3, 5, 5), (1, 2, 2)), nn.BatchNorm3d(16), nn.ReLU()]
    layers += [nn.Conv3d(16, 32, (2, 3, 3), (1, 2, 2)), nn.BatchNorm3d(32), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(32, len(PANS)))


def as_input(clips: torch.Tensor) -> torch.Tensor:
    """What changes in each clip, in grey and with a spread of 1, as `[clips, 1, frames, height, width]`."""
    grey = clips.float().mean(2).unsqueeze(1)
    return nn.functional.instance_norm(grey - grey.mean(2, keepdim=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the shards and the checkpoint")
    parser.add_argument("--footage", default=FOOTAGE, help="a video of at least three seconds")
    parser.add_argument("--videos", type=int, default=256, help="how many to cut for training")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--steps", type=int, help="save and stop after so many steps")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    distributed, first = "RANK" in os.environ, os.environ.get("RANK", "0") == "0"
    checkpoint = args.folder / "checkpoint.pt"
    if first and not (args.folder / "test").exists():
        write_shards(args.footage, args.folder, args.videos)

    torch.manual_seed(0)
    model = network = make_network()
    if distributed:
        dist.init_process_group("gloo")
        dist.barrier()  # the shards are written
        model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    videos = TarSource(args.folder / "train").shuffle().sharding_filter()
    pipe = videos.decode_video(6, 24, RATE, crop="random_resized", scale=(0.7, 1)).decode().batch(8).collate()
    service = SequentialReadingService(
        DistributedReadingService(), MultiProcessingReadingService(args.workers)
    )
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        parts = {"model": network, "optimizer": optimizer, "loader": loader}
        saved = torch.load(checkpoint) if checkpoint.exists() else {}
        for name in parts.keys() & saved:
            parts[name].load_state_dict(saved[name])

        seen, step = torch.zeros(2, dtype=torch.long), 0  # only to show that a resume gives the same clips
        while loader.epoch < args.epochs and step != args.steps:
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(as_input(batch[".mp4"])), batch[".cls"]).backward()
                optimizer.step()
                seen += torch.tensor([len(batch[".cls"]), batch[".mp4"].sum()])
                if (step := step + 1) == args.steps:
                    break

    if distributed:
        dist.all_reduce(seen)
        dist.destroy_process_group()
    if first:  # one rank's state restores them all
        seen += saved.get("seen", 0)
        torch.save({"seen": seen} | {name: part.state_dict() for name, part in parts.items()}, checkpoint)
        tests = TarSource(args.folder / "test").decode_video(6, 24, RATE, start="center").decode()
        network.eval()
        with torch.no_grad():
            right = [network(as_input(b[".mp4"])).argmax(1) == b[".cls"] for b in tests.batch(32).collate()]
        print("{} clips, whose pixels sum to {}".format(*seen.tolist()))
        print(f"test accuracy {torch.cat(right).float().mean():.1%}")


if __name__ == "__main__":
    main()
