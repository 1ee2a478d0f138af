"""How far our pixels, and a pretrained ResNet-18's features of them, are from torchvision's."""

from __future__ import annotations

from pathlib import Path

import timm
import torch
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms import v2

from datapipes.iter import ImageFolderSource

_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@torch.no_grad()
def compare(title: str, root: Path) -> None:
    """The reference is the usual validation recipe. torchvision's other decoder shows what is small."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    crop = [v2.Resize(256), v2.CenterCrop(224)]
    to_floats = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(_MEAN, _STD)])
    by_pillow = ImageFolder(root, v2.Compose([*crop, v2.PILToTensor(), to_floats]))
    by_tensors = ImageFolder(
        root,
        v2.Compose([*crop, to_floats]),
        loader=lambda path: decode_jpeg(read_file(path), ImageReadMode.RGB),
    )
    ours = ImageFolderSource(root).decode_image(224, crop="center", input_col=0).normalize_image(input_col=0)

    def outputs(samples: ImageFolder) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        images = torch.stack([image for image, _ in samples])
        features = model.forward_head(model.forward_features(images), pre_logits=True)
        return images * 255 * torch.tensor(_STD).view(3, 1, 1), features, model.fc(features).argmax(1)

    levels, features, classes = outputs(by_pillow)
    for name, samples in {"ours": ours, "decode_jpeg": by_tensors}.items():
        its_levels, its_features, its_classes = outputs(samples)
        apart, alike = (
            (its_levels - levels).abs().mean((1, 2, 3)),
            torch.cosine_similarity(its_features, features),
        )
        print(
            f"{title}, {name}: {apart.mean():.2f} grey levels apart (at most {apart.max():.2f}), cosine of "
            f"features at least {alike.min():.5f}, "
            f"{(its_classes == classes).sum()} of {len(classes)} classes equal"
        )
