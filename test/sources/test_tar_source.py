"""TarSource gives the samples that `tarfile` and the streaming reader find."""

import gzip
import io
import tarfile

import pytest
from source_helpers import serving, tar_bytes

from datapipes._store.codecs import zstd
from datapipes.iter import FileLister, TarSource

MEMBERS = [
    ("./a.txt", b"first"),
    ("./a.seg.CLS", b"7"),
    ("d.1/" + "ü" * 40 + ".txt", b""),
    ("d.1/.hidden.txt", b"x"),
    ("d.1/README", b"x"),
    ("x" * 90 + "/" + "y" * 90 + ".bin", bytes(range(256)) * 5),
]


def without_folder(samples):
    return [{**sample, "__key__": sample["__key__"].rpartition(".tar/")[2]} for sample in samples]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd.compress])
@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_samples_are_those_of_the_streaming_reader(data, kind, pack):
    for number, members in enumerate([MEMBERS, [], MEMBERS[2:]]):
        (data / f"{number}.tar").write_bytes(pack(tar_bytes(members, format=kind)))
    streamed = FileLister(data).open_files("b").load_from_tar().map(lambda member: member.read(), 1)
    assert list(TarSource(data)) == list(streamed.webdataset()) and len(TarSource(data)) == 5
    assert list(TarSource(data, lowercase=True)) == list(streamed.webdataset(lowercase=True))
    assert next(iter(TarSource(data))) == {"__key__": f"{data}/0.tar/a", ".txt": b"first", ".seg.CLS": b"7"}
    with serving(data) as server:
        assert without_folder(TarSource(server.url + "/{0..2}.tar")) == without_folder(TarSource(data))


def test_members_need_not_be_adjacent_and_decode_takes_the_samples(data):
    members = [(f"{n}.{kind}", b"%d" % n) for kind in ("txt", "cls") for n in (2, 0, 1)]
    (data / "a.tar").write_bytes(tar_bytes(members))
    expected = [{"__key__": str(n), ".txt": str(n), ".cls": n} for n in (2, 0, 1)]
    assert without_folder(TarSource(data).decode()) == expected


@pytest.mark.parametrize(
    "name, kind, size, words",
    [
        ("b.txt", tarfile.REGTYPE, 0, "'b.txt' comes twice in"),
        ("b.jpg", tarfile.LNKTYPE, 0, "is a link"),
        ("b.jpg", tarfile.REGTYPE, 11, "the limit is 10"),
        ("../e.jpg", tarfile.REGTYPE, 0, "names no place inside"),
    ],
)
def test_a_sample_that_cannot_be_whole_is_named_or_skipped_alone(data, name, kind, size, words):
    with tarfile.open(data / "a.tar", "w") as archive:
        odd = tarfile.TarInfo(name)
        odd.type, odd.size = kind, size
        for header in tarfile.TarInfo("a.txt"), tarfile.TarInfo("b.txt"), odd, tarfile.TarInfo("c.txt"):
            archive.addfile(header, io.BytesIO(bytes(header.size)))
    with pytest.raises(ValueError, match=words) as caught:
        list(TarSource(data, max_member_bytes=10))
    assert f"{data}/a.tar" in str(caught.value)
    kept = [s["__key__"] for s in without_folder(TarSource(data, max_member_bytes=10, on_error="skip"))]
    assert kept == (["a", "c"] if name.startswith("b") else ["a", "b", "c"])


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda b: b[:514], "cut short in the member"),
        (lambda b: b[:1024], "end marker is missing"),
        (lambda b: b[:1030] + b"!" + b[1031:], "header after the member"),
        (lambda b: b + b, "data follows its end marker"),
        (lambda b: b"plain text", "not a tar archive"),
    ],
)
def test_a_damaged_shard_is_refused_before_the_first_sample(data, spoil, words):
    (data / "a.tar").write_bytes(spoil(tar_bytes(MEMBERS[:2], format=tarfile.GNU_FORMAT)))
    with pytest.raises(OSError, match=words):
        next(iter(TarSource(data, on_error="skip")))
