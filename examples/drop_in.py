"""An ordinary torch training script with one changed import, and a checkpoint.

python examples/drop_in.py                                  # prints a checksum of the weights
python examples/drop_in.py --kill-worker-at 5               # the same weights
python examples/drop_in.py --checkpoint run.pt --stop-at 80
python examples/drop_in.py --checkpoint run.pt --workers 1  # the same weights again
"""

import argparse
import multiprocessing
import os
import zlib
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset
from tqdm import tqdm

from dataloader2 import DataLoader  # was: from torch.utils.data import DataLoader


class NoisyPoints(Dataset):
    """Points whose label is their quadrant, with new noise each time that one is read."""

    def __init__(self) -> None:
        self.points = torch.randn(1600, 2)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        x, y = point = self.points[index]
        return point + 0.05 * torch.randn(2), int(x > 0) + 2 * int(y > 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, metavar="FILE")
    parser.add_argument("--kill-worker-at", type=int, metavar="STEP")
    parser.add_argument("--stop-at", type=int, metavar="STEP")
    args = parser.parse_args()

    torch.manual_seed(0)
    dataset = NoisyPoints()
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=args.workers)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint and args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
        print(f"resumed in epoch {loader.epoch} at step {loader.step}")

    for epoch in range(loader.epoch, 3):
        for points, labels in tqdm(loader, f"epoch {epoch}", initial=loader.step):
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            step = epoch * len(loader) + loader.step
            if args.checkpoint and step % 25 == 0:
                partial = args.checkpoint.with_suffix(".partial")  # a kill must not spoil the last one
                torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
                os.replace(partial, args.checkpoint)
            if step == args.kill_worker_at:
                multiprocessing.active_children()[0].kill()
            if step == args.stop_at:
                return

    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    print(f"workers replaced {loader.stats().restarts}")
    print(f"weights {zlib.crc32(weights.numpy().tobytes())}")


if __name__ == "__main__":
    main()
