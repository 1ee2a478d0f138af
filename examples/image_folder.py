"""Train a small classifier on a folder that has a folder of images for each class.

python examples/image_folder.py photos/train photos/val
"""

import argparse

import torch
from torch import nn

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import ImageFolderSource


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def loader(files, **crop) -> DataLoader2:
        images = files.sharding_filter().decode_image(
            args.size, input_col=0, apply_exif_orientation=True, on_error="skip", **crop
        )
        batches = images.batch(32).collate().to_device(device).normalize_image(input_col=0)
        return DataLoader2(batches, reading_service=MultiProcessingReadingService(args.workers), seed=0)

    files = ImageFolderSource(args.train)
    held_out = ImageFolderSource(args.validation, classes=files.classes)

    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(4, after), nn.ReLU())
        for before, after in [(3, 16), (16, 32), (32, 64)]
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, len(files.classes)))
    optimizer = torch.optim.Adam(model.to(device).parameters(), 2e-3)

    with (
        loader(files.shuffle(), crop="random_resized", scale=(0.3, 1), flip=True) as training,
        loader(held_out, crop="center") as validation,
    ):
        for epoch in range(args.epochs):
            for images, labels in training:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            with torch.no_grad():
                right = torch.cat([model(images).argmax(1) == labels for images, labels in validation])
            print(f"epoch {epoch}: accuracy {right.float().mean():.1%} on {len(right)} images")


if __name__ == "__main__":
    main()
