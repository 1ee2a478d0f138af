import bz2
import gzip
import io
import lzma
import pickle
import random
import tarfile
import tracemalloc

import psutil
import pytest
from storage_files import FILES, Trickle, contents, rar_bytes, tar_bytes, zip_bytes

from datapipes._store import members as _members
from datapipes.iter import IterableWrapper, TarArchiveLoader
from datapipes.testing import assert_resumes

MAKERS = {"tar": tar_bytes, "zip": zip_bytes, "rar": rar_bytes}
CODECS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
every_kind = pytest.mark.parametrize("kind", MAKERS)


def source(name, data):
    return IterableWrapper([(name, data)], deepcopy=False)


def load(kind, data, **options):
    return getattr(source(f"x.{kind}", data), f"load_from_{kind}")(**options)


def expected(archive, files=FILES):
    return [(f"{archive}/{name}", data) for name, data in files.items()]


@every_kind
@pytest.mark.parametrize("wrap", [io.BytesIO, Trickle])
@pytest.mark.parametrize("in_memory", [2**20, 3])
def test_members_outlive_the_reader_and_pickle(kind, wrap, in_memory, monkeypatch):
    monkeypatch.setattr(_members, "IN_MEMORY_UP_TO", in_memory)
    members = list(load(kind, stream := wrap(MAKERS[kind](FILES))))
    assert stream.closed
    assert contents(pickle.loads(pickle.dumps(members))) == expected(f"x.{kind}")
    assert contents(members[::-1]) == expected(f"x.{kind}")[::-1]


@every_kind
def test_resume(kind):
    items = [(name, MAKERS[kind](files)) for name, files in [("a", FILES), ("b", {}), ("c", FILES)]]

    def make():
        return getattr(IterableWrapper(items), f"load_from_{kind}")().map(lambda file: file.read(), 1)

    assert assert_resumes(make) == expected("a") + expected("c")


@pytest.mark.parametrize("codec", ["", *CODECS])
@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_dialects(form, codec):
    files = {"BZh.txt": b"1", "d" * 90 + "/" + "é" * 40: b"2" * 512, **FILES}
    data = tar_bytes(files, f"w:{codec}", format=form)
    assert contents(load("tar", Trickle(data))) == expected("x.tar", files)
    assert contents(load("tar", data, mode=f"r:{codec}")) == expected("x.tar", files)


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_huge_member_is_refused_from_its_header(form):
    header = tarfile.TarInfo("huge")
    header.size = 2**40
    with pytest.raises(ValueError, match=r"'huge' of 'x.tar' has 1,099,511,627,776 .*max_member_bytes="):
        list(load("tar", header.tobuf(form)))


@every_kind
def test_limit_is_adjustable_and_skippable(kind):
    data = MAKERS[kind](FILES)
    assert len(list(load(kind, data, max_member_bytes=768))) == 3
    kept = contents(load(kind, data, max_member_bytes=767, on_error="skip"))
    assert kept == [(f"x.{kind}/a.txt", b"alpha"), (f"x.{kind}/empty", b"")]


@every_kind
@pytest.mark.parametrize("name", ["../evil", "a/../../evil", "..\\evil", "/../evil"])
def test_a_name_cannot_leave_the_archive(kind, name):
    data = MAKERS[kind]({name: b"x", "/abs/ok": b"y", "./a/../b": b"z"})
    with pytest.raises(ValueError, match="no place inside"):
        list(load(kind, data))
    assert contents(load(kind, data, on_error="skip")) == expected(f"x.{kind}", {"abs/ok": b"y", "b": b"z"})


def test_saving_members_stays_in_the_folder(tmp_path):
    members = load("tar", tar_bytes({"../../up": b"x", f"{tmp_path}/abs": b"y"}), on_error="skip")
    list(members.save_to_disk("wb", lambda path: tmp_path / "out" / path.removeprefix("x.tar/")))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_tar_cut_between_members():
    with pytest.raises(OSError, match=r"'x.tar'.*after the member 'a.txt'.*end marker is missing"):
        list(load("tar", tar_bytes(FILES)[:1024]))


def test_a_zeroed_header_is_not_the_end():
    data = tar_bytes(FILES)
    with pytest.raises(OSError, match=r"'x.tar'.*follows its end marker"):
        list(load("tar", data[:1024] + bytes(512) + data[1536:]))


