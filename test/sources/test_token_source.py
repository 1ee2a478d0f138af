"""TokenSource gives what slicing the arrays by hand gives, and refuses files that do not add up."""

import numpy as np
import pytest
import torch
from source_helpers import serving, write_megatron

from dataloader2 import DataLoader2
from datapipes._sources.indexed import tokens
from datapipes.iter import TokenSource

DOCUMENTS = [[[1, 2], [3]], [[65535]], [], [[]], [[4, 5, 6, 7, 8, 9, 10]], [[11], [12]], []]
JOINED = [[token for sequence in document for token in sequence] for document in DOCUMENTS]


def values(items):
    items = list(items)
    assert all(item.dtype is torch.int64 for item in items)
    return [item.tolist() for item in items]


def windows(array, length, stride):
    return [array[at : at + length].tolist() for at in range(0, len(array) - length + 1, stride)]


@pytest.fixture(params=[5, tokens.CHUNK_TOKENS], ids=["many chunks", "one chunk"])
def any_chunks(request, monkeypatch):
    monkeypatch.setattr(tokens, "CHUNK_TOKENS", request.param)


@pytest.mark.parametrize("length, stride", [(4, None), (4, 3), (2, 11), (1, 1), (10, 1)])
def test_windows_never_cross_files(data, any_chunks, length, stride):
    arrays = [np.arange(size, dtype="uint16") + 40_000 + 100 * size for size in (23, 0, 10, 3)]
    for number, array in enumerate(arrays):
        array.tofile(data / f"{number}.bin")
    expected = [window for array in arrays for window in windows(array, length, stride or length)]
    source = TokenSource(data, "uint16", length, stride)
    assert (len(source), values(source)) == (len(expected), expected)
    assert source.document_lengths().tolist() == [length] * len(expected)
    with serving(data) as server:
        assert values(TokenSource(server.url + "/{0..3}.bin", torch.uint16, length, stride)) == expected


def test_npy_files_state_their_own_dtypes(data):
    arrays = [np.arange(8, dtype=dtype) * 3 for dtype in ("u1", ">i4", "<u8", "<i2")]
    for number, array in enumerate(arrays):
        np.save(data / f"{number}.npy", array.reshape(2, 4) if number else array)
    expected = [window for array in arrays for window in windows(array, 3, 3)]
    assert values(TokenSource(data, length=3)) == expected
    batches = DataLoader2(TokenSource(data, length=3).batch(5).collate())
    assert values(batches) == [expected[:5], expected[5:]]


