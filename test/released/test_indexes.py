"""Indexes of format 1, as the release stored them, are used as they are."""

import os
import shutil

import pytest

from datapipes.iter import JsonlSource, ParquetSource, TarSource
from released.inputs import FIXTURES

SOURCES = {
    "plain.jsonl": (JsonlSource, {}, "n", [1, 2, 3]),
    "titled.jsonl": (JsonlSource, {"skip_lines": 1}, "n", [4, 5]),
    "packed.jsonl.gz": (JsonlSource, {}, "n", [6, 7]),
    "plain.tar": (TarSource, {}, ".txt", [b"x", b"yz"]),
    "hive": (ParquetSource, {}, "n", [1, 2, 3, 4, 5]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_stored_index_spares_the_scan(name, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "indexes_1", tmp_path / "stored")
    for path in folder.rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))  # as when the indexes were built; git keeps no dates
    source, options, field, values = SOURCES[name]
    monkeypatch.setattr(source, "_scan", lambda *_: pytest.fail("the file was scanned again"))
    assert [item[field] for item in source(folder / name, **options)] == values
