"""Every indexed source keeps the loader's promises: on all services, on real ranks, and when data changes."""

import gzip
import json
import logging
import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conformance import SERVICES, check_promises
from ranks import run_ranks
from source_helpers import serving, tar_bytes, write_megatron

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from datapipes._sources.indexed import table_source, tokens
from datapipes.iter import JsonlSource, ParquetSource, TarSource, TokenSource

PARTS = [range(5), range(5, 8), range(8, 12)]
ALL = list(range(12))
WORKERS = {name: SERVICES[name] for name in ("2 threads", "3 processes")}


def jsonl(numbers):
    return "".join(f'{{"n": {n:2}}}\n' for n in numbers).encode()


# The extension, how to write some numbers, the source, and how to get them from a collated batch.
FORMATS = {
    "jsonl": ("jsonl", lambda path, ns: path.write_bytes(jsonl(ns)), JsonlSource, lambda b: b["n"].tolist()),
    "gzip": (
        "jsonl.gz",
        lambda path, ns: path.write_bytes(gzip.compress(jsonl(ns), 0)),
        JsonlSource,
        lambda b: b["n"].tolist(),
    ),
    "tar": (
        "tar",
        lambda path, ns: path.write_bytes(tar_bytes((f"{n}.cls", b"%d" % n) for n in ns)),
        TarSource,
        lambda b: list(map(int, b[".cls"])),
    ),
    "parquet": (
        "parquet",
        lambda path, ns: pq.write_table(pa.table({"n": ns}), path, row_group_size=3, compression=None),
        ParquetSource,
        lambda b: b["n"].tolist(),
    ),
    "windows": (
        "bin",
        lambda path, ns: np.repeat(ns, 2).astype("uint16").tofile(path),
        lambda paths, **options: TokenSource(paths, "uint16", 2, **options),
        lambda b: b[:, 1].tolist(),
    ),
    "documents": (
        "bin",
        lambda path, ns: write_megatron(path.with_suffix(""), [[[0], [n]] for n in ns]),
        TokenSource,
        lambda b: b[:, 1].tolist(),
    ),
}


def written(folder, name):
    extension, write = FORMATS[name][:2]
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(PARTS):
        write(folder / f"{number}.{extension}", part)
    return folder


def pipeline(name, paths, chunks=None, size=5, **options):
    return FORMATS[name][2](paths, **options).shuffle(chunks=chunks).sharding_filter().batch(size).collate()


def numbers(name, batches):
    return [number for batch in batches for number in FORMATS[name][3](batch)]


def order(name, *arguments, **options):
    return numbers(name, DataLoader2(pipeline(name, *arguments, **options), seed=7))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.full] * (name not in ("parquet", "tar"))) for name in FORMATS],
)
def test_the_same_batches_everywhere_and_exact_resumes(data, name):
    written(data, name)
    chunks = 2 if name in ("gzip", "parquet", "documents") else None
    first, second = (numbers(name, e) for e in check_promises(lambda: pipeline(name, data, chunks), WORKERS))
    assert first != second and sorted(first) == sorted(second) == ALL
    twin = pickle.loads(pickle.dumps(FORMATS[name][2](data).shuffle(chunks=chunks)))
    assert numbers(name, DataLoader2(twin.sharding_filter().batch(5).collate(), seed=7)) == first


@pytest.mark.parametrize("name", FORMATS)
def test_the_order_does_not_depend_on_where_the_data_is(data, name):
    import fsspec

    expected = order(name, written(data, name), 2)
    with serving(data, token="secret") as server:
        urls = f"{server.url}/{{0..2}}.{FORMATS[name][0]}"
        assert order(name, urls, 2, storage_options={"headers": {"Authorization": "secret"}}) == expected
        with pytest.raises(PermissionError, match="answered 401"):
            order(name, urls, 2)
    fsspec.filesystem("memory").put(f"{data}/", f"/sources/{name}", recursive=True)
    assert order(name, f"memory://sources/{name}", 2) == expected


@pytest.mark.full
def test_s3(data, s3):
    import s3fs

    store = s3fs.S3FileSystem(**s3)
    for name in "gzip", "parquet", "documents":
        folder = written(data / name, name)
        store.pipe({f"bucket/{name}/{path.name}": path.read_bytes() for path in folder.iterdir()})
        store.pipe(f"bucket/{name}/_SUCCESS", b"")
        FORMATS[name][2](f"s3://bucket/{name}/", storage_options=s3).build_index()
        assert len(store.find(f"bucket/{name}/.datapipes")) == 3
        pipe = pipeline(name, f"s3://bucket/{name}/*.{FORMATS[name][0]}", 2, storage_options=s3)
        with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2, "fork"), seed=7) as loader:
            assert numbers(name, loader) == order(name, folder, 2)
    source = JsonlSource("s3://bucket/gzip", storage_options=s3)
    assert len(source) == 12
    shutil.rmtree(os.environ["DATAPIPES_CACHE_DIR"])
    store.pipe("bucket/gzip/0.jsonl.gz", gzip.compress(jsonl(range(20, 25)), 0))
    with pytest.raises(RuntimeError, match=r"s3://bucket/gzip/0\.jsonl\.gz has changed"):
        list(source)


def read_on_ranks(rank, folder, states):
    found = {}
    for name in FORMATS:
        service = SequentialReadingService(
            DistributedReadingService(), MultiProcessingReadingService(1, "fork")
        )
        pipe = pipeline(name, os.path.join(folder, name), 2, size=1 if states else 3)
        with DataLoader2(pipe, reading_service=service, seed=7) as loader:
            if states:
                loader.load_state_dict(states[name])
            batches = list(loader) if states else [next(iter(loader))]
            found[name] = numbers(name, batches), loader.state_dict()
    return found


