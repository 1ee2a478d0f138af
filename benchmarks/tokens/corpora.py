"""The data. Each file is made once in a folder that the caller keeps or throws away."""

from __future__ import annotations

import json
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np

WEIGHTS = {"web": 0.5, "code": 0.3, "books": 0.2}
EOS = 50256


def load_tokenizer(name: str) -> Any:
    from tokenizers import Tokenizer

    tokenizer = (Tokenizer.from_file if Path(name).is_file() else Tokenizer.from_pretrained)(name)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.0 and later


def write_text(folder: Path, copies: int) -> None:
    """Python's standard library in documents of 3,000 characters, as eight JSONL files."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text(errors="replace") for path in sources)
    lines = [json.dumps({"text": text[start : start + 3000]}) + "\n" for start in range(0, len(text), 3000)]
    folder.mkdir(parents=True)
    for part in range(8):
        (folder / f"{part}.jsonl").write_text("".join(lines[part::8] * copies))


def write_megatron(path: Path, documents: int, median: int) -> None:
    """Random tokens in documents of log-normal lengths."""
    from datapipes._formats.token_files import idx_pieces

    rng = np.random.default_rng(documents)
    lengths = np.ceil(rng.lognormal(np.log(median), 1, documents)).astype(np.int64)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".idx").write_bytes(b"".join(idx_pieces(lengths, np.dtype("<u2"))))
    rng.integers(EOS, size=lengths.sum(), dtype=np.uint16).tofile(path)


def read_lengths(path: Path) -> Any:
    index = path.with_suffix(".idx").read_bytes()
    return np.frombuffer(index, "<i4", int.from_bytes(index[18:26], "little"), 34).astype(np.int64)
