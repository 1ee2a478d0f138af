"""Train on Fashion-MNIST with random augmentation and workers.

With --checkpoint, kill it at any moment and start it again with any --workers: it ends on the same weights.
"""

import argparse
import hashlib
import os
from pathlib import Path

import fashion_data
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper, IterDataPipe

Sample = tuple[np.ndarray, int]


def samples(directory: str, split: str) -> IterDataPipe[Sample]:
    images, labels = fashion_data.load(directory, split)
    return IterableWrapper(images).zip(labels.tolist())


def augment(sample: Sample, rng: np.random.Generator) -> Sample:
    image, label = sample
    if rng.random() < 0.25:
        image = np.roll(image, rng.choice((-1, 1)), axis=1)
    return image[:, ::-1] if rng.random() < 0.5 else image, label


def normalise(sample: Sample) -> Sample:
    return sample[0].astype(np.float32) / 127.5 - 1, sample[1]


def save(path: Path, parts: dict) -> None:
    partial = path.with_name(path.name + ".partial")  # a kill while saving must not spoil the last one
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    os.replace(partial, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=fashion_data.DEFAULT_DIRECTORY, metavar="DIR")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, metavar="FILE")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is small, and the workers need the other cores
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters())

    pipe = samples(args.data, "train").shuffle().sharding_filter()
    pipe = pipe.random_map(augment).map(normalise).batch(128).collate()
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(args.workers), seed=0) as loader:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=args.epochs * len(loader))
        parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
        if args.checkpoint and args.checkpoint.exists():
            for name, state in torch.load(args.checkpoint, weights_only=True).items():
                parts[name].load_state_dict(state)
            print(f"resumed at step {schedule.last_epoch}")

        for epoch in range(loader.epoch, args.epochs):
            for images, labels in tqdm(loader, f"epoch {epoch}", initial=loader.step):
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                if args.checkpoint and schedule.last_epoch % 100 == 0:
                    save(args.checkpoint, parts)

    test = DataLoader2(samples(args.data, "test").map(normalise).batch(1000).collate())
    with torch.no_grad():
        right = torch.cat([model(images).argmax(1) == labels for images, labels in test])
    weights = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters()))
    print(f"test accuracy {right.float().mean():.2%}, weights {weights.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
