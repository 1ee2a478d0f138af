"""Small files that hold gigabytes are refused, in a process that has no memory for them."""

import bz2
import errno
import functools
import gzip
import io
import lzma
import multiprocessing
import pickle
import struct
import sys
import tarfile
import tempfile
import zipfile
import zlib

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from storage_files import Trickle, image_bytes, pixels, png_bytes, story, zip_bytes

from datapipes._store import portable, whole
from datapipes.iter import IterableWrapper

MB = 2**20
ROOM = 200 * MB  # what the capped process may add
LIMIT = 210 * MB  # in place of a default that takes seconds to reach
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": functools.partial(lzma.compress, preset=0),
    "zst": functools.partial(pa.compress, codec="zstd", asbytes=True),
}


def capped(work, room=ROOM):
    """What `work()` returns, or its error as text, in a child whose address space is limited."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces RLIMIT_AS")
    import resource

    def child():
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room,) * 2)
        try:
            sending.send(work())
        except Exception as error:
            sending.send(f"{type(error).__name__}: {error}")

    receiving, sending = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    sending.close()
    try:
        assert receiving.poll(60)
        return receiving.recv()
    finally:
        process.kill()
        process.join()


def assert_refused(pipe, words):
    found = capped(lambda: sum(1 for _ in pipe))
    assert str(found).startswith(("ValueError", "OSError")) and words in found, found


def source(name, data):
    return IterableWrapper([(name, data)], deepcopy=False)


def sample(extension, data):
    return IterableWrapper([{"__key__": "k", extension: data}], deepcopy=False)


@functools.cache
def bomb(codec):
    """3 GiB of one letter."""
    return COMPRESS[codec](b"a" * 8 * MB) * 384


def test_the_cap_is_felt():
    assert capped(lambda: len(bytes(2**30))).startswith("MemoryError")


@pytest.mark.parametrize("codec", [pytest.param("gz", marks=pytest.mark.full), "zst"])
def test_decode_refuses_by_default(codec):
    assert_refused(sample(f".txt.{codec}", bomb(codec)).decode(), "1,073,741,824 bytes")


@pytest.mark.parametrize("codec", COMPRESS)
def test_a_compressed_stream_is_refused_by_what_reads_it(codec):
    plain = source(f"a.{codec}", bomb(codec)).decompress()
    assert_refused(plain.read_from_stream(max_size=LIMIT), "max_size=")


@pytest.mark.parametrize(
    "stage, options",
    [("routed_decode", {"max_size": LIMIT}), ("parse_json_files", {"max_size": LIMIT})]
    + [(stage, {}) for stage in ("readlines", "parse_jsonl", "parse_csv")],
)
def test_each_reader_refuses_a_stream_that_cannot_seek(stage, options):
    plain = source("a.zst", Trickle(bomb("zst"))).decompress()
    assert_refused(getattr(plain, stage)(**options), "max_size=")


def test_a_huge_local_file_is_refused_by_default(tmp_path):
    with open(path := tmp_path / "a.npy", "wb") as file:
        file.truncate(50 * 2**30)
    files = IterableWrapper([path]).open_files("b")
    for pipe in (files.read_from_stream(), files.routed_decode(), files.webdataset().decode()):
        assert_refused(pipe, "max_size=")


@pytest.mark.parametrize("wrap", [io.BytesIO, Trickle, lambda data: io.BufferedReader(io.BytesIO(data))])
@pytest.mark.parametrize("text", [False, True])
def test_a_stream_within_the_limit_comes_whole(wrap, text, monkeypatch):
    monkeypatch.setattr(whole, "ON_TRUST", 1000)
    for size in (999, 1000, 1001, 600_000):
        data = (b"0123456" * size)[:size]

        def read(max_size, data=data):
            stream = io.StringIO(data.decode()) if text else wrap(b"xx" + data)
            stream.read(0 if text else 2)
            return list(source("a", stream).read_from_stream(max_size=max_size))

        assert read(size) == [("a", data.decode() if text else data)]
        with pytest.raises(ValueError, match="chunk="):
            read(size - 1)


def npy_header(shape):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape}
    )
    return file.getvalue() + bytes(64)


def zip_of(name, method, packed, size):
    """A zip with one member whose compressed bytes and stated size are given."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, packed)
        (info,) = archive.infolist()
        info.compress_type, info.file_size = method, size
    return file.getvalue()


def test_array_headers_are_checked_before_memory_is_taken():
    for shape in [(10**10,), (2**40, 2**40), (-1,)]:
        assert_refused(sample(".npy", npy_header(shape)).decode(), "cut short or damaged")
    assert_refused(sample(".npz", zip_bytes({"a.npy": npy_header((10**10,))})).decode(), "cut short")
    assert_refused(sample(".npz", zip_of("a.npy", 8, b"", 3 * 2**30)).decode(), "max_size=")
    assert_refused(source("a.pt", zip_of("a/data/0", 8, b"", 3 * 2**30)).routed_decode(), "max_size=")


