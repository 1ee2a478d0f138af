"""Fine-tune a small vision-language model on packed rows, and go on with another number of ranks.

python examples/image_and_text.py DIR --checkpoint model.pt --steps 40
torchrun --nproc-per-node 2 examples/image_and_text.py DIR --checkpoint model.pt --steps 120

Each line of DIR/train.jsonl has "images", a list of paths inside DIR, and the texts "question" and "answer".
Without that file, pictures of coloured discs are drawn there first. A run goes on from its checkpoint on any
number of ranks that divides 4, with the losses of one long run.
"""

import argparse
import json
import os
import random
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from PIL import Image, ImageDraw
from torch import nn

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from datapipes.iter import IterableWrapper, JsonlSource

GLOBAL_BATCH, ROW, WIDTH = 4, 128, 48
SIDE, PATCH = 32, 16  # so an image takes the place of four tokens
EOS, IMAGE, VOCABULARY = 256, 257, 258  # the other tokens are bytes


def draw_examples(folder: Path) -> None:
    rng, lines = random.Random(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(150):
        colours = rng.choices(["red", "green", "blue", "yellow"], k=rng.randint(1, 2))
        names = [f"{number}-{place}.png" for place in range(len(colours))]
        for name, colour in zip(names, colours):
            picture, left, top = Image.new("RGB", (48, 48)), rng.randrange(12), rng.randrange(12)
            ImageDraw.Draw(picture).ellipse((left, top, left + 36, top + 36), colour)
            picture.save(folder / name)
        lines.append(json.dumps({"images": names, "question": "Colour?", "answer": " ".join(colours)}))
    (folder / "train.jsonl").write_text("\n".join(lines))


def to_example(folder: Path, row: dict[str, Any]) -> dict[str, Any]:
    """Only the answer is learnt. The images stay paths until a rank needs their row."""
    prompt = [IMAGE] * (SIDE // PATCH) ** 2 * len(row["images"]) + list(row["question"].encode())
    answer = [*row["answer"].encode(), EOS]
    images = [str(folder / name) for name in row["images"]]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer, "images": images}


class Model(nn.Module):
    """A causal transformer, in which the patches of the images take the places of the IMAGE tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(ROW, WIDTH)
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
        self.out = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        """The sum of the losses. `batch["images"]` has, for each row, the images of each of its examples."""
        ids, documents = batch["input_ids"], batch["document_ids"]
        images = [image for row in batch["images"] for example in row for image in example]
        pixels = torch.stack(images) / 255 if images else torch.empty(0, 3, SIDE, SIDE)
        hidden = self.tokens(ids).masked_scatter(
            (ids == IMAGE)[..., None], self.patches(pixels).flatten(2).mT
        )
        sees = (documents[:, :, None] == documents[:, None, :]).tril()  # earlier tokens of its own example
        hidden = self.layer(hidden + self.positions(batch["position_ids"]), ~sees.repeat_interleave(4, 0))
        return nn.functional.cross_entropy(
            self.out(hidden)[:, :-1].mT, batch["labels"][:, 1:], reduction="sum"
        )


@torch.no_grad()
def compare_with_unpacked(model: Model, examples: Any) -> None:
    packed = sum(model(batch) for batch in examples.pack(ROW, split=False).batch(2).collate())
    unpacked = 0.0
    for example in examples:
        ids, labels = torch.tensor([example["input_ids"]]), torch.tensor([example["labels"]])
        alone = {"document_ids": torch.ones_like(ids), "position_ids": torch.arange(ids.shape[1])}
        unpacked += model(alone | {"input_ids": ids, "labels": labels, "images": [[example["images"]]]})
    print(f"summed over some examples: packed {packed:.4f}, one by one {unpacked:.4f}")


def train(model: Model, loader: DataLoader2[dict[str, Any]], steps: int, checkpoint: Path | None) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    together = dist.is_initialized()
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
    replica = nn.parallel.DistributedDataParallel(model) if together else model
    for batch in islice(loader, max(0, steps - loader.step)):
        loss = replica(batch)
        totals = torch.stack([loss.detach(), (batch["labels"] != -100).sum()])
        if together:  # rows differ in their numbers of labels, so the mean is over those of all ranks
            dist.all_reduce(totals)
        optimizer.zero_grad()
        (loss * ranks / totals[1]).backward()
        optimizer.step()
        if rank == 0:
            print(f"step {loader.step - 1} loss {totals[0] / totals[1]:.4f}")
    if checkpoint and rank == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--steps", type=int, default=120, help="train until so many are done")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, metavar="FILE")
    args = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if GLOBAL_BATCH % ranks:
        parser.error(f"{ranks} ranks cannot share a global batch of {GLOBAL_BATCH}")
    if rank == 0 and not (args.folder / "train.jsonl").exists():
        draw_examples(args.folder)
    if ranks > 1:
        dist.init_process_group("gloo")
        dist.barrier()  # the pictures are drawn

    examples = IterableWrapper(
        [to_example(args.folder, row) for row in JsonlSource(args.folder / "train.jsonl")]
    )
    rows = examples.shuffle().decode_image(SIDE, input_col="images").pack_indexed(ROW, split=False)
    pipe = rows.cycle().sharding_filter().batch(GLOBAL_BATCH // ranks).collate()
    service = SequentialReadingService(
        DistributedReadingService(), MultiProcessingReadingService(args.workers)
    )

    torch.manual_seed(0)
    model = Model()
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        train(model, loader, args.steps, args.checkpoint)
    if rank == 0:
        compare_with_unpacked(model, examples.header(20).decode_image(SIDE, input_col="images"))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
