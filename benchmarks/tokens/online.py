"""JSONL, shuffled, tokenized and packed to 1,024. Each function gives the token counts of endless batches."""

from __future__ import annotations

import itertools
import json
import multiprocessing
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tokens.corpora import EOS, load_tokenizer

LENGTH, BATCH, WORKERS = 1024, 8, 2


def _tokenize_for_ever(folder: Path, tokenizer: Any, worker: int, done: Any) -> None:
    lines = [line for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]
    lines, pending = lines[worker::WORKERS], list[int]()
    random.Random(worker).shuffle(lines)
    for line in itertools.cycle(lines):
        pending += tokenizer.encode(json.loads(line)["text"]).ids
        pending.append(EOS)
        if len(pending) >= LENGTH * BATCH:
            np.array(pending[: LENGTH * BATCH], np.int64).reshape(BATCH, LENGTH)
            del pending[: LENGTH * BATCH]
            done.release()


def bare(folder: Path, name: str) -> Iterator[int]:
    """Two processes that make arrays of tokens from lines in memory, and deliver nothing."""
    context, tokenizer = multiprocessing.get_context("fork"), load_tokenizer(name)
    done = context.Semaphore(0)
    for worker in range(WORKERS):
        context.Process(
            target=_tokenize_for_ever, args=(folder, tokenizer, worker, done), daemon=True
        ).start()
    while done.acquire():
        yield LENGTH * BATCH


def ours(folder: Path, name: str) -> Iterator[int]:
    from dataloader2 import DataLoader2, MultiProcessingReadingService
    from datapipes.iter import JsonlSource

    tokenizer = load_tokenizer(name)
    pipe = JsonlSource(folder).shuffle().cycle().sharding_filter()
    pipe = pipe.tokenize(tokenizer, "text").pack(LENGTH, eos_id=EOS)
    service = MultiProcessingReadingService(WORKERS, "fork")
    with DataLoader2(pipe.batch(BATCH).collate(), reading_service=service, seed=0) as loader:
        for batch in loader:
            yield batch["input_ids"].numel()


class _Tokenize:
    """Loads the tokenizer in the process that calls it."""

    def __init__(self, name: str) -> None:
        self._name, self._tokenizer = name, None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        self._tokenizer = tokenizer = self._tokenizer or load_tokenizer(self._name)
        return {"input_ids": [*tokenizer.encode(row["text"]).ids, EOS]}


def zephon(folder: Path, name: str, runner: str) -> Iterator[int]:
    from zephon import Dataset, MixtureSpec, Pipeline, StaticMixtureWorkSource

    work = StaticMixtureWorkSource(
        [Dataset.from_path("text", str(folder))],
        MixtureSpec({"text": 1.0}),
        shuffle_within_shard=True,
        exhausted_policy="repeat",
    )
    pipeline = Pipeline(work).map_transform(_Tokenize(name), parallelism=WORKERS)
    for batch in pipeline.pack_flat(LENGTH, algorithm="wrap").batch(BATCH).options(runner=runner):
        yield len(batch) * LENGTH
