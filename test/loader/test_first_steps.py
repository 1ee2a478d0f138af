"""A newcomer's likely mistakes get a message with the fix, and never other data."""

import pytest

from dataloader2 import DataLoader2
from datapipes.iter import FileLister, IterableWrapper

COLUMNS = {"a": [1, 2, 3], "b": [4, 5, 6]}
ROWS = [{"a": 1, "b": 4}, {"a": 2, "b": 5}, {"a": 3, "b": 6}]


def test_a_dataset_with_splits_does_not_give_their_names_as_samples():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict(COLUMNS)
    streamed = datasets.IterableDatasetDict(train=rows.to_iterable_dataset())
    for splits in datasets.DatasetDict(train=rows), streamed:
        with pytest.raises(TypeError, match=r'names of its splits.*dataset\["train"\]'):
            IterableWrapper(splits)
        assert list(IterableWrapper(splits["train"])) == ROWS


def test_a_batch_size_in_the_place_where_torch_takes_it():
    with pytest.raises(TypeError, match=r"\.batch\(64\)\.collate\(\)"):
        DataLoader2(range(100), 64)


def test_a_pattern_as_the_folder(tmp_path):
    (tmp_path / "a.csv").touch()
    with pytest.raises(FileNotFoundError, match="the folder and the pattern apart"):
        list(FileLister(tmp_path / "*.csv"))


def test_collate_without_batch():
    with pytest.raises(TypeError, match=r"Put batch\(\) first"):
        list(IterableWrapper(ROWS).collate())