def test_a_raw_file_that_is_named_npy_is_read_with_its_dtype(data):
    np.arange(4, dtype="uint32").tofile(data / "a.npy")
    assert values(TokenSource(data, "uint32", 2)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("ranges", [True, False])
def test_documents(data, any_chunks, ranges):
    write_megatron(data / "a.text", DOCUMENTS)
    write_megatron(data / "b", [])
    write_megatron(data / "c", [[[70_000, -1]]], "int32")
    write_megatron(data / "d", [[[]]])
    expected = [*JOINED, [70_000, -1], []]
    with serving(data, ranges) as server:
        for paths in data, f"{data}/*", [f"{server.url}/{name}.bin" for name in ("a.text", "b", "c", "d")]:
            source = TokenSource(paths)
            assert values(source) == expected
            assert source.document_lengths().tolist() == list(map(len, expected))
            assert sorted(values(source.shuffle(chunks=2))) == sorted(expected)


def test_document_lengths_load_no_token_and_cannot_be_changed(data):
    write_megatron(data / "a", DOCUMENTS)
    with serving(data) as server:
        lengths = TokenSource(server.url + "/a.bin").document_lengths()
        assert server.fetches["a.bin"] == 0
    assert lengths.dtype == np.int64 and not lengths.flags.writeable


def test_windows_take_their_dtype_from_the_idx(data):
    write_megatron(data / "a", [[[70_000, 1, 2]], [[3]]], "int32")
    assert values(TokenSource(data, length=2)) == [[70_000, 1], [2, 3]]
    with pytest.raises(ValueError, match="holds int32 tokens, not dtype='uint16'"):
        len(TokenSource(data, "uint16", 2))


def test_a_new_idx_for_the_same_bin_is_noticed(data):
    write_megatron(data / "a", [[[1, 2]], [[3]]])
    TokenSource(data).build_index()
    assert values(TokenSource(data)) == [[1, 2], [3]]
    write_megatron(data / "other", [[[1]], [[2]], [[3]]])
    (data / "other.bin").unlink()
    (data / "other.idx").replace(data / "a.idx")
    assert values(TokenSource(data)) == [[1], [2], [3]]


@pytest.mark.parametrize(
    "name, spoil, words",
    [
        ("a.bin", lambda b: b[:-2], "does not match its .bin file"),
        ("a.bin", lambda b: b"", "does not match its .bin file"),
        ("a.bin", lambda b: b + b"\0", "does not match its .bin file"),
        ("a.idx", lambda b: b[:-1], "its header promises"),
        ("a.idx", lambda b: b"", "not Megatron's index"),
        ("a.idx", lambda b: b[:9] + b"\2" + b[10:], "version 2"),
        ("a.idx", lambda b: b[:17] + b"\6" + b[18:], "dtype code 6"),
        ("a.idx", lambda b: b[:34] + b"\1" + b[35:], "offsets do not follow"),
        ("a.idx", lambda b: b[:-8] + bytes(8), "document marks"),
    ],
)
def test_a_damaged_pair_is_refused_before_the_first_item(data, name, spoil, words):
    write_megatron(data / "a", DOCUMENTS)
    (data / name).write_bytes(spoil((data / name).read_bytes()))
    with pytest.raises((OSError, ValueError), match=words) as caught:
        len(TokenSource(data))
    assert str(data / "a.") in str(caught.value)


def test_what_cannot_be_tokens_is_refused(data):
    (data / "raw.bin").write_bytes(bytes(8))
    (data / "raw.bin.gz").write_bytes(bytes(8))
    np.save(data / "floats.npy", np.ones(4))
    np.save(data / "objects.npy", np.array([[1], [2, 3]], object))
    np.save(data / "columns.npy", np.ones((2, 3), int).T)
    np.save(data / "short.npy", np.ones(4, int))
    (data / "short.npy").write_bytes((data / "short.npy").read_bytes()[:-8])
    for name, arguments, words in [
        ("raw.bin", (None, 2), "such as dtype='uint16'"),
        ("raw.bin", ("uint16",), "no .idx file beside it"),
        ("raw.bin", ("float32", 2), "must be an integer type"),
        ("raw.bin", (1024,), "pass length="),
        ("raw.bin", ("uint16", None, 2), "Pass length= too"),
        ("raw.bin", ("uint16", 0), "length must be at least 1"),
        ("raw.bin.gz", ("uint16", 2), "Pass uncompressed"),
        ("floats.npy", (None, 2), "holds float64 values"),
        ("objects.npy", (None, 2), "holds object values"),
        ("columns.npy", (None, 2), "column by column"),
        ("short.npy", (None, 2), "its header promises"),
    ]:
        with pytest.raises((OSError, ValueError), match=words):
            len(TokenSource(data / name, *arguments))


def test_a_state_is_refused_for_other_windows(data):
    np.arange(40, dtype="uint16").tofile(data / "a.bin")
    loader = DataLoader2(TokenSource(data, "uint16", 9, 10))
    next(iter(loader))
    with pytest.raises(ValueError, match=r"was TokenSource\(9, 10, 4\), and is now TokenSource\(10, 10, 4\)"):
        DataLoader2(TokenSource(data, "uint16", 10)).load_state_dict(loader.state_dict())


def test_datatroves_metadata_gives_the_width_of_tokens(data):
    np.arange(4, dtype="<u4").tofile(data / "a.ds")
    (data / "a.ds.metadata").write_text("words|4\n4\n4.00 T")
    for dtype in None, "int32":
        assert [window.tolist() for window in TokenSource(data, dtype, 4)] == [[0, 1, 2, 3]]
    with pytest.raises(ValueError, match="holds uint32 tokens, not dtype='uint16'"):
        len(TokenSource(data, "uint16", 4))
