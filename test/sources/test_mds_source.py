"""MdsSource gives what Mosaic's writer was given."""

import io
import json
import shutil
from decimal import Decimal
from pathlib import Path

import fsspec
import numpy as np
import pytest
from conformance import check_promises
from PIL import Image
from source_helpers import serving

from datapipes.iter import MdsSource
from datapipes.testing import same

SHARDS = Path(__file__).parent / "fixtures" / "mds"


@pytest.fixture
def splits(data):
    return shutil.copytree(SHARDS / "splits", data / "splits")


def ids(source):
    return [sample["id"] for sample in source]


def test_every_encoding_gives_what_was_written():
    samples = list(MdsSource(SHARDS / "kinds"))
    assert len(samples) == 5
    for n, sample in enumerate(samples):
        pictures = [sample.pop("png"), *sample.pop("pngs")]
        pictures = [sample.pop("pixels"), *(Image.open(io.BytesIO(each)) for each in pictures)]
        assert [np.asarray(each).tolist() for each in pictures] == [[[n, n]]] * (2 + n % 3)
        wanted = {
            "any": np.full((1, 1 + 150 * n % 300), n, ["uint8", "int8", "float16"][n % 3]),
            "big": 10**20 + n,
            "fixed": np.full((2, 1), n, "float32"),
            "half": np.float16(n / 2),
            "id": n - 1,
            "jpegs": [b"a" * n, b"bc"],
            "meta": {"lang": ["de", "en"][n % 2]},
            "money": Decimal(n) / 8,
            "raw": bytes(n),
            "real": n / 4,
            "small": np.uint8(n),
            "text": "é" * n,
            "typed": np.arange(n + 1, dtype="int16"),
        }
        assert same(sample, wanted) and list(map(type, sample.values())) == list(map(type, wanted.values()))


def test_columns_are_chosen_and_filtered():
    source = MdsSource(SHARDS / "kinds", ["text", "id"]).where([("meta.lang", "==", "en")])
    assert list(source) == [{"text": "é", "id": 0}, {"text": "ééé", "id": 2}]
    assert source.fields() == {"text": "str", "id": "int"}
    with pytest.raises(ValueError, match=r"no column 'label'.*'text'"):
        len(MdsSource(SHARDS / "kinds", ["label"]))


def test_pickles_are_read_only_when_allowed(splits):
    with pytest.raises(ValueError, match=r"'object'.*pickled.*allow_pickle=True"):
        len(MdsSource(splits / "val"))
    assert MdsSource(splits / "val", allow_pickle=True)[1] == {"id": 13, "object": {13}}


def test_splits_and_merged_indexes_give_each_sample_once(splits):
    with pytest.raises(ValueError, match="several splits"):
        len(MdsSource(splits, ["id"]))
    fsspec.filesystem("memory").put(str(splits), str(splits), recursive=True)
    with serving(splits) as server:
        for root in splits, f"memory://{splits}", server.url, server.url + "/":
            assert ids(MdsSource(root, ["id"], split="train")) == list(range(12))
            assert ids(MdsSource(root, ["id"], split="val")) == [12, 13]
    assert ids(MdsSource(splits / "train/index.json", ["id"])) == list(range(12))
    (splits / "train/index.json").unlink()
    assert ids(MdsSource(splits, ["id"], split="all")) == list(range(14))


def test_it_keeps_the_promises(splits):
    def pipe():
        return MdsSource(splits / "train", ["id"]).shuffle(chunks=2).sharding_filter().batch(5).collate()

    for epoch in check_promises(pipe):
        assert sorted(n for batch in epoch for n in batch["id"].tolist()) == list(range(12))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("0/shard.00001.mds", None, r"shard\.00001\.mds, which is missing"),
        ("0/shard.00001.mds", lambda data: data[:-1], "promises 292 bytes"),
        ("0/shard.00001.mds", lambda data: b"\7" + data[1:], "not the shard"),
        ("1/shard.00000.mds.zstd", lambda data: data[:20] + bytes(len(data) - 20), r"00000\.mds\.zstd"),
        ("index.json", lambda data: data[:-9], "no index of MDS shards"),
        ("index.json", lambda data: data.replace(b'"0/', b'"../'), "outside its folder"),
        ("index.json", lambda data: json.dumps({"shards": [{"format": "json"}]}).encode(), "format 'json'"),
    ],
)
def test_damage_is_named_and_never_skipped(splits, name, change, message):
    path = splits / "train" / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises((ValueError, OSError), match=message):
        list(MdsSource(splits / "train", ["id"], on_error="skip"))


def test_a_damaged_sample_is_named_or_skipped_alone(splits):
    path = splits / "train/0/shard.00000.mds"
    data = bytearray(path.read_bytes())
    data[np.frombuffer(data[8:12], "<u4")[0]] += 1  # the size of the second sample's pickle
    path.write_bytes(data)
    with pytest.raises(ValueError, match="its values have") as caught:
        list(MdsSource(splits / "train/0", ["id"]))
    assert f"sample 1 of {path}" in caught.value.__notes__[0]
    assert ids(MdsSource(splits / "train/0", ["id"], on_error="skip")) == [0, 2, 3, 4, 5]
