"""Train on the good English rows of a repository in Hugging Face's layout, and evaluate on unheard speakers.

    python examples/speakers.py [--data FOLDER_OR_URL]

The rows need the columns `features`, `word`, `speaker`, `lang` and `score`. Without `--data`, a small
synthetic repository is written first: each word has a pattern, each speaker a voice, and each badly scored
row a random word.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from dataloader2 import DataLoader2
from datapipes.iter import ParquetSource

WORDS, FEATURES = 5, 16


def write_repository(folder):
    rng = np.random.default_rng(0)
    patterns, voices = rng.normal(size=(WORDS, FEATURES)), rng.normal(scale=0.5, size=(120, FEATURES))
    (folder / "data").mkdir()
    for split, speakers, shards in ("train", range(100), 3), ("test", range(100, 120), 1):
        for shard in range(shards):
            word, speaker, score = (
                rng.integers(WORDS, size=2000),
                rng.choice(speakers, 2000),
                rng.uniform(0, 5, 2000),
            )
            features = patterns[word] + voices[speaker] + rng.normal(size=(2000, FEATURES))
            columns = {
                "features": features.tolist(),
                "word": np.where(score > 3, word, rng.integers(WORDS, size=2000)),
                "speaker": [f"speaker-{number}" for number in speaker],
                "lang": rng.choice(["en", "de"], 2000),
                "score": score,
            }
            pq.write_table(pa.table(columns), folder / f"data/{split}-{shard:05}-of-{shards:05}.parquet")


def inputs_and_labels(batch):
    return torch.stack(batch["features"], 1).float(), batch["word"]


def batches(rows):
    return rows.sharding_filter().batch(64).collate().map(inputs_and_labels)


@torch.no_grad()
def accuracy(model, rows):
    with DataLoader2(batches(rows)) as loader:
        return sum((model(inputs).argmax(1) == labels).sum().item() for inputs, labels in loader) / len(rows)


def main(data, epochs):
    good = [("lang", "==", "en"), ("score", ">", 3)]
    rows = ParquetSource(data, ["features", "word"], split="train").where(good)
    train, valid = rows.split_by("speaker", {"train": 0.8, "valid": 0.2}, seed=0)
    test = ParquetSource(data, ["features", "word"], split="test").where(good)
    for name, part in ("train", train), ("valid", valid), ("test", test):
        print(f"{name}: {len(part)} rows of {len(set(part.column('speaker')))} speakers")

    torch.manual_seed(0)
    model = torch.nn.Linear(len(train[0]["features"]), int(rows.column("word").max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with DataLoader2(batches(train.shuffle()), seed=0) as loader:
        for epoch in range(epochs):
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
            print(f"epoch {epoch}: validation accuracy {accuracy(model, valid):.3f}")
    print(f"test accuracy {accuracy(model, test):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", help="a folder or URL with the splits train and test")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.data is None:
            write_repository(Path(scratch))
        main(args.data or scratch, args.epochs)
