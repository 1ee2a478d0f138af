"""Corpora whose tokens say which document they are from."""

import numpy as np

from datapipes.iter import TokenSource, write_tokens

EOS = 0


def documents(first, count, longest=30):
    """Document n is some copies of the token n."""
    lengths = np.random.default_rng(first).integers(1, longest + 1, count)
    return [[first + number] * int(length) for number, length in enumerate(lengths)]


def corpus(folder, name, first, count, longest=30):
    write_tokens(documents(first, count, longest), f"{folder}/{name}/%02d.bin", "uint16", max_bytes=1000)


def rows_of(folder, name, length=16):
    return TokenSource(f"{folder}/{name}").shuffle().pack_indexed(length, eos_id=EOS, pad_id=EOS)


def as_lists(rows):
    return [{name: field.tolist() for name, field in row.items()} for row in rows]
