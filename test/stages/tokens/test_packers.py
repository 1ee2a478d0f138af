"""Both packers against plain loops: rows, best fit, dict examples, and the lengths that they rely on."""

import os
import struct
from collections import Counter

import numpy as np
import pytest
import torch
from conformance import SERVICES, check_promises
from token_helpers import EOS, as_lists, corpus, documents

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper, TokenSource, cumulative_lengths, write_tokens

TWO_SERVICES = {name: SERVICES[name] for name in ("2 threads", "3 processes")}
PACKERS = ["pack", "pack_indexed"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def epoch(pipe, seed=3):
    return as_lists(DataLoader2(pipe, seed=seed))


def examples_in(row):
    ids = np.array(row["document_ids"])
    return [np.array(row["input_ids"])[ids == number].tolist() for number in range(1, ids.max() + 1)]


@pytest.mark.parametrize("options", [{}, {"eos_id": 0}, {"eos_id": 0, "pad_id": 1}, {"pad_id": 1}])
@pytest.mark.parametrize("length", [1, 7, 200])
def test_indexed_rows_are_those_of_pack(tmp_path, length, options):
    data = [*documents(2, 40), [], [], [9] * 500, *[[]] * 40, *documents(100, 9, 3), []]
    paths = write_tokens(data, tmp_path / "%d.bin", "uint16", max_bytes=700)
    flat = [token for each in data if each for token in each + [0] * ("eos_id" in options)]
    shuffled_rows = -(-len(flat) // length) if "pad_id" in options else len(flat) // length
    flat += [options.get("pad_id", 0)] * (-len(flat) % length)
    wanted = [flat[start : start + length] for start in range(0, len(flat), length)]
    for source in (TokenSource(paths), IterableWrapper(data)):
        assert [row["input_ids"] for row in as_lists(source.pack_indexed(length, **options))] == wanted
        indexed, in_order = (
            DataLoader2(getattr(source.shuffle(), name)(length, **options), seed=1) for name in PACKERS[::-1]
        )
        assert len(indexed) == shuffled_rows
        assert as_lists(indexed) == as_lists(in_order)
        assert indexed.stats().dropped == in_order.stats().dropped


def test_lengths_follow_splits_concats_and_maps(tmp_path):
    corpus(tmp_path, "a", 1, 50)
    source = TokenSource(tmp_path / "a")
    train, _ = source.random_split({"train": 0.8, "test": 0.2}, seed=0, total_length=50)
    joined = train.concat(IterableWrapper(documents(100, 9)), source.header(5).cycle(2))
    for pipe in (train.shuffle(), joined.shuffle().map(lambda ids: np.asarray(ids) + 1).shuffle()):
        assert epoch(pipe.pack_indexed(16, eos_id=0)) == epoch(pipe.pack(16, eos_id=0)) != []
    texts = ["a" * (1 + number % 9) for number in range(60)]
    tokenized = IterableWrapper(texts).shuffle().map(str.encode)
    assert epoch(tokenized.pack_indexed(8, lengths=list(map(len, texts)))) == epoch(tokenized.pack(8))


def test_a_row_loads_only_its_own_documents():
    loaded = []
    data = IterableWrapper([[n] * 5 for n in range(1000)]).map(lambda ids: loaded.append(ids[0]) or ids)
    loader = DataLoader2(data.pack_indexed(8), seed=0)
    loader.seek(301)
    assert next(iter(loader))["input_ids"].tolist() == [481, 481, 482, 482, 482, 482, 482, 483]
    assert loaded == [481, 482, 483]


@pytest.mark.parametrize("split", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.slow
def test_large_tables_are_made_once_and_mended(tmp_path, cache, split):
    lengths = np.random.default_rng(0).integers(0, 4, 140_000)
    data = [np.full(length, number % 60_000) for number, length in enumerate(lengths)]
    pipe = TokenSource(write_tokens(data, tmp_path / "%d.bin")).shuffle().pack_indexed(512, None, -1, split)
    rows = epoch(pipe)
    tokens = np.concatenate([row["input_ids"] for row in rows])
    assert np.array_equal(np.sort(tokens[tokens >= 0]), np.sort(np.concatenate(data)))
    tables = {path: path.stat().st_ino for path in (cache / "chunks").iterdir()}
    assert len(tables) == 2  # the lengths' summary, and this order's table
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2, "fork"), seed=3) as loader:
        assert as_lists(loader) == rows
    assert {path: path.stat().st_ino for path in (cache / "chunks").iterdir()} == tables
    for path in tables:
        path.write_bytes(path.read_bytes()[:-99] + bytes(range(99)))
    assert epoch(pipe) == rows != epoch(pipe, seed=4)


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("shape", ["uniform", "lognormal", "normal"])
def test_best_fit_fills_rows_and_cuts_nothing(packer, shape):
    rng = np.random.default_rng(0)
    lengths = {
        "uniform": rng.uniform(1, 102, 6000),
        "lognormal": rng.lognormal(3.44, 1, 6000),
        "normal": rng.normal(51, 10, 6000),
    }[shape]
    data = [[number] * int(length) for number, length in enumerate(lengths.clip(1, 512).round())]
    loader = DataLoader2(
        getattr(IterableWrapper(data).shuffle(), packer)(512, pad_id=-1, split=False), seed=0
    )
    first, second = as_lists(loader), as_lists(loader)
    assert sorted(example for row in first for example in examples_in(row)) == data
    assert sum(map(len, data)) / (512 * len(first)) >= 0.99
    companions = [{frozenset(row["input_ids"]) for row in rows} for rows in (first, second)]
    assert len(companions[0] & companions[1]) < len(first) / 10
    longest = [max(map(len, examples_in(row))) for row in first]
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.3
    assert packer == "pack" or len(first) == len(second) == len(loader)


@pytest.mark.parametrize("packer", PACKERS)
def test_examples_that_are_too_long(packer):
    pack = getattr(IterableWrapper([[1, 1], [2] * 9, [3] * 4, [4] * 3]), packer)
    with pytest.raises(ValueError, match=r"10 tokens.*too_long=") as raised:
        next(iter(DataLoader2(pack(4, eos_id=0, split=False))))
    assert "index 1 " in raised.value.__notes__[0]
    for choice, long, counts in [("drop", [], (2, 0)), ("truncate", [[2] * 4, [3] * 4], (0, 2))]:
        loader = DataLoader2(pack(4, eos_id=0, split=False, too_long=choice))
        found = sorted(example for row in as_lists(loader) for example in examples_in(row))
        assert found == [[1, 1, 0], *long, [4, 4, 4, 0]]
        assert (loader.stats().dropped, loader.stats().truncated) == counts


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("packer", PACKERS)
def test_every_per_token_field_is_packed_alike(packer, split):
    data = [
        {
            "input_ids": [5, 6],
            "labels": [-100, 6],
            "mask": np.array([False, True]),
            "w": [0.5, 2.0],
            "id": "a",
        },
        {"input_ids": [7], "labels": torch.tensor([-100]), "mask": [False], "w": [1.0], "id": "b"},
    ]
    pack = getattr(IterableWrapper(data), packer)
    (row,) = pack(6, eos_id=9, pad_id=1, split=split, pad_values={"w": -1})
    assert row.pop("id", None) == (None if split else ["a", "b"])
    assert as_lists([row])[0] == {
        "input_ids": [5, 6, 9, 7, 9, 1],
        "document_ids": [1, 1, 1, 2, 2, 0],
        "position_ids": [0, 1, 2, 0, 1, 0],
        "labels": [-100, 6, 9, -100, -100, -100],
        "mask": [False, True, True, False, False, False],
        "w": [0.5, 2.0, 2.0, 1.0, 1.0, -1.0],
    }
    assert row["mask"].dtype is torch.bool


@pytest.mark.parametrize("packer", PACKERS)
def test_fields_are_cut_with_their_tokens_and_checked(packer):
    def rows(data, **options):
        return as_lists(getattr(IterableWrapper(data), packer)(4, **options))

    cut = rows([{"input_ids": list(range(n, n + 6)), "next": list(range(n + 1, n + 7))} for n in (0, 6)])
    assert [row["next"] for row in cut] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]
    with pytest.raises(ValueError, match="'labels' has 3 values"):
        rows([{"input_ids": [1] * 4, "labels": [1] * 3}])
    with pytest.raises(ValueError, match="other per-token fields"):
        rows([{"input_ids": [1, 2], "labels": [1, 2]}, {"input_ids": [1, 2]}])
    with pytest.raises(ValueError, match=r"pad_values names \['lables'\]"):
        rows([{"input_ids": [1] * 4, "labels": [1] * 4}], pad_values={"lables": 0})
    with pytest.raises(TypeError, match=r"input_ids|lengths="):
        rows([{"text": "abcd"}])


