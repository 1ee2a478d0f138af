"""Links, large members and lost members of tar shards, beside tarfile and webdataset."""

import gzip
import io
import os
import pickle
import tarfile
from itertools import islice

import pytest
import webdataset
from storage_files import Trickle, contents, tar_bytes

from dataloader2 import DataLoader2
from datapipes._store import members as members_module
from datapipes.iter import IterableWrapper, TarSource
from datapipes.testing import assert_resumes

LONG = "d/" + "long" * 40 + ".cls"


def with_links(*more, form=tarfile.PAX_FORMAT):
    entries = [
        ("d", tarfile.DIRTYPE, ""),
        ("d/0.cls", tarfile.SYMTYPE, "../e/3.cls"),  # points ahead, at another link
        (LONG, tarfile.REGTYPE, b"one"),
        ("d/2.cls", tarfile.LNKTYPE, LONG),
        ("e/3.cls", tarfile.SYMTYPE, "4.cls"),
        ("e/4.cls", tarfile.REGTYPE, b"four"),
        ("latest", tarfile.SYMTYPE, "e"),
        *more,
    ]
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as tar:
        for name, kind, value in entries:
            header = tarfile.TarInfo(name)
            header.type, data = kind, value if isinstance(value, bytes) else b""
            header.size, header.linkname = len(data), "" if data else value
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


def members(path, **options):
    return IterableWrapper([str(path)]).open_files("b").load_from_tar(**options)


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_links_give_what_tarfile_gives(tmp_path, form, pack):
    (path := tmp_path / "a.tar").write_bytes(pack(with_links(form=form)))
    with tarfile.open(path) as tar:
        wanted = [(f"{path}/{each.name}", tar.extractfile(each).read()) for each in tar if "." in each.name]
    assert [data for _, data in wanted] == [b"four", b"one", b"one", b"four", b"four"]
    assert contents(members(path)) == wanted
    assert contents(IterableWrapper([(str(path), path.read_bytes())]).load_from_tar()) == wanted
    assert [(sample["__key__"] + ".cls", sample[".cls"]) for sample in TarSource(path)] == wanted


@pytest.mark.parametrize("target", ["/etc/hostname", "../../outside", "5.cls"])
def test_a_link_that_leads_to_no_member_is_an_error(tmp_path, target):
    (path := tmp_path / "a.tar").write_bytes(with_links(("5.cls", tarfile.SYMTYPE, target)))
    for pipe in (members(path), TarSource(path)):
        with pytest.raises(ValueError, match=r"'5\.cls'.*does not have"):
            list(pipe)
    assert len(list(members(path, on_error="skip"))) == 5


def test_a_link_in_a_download_is_an_error():
    with pytest.raises(ValueError, match=r"'d/0\.cls'.*cannot seek.*--dereference"):
        list(IterableWrapper([("a.tar", Trickle(with_links()))], deepcopy=False).load_from_tar())


def test_both_readers_group_as_webdataset_does(tmp_path):
    names = ["__meta__/info.json", "0.txt", "0.cls", "__x__", "a/__b__/1.txt", "__2.txt"]
    (path := tmp_path / "__top__" / "a.tar").parent.mkdir()
    path.write_bytes(tar_bytes(dict.fromkeys(names, b"1")))
    with open(path, "rb") as file:
        files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        wanted = [f"{path}/{each['__key__']}" for each in webdataset.tariterators.group_by_keys(files)]
    assert len(wanted) == 3
    for pipe in (members(path).webdataset(), TarSource(path)):
        assert [sample["__key__"] for sample in pipe] == wanted


def test_a_large_member_is_read_by_range_and_outlives_its_archive(tmp_path, monkeypatch):
    clip = os.urandom(2 * members_module.IN_PLACE_FROM)
    (path := tmp_path / "a.tar").write_bytes(tar_bytes({"a.mp4": clip, "a.cls": b"7", "b.mp4": clip[::-1]}))
    asked, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: asked.append(size) or pread(file, size, at))
    first, label, second = (stream for _, stream in members(path))
    path.unlink()
    first.seek(-10, os.SEEK_END)
    assert first.read() == clip[-10:] and label.read() == b"7" and asked == [10]
    assert pickle.loads(pickle.dumps(second)).read() == clip[::-1]


def test_a_large_member_that_is_cut_short_is_an_error(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(tar_bytes({"a.mp4": bytes(2**21)})[: 2**20])
    with pytest.raises(OSError, match=r"cut short in the member 'a\.mp4'"):
        list(members(path))


SHARD = {f"{key}.{extension}": b"1" for key in "abc" for extension in "xy"}


def samples(pipe):
    def parts(sample):
        return sample["__key__"], "".join(sorted(sample.keys() - {"__key__"}))

    return pipe.webdataset().map(parts)


@pytest.mark.parametrize("bad", SHARD)
def test_a_sample_that_lost_a_file_is_dropped_and_counted(bad):
    wanted = [(f"s/{key}", ".x.y") for key in "abc" if key != bad[0]]
    shard = IterableWrapper([("s", tar_bytes({**SHARD, bad: b"too long"}))])
    refused = shard.load_from_tar(max_member_bytes=1, on_error="skip")
    undecodable = shard.load_from_tar().map(lambda stream: int(stream.read()), 1, on_error="skip")
    for pipe in (refused, undecodable):
        assert assert_resumes(lambda pipe=pipe: samples(pipe)) == wanted
        with DataLoader2(samples(pipe)) as loader:
            assert list(loader) == wanted
            assert loader.stats().skipped == 1
            assert sum(stage.dropped for stage in loader.stats().stages) == 1


@pytest.mark.parametrize("stage", ["read_from_stream", "prefetch", "cycle"])
def test_a_stage_that_hides_a_lost_file_is_refused(stage):
    shards = IterableWrapper([("s", tar_bytes(SHARD))])
    with pytest.raises(ValueError, match=rf"{stage}\(\) comes before.*half samples"):
        samples(getattr(shards.load_from_tar(on_error="skip"), stage)().map(tuple))
    harmless = getattr(shards.map(tuple, on_error="skip").load_from_tar(), stage)()
    assert list(islice(samples(harmless), 2)) == [("s/a", ".x.y"), ("s/b", ".x.y")]


@pytest.mark.parametrize(
    "size, kept", [(3 * 1024, "a"), (3 * 1024 + 512, "a"), (4 * 1024 + 512, "ab"), (9, "")]
)
def test_a_shard_that_is_cut_short_gives_only_whole_samples(size, kept):
    whole = tar_bytes(SHARD)
    shards = IterableWrapper([("r", whole), ("s", whole[:size]), ("t", whole)])
    keys = [f"{shard}/{key}" for shard, own in [("r", "abc"), ("s", kept), ("t", "abc")] for key in own]
    found = assert_resumes(lambda: samples(shards.load_from_tar(on_error="skip")))
    assert found == [(key, ".x.y") for key in keys]
