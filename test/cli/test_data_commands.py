"""The commands on datasets, states and the cache, against what the test itself wrote."""

import base64
import io
import json
import os
import tarfile
import wave
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import datapipes.iter
from dataloader2 import DataLoader, DataLoader2
from dataloader2._cli.main import main
from datapipes.iter import IterableWrapper

HOSTILE = '<script>alert(1)</script>"><img src=x>\x1b[2J'


def picture(level, kind="JPEG"):
    noise = np.random.default_rng(level).integers(0, 9, (48, 64, 3)) * (kind == "JPEG")
    Image.fromarray((level + noise).astype("uint8")).save(file := io.BytesIO(), kind)
    return file.getvalue()


def sound():
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, 8000, 0, "NONE", ""))
        out.writeframes(bytes(1600))
    return file.getvalue()


@pytest.fixture
def call(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", str(tmp_path / "cache"))

    def call(*arguments):
        status = main(arguments)
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out + err

    return call


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "repo/data").mkdir(parents=True)
    for name, count in [("train-00000-of-00002", 4), ("train-00001-of-00002", 3), ("test-00000-of-00001", 2)]:
        rows = [
            {"image": {"bytes": picture(n, "PNG"), "path": None}, "audio": sound(), HOSTILE: HOSTILE}
            for n in range(count)
        ]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"repo/data/{name}.parquet")
    return tmp_path / "repo"


def test_info_counts_each_split_and_its_line_reads_the_training_rows(call, repository):
    status, facts = call("info", "repo", "--json")
    assert (status, facts["format"], facts["files"], facts["items"]) == (0, "parquet", 3, 9)
    assert facts["bytes"] == sum(path.stat().st_size for path in repository.rglob("*.parquet"))
    assert {name: split["items"] for name, split in facts["splits"].items()} == {"train": 7, "test": 2}
    assert list(facts["fields"]) == ["image", "audio", HOSTILE]
    assert len(eval(facts["code"], dict(vars(datapipes.iter)))) == 7
    assert call("info", "repo", "--split", "test", "--json")[1]["items"] == 2


def test_a_source_takes_arguments(call):
    np.arange(100, dtype="uint16").tofile("tokens.bin")
    status, text = call("info", "tokens.bin")
    assert status == 1 and "length=" in text
    status, facts = call("info", "tokens.bin", "--set", "dtype=uint16", "--set", "length=10", "--json")
    assert (status, facts["items"], len(eval(facts["code"], dict(vars(datapipes.iter))))) == (0, 10, 10)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["info", "absent"], "no file or folder 'absent'"),
        (["info", "repo", "--split", "dev"], "train"),
        (["info", "repo", "--set", "colour=1"], "colour"),
        (["show", "repo", "--start", "50"], "--start must be from 0"),
        (["state", "absent.pt"], "is no file"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, words, call, repository):
    status, text = call(*arguments)
    assert status == 2 and words in text


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_show_keeps_users_text_as_text(call, repository, tmp_path):
    status, text = call("show", "repo", "--split", "train", "--items", "2")
    assert status == 0 and "\x1b" not in text and text.count("of image") == 2 and "alert(1)" in text
    assert (
        call("show", "repo", "--split", "train", "--start", "1", "--items", "3", "--html", "a.html")[0] == 0
    )
    page = Page((tmp_path / "a.html").read_text())
    assert page.text.count(HOSTILE) == 6 and "script" not in dict(page.tags)
    files = {
        kind: [base64.b64decode(own["src"].partition(",")[2]) for tag, own in page.tags if tag == kind]
        for kind in ("img", "audio")
    }
    assert [Image.open(io.BytesIO(data)).getpixel((0, 0)) for data in files["img"]] == [
        (n, n, n) for n in (1, 2, 3)
    ]
    assert files["audio"] == [sound()] * 3


def test_verify_names_each_bad_sample_of_a_tar(call, repository):
    assert call("verify", "repo") == (0, "All 9 items are sound.\n")
    members = {
        f"{n}.{kind}": data
        for n in range(6)
        for kind, data in [("jpg", picture(n)), ("json", b"{}"), ("wav", sound())]
    }
    members.update({"1.jpg": picture(1)[:-200], "3.json": b"{", "4.wav": b"RIFF"})
    with tarfile.open("a.tar", "w") as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    status, facts = call("verify", "a.tar", "--json")
    assert (status, facts["items"]) == (1, 6)
    assert [(os.path.basename(bad["file"]), bad["index"]) for bad in facts["bad"]] == [
        ("a.tar", n) for n in (1, 3, 4)
    ]


def test_verify_names_bad_lines_and_files(call, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join("{\n" if n in (7, 8, 900) else f"{n}\n" for n in range(1000)))
    assert [bad["index"] for bad in call("verify", "a.jsonl", "--json")[1]["bad"]] == [7, 8, 900]
    for name in ("cat/1.jpg", "cat/2.jpg", "dog/3.jpg"):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"no photo" if "2" in name else picture(5))
    status, text = call("verify", "photos")
    assert status == 1 and "2.jpg" in text and "1 of 3 items are bad" in text


def test_verify_names_each_ragged_row(call, tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n0,x\n1\n2,x\n3,x,y\n4,x\n")
    status, facts = call("verify", "a.csv", "--json")
    assert (status, facts["items"], [bad["index"] for bad in facts["bad"]]) == (1, 5, [1, 3])


def test_index_and_cache(call, tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n2\n")
    assert call("index", "a.jsonl", "--json") == (0, {"files": 1, "items": 2})
    assert len(list(tmp_path.glob(".datapipes/a.jsonl.*"))) == 1
    assert list(IterableWrapper(range(3)).map(float).cache(key="floats")) == [0, 1, 2]
    assert "items" in {entry["kind"] for entry in call("cache", "--json")[1]["entries"]}
    assert "Removed" in call("cache", "--clear")[1] and call("cache", "--json")[1]["entries"] == []


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_state_finds_both_loaders_in_a_checkpoint_and_unpickles_nothing(call, tmp_path):
    pipes, drop_in = DataLoader2(range(9), seed=5), DataLoader(range(9))
    for loader, steps in ((pipes, 3), (drop_in, 4)):
        loader.set_epoch(2)
        list(zip(range(steps), iterator := iter(loader)))
    torch.save({"model": torch.ones(3), "data": [pipes.state_dict(), drop_in.state_dict()]}, "a.pt")
    del iterator
    states = call("state", "a.pt", "--json")[1]["states"]
    assert [(state["at"], state["epoch"], state["step"]) for state in states] == [
        ("['data'][0]", 2, 3),
        ("['data'][1]", 2, 4),
    ]
    (tmp_path / "a.json").write_text(json.dumps(pipes.state_dict()))
    assert "after 3 batches of epoch 2" in call("state", "a.json")[1]
    (tmp_path / "b.json").write_text(json.dumps({**pipes.state_dict(), "position": "0:null"}))
    torch.save(Trap(), "b.pt")
    assert call("state", "b.json")[0] == call("state", "b.pt")[0] == 1 and not os.path.exists("unpickled")