@pytest.mark.parametrize("packer", PACKERS)
def test_best_fit_keeps_the_promises(packer):
    def make():
        pipe = IterableWrapper(documents(1, 24, 9)).shuffle()
        if packer == "pack":
            return pipe.sharding_filter(lanes=2).pack(12, split=False, buffer_size=7).batch(2).collate()
        return pipe.pack_indexed(12, split=False).sharding_filter().batch(2).collate()

    check_promises(make, TWO_SERVICES, epochs=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: data.pack_indexed(4, lengths=[2, 3]), "2 entries"),
        (lambda data: data.pack_indexed(4, lengths=[2, 3, 5]), r"lengths\[2\] is 5.*4 tokens"),
        (lambda data: data.pack_indexed(4, lengths=[2, -3, 4]), "negative"),
        (lambda data: data.map(lambda ids: ids * 2).pack_indexed(4), "4 tokens.*given as 2"),
        (lambda data: data.filter(len).pack_indexed(4), r"filter\(len\) cannot be read by index"),
        (lambda data: data.shuffle().header(2).pack_indexed(4), "other samples in each epoch"),
        (lambda data: data.sharding_filter().pack_indexed(4), "Shard after"),
        (lambda data: data.cycle().pack_indexed(4), "input that ends"),
        (lambda data: IterableWrapper(["ab"]).map(str.encode).pack_indexed(1), "Pass lengths="),
        (lambda data: data.pack_indexed(4, too_long="drop"), "split=False"),
    ],
)
def test_bad_input_is_refused_before_the_first_row(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        next(iter(DataLoader2(make(IterableWrapper([[1] * 2, [2] * 3, [3] * 4])))))


def test_a_state_is_refused_if_documents_have_other_lengths(tmp_path):
    def loader(data):
        return DataLoader2(TokenSource(write_tokens(data, tmp_path / "%d.bin")).pack_indexed(2), seed=0)

    next(iter(first := loader([[1, 2, 3], [4]])))
    with pytest.raises(ValueError, match="lengths"):
        loader([[1], [2, 3, 4]]).load_state_dict(first.state_dict())


def test_cumulative_lengths_keep_documents_apart():
    (batch,) = IterableWrapper([[1] * 3, [2] * 6, [3]]).pack(4, pad_id=0).batch(3).collate()
    bounds, longest = cumulative_lengths(batch)
    parts = batch["input_ids"].flatten().split(bounds.diff().tolist())
    assert [part.tolist() for part in parts] == [[1, 1, 1], [2], [2] * 4, [2], [3], [0, 0]]
    assert (bounds.dtype, longest) == (torch.int32, 4)


def test_written_files_follow_megatrons_layout(tmp_path):
    (path,) = write_tokens(
        [[1, 2, 65535], {"input_ids": []}, torch.tensor([4])], tmp_path / "%d.bin", "uint16"
    )
    assert (tmp_path / "0.bin").read_bytes() == struct.pack("<4H", 1, 2, 65535, 4)
    wanted = b"MMIDIDX\0\0" + struct.pack("<QBQQ3i3q4q", 1, 8, 3, 4, 3, 0, 1, 0, 6, 6, 0, 1, 2, 3)
    assert (path, (tmp_path / "0.idx").read_bytes()) == (str(tmp_path / "0.bin"), wanted)


def test_tokenizing_runs_on_a_loaders_workers(tmp_path):
    pipe = IterableWrapper(range(1, 200)).sharding_filter().map(lambda n: [n] * (n % 7) + [os.getpid()])
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2, "fork")) as loader:
        paths = write_tokens(loader, tmp_path / "%02d.bin", max_bytes=999)
    read = [each.tolist() for each in TokenSource(paths)]
    assert [each[:-1] for each in read] == [[n] * (n % 7) for n in range(1, 200)]
    assert len(paths) > 2 and os.getpid() not in Counter(each[-1] for each in read)


@pytest.mark.parametrize(
    ("bad", "message"), [([65536], "Document 50 has the token 65,536"), ([-1], "-1"), ([[1], [2]], "flat")]
)
def test_a_failed_write_leaves_the_folder_as_it_was(tmp_path, bad, message):
    write_tokens([[EOS]], tmp_path / "out" / "%d.bin")
    with pytest.raises((ValueError, TypeError), match=message):
        write_tokens([*documents(1, 50), bad], tmp_path / "out" / "%d.bin", "uint16", max_bytes=200)
    assert sorted(os.listdir(tmp_path / "out")) == ["0.bin", "0.idx"]
    assert [each.tolist() for each in TokenSource(tmp_path / "out")] == [[EOS]]


def test_write_tokens_refuses_to_lose_labels(tmp_path):
    with pytest.raises(ValueError, match="Document 0 has labels"):
        write_tokens([{"input_ids": [5, 6], "labels": [-100, 6]}], tmp_path / "%d.bin")
    assert not list(tmp_path.iterdir())
