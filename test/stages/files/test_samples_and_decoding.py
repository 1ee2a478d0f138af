import gzip
import io
import os
import pickle

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from storage_files import image_bytes, pixels, story, tar_bytes

from datapipes.iter import IterableWrapper, write_tar_shards
from datapipes.testing import assert_resumes, same


def samples(count):
    return [
        {
            "__key__": f"dir/{n}",
            "png": pixels(n),
            "cls": n,
            "txt": f"é {n}",
            "meta.json": {"n": [n]},
            "npy": np.arange(n + 1.0),
            "txt.gz": "packed",
        }
        for n in range(count)
    ]


def read(paths):
    return IterableWrapper(paths).open_files("b").load_from_tar().webdataset()


def bare(found):
    return [{key.lstrip("."): value for key, value in one.items() if key[:2] != "__"} for one in found]


def decoded(key, data, *arguments, **options):
    return next(iter(IterableWrapper([{"__key__": "k", key: data}]).decode(*arguments, **options)))[key]


@pytest.mark.parametrize("name", ["%d.tar", "%d.tar.gz"])
def test_webdataset_reads_ours_and_so_do_we(tmp_path, name):
    paths = write_tar_shards(samples(5), tmp_path / name, max_samples=2)
    assert len(paths) == 3
    theirs = list(webdataset.WebDataset(paths, shardshuffle=False).decode("rgb8"))
    assert [sample["__key__"] for sample in theirs] == [f"dir/{n}" for n in range(5)]
    assert same(bare(theirs), bare(samples(5)))
    assert same(bare(assert_resumes(lambda: read(paths).decode("array"))), bare(samples(5)))


def test_we_read_what_webdataset_writes(tmp_path):
    with webdataset.TarWriter(path := str(tmp_path / "a.tar")) as writer:
        for sample in samples(3):
            writer.write(sample)
    found = list(read([path]).decode("array"))
    assert same(bare(found), bare(samples(3)))
    assert found[0]["__key__"] == f"{path}/dir/0"


def test_shards_can_be_rewritten_decoded_or_not(tmp_path):
    paths = write_tar_shards(samples(3), tmp_path / "a%d.tar")
    for name, pipe in [("b%d.tar", read(paths)), ("c%d.tar", read(paths).decode())]:
        assert same(bare(read(write_tar_shards(pipe, tmp_path / name)).decode("array")), bare(samples(3)))


def test_shards_are_cut_by_size_and_replace_all_of_an_earlier_run(tmp_path):
    big = [{"bin": bytes(size)} for size in (1000, 1000, 9000, 1000)]
    paths = write_tar_shards(big, tmp_path / "%d.tar", max_bytes=4000)
    assert [len(list(read([path]))) for path in paths] == [2, 1, 1]
    with pytest.raises(ValueError, match="no field"):
        write_tar_shards([{"cls": 1}, {"cls": 2}, {}], tmp_path / "%d.tar", max_samples=1)
    with pytest.raises(ValueError, match="no samples"):
        write_tar_shards([], tmp_path / "%d.tar")
    assert [len(list(read([path]))) for path in paths] == [2, 1, 1]
    write_tar_shards(read(paths), tmp_path / "%d.tar")
    assert sorted(os.listdir(tmp_path)) == [".datapipes", "0.tar"]
    assert [name[:6] for name in os.listdir(tmp_path / ".datapipes")] == ["0.tar."]
    assert len(list(read(paths[:1]))) == 4


@pytest.mark.parametrize(
    "bad, words",
    [
        ({"__key__": "a.b", "cls": 1}, "without a dot"),
        ({"__key__": "../b", "cls": 1}, "must not start"),
        ({"__key__": "ok", "cls": 1}, "share"),
        ({"cls": 1.5}, "'cls'"),
        ({"pkl": object()}, "'pkl'"),
        ({"npy": np.array([None])}, "'npy'"),
        ({"png": np.zeros((2, 2, 3))}, "uint8"),
        ({"cls": 1, ".cls": 2}, "of its own"),
        ({}, "no field"),
    ],
)
def test_a_bad_sample_leaves_no_shard(tmp_path, bad, words):
    with pytest.raises((TypeError, ValueError)) as caught:
        write_tar_shards([{"__key__": "ok", "cls": 0}, bad], tmp_path / "%d.tar")
    assert words in story(caught)
    assert not os.listdir(tmp_path)


def test_grouping():
    names = ["v1.0/a.JPG", "v1.0/._a.cls", "v1.0/README", "v1.0/a.cls", "v1.0/b.x.y", "NOTES"]
    pipe = IterableWrapper([(name, n) for n, name in enumerate(names)])
    wanted = [{"__key__": "v1.0/a", ".JPG": 0, ".cls": 3}, {"__key__": "v1.0/b", ".x.y": 4}]
    assert assert_resumes(pipe.webdataset) == wanted
    assert ".jpg" in next(iter(pipe.webdataset(lowercase=True)))
    with pytest.raises(ValueError, match="twice"):
        list(IterableWrapper([("a.x", 1), ("a.x", 2)]).webdataset())


