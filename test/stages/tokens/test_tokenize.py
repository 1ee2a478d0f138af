"""`tokenize`, with the installed version of tokenizers."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from conformance import SERVICES, check_promises
from token_helpers import TEXTS, tokenizer_file
from tokenizers import Tokenizer

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper

IDS = [[0, 2, 3], [0], [0, 3, 1, 4, 2], [0, 4]]
ROWS = IterableWrapper([{"text": text, "size": len(ids)} for text, ids in zip(TEXTS, IDS)])


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer.from_file(tokenizer_file(tmp_path))


def test_the_ids_take_the_place_of_the_text(tokenizer):
    found = list(pickle.loads(pickle.dumps(IterableWrapper(TEXTS).tokenize(tokenizer))))
    assert [ids.tolist() for ids in found] == IDS
    assert all(ids.dtype == np.int64 and ids.flags.writeable for ids in found)
    assert [row["text"].tolist() for row in ROWS.tokenize(tokenizer, "text")] == IDS
    both = ROWS.tokenize(tokenizer, "text", "input_ids")
    assert [(row["text"], row["input_ids"].tolist()) for row in both] == list(zip(TEXTS, IDS))


def test_a_tokenizers_padding_is_left_out(tmp_path):
    spec = json.loads((path := Path(tokenizer_file(tmp_path))).read_text())
    padding = {"strategy": {"Fixed": 8}, "direction": "Left", "pad_id": 1, "pad_type_id": 0, "pad_token": "?"}
    path.write_text(json.dumps(spec | {"padding": padding}))
    assert (tokenizer := Tokenizer.from_file(str(path))).padding is not None
    assert [ids.tolist() for ids in IterableWrapper(TEXTS).tokenize(tokenizer)] == IDS


def test_a_column_of_lengths_lets_each_row_tokenize_only_its_own_texts(tokenizer):
    rows = ROWS.tokenize(tokenizer, "text").pack_indexed(4, pad_id=9, lengths="size")
    assert [row["input_ids"].tolist() for row in rows] == [[0, 2, 3, 0], [0, 3, 1, 4], [2, 0, 4, 9]]


def test_a_packer_finds_the_ids(tokenizer):
    def make():
        return ROWS.sharding_filter(lanes=1).tokenize(tokenizer, "text").pack(6, eos_id=9)

    (rows,) = check_promises(make, {name: SERVICES[name] for name in ("2 threads", "1 process")}, epochs=1)
    tokens = [token for row in rows for token in row["input_ids"][row["document_ids"] > 0].tolist()]
    assert tokens == [token for ids in IDS for token in [*ids, 9]]


def test_a_batch_is_tokenized_sample_by_sample(tokenizer):
    batches = list(DataLoader2(ROWS.batch_by_size(6, "size").sharding_filter().tokenize(tokenizer, "text")))
    assert len(batches) < 4 and sorted(row["text"].tolist() for rows in batches for row in rows) == sorted(
        IDS
    )


def test_on_error_skips_a_missing_text_and_no_mistake(tokenizer):
    rows = IterableWrapper([{"text": "a"}, {"text": None}])
    assert [row["text"].tolist() for row in rows.tokenize(tokenizer, "text", on_error="skip")] == [[0, 2]]
    with pytest.raises(KeyError, match="input_col='txet'"):
        next(iter(rows.tokenize(tokenizer, "txet", on_error="skip")))
    with pytest.raises(TypeError, match="input_col="):
        next(iter(rows.tokenize(tokenizer, on_error="skip")))
    with pytest.raises(TypeError, match="needs a text"):  # the tokenizer would join the two as a pair
        list(IterableWrapper([["a", "b"]]).tokenize(tokenizer))
    with pytest.raises(TypeError, match="from_pretrained"):
        rows.tokenize("gpt2")