@pytest.mark.parametrize(
    "kind, data",
    [("tar", tar_bytes(FILES)[: 7 * 512]), ("zip", zip_bytes(FILES)), ("rar", rar_bytes(FILES))]
    + [("tar", compress(tar_bytes(FILES))) for compress in CODECS.values()],
    ids=["tar", "zip", "rar", *CODECS],
)
def test_every_truncation_names_the_archive(kind, data):
    assert len(list(load(kind, data))) == 3
    for size in [*range(0, len(data), 1 + len(data) // 448), len(data) - 1]:
        with pytest.raises(OSError, match=f"'x.{kind}'"):
            list(load(kind, data[:size]))


def test_skipping_a_cut_archive_goes_on_with_the_next():
    errors = []
    items = [("cut", tar_bytes(FILES)[:1700]), ("whole", tar_bytes(FILES))]
    found = contents(TarArchiveLoader(items, on_error=errors.append))
    assert found == expected("cut")[:1] + expected("whole")
    assert len(errors) == 1


@pytest.mark.filterwarnings("ignore:The links")
def test_fuzzed_tar_headers_give_the_files_or_name_the_archive():
    rng, files = random.Random(0), {"n" * 120: b"", "é": b"", "plain": b""}
    refused = 0
    for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        clean = tar_bytes(files, format=form)
        starts = [at for at in range(0, len(clean), 512) if clean[at + 257 : at + 262] == b"ustar"]
        for _ in range(1000):
            data, start, repaired = bytearray(clean), rng.choice(starts), rng.random() < 0.7
            spots = [*range(124, 136), 156, 156, 156, *range(512, 520)] if repaired else range(148)
            data[start + rng.choice(spots)] = rng.choice(b"\0 -_0179xLgS\x80\xff")
            if repaired:  # a right checksum lets the damage reach the rest of the parser
                data[start + 148 : start + 156] = b" " * 8
                data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
            try:
                found = contents(load("tar", bytes(data)))
            except (OSError, ValueError) as error:
                assert "'x.tar'" in str(error)
                refused += 1
            else:
                assert all(path.startswith("x.tar/") for path, _ in found)
                assert repaired or found == expected("x.tar", files)
    assert 500 < refused < 2000


def test_random_tars_read_as_written():
    rng = random.Random(1)
    for _ in range(100):
        names = ["".join(rng.choices("ab é=\n漢", k=rng.choice([1, 99, 100, 101, 300]))) for _ in range(4)]
        files = {name: rng.randbytes(rng.choice([0, 1, 511, 512, 513])) for name in names}
        data = tar_bytes(files, format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
        assert contents(load("tar", data)) == expected("x.tar", files)


@pytest.mark.parametrize("kind, at", [("zip", 36), ("rar", 58)])
def test_a_damaged_member_is_named_and_spares_the_rest(kind, at):
    data = bytearray(MAKERS[kind](FILES))
    data[at] ^= 1
    with pytest.raises(OSError, match=rf"'x.{kind}'.*'a.txt'"):
        list(load(kind, data))
    assert contents(load(kind, data, on_error="skip")) == expected(f"x.{kind}")[1:]


@every_kind
def test_text_mode_names_the_fix(kind, tmp_path):
    (path := tmp_path / "x").write_bytes(MAKERS[kind](FILES))
    with pytest.raises(TypeError, match=r'open_files\("b"\)'):
        list(getattr(IterableWrapper([str(path)]).open_files(), f"load_from_{kind}")())


def test_large_members_take_little_memory_and_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(_members, "IN_MEMORY_UP_TO", 1000)
    (path := tmp_path / "x.tar").write_bytes(tar_bytes({str(n): b"%d\n" % n * 50_000 for n in range(100)}))
    before = psutil.Process().num_fds()
    tracemalloc.start()
    members = list(IterableWrapper([str(path)]).open_files("b").load_from_tar())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert psutil.Process().num_fds() <= before + 1
    assert [int(stream.readline()) for _, stream in members] == list(range(100))
    del members
    assert psutil.Process().num_fds() <= before


def test_urls_keep_their_slashes():
    assert contents(source("s3://b/x.tar", tar_bytes(FILES)).load_from_tar()) == expected("s3://b/x.tar")


@pytest.mark.parametrize("name, stem", [("index.xz", "index"), ("part2.bz2", "part2"), ("A.BZ2", "A")])
def test_only_the_suffix_goes(name, stem):
    codec = name.split(".")[1].lower()
    assert contents(getattr(source(name, CODECS[codec](b"hi")), f"load_from_{codec}")()) == [(stem, b"hi")]


@pytest.mark.parametrize("codec", CODECS)
def test_decompress(codec):
    name, data = f"x.{codec.upper()}", CODECS[codec](b"one\ntwo\n")
    ((_, stream),) = source(name, data + data).decompress()
    assert stream.readline() == b"one\n"
    assert pickle.loads(pickle.dumps(stream)).read() == stream.read() == b"two\none\ntwo\n"
    assert contents(source(name, CODECS[codec](b"")).extract()) == [(name, b"")]
    for size in range(len(data)):
        with pytest.raises(OSError, match=name):
            contents(source(name, data[:size]).decompress())


def test_decompress_feeds_the_archive_loaders():
    tar = tar_bytes(FILES, "w:gz")
    for pipe in (source("x.TGZ", Trickle(tar)).decompress(), source("x.TGZ", tar).decompress("GZIP")):
        assert contents(pipe.load_from_tar()) == expected("x.TGZ")
    assert contents(source("x.zip", zip_bytes(FILES)).decompress().load_from_zip()) == expected("x.zip")
    with pytest.raises(OSError, match="end marker"):
        list(source("x.tar", tar_bytes(FILES)[:1024]).decompress().load_from_tar())


def test_bad_arguments():
    with pytest.raises(ValueError, match="file_type="):
        list(source("x.txt", b"").decompress())
    with pytest.raises(ValueError, match="'7z'"):
        source("x", b"").decompress("7z")
    with pytest.raises(ValueError, match="'w'"):
        source("x", b"").load_from_tar("w")
    with pytest.raises(TypeError, match="open_files"):
        list(IterableWrapper(["x.tar"]).load_from_tar())
    assert len(source("x", b"").load_from_zip(length=4)) == 4
