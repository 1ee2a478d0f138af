"""Archives as other programs write them: stray bytes, sparse members, links and rarer compressions."""

import gzip
import io
import lzma
import random
import shutil
import stat
import struct
import subprocess
import tarfile
import zipfile
import zlib

import pytest
from storage_files import FILES, Trickle, contents, rar_bytes, tar_bytes

from datapipes._store import members
from datapipes.iter import IterableWrapper

TAR = tar_bytes(FILES)


def load(kind, data, **options):
    pipe = getattr(IterableWrapper([("x", data)], deepcopy=False), f"load_from_{kind}")(**options)
    return {path.removeprefix("x/"): value for path, value in contents(pipe)}


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stray", [b"\n", b"ustar " * 400, random.Random(0).randbytes(2**19)], ids=len)
@pytest.mark.parametrize("archive", [TAR, TAR[: 8 * 512]], ids=["padded", "not padded"])
def test_stray_bytes_after_the_end_marker_are_passed_over(archive, stray):
    for data in (archive + stray, gzip.compress(archive + stray, 1)):
        assert load("tar", data) == by_tarfile(data) == FILES


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_stray_bytes_after_a_compressed_tar_are_passed_over(compress):
    assert load("tar", compress(TAR) + b"signed by me") == FILES


@pytest.mark.parametrize(
    "data",
    [
        TAR + TAR,
        TAR + b"\n" + TAR,
        TAR + bytes(2**18 - 7000) + b"!" * 100 + TAR[:600],
        TAR + gzip.compress(TAR),
        gzip.compress(TAR) * 2,
        tar_bytes({"a": b"1", "b": b"2" * 5000})[:1024] + bytes(2048) + b"2" * 3072 + bytes(1024),
    ],
    ids=["cat", "unaligned", "far", "compressed second", "both compressed", "zeroed last header"],
)
def test_members_after_an_end_marker_are_never_lost_silently(data):
    with pytest.raises(OSError, match="follows its end marker"):
        load("tar", data)


def has_gnu_tar():
    return shutil.which("tar") and b"GNU" in subprocess.run(["tar", "--version"], capture_output=True).stdout


@pytest.fixture(params=["gnu", "0.0", "0.1", "1.0"])
def sparse_tar(request, tmp_path):
    if not has_gnu_tar():
        pytest.skip("needs GNU tar")
    layouts = {"many": range(0, 60 * 16384, 16384), "n" * 120: [500_000], "holes": []}
    for name, offsets in layouts.items():
        with open(tmp_path / name, "wb") as file:
            for offset in offsets:
                file.seek(offset)
                file.write(b"at %d" % offset)
            if name != "many":
                file.truncate(2**20 + 1)
    (tmp_path / "plain").write_bytes(b"plain")
    form = (
        ["--format=gnu"] if request.param == "gnu" else ["--format=pax", f"--sparse-version={request.param}"]
    )
    names = [*layouts, "plain"]
    data = subprocess.check_output(["tar", "-cSf", "-", *form, *names], cwd=tmp_path)
    if len(data) > 2**20:
        pytest.skip("this file system has no holes")
    return data, {name: (tmp_path / name).read_bytes() for name in names}


def test_sparse_members_are_expanded(sparse_tar, monkeypatch):
    data, files = sparse_tar
    assert load("tar", Trickle(data)) == files
    assert load("tar", data, max_member_bytes=500_000, on_error="skip") == {"plain": b"plain"}
    for size in range(100, len(data) - 11_000, 9973):
        with pytest.raises(OSError, match="'x'"):
            load("tar", data[:size])
    monkeypatch.setattr(members, "IN_MEMORY_UP_TO", 10)
    assert load("tar", data) == files


@pytest.mark.parametrize("numbers", ["0,2", "4,2,0,2", "8,4", "-1,4", "0,x"])
def test_a_wrong_sparse_map_is_damage(numbers):
    header = tarfile.TarInfo("a")
    header.size, header.pax_headers = 4, {"GNU.sparse.size": "10", "GNU.sparse.map": numbers}
    first = tar_bytes({"first": b""})[:512]
    with pytest.raises(OSError, match="damaged"):
        load("tar", first + header.tobuf() + b"abcd".ljust(2048, b"\0"))


def test_a_link_in_a_zip_is_refused_and_a_folder_left_out():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, kind, data in [
            ("a", stat.S_IFREG, "1"),
            ("link", stat.S_IFLNK, "a"),
            ("d", stat.S_IFDIR, ""),
        ]:
            info = zipfile.ZipInfo(name)
            info.external_attr = (kind | 0o755) << 16
            archive.writestr(info, data)
    with pytest.raises(ValueError, match=r"'link'.*is a link"):
        load("zip", file.getvalue())
    members = IterableWrapper([("x", file.getvalue())]).load_from_zip(on_error="skip")
    assert [path for path, _ in members] == ["x/a"]


def test_a_link_in_a_rar_is_refused():
    with pytest.raises(ValueError, match=r"'link'.*is a link"):
        load("rar", rar_bytes({"a": b"1", "link": b"a"}, links=["link"]))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zip_members_of_other_methods(method):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in FILES.items():
            archive.writestr(name, data)
    assert load("zip", file.getvalue()) == FILES
    crc = struct.pack("<I", zlib.crc32(b"alpha"))
    with pytest.raises(OSError, match=r"'a\.txt'.*CRC"):
        load("zip", file.getvalue().replace(crc, bytes(4)))
