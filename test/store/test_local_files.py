import gc
import gzip
import hashlib
import io
import os
import pickle
import threading

import psutil
import pytest
from reader_helpers import Trickle, memory, routes, stream_pipe

import datapipes.iter as pipes
from datapipes.iter import FileLister, FileOpener, IterableWrapper
from datapipes.testing import assert_resumes
from datapipes.utils import StreamWrapper, janitor


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.csv", "a.CSV", "c.txt", "sub/d.csv"):
        (tmp_path / name).write_text(name)
    return tmp_path


def names(pipe):
    return [os.path.basename(path) for path in pipe]


def test_listing_is_sorted_and_masked(folder):
    assert names(FileLister(folder)) == ["a.CSV", "b.csv", "c.txt"]
    assert names(FileLister(folder, "*.csv", recursive=True)) == ["a.CSV", "b.csv", "d.csv"]
    assert names(FileLister([folder / "sub", folder / "c.txt"], ["*.txt", "d*"])) == ["d.csv", "c.txt"]
    piped = IterableWrapper([folder / "sub", folder]).list_files("*.csv")
    assert isinstance(piped, FileLister)
    assert names(pickle.loads(pickle.dumps(piped))) == ["d.csv", "a.CSV", "b.csv"]
    assert names(assert_resumes(lambda: piped)) == ["d.csv", "a.CSV", "b.csv"]


def test_a_plain_pass_lists_once_and_sees_new_files(folder, monkeypatch):
    walks, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda *args, **kwargs: walks.append(1) or walk(*args, **kwargs))
    pipe = FileLister(folder).shuffle().sharding_filter().map(str)
    assert sum(1 for _ in pipe) == 3 and len(walks) == 1
    (folder / "new").touch()
    assert sum(1 for _ in pipe) == len(pipe) == 4
    assert len(assert_resumes(lambda: pipe)) == 4


def test_no_match_and_no_folder_raise(folder):
    with pytest.raises(FileNotFoundError, match=rf"\*\.png.*matches no file.*{folder.name}.*allow_empty"):
        list(FileLister(folder, "*.png"))
    with pytest.raises(FileNotFoundError, match="sub"):
        list(IterableWrapper([folder, folder / "sub"]).list_files("*.txt"))
    assert list(FileLister(folder, "*.png", allow_empty=True)) == []
    assert names(FileLister([folder / "b.csv", folder / "c.txt"], "*.txt")) == ["c.txt"]
    with pytest.raises(FileNotFoundError, match="absent"):
        list(FileLister(folder / "absent"))


def test_shard_expand():
    expanded = assert_resumes(lambda: IterableWrapper(["{0..1}-{9..10}", "x", "{07..07}"]).shard_expand())
    assert expanded == ["0-9", "0-10", "1-9", "1-10", "x", "07"]
    for bad in ("{3..1}", "{01..100}"):
        with pytest.raises(ValueError, match=bad[1:-1]):
            list(IterableWrapper([bad]).shard_expand())


def test_buffers_of_files_hold_no_descriptors(folder):
    path = str(folder / "b.csv")
    before = psutil.Process().num_fds()
    files = FileOpener([path] * 500).check_hash({path: hashlib.sha256(b"b.csv").hexdigest()})
    [batch] = files.shuffle(buffer_size=500).batch(500)
    assert psutil.Process().num_fds() <= before
    assert {stream.read() for _, stream in batch} == {"b.csv"}
    assert psutil.Process().num_fds() <= before


def test_an_opened_file_acts_as_one_and_travels_with_its_place(folder):
    [(_, stream)] = FileOpener([folder / "b.csv"], "b")
    assert stream.read(2) == b"b."
    assert pickle.loads(pickle.dumps(stream)).read() == stream.read() == b"csv"
    assert stream.read() == b"" and stream.seek(1) == 1 and list(stream) == [b".csv"]
    stream.close()
    with pytest.raises(ValueError, match="closed"):
        stream.read()


def test_opening_fails_at_the_opener(folder):
    paths = [folder / "absent", folder / "sub", folder / "c.txt"]
    with pytest.raises(FileNotFoundError) as caught:
        list(FileOpener(paths))
    assert "open_files" in caught.value.__notes__[0]
    assert [text for _, text in FileOpener(paths, on_error="skip").read_from_stream()] == ["c.txt"]


def test_opening_is_retried(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: (tmp_path / "late").write_text("here"))
    assert [text for _, text in FileOpener([tmp_path / "late"], retries=1).read_from_stream()] == ["here"]


