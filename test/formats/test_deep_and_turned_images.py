"""Images of more than 8 bits, and images with an orientation."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from storage_files import pixels, png_bytes

from datapipes.iter import IterableWrapper, TarSource, write_tar_shards

DEEP = np.random.default_rng(0).integers(0, 2**16, (4, 6, 4)).astype(">u2")


def decoded(data, *arguments, **options):
    return next(iter(IterableWrapper([{"png": data}]).decode(*arguments, **options)))["png"]


def deep_png(channels):
    rows = b"".join(b"\0" + row[:, :channels].tobytes() for row in DEEP)
    return png_bytes(6, 4, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], zlib.compress(rows))


def deep_tiff():
    tags = {256: 6, 257: 4, 258: 16, 259: 1, 262: 2, 273: 122, 277: 3, 278: 4, 279: 144}
    entries = b"".join(struct.pack(">HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    return b"MM\0*" + struct.pack(">IH", 8, len(tags)) + entries + bytes(4) + DEEP[..., :3].tobytes()


@pytest.mark.parametrize(
    "data",
    [deep_png(2), deep_png(3), deep_png(4), deep_tiff(), b"P6 6 4 65535\n" + DEEP[..., :3].tobytes()],
    ids=["grey and alpha", "rgb", "rgba", "tiff", "ppm"],
)
def test_sixteen_bits_are_cut_only_on_request(data):
    for mode in (None, "I", "F"):
        with pytest.raises(ValueError, match=r"more than 8 bits.*mode='RGB'"):
            decoded(data, mode=mode)
    assert np.abs(decoded(data, "array")[..., 0] - DEEP[..., 0] / 257).max() <= 1


def test_sixteen_bits_of_grey_are_kept():
    for data in (deep_png(1), b"P5 6 4 65535\n" + DEEP[..., 0].tobytes()):
        assert (decoded(data, "array", mode=None) == DEEP[..., 0]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "kind, options", [("JPEG", {}), ("PNG", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})]
)
def test_every_format_comes_upright_unless_asked_otherwise(kind, options, orientation):
    image, exif = Image.fromarray(pixels()), Image.Exif()
    exif[274] = orientation
    image.save(plain := io.BytesIO(), kind, **options)
    image.save(turned := io.BytesIO(), kind, exif=exif, **options)
    data, wanted = turned.getvalue(), ImageOps.exif_transpose(Image.open(turned))
    assert np.array_equal(decoded(data, "array", apply_exif_orientation=False), Image.open(plain))
    assert np.array_equal(decoded(data, "array"), wanted)
    assert np.array_equal(decoded(data, mode="L")[0], wanted.convert("L"))
    for upright in (True, False):  # a program that turns the image itself does so once
        image = decoded(data, "pil", apply_exif_orientation=upright)
        assert np.array_equal(ImageOps.exif_transpose(image), wanted)


@pytest.mark.parametrize("extension", ["png", "tiff", "pgm", "jpg", "webp", "gif", "bmp"])
@pytest.mark.parametrize(
    "values", [DEEP[..., 0].astype(np.uint16), np.float32([[0.5, 300]]), np.int32([[-1, 2**20]])]
)
def test_a_deep_image_is_written_whole_or_refused(extension, values, tmp_path):
    samples, kinds = (
        [{extension: Image.fromarray(values)}],
        {"u": "png tiff pgm", "f": "tiff pgm", "i": "tiff"},
    )
    if extension in kinds[values.dtype.kind]:
        (sample,) = TarSource(write_tar_shards(samples, tmp_path / "%d.tar")).decode("array", mode=None)
        assert np.array_equal(sample["." + extension], values)
    else:
        with pytest.raises(ValueError, match="cannot hold the values"):
            write_tar_shards(samples, tmp_path / "%d.tar")
