"""`source[i]`, `column`, `select`, `where` and `split_by`, against plain lists."""

import json
import mmap
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from conformance import check_promises
from source_helpers import serving, tar_bytes

from dataloader2 import DataLoader, DataLoader2
from datapipes import Source
from datapipes.iter import (
    IterableWrapper,
    JsonlSource,
    ParquetSource,
    TarSource,
    TokenSource,
    blend,
    write_tokens,
)
from datapipes.map import SequenceWrapper
from datapipes.testing import same

ROWS = [
    {"id": n, "lang": ["en", "de", "fr"][n % 3], "score": n % 7 / 2, "meta": {"speaker": f"s{n % 11}"}}
    for n in range(60)
]
FILES = [ROWS[:25], ROWS[25:30], ROWS[30:]]


class PlainJson(Source):
    def open(self, path):
        with open(path) as file:
            return json.load(file)


def jsonl(folder, files=FILES):
    for number, rows in enumerate(files):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return JsonlSource(folder)


def parquet(folder, files=FILES):
    for number, rows in enumerate(files):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{number}.parquet", row_group_size=10)
    return ParquetSource(folder)


def users_own(folder):
    for number, rows in enumerate(FILES):
        (folder / f"{number}.json").write_text(json.dumps(rows))
    return PlainJson(folder)


def hugging_face(folder):
    import datasets

    return IterableWrapper(datasets.Dataset.from_list(ROWS[::-1]).select(range(59, -1, -1)))


SOURCES = {
    "jsonl": jsonl,
    "parquet": parquet,
    "user's own": users_own,
    "list": lambda folder: IterableWrapper(ROWS),
    "arrow": lambda folder: IterableWrapper(pa.Table.from_pylist(ROWS)),
    "pandas": lambda folder: IterableWrapper(pd.DataFrame(ROWS, index=range(100, 160))),
    "datasets": hugging_face,
}


@pytest.fixture(params=SOURCES)
def source(request, data):
    return SOURCES[request.param](data)


def ids(rows):
    return [row["id"] for row in rows]


def test_items_and_columns_are_those_of_the_list(source):
    assert [source[n] for n in (0, 27, np.int64(59), -1, torch.tensor(-60))] == [
        ROWS[n] for n in (0, 27, 59, -1, 0)
    ]
    assert source.__getitems__([5, 40, 5]) == [ROWS[5], ROWS[40], ROWS[5]]
    assert source.column("score").dtype == np.float64 and not source.column("id").flags.writeable
    assert source.column("lang").tolist() == [row["lang"] for row in ROWS]
    assert source.column("meta.speaker").tolist() == [row["meta"]["speaker"] for row in ROWS]


def test_selections_compose(source):
    picks = [59, 3, 3, -2, 30, 26, 0, 45]
    chosen, rows = source.select(picks), [ROWS[n] for n in picks]
    assert type(chosen) is type(source) and len(source) == 60
    assert (len(chosen), list(chosen), chosen[3]) == (8, rows, rows[3])
    assert chosen.column("id").tolist() == ids(rows)
    assert list(chosen.where([("lang", "==", "en")])) == [row for row in rows if row["lang"] == "en"]
    assert list(chosen.select(chosen.column("score") > 1)) == [row for row in rows if row["score"] > 1]
    assert list(source.select(range(10, 50)).select(slice(None, None, -7))) == ROWS[10:50][::-7]
    parts = chosen.split_by("id", {"a": 1, "b": 1}, seed=0)
    assert sorted(ids(parts[0]) + ids(parts[1])) == sorted(ids(rows))


@pytest.mark.parametrize(
    ("filters", "passes"),
    [
        ([("lang", "==", "en"), ("score", ">", 1)], lambda row: row["lang"] == "en" and row["score"] > 1),
        ([[("id", "<", 3)], [("id", "in", {40, 41})]], lambda row: row["id"] in (0, 1, 2, 40, 41)),
        (("meta.speaker", "not in", ["s1"]), lambda row: row["meta"]["speaker"] != "s1"),
        (pc.field("id") * 2 > pc.field("score") * 30, lambda row: row["id"] * 2 > row["score"] * 30),
        (pc.field("meta", "speaker") == "s3", lambda row: row["meta"]["speaker"] == "s3"),
    ],
)
def test_where_keeps_what_a_loop_keeps(source, filters, passes):
    assert list(source.where(filters)) == list(filter(passes, ROWS))