def test_a_named_pipe_is_opened_once(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    threading.Thread(target=path.write_text, args=["a\nb\n"], daemon=True).start()
    assert list(FileOpener([path]).readlines(return_path=False)) == ["a", "b"]


def test_text_read_whole_follows_the_mark_and_names_the_fix(tmp_path):
    (path := tmp_path / "menu.txt").write_bytes("café".encode("utf-16"))
    assert list(FileOpener([path]).read_from_stream(3)) == [(str(path), "caf"), (str(path), "é")]
    path.write_bytes("café!".encode("cp1252"))
    with pytest.raises(UnicodeDecodeError, match=r"menu\.txt.*encoding="):
        list(FileOpener([path]).read_from_stream())


def test_pieces_do_not_depend_on_the_connection():
    pieces = assert_resumes(lambda: stream_pipe(Trickle(b"0123456789")).read_from_stream(4))
    assert [piece for _, piece in pieces] == [b"0123", b"4567", b"89"]


def test_a_hash_is_of_the_bytes_and_leaves_the_stream_unread(tmp_path):
    data, path = b"a\r\nb\r\n", tmp_path / "a.txt"
    for files in routes(path, data):
        checked = files.check_hash({path: hashlib.md5(data).hexdigest().upper()}, "md5")
        assert list(checked.readlines(decode=True, return_path=False)) == ["a", "b"]
    assert list(memory("é", "a").check_hash({"a": hashlib.sha256("é".encode()).hexdigest()})) == [("a", "é")]
    with pytest.raises(RuntimeError, match=r"of data\.csv does not match"):
        list(memory(data).check_hash({"data.csv": "00"}))
    with pytest.raises(RuntimeError, match=r"Unspecified hash for file data\.csv"):
        list(memory(data).check_hash({}))


def test_a_truncated_gzip_names_the_file():
    cut = gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"line\n" * 100)[:-10]))
    with pytest.raises(EOFError) as caught:
        list(stream_pipe(cut, "cut.gz").readlines())
    assert "cut.gz" in caught.value.__notes__[0]


def test_stream_wrapper():
    file = io.BytesIO(b"a\nb\n")
    parent = StreamWrapper(file)
    child = StreamWrapper(io.StringIO("x"), parent, name="child")
    assert next(iter(parent)) == b"a\n" and parent.tell() == 2
    copied = pickle.loads(pickle.dumps(child))
    assert (copied.read(), copied.name) == ("x", "child")
    parent.autoclose()
    assert not file.closed
    del child
    gc.collect(0)
    assert file.closed
    janitor([{"key": (1, copied)}])
    assert copied.file_obj.closed
    with pytest.raises(TypeError, match="open file"), StreamWrapper(open(__file__)) as real:
        pickle.dumps(real)


@pytest.mark.parametrize(
    ("method", "arguments", "replacement"),
    [
        ("dataframe", (), "pyarrow"),
        ("load_parquet_as_df", (), "read_parquet"),
        ("list_files_by_ais", ("url",), "aistore.pytorch"),
        ("load_files_by_ais", ("url",), "aistore.pytorch"),
        ("list_files_by_iopath", (), "list_files_by_fsspec"),
        ("open_files_by_iopath", (), "open_files_by_fsspec"),
        ("save_by_iopath", (), "save_by_fsspec"),
    ],
)
def test_retired_names_say_what_replaces_them(method, arguments, replacement):
    with pytest.raises(NotImplementedError, match=f"{method}.*{replacement}"):
        getattr(IterableWrapper([]), method)(*arguments)


@pytest.mark.parametrize(
    "call",
    [
        lambda pipe: pipe.open_files("w"),
        lambda pipe: pipe.open_files("b", "utf-8"),
        lambda pipe: pipe.readlines(encoding="utf-9"),
        lambda pipe: pipe.readlines(skip_lines=-1),
        lambda pipe: pipe.parse_csv(delimeter=";"),
        lambda pipe: pipe.parse_csv(errors="skip"),
        lambda pipe: pipe.parse_csv_as_dict(fieldnames=["a", "a"]),
        lambda pipe: pipe.parse_jsonl(object_hok=dict),
        lambda pipe: pipe.check_hash({}, "crc"),
        lambda pipe: pipe.read_parquet("x"),
        lambda pipe: pipe.list_files(3),
    ],
)
def test_arguments_are_checked_at_the_call(call):
    with pytest.raises((TypeError, ValueError, LookupError)):
        call(IterableWrapper([]))


def test_hugging_face_reader_on_local_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (path := tmp_path / "a.jsonl").write_text('{"x": 1}\n{"x": 2}\n')
    reader = pipes.HuggingFaceHubReader("json", data_files=str(path))
    assert assert_resumes(lambda: reader, limit=2) == [{"x": 1}, {"x": 2}]
    with pytest.raises(ValueError, match="split="):
        list(pipes.HuggingFaceHubReader("json", data_files={"train": str(path), "test": str(path)}))
