"""`mix`, `pack` and `pad_collate`."""

import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from shaping_helpers import Planned, numbers

from datapipes.iter import IterableWrapper, SampleMultiplexer, mix, pad_collate
from datapipes.testing import same

W = IterableWrapper


def test_mix_keeps_to_the_weights_and_the_seed():
    planned = Planned(mix({W("a"): 6, W("b"): 3, W("c"): 1}, "never").header(3000))
    items = planned.read()
    assert [items.count(name) / 3000 for name in "abc"] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert items[:50] == planned.read(count=50) != planned.read(count=50, seed=1)


def test_stop():
    sources = {numbers(100): 1, W("abc"): 1}
    first, everything = (Planned(mix(sources, stop)).read() for stop in ("first", "all"))
    assert 3 <= len(first) < 30 and first == everything[: len(first)]
    assert sorted(everything, key=str) == sorted([*range(100), *"abc"], key=str)
    assert len(mix(sources, "all")) == 103


def test_each_lap_is_shuffled_anew():
    items = Planned(mix({numbers(20).shuffle(): 1}, "never")).read(count=40)
    assert items[:20] != items[20:] and sorted(items[:20]) == sorted(items[20:]) == list(range(20))


def test_an_empty_source_does_not_spin():
    with pytest.raises(ValueError, match=r"Pipe 1 of mix.* is empty"):
        list(mix({W(""): 9, W("a"): 1}, "never").header(20))


def test_an_own_seed_holds_in_every_epoch():
    planned = Planned(SampleMultiplexer({numbers(20): 1, W("abcdefgh"): 1}, seed=4))
    assert planned.read(seed=1) == planned.read(seed=2)


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), "1"])
def test_bad_weights(weight):
    with pytest.raises(ValueError, match="positive number"):
        mix({W("a"): weight})


@pytest.mark.parametrize("seed", range(12))
def test_pack_agrees_with_a_token_by_token_packer(seed):
    rng = random.Random(seed)
    length, eos = rng.randint(1, 12), rng.choice([None, 70000])
    documents = [[rng.randrange(1, 999) for _ in range(rng.randrange(20))] for _ in range(15)]
    flat = [(t, n) for n, doc in enumerate(documents) if doc for t in doc + [eos] * (eos is not None)]
    forms = [list, torch.tensor, lambda doc: np.array(doc, np.uint16)]
    source = W([rng.choice(forms)(document) for document in documents])
    rows = list(source.pack(length, eos_id=eos, pad_id=0))
    assert len(rows) == -(-len(flat) // length)
    for number, row in enumerate(rows):
        tokens, owners = zip(*flat[number * length : (number + 1) * length])
        padding = [0] * (length - len(tokens))
        assert row["input_ids"].tolist() == [*tokens, *padding]
        assert row["document_ids"].tolist() == [sorted(set(owners)).index(n) + 1 for n in owners] + padding
        assert row["position_ids"].tolist()[: len(tokens)] == [
            i - owners.index(n) for i, n in enumerate(owners)
        ]
    dropping, whole = Planned(source.shuffle(buffer_size=1).pack(length, eos_id=eos)), len(flat) // length
    assert same(dropping.read(), rows[:whole])
    assert dropping.dropped == len({n for _, n in flat[whole * length :]})


@pytest.mark.parametrize("document", ["text", [0.5], [[1, 2]], {"ids": [1]}, 7])
def test_pack_takes_only_token_ids(document):
    with pytest.raises(TypeError, match="returns the token ids"):
        list(W([document]).pack(4))


def test_pad_collate_by_field():
    batch = [
        {"ids": [1, 2, 3], "labels": np.array([4, 5, 6]), "words": ["a"], "name": "x", "y": 0.5},
        {"ids": [], "labels": np.array([7]), "words": ["b", "c"], "name": "z", "y": 1.5},
    ]
    assert same(
        pad_collate(batch, pad_value={"labels": -100}, multiple_of=2),
        {
            "ids": torch.tensor([[1, 2, 3, 0], [0, 0, 0, 0]]),
            "labels": torch.tensor([[4, 5, 6, -100], [7, -100, -100, -100]]),
            "words": [["a"], ["b", "c"]],
            "name": ["x", "z"],
            "y": torch.tensor([0.5, 1.5], dtype=torch.float64),
        },
    )


def test_pad_collate_of_frames_with_lengths():
    Clip = namedtuple("Clip", "frames label")
    pipe = W([Clip(torch.ones(2, 3), 0), Clip(torch.ones(1, 3), 1)]).batch(2)
    (batch,) = pipe.collate(lambda clips: pad_collate(clips, with_lengths=True))
    frames, lengths = batch.frames
    assert frames.sum(2).tolist() == [[3, 3], [3, 0]] and lengths.tolist() == [2, 1]
    assert batch.label.tolist() == [0, 1]


def test_pad_collate_never_rounds():
    assert pad_collate([[1], [0.5, 2]]).tolist() == [[1, 0], [0.5, 2]]


@pytest.mark.parametrize(
    ("batch", "value", "text"),
    [
        ([torch.ones(3, 2), torch.ones(3, 4)], 0, "first dimension"),
        ([np.ones(2, np.uint8)], -100, "cannot hold"),
        ([{"a": [1]}], {"typo": 1}, "typo"),
        ([{"a": [1]}, {"b": [1]}], 0, "differ"),
        ([], 0, "at least one"),
    ],
)
def test_pad_collate_refusals(batch, value, text):
    with pytest.raises(ValueError, match=text):
        pad_collate(batch, pad_value=value)
