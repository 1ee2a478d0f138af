"""Pretrain a tiny language model: tokenize once, blend, anneal, change the world size and look into a step.

python examples/language_model.py DIR --checkpoint model.pt --steps 40
torchrun --nproc-per-node 2 examples/language_model.py DIR --checkpoint model.pt --steps 80 --anneal 60
python examples/language_model.py DIR --anneal 60 --look 70

DIR/web and DIR/books hold *.jsonl files with a "text" field. The first run writes their tokens into
DIR/tokens. A run goes on from its checkpoint on any number of ranks that divides 12, with the losses of one
long run. --anneal STEP, which may be added at any earlier checkpoint, shifts the weights towards the books.
"""

import argparse
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch import nn

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from datapipes.iter import JsonlSource, TokenSource, blend, write_tokens

GLOBAL_BATCH, ROW = 12, 65
SOURCES = ("web", "books")


def tokenize_once(folder: Path, tokenizer: Tokenizer, workers: int) -> None:
    for name in SOURCES:
        if not (folder / "tokens" / f"{name}-000.bin").exists():
            documents = JsonlSource(folder / name).tokenize(tokenizer, "text", "input_ids")
            with DataLoader2(documents, reading_service=MultiProcessingReadingService(workers)) as loader:
                write_tokens(loader, folder / "tokens" / f"{name}-%03d.bin")


def loss_of(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """A mean over all tokens, so that the mean of the ranks' losses is that of the global batch."""
    tokens, documents = batch["input_ids"], batch["document_ids"]
    labels = tokens[:, 1:].where(documents[:, :-1] == documents[:, 1:], -100)  # no guess across documents
    return nn.functional.cross_entropy(model(tokens[:, :-1]).mT, labels, reduction="none").mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name, or a tokenizer.json")
    parser.add_argument("--steps", type=int, default=100, help="train until so many are done")
    parser.add_argument("--anneal", type=int, metavar="STEP")
    parser.add_argument("--look", type=int, metavar="STEP", help="list that step's documents, and stop")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, metavar="FILE")
    args = parser.parse_args()

    load = Tokenizer.from_file if Path(args.tokenizer).is_file() else Tokenizer.from_pretrained
    tokenizer = load(args.tokenizer)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if GLOBAL_BATCH % ranks:
        parser.error(f"{ranks} ranks cannot share a global batch of {GLOBAL_BATCH}")
    if rank == 0:
        tokenize_once(args.folder, tokenizer, args.workers)
    if ranks > 1:
        dist.init_process_group("gloo")
        dist.barrier()  # the tokens are written

    eos = tokenizer.token_to_id("<|endoftext|>")
    documents = {name: TokenSource(args.folder / "tokens" / f"{name}-*.bin") for name in SOURCES}
    rows = {name: source.shuffle().pack_indexed(ROW, eos_id=eos) for name, source in documents.items()}
    weights = {0: {"web": 0.8, "books": 0.2}}
    if args.anneal is not None:
        weights[args.anneal * GLOBAL_BATCH] = {"web": 0.3, "books": 0.7}
    pipe = blend(rows, weights).sharding_filter().batch(GLOBAL_BATCH // ranks).collate()
    service = SequentialReadingService(
        DistributedReadingService(), MultiProcessingReadingService(args.workers)
    )

    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        if args.look is None:
            train(loader, tokenizer.get_vocab_size(), args.steps, args.checkpoint)
        else:
            for number, row in enumerate(loader.locate(args.look)):
                for source, file, index in row:
                    print(f"rank {rank} row {number}: {source}, document {index} of {file}")
    if ranks > 1:
        dist.destroy_process_group()


def train(
    loader: DataLoader2[dict[str, torch.Tensor]], size: int, steps: int, checkpoint: Path | None
) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(size, 32), nn.Linear(32, size))  # guesses a token from the one before
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    together = dist.is_initialized()
    replica = nn.parallel.DistributedDataParallel(model) if together else model
    reports = not together or dist.get_rank() == 0
    for batch in islice(loader, max(0, steps - loader.step)):
        loss = loss_of(replica, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if together:
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
        if reports:
            print(f"step {loader.step - 1} loss {loss.item():.4f}")

    if reports:
        for name, source in loader.stats().sources.items():
            print(f"{name}: about {source.laps:.2f} laps")
        if checkpoint:
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)


if __name__ == "__main__":
    main()
