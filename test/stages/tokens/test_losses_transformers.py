"""Padded or packed, a batch has the loss of its examples one by one, under a causal model of transformers."""

import random
from functools import partial

import pytest
import torch

from datapipes.iter import IterableWrapper, pad_collate

transformers = pytest.importorskip("transformers", reason="make test-transformers runs it")

EOS, PAD, ROW = 1, 2, 16


@pytest.fixture(scope="module", params=["eager", "sdpa"])
def loss_of(request):
    """The summed loss of a batch, by the model's own shifting of the labels."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, initializer_range=0.5, use_cache=False, attn_implementation=request.param, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    return lambda batch: model(**batch, num_items_in_batch=1).loss.item()


def examples(masked, longest=12):
    rng, made = random.Random(0), []
    for _ in range(14):
        ids = [rng.randrange(3, 32) for _ in range(rng.randint(2, longest))]
        prompt = rng.randrange(1, len(ids)) if masked else 0
        made.append(
            {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:], "attention_mask": [1] * len(ids)}
        )
    return made


def one_by_one(loss_of, data, end=()):
    fields = ("input_ids", "labels")
    return sum(loss_of({name: torch.tensor([[*each[name], *end]]) for name in fields}) for each in data)


def padded_on_the_left(example):
    pads = {"input_ids": PAD, "labels": PAD, "attention_mask": 0}
    return {name: [pads[name]] * (14 - len(values)) + values for name, values in example.items()}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"pad_value": PAD, "multiple_of": 8}, {"pad_value": {"input_ids": PAD}}]
)
def test_padded(loss_of, masked, options):
    batches = IterableWrapper(examples(masked)).batch(4).collate(partial(pad_collate, **options))
    assert sum(map(loss_of, batches)) == pytest.approx(one_by_one(loss_of, examples(masked)), rel=1e-5)


@pytest.mark.parametrize("packer", ["pack", "pack_indexed"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("prepare", "end"), [(dict, []), (dict, [EOS]), (padded_on_the_left, [EOS])])
def test_packed(loss_of, packer, masked, prepare, end):
    data = examples(masked)
    rows = getattr(IterableWrapper([*map(prepare, data)]), packer)(
        ROW, eos_id=EOS if end else None, split=False
    )
    assert sum(map(loss_of, rows.batch(2).collate())) == pytest.approx(
        one_by_one(loss_of, data, end), rel=1e-5
    )


@pytest.mark.parametrize("packer", ["pack", "pack_indexed"])
def test_truncated(loss_of, packer):
    data = examples(masked=True, longest=40)
    cut = [{name: values[:ROW] for name, values in each.items()} for each in data]
    learnt = [each for each in cut if set(each["labels"]) != {-100}]
    rows = list(
        getattr(IterableWrapper(data), packer)(ROW, split=False, too_long="truncate").batch(1).collate()
    )
    assert len(learnt) < len(data) and all((row["labels"] != -100).any() for row in rows)
    assert sum(map(loss_of, rows)) == pytest.approx(one_by_one(loss_of, learnt), rel=1e-5)


@pytest.mark.parametrize("packer", ["pack", "pack_indexed"])
def test_an_evaluation_set_that_ends_in_a_short_row(loss_of, packer):
    data = examples(masked=False)
    (batch,) = getattr(IterableWrapper(data), packer)(200).batch(1).collate()
    assert loss_of(batch) == pytest.approx(one_by_one(loss_of, data), rel=1e-5)


def test_tokenize_gives_the_ids_of_a_tokenizer_of_transformers(tmp_path):
    from token_helpers import TEXTS, tokenizer_file

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer_file(tmp_path))
    for each in tokenizer, tokenizer.backend_tokenizer:
        assert [ids.tolist() for ids in IterableWrapper(TEXTS).tokenize(each)] == tokenizer(TEXTS)[
            "input_ids"
        ]