def test_wrong_calls_fail_at_once_and_name_what_exists(source):
    for call in (
        lambda: source.column("language"),
        lambda: source.where([("language", "==", "en")]),
        lambda: source.where(pc.field("language") == "en"),
        lambda: source.split_by("language", {"a": 1}, seed=0),
    ):
        with pytest.raises(ValueError, match=r"(?s)language.*'lang'.*'meta\.speaker'"):
            call()
    with pytest.raises(IndexError, match="60 is out of range for the 60 items"):
        source[60]
    with pytest.raises(IndexError, match="-61"):
        source.select([0, -61])
    with pytest.raises(ValueError, match="mask has 2 values"):
        source.select([True, False])
    with pytest.raises(ValueError, match=r"None of the 60 items passes.*english"):
        source.where([("lang", "==", "english")])
    with pytest.raises(ValueError, match="leaves none"):
        source.select(np.zeros(60, bool))
    with pytest.raises(ValueError, match="'id' holds int64"):
        source.where([("id", "==", "3")])
    with pytest.raises(ValueError, match="part 'valid'"):
        source.split_by("lang", {"train": 1e6, "valid": 1}, seed=0)
    with pytest.raises(TypeError, match=r"filter\(\)"):
        source.where(lambda row: True)
    with pytest.raises(TypeError, match="list of values"):
        source.where([("lang", "in", "en")])
    with pytest.raises(TypeError, match=r"column\(name\)"):
        source["id"]
    with pytest.raises(TypeError, match="item numbers"):
        source.select([0.5])


def test_a_value_has_the_same_part_in_every_source_and_release(source):
    parts = source.split_by("meta.speaker", {"train": 3, "valid": 1, "none": 0}, seed=3)
    assert sorted(set(parts[1].column("meta.speaker"))) == GOLDEN
    assert list(parts[0]) == [row for row in ROWS if row["meta"]["speaker"] not in GOLDEN]
    assert len(parts[2]) == len(parts[2].column("id")) == 0


GOLDEN = ["s2", "s3", "s5", "s8", "s9"]


def test_parts_have_their_weights_and_survive_more_rows_and_other_types():
    def valid(values):
        rows = IterableWrapper(pa.table({"key": values}))
        return set(map(float, rows.split_by("key", {"train": 0.9, "valid": 0.1}, seed=0)[1].column("key")))

    few, many = valid(range(1000)), valid(range(20_000))
    assert few == {key for key in many if key < 1000} and 1850 < len(many) < 2150
    assert few == valid(np.arange(1000.0)) == valid(list(map(str, range(1000))))


def test_missing_values_pass_no_test(data):
    rows = jsonl(data, [[{"n": None}, {}], [{"n": 2**60 + 1, "x": 1}, {"n": 1, "x": 1.5}]])
    assert rows.column("n").tolist() == [None, None, 2**60 + 1, 1]
    np.testing.assert_equal(rows.column("x"), [np.nan, np.nan, 1, 1.5])
    assert list(rows.where([("n", "!=", 1)])) == [{"n": 2**60 + 1, "x": 1}]
    assert len(rows.where(pc.field("n").is_null())) == 2


def test_a_skipped_item_has_no_value_and_is_an_error_when_looked_up(data):
    (data / "a.jsonl").write_text('{"id": 0}\n{"id"\n{"id": 2}\n')
    rows = JsonlSource(data, on_error="skip")
    assert list(rows.where([("id", ">=", 0)])) == [{"id": 0}, {"id": 2}]
    with pytest.raises(ValueError, match="Line 2"):
        rows[1]
    with pytest.raises(ValueError, match="Line 2"):
        JsonlSource(data).where([("id", ">=", 0)])


def test_a_dotted_name_reaches_into_a_tar_samples_json(data):
    members = [
        (f"{n}.{kind}", text.encode())
        for n in range(4)
        for kind, text in (("cls", str(n % 2)), ("json", f'{{"width": {100 * n}}}'), ("jpg", "?"))
    ]
    (data / "a.tar").write_bytes(tar_bytes(members))
    samples = TarSource(data)
    assert (
        samples.column("json.width").tolist() == samples.column(".json.width").tolist() == [0, 100, 200, 300]
    )
    (chosen,) = samples.where([("json.width", ">", 100), ("cls", "==", 1)])
    assert chosen == samples[3] and chosen[".jpg"] == b"?"


def is_mapped(array):
    return isinstance(getattr(array.base, "obj", array.base), mmap.mmap)


def test_results_are_kept_for_the_machine_until_the_data_changes(data):
    jsonl(data)
    with serving(data) as server:
        url = server.url + "/{0..2}.jsonl"
        first = JsonlSource(url).where([("score", ">", 2)])
        assert len(first) == len(JsonlSource(url).where([("score", ">", 2)])) == 16
        assert len(JsonlSource(url).where([("score", ">", 2.5)])) == 8
        jsonl(data, [ROWS[:7]] * 3)
        assert JsonlSource(url).where([("score", ">", 2)]).column("id").tolist() == [5, 6] * 3
    assert is_mapped(first._chosen.places)


@pytest.mark.parametrize("chunks", [pytest.param(None, marks=pytest.mark.full), 2])
def test_a_selection_keeps_the_promises(data, chunks):
    parquet(data)

    def pipe():
        rows = ParquetSource(data, ["id"]).select(range(59, -1, -2)).select([*range(12), 0])
        return rows.shuffle(chunks=chunks).sharding_filter().batch(4).collate()

    for epoch in check_promises(pipe):
        assert sorted(torch.cat([batch["id"] for batch in epoch]).tolist()) == [*range(37, 60, 2), 59]