def test_arrays_within_the_limit_are_read():
    arrays = {"a": np.asfortranarray(np.arange(6.0).reshape(2, 3)), "b": np.zeros(2, [("漢", "u1")])}
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez_compressed(file := io.BytesIO(), **arrays)
    (found,) = sample(".npz", file.getvalue()).decode()
    assert {name: (a.dtype, a.tolist()) for name, a in found[".npz"].items()} == {
        name: (a.dtype, a.tolist()) for name, a in arrays.items()
    }
    torch.save(torch.arange(3), file := io.BytesIO())
    assert dict(source("a.pt", file.getvalue()).routed_decode())["a.pt"].tolist() == [0, 1, 2]


def test_a_zip_member_that_understates_its_size():
    data = zip_of("a.npy", zipfile.ZIP_BZIP2, bz2.compress(bytes(70 * MB)), 1000)
    for pipe in (source("a.zip", data).load_from_zip(), sample(".npz", data).decode()):
        assert "CRC" in capped(functools.partial(list, pipe), room=20 * MB)


def test_a_huge_extended_tar_header():
    header = tarfile.TarInfo("a")
    header.type, header.size = tarfile.XHDTYPE, 3 * 2**30
    archive = source("a.tar.gz", gzip.compress(header.tobuf()) + bomb("gz"))
    for pipe in (archive.load_from_tar(), archive.decompress()):
        assert_refused(pipe, "'a.tar.gz'")


def test_images_are_refused_from_their_header():
    huge = png_bytes(50_000, 50_000, 8, 2, zlib.compress(b""))
    assert_refused(sample(".png", huge).decode(), "MAX_IMAGE_PIXELS")
    large = png_bytes(9000, 9000, 8, 2, zlib.compress(b""))
    assert_refused(sample(".png", large).decode(max_size=LIMIT), "9,000 by 9,000")
    jpeg = bytearray(image_bytes(pixels(), "JPEG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    assert_refused(source("a.jpg", bytes(jpeg)).routed_decode(), "MAX_IMAGE_PIXELS")


def parquet_of(column, **options):
    pq.write_table(pa.table({"x": column}), file := io.BytesIO(), compression="zstd", **options)
    return source("a.parquet", file.getvalue())


def test_parquet_rows_that_share_one_long_string():
    column = pa.DictionaryArray.from_arrays(np.zeros(1024, np.int32), ["a" * 3 * MB])
    file = parquet_of(column, store_schema=False)

    def first_row():
        pa.set_memory_pool(pa.system_memory_pool())  # the default one has reserved its address space already
        return len(next(iter(file.read_parquet()))["x"])

    assert capped(first_row) == 3 * MB
    assert_refused(file.read_parquet(batch_size=1024, max_size=20 * MB), "A batch of 1,024 rows")


def test_parquet_is_refused_from_its_footer():
    zeros = pa.ListArray.from_arrays([0, MB], np.zeros(MB, np.int64))
    assert_refused(parquet_of(zeros).read_parquet(max_size=MB), "A row of row group 0")
    one_large = parquet_of(["a" * 2 * MB] + [""] * 999, use_dictionary=False)
    assert_refused(one_large.read_parquet(max_size=MB), "The column 'x'")


def test_an_endless_paragraph():
    lines = IterableWrapper([("a", "x" * 100_000)]).cycle()
    assert_refused(lines.lines_to_paragraphs(), "max_size=")


@pytest.mark.parametrize(
    "stage",
    [
        lambda pipe: pipe.load_from_zip(),
        lambda pipe: pipe.load_from_rar(),
        lambda pipe: pipe.decompress("tar"),
        lambda pipe: pipe.read_parquet(),
        lambda pipe: pipe.check_hash({"a.zst": ""}),
    ],
)
def test_temporary_copies_have_a_limit(stage, monkeypatch):
    monkeypatch.setattr(whole, "MAX_COPY_BYTES", MB)
    with pytest.raises(ValueError, match=r"a\.zst cannot seek.*save_to_disk"):
        list(stage(source("a.zst", Trickle(bomb("zst"))).decompress()))


def test_a_full_temporary_disk_is_named(monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(OSError, match=r"a\.zip.*TMPDIR") as caught:
        list(source("a.zip", Trickle(b"data")).load_from_zip())
    assert "load_from_zip" in story(caught)


def test_a_stream_that_is_sent_has_a_limit(monkeypatch):
    monkeypatch.setattr(portable, "MAX_SENT_BYTES", LIMIT)
    (item,) = source("a.zst", bomb("zst")).decompress()
    assert "another process" in capped(lambda: pickle.dumps(item))
