"""What the packers do by default with a short last row, labels, and fields that are not per token."""

import numpy as np
import pytest
import torch
from conformance import SERVICES, check_promises
from PIL import Image
from token_helpers import as_lists

from dataloader2 import DataLoader2, ThreadedReadingService
from dataloader2.adapter import Shuffle
from datapipes.iter import IterableWrapper, TokenSource, blend, mix, pad_collate, write_tokens

DOCUMENTS = IterableWrapper([[1, 2, 3], [4, 5, 6, 7]])
ALL, FULL = [[1, 2, 3, 4, 5], [6, 7, 0, 0, 0]], [[1, 2, 3, 4, 5]]


@pytest.fixture(params=["pack", "pack_indexed"])
def pack(request):
    def packed(data, *arguments, **options):
        pipe = IterableWrapper(data) if isinstance(data, list) else data
        return getattr(pipe, request.param)(*arguments, **options)

    return packed


def ids(rows):
    return [row["input_ids"].tolist() for row in rows]


@pytest.mark.parametrize("read", [iter, DataLoader2])
def test_only_a_shuffled_or_endless_pipe_drops_its_last_row(pack, read):
    assert ids(read(pack(DOCUMENTS, 5))) == ALL == sorted(ids(read(pack(DOCUMENTS, 5).shuffle())))
    assert ids(read(pack(DOCUMENTS, 5).cycle(2))) == ALL * 2
    assert ids(read(pack(DOCUMENTS, 5).cycle().header(3))) == FULL * 3
    assert ids(read(mix({pack(DOCUMENTS, 5): 1}, "never").header(3))) == FULL * 3
    assert ids(read(blend({"a": DOCUMENTS.pack_indexed(5)}, {"a": 1}, 3))) == FULL * 3
    assert ids(read(pack(DOCUMENTS, 5, pad_id=0).cycle().header(4))) == ALL * 2


def test_a_dropped_row_is_counted_and_comes_back_when_the_shuffle_is_off(pack):
    rows = pack(DOCUMENTS.shuffle(), 5)
    shuffled, in_order = DataLoader2(rows), DataLoader2(rows, Shuffle(False))
    assert (len(ids(shuffled)), shuffled.stats().dropped) == (1, 1)
    assert (ids(in_order), in_order.stats().dropped) == (ALL, 0)


@pytest.mark.parametrize("workers", [1, 3])
def test_an_evaluation_sees_every_token_on_any_workers(workers):
    data = IterableWrapper([[n] * 7 for n in range(1, 21)])
    for pipe in data.sharding_filter().pack(32, eos_id=0), data.pack_indexed(32, eos_id=0).sharding_filter():
        with DataLoader2(pipe, reading_service=ThreadedReadingService(workers)) as loader:
            tokens = torch.cat([row["input_ids"][row["document_ids"] > 0] for row in loader])
        assert tokens.bincount().tolist() == [20, *[7] * 20]


def test_a_kept_last_row_resumes(pack):
    (rows,) = check_promises(lambda: pack(DOCUMENTS, 5), {"in process": SERVICES["in process"]}, epochs=1)
    assert ids(rows) == ALL and len(DOCUMENTS.pack_indexed(5)) == 2


def test_no_example_is_a_target_of_the_one_before(pack):
    data = [{"input_ids": each, "labels": each, "shift_labels": [*each[1:], 9]} for each in ([5, 6], [7])]
    (row,) = as_lists(pack(data, 6, eos_id=9))
    assert row["input_ids"] == [5, 6, 9, 7, 9, 9]
    assert row["labels"] == [-100, 6, 9, -100, 9, -100]
    assert row["shift_labels"] == [6, 9, -100, 9, -100, -100]


def test_an_answer_is_cut_from_its_prompt_only_on_request(pack):
    data = [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}] * 2
    with pytest.raises(ValueError, match="split=False"):
        list(pack(data, 4))
    assert ids(pack(data, 4, split=True)) == [[1, 2, 3, 1], [2, 3, 0, 0]]


