"""Mix two sources of text, tokenize, pack, and train a tiny language model that resumes.

python examples/language_model.py DIR --checkpoint model.pt --steps 100

DIR holds *.txt files, read by paragraph, and *.jsonl files with a "text" field, read by Hugging Face's
datasets. Run it again with more --steps and any --workers: the losses are those of one long run.
"""

import argparse
from pathlib import Path

import datasets
import torch
from tokenizers import Tokenizer
from torch import nn

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import FileLister, IterableWrapper, mix


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name, or a tokenizer.json")
    parser.add_argument("--streaming", action="store_true", help="stream the *.jsonl files")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, metavar="FILE")
    args = parser.parse_args()

    load = Tokenizer.from_file if Path(args.tokenizer).is_file() else Tokenizer.from_pretrained
    tokenizer = load(args.tokenizer)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()

    books = FileLister(args.folder, "*.txt").shuffle().open_files().readlines().lines_to_paragraphs()
    books = books.map(lambda named: named[1]).shuffle().sharding_filter(lanes=2)
    files = str(args.folder / "*.jsonl")
    rows = datasets.load_dataset("json", data_files=files, split="train", streaming=args.streaming)
    web = IterableWrapper(rows).shuffle().sharding_filter(lanes=2).map(lambda row: row["text"])

    pipe = mix({web: 0.7, books: 0.3}, stop="never").map(lambda text: tokenizer.encode(text).ids)
    pipe = pipe.pack(65, eos_id=tokenizer.token_to_id("<|endoftext|>")).batch(8).collate()

    torch.manual_seed(0)
    size = tokenizer.get_vocab_size()
    model = nn.Sequential(nn.Embedding(size, 32), nn.Linear(32, size))  # guesses a token from the one before
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(args.workers), seed=0) as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        saved = torch.load(args.checkpoint) if args.checkpoint and args.checkpoint.exists() else {}
        for name in parts.keys() & saved:
            parts[name].load_state_dict(saved[name])

        done = saved.get("step", 0)
        # The range comes first, so that no batch is taken and then left unused.
        for step, batch in zip(range(done + 1, args.steps + 1), loader):
            tokens, documents = batch["input_ids"], batch["document_ids"]
            inside = documents[:, :-1] == documents[:, 1:]  # no guess across two documents
            loss = nn.functional.cross_entropy(model(tokens[:, :-1][inside]), tokens[:, 1:][inside])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step {step} loss {loss.item():.4f}")

    if args.checkpoint:
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"step": max(done, args.steps), **states}, args.checkpoint)


if __name__ == "__main__":
    main()