@pytest.mark.slow
def test_a_run_on_two_ranks_continues_on_three(data):
    for name in FORMATS:
        written(data / name, name)
    before = run_ranks(read_on_ranks, 2, str(data), None)
    after = run_ranks(read_on_ranks, 3, str(data), {name: before[0][name][1] for name in FORMATS})
    for name in FORMATS:
        expected = order(name, data / name, 2)
        assert [rank[name][0] for rank in before] == [expected[0:6:2], expected[1:6:2]]
        assert [rank[name][0] for rank in after] == [expected[6 + rank :: 3] for rank in range(3)]


@pytest.mark.parametrize("name", FORMATS)
def test_data_may_move_but_not_change(tmp_path, data, name):
    loader = DataLoader2(pipeline(name, written(data, name)), seed=7)
    next(iter(loader))
    state, expected = json.loads(json.dumps(loader.state_dict())), order(name, data)[5:]

    def resumed(**options):
        loader = DataLoader2(pipeline(name, moved, **options))
        loader.load_state_dict(state)
        return numbers(name, loader)

    shutil.copytree(data, moved := tmp_path / "moved")
    assert resumed() == expected
    with pytest.raises(ValueError, match=r"was shuffle\(\), and is now shuffle\(chunks=2\)"):
        resumed(chunks=2)
    for path in list(moved.glob("0.*")):
        path.rename(path.with_name("3" + path.name[1:]))
    with pytest.raises(ValueError, match="has other data"):
        resumed()
    FORMATS[name][1](moved / f"4.{FORMATS[name][0]}", range(2))
    with pytest.raises(ValueError, match="had 12 items, and now has 14"):
        resumed()


@pytest.mark.parametrize("how", ["rewritten", "cut", "removed"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_changes_during_a_pass_is_an_error(data, name, how, monkeypatch):
    monkeypatch.setattr(table_source, "_AHEAD_ROWS", 0)  # or these few rows are all taken before the change
    monkeypatch.setattr(tokens, "_AHEAD", 0)
    extension, write, make = FORMATS[name][:3]
    path = written(data, name) / f"2.{extension}"
    os.utime(path, (0, 0))
    options = {} if extension == "bin" else {"on_error": "skip"}
    loader = DataLoader2(make(data, **options).batch(1).collate())
    assert numbers(name, loader) == ALL
    next(batches := iter(loader))
    changes = {"rewritten": lambda: write(path, range(20, 24)), "cut": lambda: os.truncate(path, 3)}
    changes.get(how, path.unlink)()
    with pytest.raises(RuntimeError, match=rf"2\.{extension} has (changed|been removed) since"):
        list(batches)


def damaged(folder, bad=(3, 4, 17)):
    (folder / "a.jsonl").write_text("".join("{\n" if n in bad else f"{n}\n" for n in range(20)))
    return [n for n in range(20) if n not in bad]


def test_skipping_keeps_the_permutation_and_the_promises(data):
    def make(**options):
        return JsonlSource(data, **options).shuffle().sharding_filter().map(int).batch(6)

    damaged(data, ())
    whole = [n for batch in DataLoader2(make(), seed=7) for n in batch]
    good = damaged(data)
    batches = check_promises(lambda: make(on_error="skip"), WORKERS, epochs=1)[0]
    assert [n for batch in batches for n in batch] == [n for n in whole if n in good]
    assert list(map(len, batches)) == [6, 6, 5]


@pytest.mark.parametrize("service", SERVICES)
def test_each_skip_is_counted_and_logged_once_in_the_training_process(data, caplog, service):
    good = damaged(data)
    pipe = JsonlSource(data, on_error="skip").shuffle().sharding_filter().batch(4)
    with DataLoader2(pipe, reading_service=SERVICES[service]()) as loader, caplog.at_level(logging.WARNING):
        assert sorted(n for batch in loader for n in batch) == good
        source = loader.stats().stages[0]
        assert (source.items_out, source.skipped) == (17, 3)
    assert sorted(record.getMessage().split("Line ")[1].split()[0] for record in caplog.records) == [
        "18",
        "4",
        "5",
    ]


@pytest.mark.parametrize("service", ["in process", "3 processes"])
def test_skipping_can_be_switched_on_at_a_resume(data, service):
    good, seen = damaged(data, (13,)), []

    def make(**options):
        pipe = JsonlSource(data, **options).sharding_filter().map(int).batch(4)
        return DataLoader2(pipe, reading_service=SERVICES[service](), seed=0)

    with make() as loader, pytest.raises(ValueError, match="Line 14"):
        for batch in loader:
            seen, state = seen + list(batch), loader.state_dict()
    with make(on_error="skip") as loader:
        loader.load_state_dict(state)
        assert seen + [n for batch in loader for n in batch] == good and len(seen) == 12


@pytest.mark.parametrize("service", ["in process", "3 processes"])
def test_a_file_of_nothing_but_damage_is_not_skipped_for_ever(data, service):
    (data / "a.jsonl").write_text("a,b\n" * 150)
    pipe = JsonlSource(data, on_error="skip").sharding_filter().batch(4)
    with (
        DataLoader2(pipe, reading_service=SERVICES[service]()) as loader,
        pytest.raises(ValueError) as caught,
    ):
        list(loader)
    assert "100 samples in a row" in " ".join(caught.value.__notes__)
