"""Corpora whose tokens say which document they are from."""

import json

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


TEXTS = ["a b", "", "b ü c a", "c"]


def tokenizer_file(folder):
    """Words are tokens, from 2 for "a". 1 is an unknown word, and 0 is put before each text."""
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": {"<s>": 0, "?": 1, "a": 2, "b": 3, "c": 4}},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return str(folder / "tokenizer.json")