@pytest.mark.parametrize("stage", ["shuffle", "sharding_filter"])
def test_separating_the_members_is_refused(stage):
    members = IterableWrapper([]).load_from_tar()
    with pytest.raises(ValueError, match=rf"{stage}\(\) comes before webdataset\(\)"):
        getattr(members, stage)().map(tuple).webdataset()
    assert not list(getattr(IterableWrapper([]), stage)().load_from_tar().webdataset().shuffle())


@pytest.mark.parametrize(
    "damaged", [b"no image", b"", image_bytes(pixels())[:60]], ids=["text", "empty", "cut"]
)
def test_a_corrupt_image_names_shard_and_member(damaged):
    good = image_bytes(pixels())
    shard = tar_bytes({"a.png": good, "b.png": damaged, "c.png": good})
    pipe = IterableWrapper([("shard.tar", shard)]).load_from_tar().webdataset()
    with pytest.raises((OSError, ValueError)) as caught:
        list(pipe.decode())
    assert "shard.tar/b.png" in story(caught)
    kept = assert_resumes(lambda: pipe.decode(on_error="skip"))
    assert [sample["__key__"] for sample in kept] == ["shard.tar/a", "shard.tar/c"]


def test_images():
    data = image_bytes(pixels())
    assert same(decoded(".PNG", data), torch.from_numpy(pixels()).permute(2, 0, 1))
    assert same(decoded(".jpg", data, "array"), pixels())  # misnamed
    assert decoded(".png", data, "array").flags.writeable
    assert decoded(".png", data, "pil").size == (6, 4)
    assert decoded(".png", data, mode="L").shape == (1, 4, 6)
    assert decoded(".jpeg", image_bytes(pixels()[..., 0], "JPEG")).shape == (3, 4, 6)
    assert decoded(".png", image_bytes(np.eye(2, dtype=bool)), mode=None).sum() == 2
    deep = np.array([[1, 40_000]], np.uint16)
    assert same(decoded(".png", image_bytes(deep), "array", mode=None), deep)
    with pytest.raises(ValueError, match="mode=None"):
        decoded(".png", image_bytes(deep))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_people_save_it(encoding):
    assert decoded(".TXT", "é\r\nb\rc\n".encode(encoding)) == "é\nb\nc\n"
    assert decoded(".json", '{\r\n"é": 1}'.encode(encoding)) == {"é": 1}
    assert decoded(".cls", "7\r\n".encode(encoding)) == 7


def test_another_code_page_must_be_named():
    with pytest.raises(UnicodeDecodeError) as caught:
        decoded(".txt", b"caf\xe9!")
    assert "encoding=" in story(caught) and "k.txt" in story(caught)
    assert decoded(".txt", b"caf\xe9!", encoding="cp1252") == "café!"


def test_own_decoders_and_the_gzip_limit():
    assert decoded(".seg.png", b"abc", decoders={".SEG.png": len}) == 3
    with pytest.raises(ValueError, match="max_member_bytes="):
        decoded(".txt.gz", gzip.compress(bytes(100)), max_member_bytes=99)


def test_nothing_is_unpickled():
    data = pickle.dumps([1])
    for extension in (".pkl", ".pickle", ".pyd", ".pth"):
        assert decoded(extension, data) == data
        assert list(IterableWrapper([("a" + extension, data)]).routed_decode()) == [("a" + extension, data)]
    np.save(file := io.BytesIO(), np.array([None]))
    with pytest.raises(ValueError, match="pickle"):
        decoded(".npy", file.getvalue())
    np.savez(file := io.BytesIO(), a=np.array([None]))
    with pytest.raises(ValueError, match="pickle"):
        decoded(".npz", file.getvalue())
    torch.save(io.StringIO(), file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError):
        list(IterableWrapper([("a.pt", file.getvalue())]).routed_decode())


def test_routed_decode():
    files = IterableWrapper([("a.PNG", image_bytes(pixels())), ("b.cls", b"0")])
    pipe = files.map(io.BytesIO, input_col=1).routed_decode()
    assert same(dict(pipe), {"a.PNG": torch.from_numpy(pixels()).permute(2, 0, 1) / 255, "b.cls": 0})
    pipe.add_handler(lambda key, data: "mine" if key == "cls" else None)
    assert dict(pipe)["b.cls"] == "mine"
    assert len(pipe) == 2


def jpeg(mode="RGB", **options):
    Image.fromarray(np.tile(pixels(), (5, 3, 1))).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


JPEGS = [
    jpeg(),
    jpeg("L"),
    jpeg(progressive=True),
    jpeg(subsampling=0, comment=jpeg("L")),
    jpeg(keep_rgb=True),
]


def test_jpegs_give_pillows_pixels():
    for data in [*JPEGS, jpeg("CMYK")]:
        assert same(decoded(".jpg", data, "array"), np.array(Image.open(io.BytesIO(data)).convert("RGB")))
        own, pil = Image.open(io.BytesIO(data)), decoded(".jpg", data, "pil", mode=None)
        assert (pil.mode, pil.format, pil.info, pil.tobytes()) == (own.mode, "JPEG", own.info, own.tobytes())
        for size in range(0, len(data) - 2, 13):
            with pytest.raises((OSError, ValueError)):
                decoded(".jpg", data[:size])
