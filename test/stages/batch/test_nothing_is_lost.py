"""With its defaults, no stage that groups, pads or counts loses, splits or mislabels anything in silence."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import IterableWrapper, pad_collate

W = IterableWrapper


def read(pipe, workers=0):
    with DataLoader2(pipe, reading_service=ThreadedReadingService(workers) if workers else None) as loader:
        return list(loader)


def quarter(number):
    return number // 4


@pytest.mark.parametrize("options", [{}, {"include_padding": True, "shuffle": True}])
def test_an_item_over_the_token_budget_comes_alone(options):
    batches = read(W([30, 3, 5, 20, 4]).max_token_bucketize(16, int, **options))
    assert sorted(map(sorted, batches)) == [[3, 4, 5], [20], [30]]


@pytest.mark.parametrize("options", [{}, {"group_size": 4}])
def test_groups_are_whole_on_any_workers_or_refused(options):
    groups = [list(range(n, n + 4)) for n in range(0, 120, 4)]
    assert read(W(range(120)).groupby(quarter, **options).sharding_filter(), 3) == groups
    assert sorted(read(W(groups).sharding_filter().flatmap().groupby(quarter, **options), 3)) == groups
    dealt = W(range(120)).sharding_filter().map(int).groupby(quarter, **options)
    assert read(dealt, 1) == groups
    with pytest.raises(ValueError, match=r"sharding_filter\(\) after groupby"):
        read(dealt, 2)


@pytest.mark.parametrize("keys", [1, 100])
def test_the_default_buffer_splits_no_group(keys):
    with pytest.raises(RuntimeError, match="buffer_size=None"):
        list(W(range(12_000)).groupby(lambda n: n % keys))
    assert len(list(W(range(12_000)).groupby(lambda n: n % keys, buffer_size=None))) == keys


def test_the_default_buffer_lets_finished_groups_go():
    assert [len(group) for group in W(range(12_000)).groupby(lambda n: n // 100)] == [100] * 120


@pytest.mark.parametrize("stage", ["drop", "slice", "flatten"])
def test_a_missing_column_is_an_error_unless_it_is_allowed(stage):
    with pytest.raises(KeyError, match=r"\['label'\].*\['x', 'Label'\]"):
        list(getattr(W([{"x": 1, "Label": 0}]), stage)(["label"]))
    with pytest.raises(IndexError, match="missing_ok"):
        list(getattr(W([(1, 2)]), stage)([2]))
    assert list(getattr(W([{"x": 1}]), stage)(["y"], missing_ok=True)) == [
        {} if stage == "slice" else {"x": 1}
    ]


def test_add_index_overwrites_no_field():
    with pytest.raises(ValueError, match="index_name="):
        list(W([{"index": 7}]).add_index())


class Stream:
    def __iter__(self):
        return iter(range(9))


@pytest.mark.parametrize("reader", [list, read, lambda pipe: read(pipe, 2)])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: W(range(9)).set_length(n),
        lambda n: W(range(9)).set_length(n).shuffle().sharding_filter(),
        lambda n: W(range(10)).sharding_filter().filter(bool).set_length(n),
        lambda n: W(Stream()).set_length(n).map(int),
    ],
)
def test_a_stated_length_must_be_the_true_one(make, reader):
    assert len(reader(make(9))) == 9
    for wrong in 8, 10:
        with pytest.raises(ValueError, match=rf"set_length\({wrong}\)"):
            reader(make(wrong))


def test_skipped_samples_may_fall_short_of_a_stated_length():
    assert read(W(["1", "x"]).sharding_filter().map(int, on_error="skip").set_length(2), 2) == [1]


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (0, [0, -100, 0]),
        (7, [7, -100, 0]),
        (-1, [-1, -1, 0]),
        ({"labels": 3, "attention_mask": 2}, [0, 3, 2]),
    ],
)
def test_pad_collate_knows_the_fields_of_a_language_model(value, wanted):
    rows = [
        {
            "input_ids": [5] * n,
            "labels": np.ones(n, np.uint16 if value == 7 else int),
            "attention_mask": [1] * n,
        }
        for n in (1, 2)
    ]
    assert [field[0, 1].item() for field in pad_collate(rows, pad_value=value).values()] == wanted


def test_padding_hides_what_reused_memory_held():
    clips = [torch.full((2, 9000 - 700 * (n % 9)), n + 1.0) for n in range(60)]
    wanted = [pad_sequence([clip.T for clip in clips[n : n + 3]], True, -1).mT for n in range(0, 60, 3)]
    pipe = W(clips).sharding_filter().batch(3).collate(partial(pad_collate, dim=-1, pad_value=-1))
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(1, "fork")) as loader:
        assert all(torch.equal(*pair) for pair in zip(loader, wanted, strict=True))


def test_pad_collate_leaves_labels_of_whole_samples_alone():
    batch = pad_collate([{"labels": 1, "tags": {"labels": [True, False]}}] * 2)
    assert batch["labels"].tolist() == [1, 1] and batch["tags"]["labels"].dtype is torch.bool