def test_a_tokenizers_padding_and_mask_are_left_out(pack, tmp_path):
    data = [
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "token_type_ids": [0, 1, 2]},
        {"input_ids": [7, 0, 0], "attention_mask": np.array([1, 0, 0]), "token_type_ids": [3, 0, 0]},
    ]
    (row,) = as_lists(pack(data, 3))
    assert (row["input_ids"], row["token_type_ids"]) == ([5, 6, 7], [1, 2, 3]) and "attention_mask" not in row
    assert [each.tolist() for each in TokenSource(write_tokens(data, tmp_path / "%d.bin"))] == [[5, 6], [7]]


def test_truncating_drops_an_example_that_would_keep_no_label(pack):
    prompts = {1: 1, 2: 4, 3: 3, 4: 5}
    data = [{"input_ids": [n] * 6, "labels": [-100] * size + [n] * (6 - size)} for n, size in prompts.items()]

    def make():
        return pack(
            IterableWrapper(data).shuffle().map(dict), 4, split=False, too_long="truncate"
        ).sharding_filter()

    loader = DataLoader2(make())
    assert sorted(ids(loader)) == [[1] * 4, [3] * 4]
    assert (loader.stats().dropped, loader.stats().truncated) == (2, 2)
    check_promises(make, {"1 process": SERVICES["1 process"]}, epochs=1)


def pictured(number):
    """Its image has as many channels as it has tokens, and its sound as many bands."""
    image, images = torch.full((3, 2, 2), number), [np.full((2, 2), number)] * (number % 3)
    return {
        "input_ids": [number] * 3,
        "image": image,
        "images": images,
        "mel": np.ones((3, 5)),
        "id": f"{number}",
    }


@pytest.mark.parametrize(
    "collate_fn", [None, pad_collate, lambda rows: torch.utils.data.default_collate(rows)]
)
@pytest.mark.filterwarnings("ignore:This pipeline has no sharding point")
def test_other_fields_come_as_a_list_for_each_row(pack, collate_fn):
    pipe = pack([pictured(number) for number in range(1, 6)], 6, split=False).batch(3).collate(collate_fn)
    with DataLoader2(pipe, reading_service=SERVICES["1 process"]()) as loader:
        (batch,) = loader
    numbers = [[number for number in row[::3] if number] for row in batch["input_ids"].tolist()]
    assert sorted(map(len, numbers)) == [1, 2, 2]
    assert [[int(each) for each in row] for row in batch["id"]] == numbers
    assert [[image.unique().item() for image in row] for row in batch["image"]] == numbers
    assert [[len(images) for images in row] for row in batch["images"]] == [
        [n % 3 for n in row] for row in numbers
    ]
    assert {mel.shape for row in batch["mel"] for mel in row} == {(3, 5)}


def test_pad_values_names_a_field_with_an_array_for_each_token(pack):
    data = [{"input_ids": [1, 2], "scores": np.ones((2, 3)), "sound": np.zeros(9)}]
    (row,) = pack(data, 3, split=False, pad_values={"scores": -1})
    assert row["scores"].sum(1).tolist() == [3, 3, -3] and [len(each) for each in row["sound"]] == [9]


@pytest.mark.parametrize(
    ("field", "options", "message"),
    [
        ({"image": Image.new("L", (2, 2))}, {}, "split=False"),
        ({"image": torch.ones(3, 2, 2)}, {}, "split=False"),
        ({"labels": 1}, {}, "'labels' is a single value"),
        ({"labels": [1]}, {"split": False}, "'labels' has 1 values"),
        ({"attention_mask": [1]}, {"split": False}, "'attention_mask' has 1 values|lengths="),
    ],
)
def test_a_field_that_would_be_lost_or_misplaced_is_refused(pack, field, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(pack([{"input_ids": [1, 2], **field}], 4, **options))


def test_a_shorter_run_leaves_no_file_of_a_longer_one(tmp_path):
    assert len(write_tokens([[1], [2], [3]], tmp_path / "%d.bin", max_bytes=4)) == 3
    write_tokens([[4]], tmp_path / "%d.bin")
    assert [each.tolist() for each in TokenSource(tmp_path)] == [[4]]
