"""Each compression format, in every stage that takes it, whole and damaged."""

import bz2
import gzip
import io
import lzma
import random
import shutil
import struct
import subprocess
import tarfile

import pyarrow
import pytest
from storage_files import FILES, Trickle, contents, story, tar_bytes

from datapipes.iter import IterableWrapper, write_tar_shards
from datapipes.testing import assert_resumes


def zstd(data):
    """By pyarrow's copy of the library, which is not the one under test."""
    return pyarrow.compress(data, "zstd", asbytes=True)


COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}
SKIPPABLE = struct.pack("<II", 0x184D2A5E, 3) + b"abc"
PARTS = [b"".join(b'{"n": %d}\n' % n for n in range(start, start + 100)) for start in (0, 100, 200)]
ROWS = [{"n": n} for n in range(300)]
every_codec = pytest.mark.parametrize("codec", COMPRESS)


def source(name, data):
    return IterableWrapper([(name, data)], deepcopy=False)


def rows(codec, data):
    return list(source(f"a.jsonl.{codec}", data).decompress().parse_jsonl())


@every_codec
@pytest.mark.parametrize("padding", [0, 4, 70_000])
def test_all_frames_are_read(codec, padding):
    data = b"".join(COMPRESS[codec](part) + bytes(padding) for part in [PARTS[0], b"", *PARTS[1:]])
    assert rows(codec, data) == rows(codec, Trickle(data)) == ROWS


@every_codec
def test_damage_in_a_later_frame_is_an_error(codec):
    first, second = COMPRESS[codec](PARTS[0]), COMPRESS[codec](PARTS[1])
    for size in range(1, len(second)):
        with pytest.raises(OSError, match=rf"a\.jsonl\.{codec}"):
            rows(codec, first + second[:size])
    if codec == "zst":  # only a frame with a checksum can show every change, and pyarrow writes none
        second = second[:4]
    for at in range(len(second)):
        changed = second[:at] + bytes([second[at] ^ 0x10]) + second[at + 1 :]
        try:
            assert rows(codec, first + changed) == ROWS[:200]  # such as gzip's time stamp
        except OSError as error:
            assert f"a.jsonl.{codec}" in str(error)


@every_codec
def test_seeking_gives_the_plain_bytes(codec):
    rng, plain = random.Random(0), b"".join(PARTS) * 200
    data = COMPRESS[codec](plain[:3000]) + COMPRESS[codec](plain[3000:])
    ((_, stream),) = source(f"a.{codec}", data).decompress()
    assert stream.seek(0, io.SEEK_END) == len(plain)
    for at in rng.choices(range(len(plain)), k=5):
        stream.seek(at)
        assert (stream.read(100), stream.tell()) == (plain[at : at + 100], min(at + 100, len(plain)))


@every_codec
def test_a_tar_in_several_frames(codec):
    plain = tar_bytes(FILES)
    data = COMPRESS[codec](plain[:1024]) + bytes(8) + COMPRESS[codec](plain[1024:])
    name = f"a.tar.{codec}"
    wanted = [(f"{name}/{member}", value) for member, value in FILES.items()]
    assert contents(source(name, Trickle(data)).load_from_tar()) == wanted
    assert contents(source(name, data).load_from_tar(f"r:{codec}")) == wanted
    assert contents(source(name, data).decompress().load_from_tar()) == wanted
    assert contents(source(name, data).decompress("tar").load_from_tar()) == wanted
    with pytest.raises(OSError, match=name):
        list(source(name, data[:-3]).load_from_tar())


def test_zstd_under_its_names():
    data = SKIPPABLE + zstd(b"hi") + SKIPPABLE
    for name in ("a.zst", "a.ZSTD", "https://host/a.zst?signature=1"):
        assert [value for _, value in contents(source(name, data).decompress())] == [b"hi"]
    assert contents(source("a", data).decompress("zstd")) == [("a", b"hi")]
    ((_, opened),) = source("a.tzst", SKIPPABLE + zstd(tar_bytes(FILES))).decompress()
    assert opened.extractfile("a.txt").read() == b"alpha"
    with pytest.raises(OSError, match="empty"):
        contents(source("a.zst", b"").decompress())
    assert (
        assert_resumes(lambda: source("a.zst", zstd(PARTS[0][:90])).decompress().parse_jsonl()) == ROWS[:10]
    )


@pytest.mark.skipif(not shutil.which("zstd"), reason="needs the zstd program")
def test_zstd_with_the_longest_window_and_a_checksum():
    plain = b"".join(PARTS)
    data = subprocess.run(["zstd", "--long=31", "-c"], input=plain, capture_output=True, check=True).stdout
    assert rows("zst", data) == ROWS
    with pytest.raises(OSError, match="checksum"):
        rows("zst", data[:-1] + bytes([data[-1] ^ 1]))


@every_codec
def test_written_shards_are_compressed_by_their_name(codec, tmp_path):
    samples = [{"txt.zst": f"é {n}", "json.gz": [n]} for n in range(3)]
    (path,) = write_tar_shards(samples, tmp_path / f"%d.tar.{codec}")
    if codec == "zst":
        with pyarrow.input_stream(path, compression="zstd") as stream:
            options = {"fileobj": io.BytesIO(stream.read()), "mode": "r:"}
    else:
        options = {"name": path, "mode": f"r:{codec}"}
    with tarfile.open(**options) as tar:
        member = pyarrow.py_buffer(tar.extractfile("000000001.txt.zst").read())
    assert pyarrow.input_stream(member, compression="zstd").read().decode() == "é 1"
    found = IterableWrapper([path]).open_files("b").load_from_tar().webdataset().decode()
    assert [{"txt.zst": each[".txt.zst"], "json.gz": each[".json.gz"]} for each in found] == samples


def test_decode_names_a_cut_zstd_file():
    with pytest.raises(OSError) as caught:
        list(IterableWrapper([{"__key__": "k", ".txt.zst": zstd(PARTS[0])[:-1]}]).decode())
    assert "k.txt.zst" in story(caught)


@pytest.mark.parametrize("codec", ["gz", "xz", "zst"])
def test_a_parser_says_that_a_file_is_still_compressed(codec):
    with pytest.raises(ValueError, match=r"decompress\(\)"):
        list(source("a", COMPRESS[codec](PARTS[0])).parse_jsonl())