@pytest.mark.parametrize(
    "choose",
    [
        lambda rows: rows.where([("lang", "!=", "de")]),
        lambda rows: rows.select(np.random.default_rng(0).integers(0, 60, 90)),
        lambda rows: rows.random_split({"a": 2, "b": 1}, seed=0)[0],
        lambda rows: rows.select(range(59, 0, -1)).random_split({"a": 2, "b": 1}, seed=0)[1],
        lambda rows: rows.select([24, 0, 20]).concat(rows.select(range(25, 60))),
    ],
)
def test_a_chunk_shuffle_of_a_part_reads_one_file_after_another(data, choose):
    part = choose(jsonl(data))
    order = ids(DataLoader2(part.shuffle(chunks=1), seed=3))
    assert sorted(order) == sorted(ids(part)) and order != ids(part)
    files = np.searchsorted([25, 30], order, "right")
    assert np.count_nonzero(np.diff(files)) == len(set(files)) - 1


def test_a_state_is_refused_by_another_selection(source):
    loader = DataLoader2(source.select([1, 2, 3, 4]), seed=0)
    next(iter(loader))
    state = loader.state_dict()
    (same := DataLoader2(source.select([1, 2, 3, 4]))).load_state_dict(state)
    assert list(same) == ROWS[2:5]
    with pytest.raises((ValueError, RuntimeError), match="other"):
        (other := DataLoader2(source.select([1, 2, 4, 3]))).load_state_dict(state)
        next(iter(other))


def test_chosen_documents_are_packed_blended_and_located(data):
    documents = [[number] * (number + 1) for number in range(8)]
    tokens = TokenSource(write_tokens(documents, str(data / "%d.bin"), "uint16"))
    for picks in ([5, 1, 3], [1, 5, 3], [0, 2]):
        chosen = tokens.select(picks)
        assert chosen.document_lengths().tolist() == [number + 1 for number in picks]
        packed = [token for row in chosen.pack_indexed(4) for token in row["input_ids"].tolist()]
        assert packed == [token for number in picks for token in documents[number]]
    loader = DataLoader2(tokens.select([6, 2]).sharding_filter().batch(1))
    assert [location.index for sample in loader.locate(1) for location in sample] == [2]


def test_a_selection_is_pickled_with_its_rows(data):
    chosen = jsonl(data).where([("id", ">", 56)])
    assert list(pickle.loads(pickle.dumps(chosen))) == ROWS[57:]
    large = pickle.loads(pickle.dumps(chosen.select(np.arange(150_000) % 3)))
    assert is_mapped(large._chosen.places) and (len(large), large[-1]) == (150_000, ROWS[59])


def test_a_stream_cannot_be_selected_from():
    with pytest.raises(TypeError, match=r"wraps no table.*filter\(\)"):
        IterableWrapper(iter(ROWS)).select([0])


def test_a_filter_of_remote_shards_fetches_only_the_members_that_it_names(data):
    members = [
        (f"{n}.{kind}", text) for n in range(8) for kind, text in (("jpg", bytes(10**6)), ("cls", b"%d" % n))
    ]
    (data / "a.tar").write_bytes(tar_bytes(members))
    TarSource(data).build_index()
    with serving(data) as server:
        assert len(TarSource(server.url + "/a.tar").where([("cls", ">", 4)])) == 3
        assert server.sent < 2 * 10**6


def test_the_benchmark_runs_and_each_side_gives_each_row_once(capsys, monkeypatch):
    from benchmarks import selection

    monkeypatch.setattr(selection.torch, "set_num_threads", lambda count: None)
    selection.main(["filtered", "first", "csv", "where", "--rounds", "1", "--scale", "0.002"])
    assert capsys.readouterr().out.count("| ours |") == 2


def test_both_loaders_take_a_source_as_a_map_style_dataset(data):
    chosen, rows = parquet(data).where([("lang", "==", "en")]), [row for row in ROWS if row["lang"] == "en"]
    wanted = list(torch.utils.data.DataLoader(rows, 2, sampler=[5, 0, 19]))
    assert same(list(DataLoader(chosen, 2, sampler=[5, 0, 19], num_workers=1)), wanted)
    assert same(list(torch.utils.data.DataLoader(SequenceWrapper(chosen), 2, sampler=[5, 0, 19])), wanted)


def test_a_state_of_a_wrapped_source_is_refused_by_another_selection(data):
    def loader(picks):
        return DataLoader2(SequenceWrapper(ParquetSource(data, ["id"]).select(picks)).batch(2), seed=0)

    parquet(data)
    first = loader([1, 2, 3, 4])
    assert ids(next(iter(first))) == [1, 2]
    with pytest.raises((ValueError, RuntimeError), match="other"):
        (other := loader([1, 2, 4, 3])).load_state_dict(first.state_dict())
        next(iter(other))


def test_selections_are_blended(data):
    rows = jsonl(data)
    parts = {lang: rows.where([("lang", "==", lang)]).shuffle(chunks=2) for lang in ("en", "de")}
    drawn = list(DataLoader2(blend(parts, {"en": 3, "de": 1}, length=64), seed=0))
    english = [row["id"] for row in drawn if row["lang"] == "en"]
    assert abs(len(english) - 48) <= 2 and sorted(english[:20]) == list(range(0, 60, 3))
    assert len(set(ids(drawn))) == 20 + 64 - len(english)
