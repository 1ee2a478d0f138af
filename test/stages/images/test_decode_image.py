import io
import random
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conformance import check_promises
from hypothesis import given, settings
from hypothesis import strategies as st
from image_helpers import SOME_OR_ALL, centered, decoded, levels_apart, opened, resized, saved, textured
from image_helpers import one_thread as one_thread
from PIL import Image, ImageDraw, ImageFont, ImageOps

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes._formats.jpeg import decode_top, read_frame
from datapipes.iter import FileLister, IterableWrapper, ParquetSource, TarSource, write_tar_shards

pytestmark = pytest.mark.usefixtures("one_thread")
PHOTO = textured(150, 200)
JPEG = saved(PHOTO, quality=90)


def with_transparency(image):
    image.info["transparency"] = bytes(range(200))
    return image


KINDS = {
    "4:2:0": JPEG,
    "4:2:2": saved(PHOTO, subsampling=1),
    "4:4:4": saved(PHOTO, subsampling=0),
    "grey": saved(PHOTO.convert("L")),
    "CMYK": saved(PHOTO.convert("CMYK")),
    "RGB, not YCbCr": saved(PHOTO, keep_rgb=True),
    "progressive": saved(PHOTO, progressive=True),
    "restart markers": saved(PHOTO, restart_marker_rows=1),
    "one pixel": saved(PHOTO.resize((1, 1))),
    "3 by 5": saved(PHOTO.resize((3, 5))),
    "a video behind it": JPEG + bytes(range(256)) * 9,
    "two pictures": saved(PHOTO, "MPO", save_all=True, append_images=[PHOTO.rotate(90)]),
    "stray bytes in the header": JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "stray bytes before the scan": JPEG.replace(b"\xff\xda", b"\0\0\xff\xda", 1),
    "stray bytes at the end": JPEG[:-2] + bytes(40) + JPEG[-2:],
    "a JFIF version of the future": JPEG.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
    "PNG": saved(PHOTO, "PNG"),
    "alpha": saved(Image.merge("RGBA", [*PHOTO.split(), PHOTO.split()[0]]), "PNG"),
    "grey with alpha": saved(PHOTO.convert("LA"), "PNG"),
    "palette with alpha": saved(with_transparency(PHOTO.quantize(200)), "PNG"),
    "one bit": saved(PHOTO.convert("1"), "PNG"),
    **{kind: saved(PHOTO, kind) for kind in ("WEBP", "GIF", "BMP", "TIFF", "PPM")},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_gives_what_pillow_gives(kind, recwarn):
    image = opened(KINDS[kind]).convert("RGBA")
    assert levels_apart(decoded(KINDS[kind], (48, 64)), resized(image, 48, 64)) < 2
    assert levels_apart(decoded(KINDS[kind], 112, "center"), centered(image, 112, 128)) < 0.2
    lossless = saved(image, "PNG")
    for seed in range(4):
        ours, wanted = (
            decoded(data, 112, "random_resized", True, seed=seed) for data in (KINDS[kind], lossless)
        )
        assert torch.equal(ours, wanted)
    assert not recwarn.list


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_and_not_clipped(kind):
    grey = PHOTO.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert levels_apart(decoded(saved(deep, kind), (150, 200)), grey.convert("RGB")) == 0


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(height, width, bits, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_16_bit_colour_is_scaled():
    data = png(1, 1, 16, struct.pack(">B3H", 0, 65535, 257 * 100, 0))
    assert decoded(data, 1).flatten().tolist() == [255, 100, 0]


def test_floats_are_refused():
    with pytest.raises(ValueError, match="no fixed range"):
        decoded(saved(PHOTO.convert("F"), "TIFF"), 8)


LARGE = textured(1203, 1605)


@settings(max_examples=40)
@given(
    st.integers(1, 1203),
    st.integers(1, 1605),
    st.integers(1, 130),
    st.sampled_from([None, "center"]),
    st.sampled_from([0, 2]),
)
def test_any_size_stays_within_three_levels(height, width, size, crop, subsampling):
    if max(height, width) > 200 * min(height, width):  # the reference would take gigabytes
        crop = None
    image = opened(data := saved(LARGE.crop((0, 0, width, height)), quality=92, subsampling=subsampling))
    wanted = centered(image, size, round(size * 256 / 224)) if crop else resized(image, size, size)
    assert levels_apart(decoded(data, size, crop), wanted) < 3


def test_random_boxes_of_a_photo_that_is_decoded_smaller_stay_within_three_levels():
    data = saved(LARGE, quality=92)
    lossless = saved(opened(data), "BMP")
    apart = [
        levels_apart(decoded(data, 96, "random_resized", seed=seed), wanted.permute(1, 2, 0))
        for seed in range(16)
        for wanted in [decoded(lossless, 96, "random_resized", seed=seed)]
    ]
    assert 0 < max(apart) < 3


@pytest.mark.parametrize("points", [10, 16, 24, 40])
def test_a_page_of_text_stays_within_three_levels(points):
    rng, page, line = random.Random(0), Image.new("L", (1240, 1754), 255), Image.new("L", (2480, points), 255)
    words = "".join(rng.choices("etaoinshrdlumwb   ", k=6000 // points))
    ImageDraw.Draw(line).text((0, 0), words, font=ImageFont.load_default(points), fill=0)
    for top in range(0, page.height, points * 6 // 5):
        page.paste(line, (-rng.randrange(page.width), top))
    image = opened(data := saved(page, quality=92))
    for shrunk in (2.5, 4, 6, 8, 12, 24):
        size = int(page.height / shrunk), int(page.width / shrunk)
        assert levels_apart(decoded(data, size), resized(image, *size)) < 3


@pytest.mark.parametrize(
    ("size", "options", "wanted"),
    [
        ((150, 200), {}, (150, 200)),
        ((150, 200), {"max_side": 300}, (150, 200)),
        ((150, 200), {"max_side": 100}, (75, 100)),
        ((150, 200), {"multiple_of": 28}, (140, 196)),
        ((200, 160), {"max_side": 110, "multiple_of": 28}, (84, 84)),
        ((2, 200), {"max_side": 64, "multiple_of": 16}, (16, 64)),
        ((1203, 1605), {"max_side": 100}, (75, 100)),
    ],
)
def test_without_a_size_the_shape_is_kept(size, options, wanted):
    image = opened(data := saved(LARGE.crop((0, 0, *size[::-1]))))
    assert levels_apart(decoded(data, None, **options).contiguous(), resized(image, *wanted)) < 1


@pytest.mark.parametrize("kind", ["one pixel", "3 by 5", "PNG"])
def test_without_a_size_an_image_is_flipped_or_not(kind):
    image = np.asarray(opened(KINDS[kind]))
    found = {
        decoded(KINDS[kind], None, flip=True, seed=n).permute(1, 2, 0).numpy().tobytes() for n in range(8)
    }
    assert found == {image.tobytes(), image[:, ::-1].tobytes()}


def test_a_column_of_several_images_gives_a_list_with_draws_for_each():
    sample = decoded({"images": [JPEG] * 2, "n": 1}, 32, "random_resized", input_col="images")
    assert [image.shape for image in sample["images"]] == [(3, 32, 32)] * 2
    assert not torch.equal(*sample["images"]) and sample["n"] == 1
    assert decoded({"images": []}, 32, input_col="images") == {"images": []}


def test_a_tar_sample_with_one_image_needs_no_input_col():
    sample = decoded({"__key__": "a", ".JPG": JPEG, ".cls": b"1"}, 32)
    assert torch.equal(sample[".JPG"], decoded(JPEG, 32)) and sample[".cls"] == b"1"
    with pytest.raises(LookupError, match="exactly one image"):
        decoded({"__key__": "a", ".jpg": JPEG, ".seg.png": JPEG}, 32)


def with_block(block):
    return JPEG[:2] + b"\xff\xe1" + struct.pack(">H", len(block) + 2) + block + JPEG[2:]


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize(
    "block", [b"", b"careless", b"II*\0", b"MM\0*\xff\xff\xff\xff", b"II*\0\x08\0\0\0\x09"]
)
def test_an_unreadable_exif_block_leaves_the_photo_as_stored(block):
    assert torch.equal(decoded(with_block(b"Exif\0\0" + block), 32), decoded(JPEG, 32))
    assert decoded(saved(PHOTO, "PNG", exif=b"Exif\0\0" + block), None).shape == (3, 150, 200)


def test_an_orientation_in_xmp_counts_as_in_pillow():
    data = with_block(b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="6"/>')
    assert levels_apart(decoded(data, None).contiguous(), ImageOps.exif_transpose(opened(data))) == 0
    assert decoded(data, None).shape == (3, 200, 150)


@pytest.mark.parametrize(("bits", "photometric", "wanted"), [(12, 1, 255), (16, 1, 255), (16, 0, 0)])
def test_a_tiff_is_scaled_from_the_range_that_it_states(bits, photometric, wanted):
    tags = {256: 8, 257: 8, 258: bits, 259: 1, 262: photometric, 273: 122, 277: 1, 278: 8, 279: 8 * bits}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    tiff = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + b"\xff" * 8 * bits
    assert decoded(tiff, 8).unique().tolist() == [wanted]


def test_the_middle_of_a_thin_strip_takes_little_memory():
    strip = np.zeros((1, 2_000_000, 3), np.uint8)
    strip[:, 999_990:1_000_010] = 200
    assert decoded(saved(Image.fromarray(strip), "BMP"), 224, "center").unique().tolist() == [200]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(9))
def test_a_photo_comes_upright_unless_asked_otherwise(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(PHOTO, kind, exif=exif.tobytes())
    as_stored, upright = saved(PHOTO, kind), saved(ImageOps.exif_transpose(opened(data)), "BMP")
    for crop in (None, "center", "random_resized"):
        assert torch.equal(
            decoded(data, (90, 71), crop, True, apply_exif_orientation=False),
            decoded(as_stored, (90, 71), crop, True),
        )
        turned = decoded(data, (90, 71), crop, True)
        assert levels_apart(turned, decoded(upright, (90, 71), crop, True).permute(1, 2, 0)) < 1


@pytest.mark.parametrize(
    "kind", ["4:2:0", "progressive", "restart markers", "CMYK", "PNG", "WEBP", "GIF", "BMP"]
)
@pytest.mark.parametrize("kept", [0.002, 0.5, 0.98])
def test_a_truncated_file_is_named_whatever_the_crop(kind, kept, tmp_path):
    (path := tmp_path / "cut.JPEG").write_bytes(KINDS[kind][: int(kept * len(KINDS[kind]))])
    for seed in range(4):
        with pytest.raises((OSError, ValueError), match=r"truncated|Not an image") as caught:
            decoded({"file": path}, 32, "random_resized", input_col="file", scale=(0.05, 0.1), seed=seed)
        assert str(path) in caught.value.__notes__[0]


def test_a_jpeg_whose_middle_is_lost_is_not_filled_with_grey():
    with pytest.raises(OSError, match="premature end"):
        decoded(JPEG[: len(JPEG) // 2] + JPEG[-100:], 32)


RESTARTS = KINDS["restart markers"]
ODD_JPEGS = {
    **{
        kind: data
        for kind, data in KINDS.items()
        if "stray bytes" in kind or kind == "CMYK" or "JFIF" in kind
    },
    "stray bytes before a restart": RESTARTS.replace(b"\xff\xd1", b"\x11" * 20 + b"\xff\xd1", 1),
    "progressive, with stray bytes": KINDS["progressive"].replace(b"\xff\xda", b"\0\0\xff\xda", 1),
}


@pytest.mark.parametrize("kind", ODD_JPEGS)
def test_a_harmless_oddity_does_not_hide_missing_data(kind):
    data = ODD_JPEGS[kind]
    assert levels_apart(decoded(data, (150, 200)), opened(data).convert("RGB")) == 0
    ends = [len(data) // 2, len(data) - 300, *([data.index(b"\xff\xd5")] if "restart" in kind else [])]
    for cut in (data[:end] + b"\xff\xd9" for end in ends):
        with pytest.raises(OSError, match="truncated or damaged"):
            decoded(cut, 150)
        with pytest.raises(OSError, match="truncated or damaged"):
            list(IterableWrapper([{"jpg": cut}]).decode())


@pytest.mark.parametrize(
    "options", [{"restart_marker_blocks": 5}, {"restart_marker_rows": 2, "subsampling": 1}]
)
def test_a_jpeg_with_restart_markers_is_decoded_only_down_to_the_crop(options):
    data = saved(PHOTO, **options)
    whole = np.asarray(opened(data))
    for rows in range(1, 151, 7):
        top = decode_top(data, read_frame(data), rows, 1)
        assert len(top) <= rows + 2 and np.array_equal(top[:rows], whole[:rows])


def test_the_end_of_a_thumbnail_is_not_taken_for_the_end_of_the_file():
    data = saved(PHOTO, comment=saved(PHOTO.resize((8, 8))))
    with pytest.raises(OSError, match="truncated"):
        decoded(data[:-50], 32, "random_resized", scale=(0.05, 0.1))


def test_too_many_pixels_are_refused_from_the_header():
    at = JPEG.index(b"\xff\xc0") + 5
    with pytest.raises(ValueError, match=r"65,000 by 65,000 pixels.*max_pixels"):
        decoded(JPEG[:at] + struct.pack(">HH", 65000, 65000) + JPEG[at + 4 :], 8)
    with pytest.raises(ValueError, match="exceeds limit"):
        decoded(png(60_000, 60_000, 8, b""), 8)
    for data in (JPEG, KINDS["PNG"]):
        assert decoded(data, 8, max_pixels=150 * 200).shape == (3, 8, 8)
        with pytest.raises(ValueError, match="200 by 150 pixels"):
            decoded(data, 8, max_pixels=150 * 200 - 1)


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        (b"", {}, "the file is empty"),
        (b"<!DOCTYPE html><title>404</title>", {}, "start with b'<!DOCTYPE ht'"),
        ("missing.jpg", {}, "No such file"),
        ("https://example.invalid/a.jpg", {}, "read_from_remote"),
        (("a.jpg", 0), {}, "input_col="),
        (["a.jpg", "b.jpg"], {}, "before batch"),
        (io.StringIO("text"), {}, r'open_files\("b"\)'),
        ({".png": b""}, {"input_col": ".jpg"}, r"This item has \['.png'\]"),
        ({".png": b"", ".jpg": b""}, {"input_col": [".jpg", ".png"]}, "exactly one of those keys"),
        ((b"a", b"b"), {"input_col": [0, 1]}, "add a stage for each"),
        ("a.jpg", {"input_col": 0}, "Leave it out"),
    ],
)
def test_a_wrong_item_is_explained(item, options, message):
    with pytest.raises((OSError, ValueError, TypeError, LookupError), match=message):
        decoded(item, 8, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be at least 1"),
        ({"size": (3, 8, 8)}, r"\(height, width\)"),
        ({"crop": "random"}, "crop must be"),
        ({"flip": 0.3}, "flip must be"),
        ({"crop": "center", "resize": 7}, "resize must be at least 8"),
        ({"size": None, "crop": "center"}, "needs a size"),
        ({"max_side": 9}, "need size=None"),
        ({"size": None, "max_side": 9, "multiple_of": 14}, "max_side must be at least 14"),
        ({"labels": "labels"}, "needs boxes="),
        ({"resize": 9}, "needs crop='center'"),
        ({"scale": (0.5, 1)}, "need crop='random_resized'"),
        ({"crop": "random_resized", "scale": (1, 0.5)}, "lowest, highest"),
        ({"crop": "random_resized", "scale": (8, 100)}, "share of the image's area"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        IterableWrapper([]).decode_image(**{"size": 8, **options})


@pytest.mark.parametrize(
    ("items", "input_col"),
    [
        ([{"image": JPEG}] * 3, "img"),
        ([JPEG, (JPEG, 0)], None),
        ([JPEG, io.StringIO("a")], None),
        ([JPEG] * 2, 0),
    ],
)
def test_a_mistake_in_the_program_is_not_skipped(items, input_col):
    with pytest.raises((TypeError, LookupError)):
        list(DataLoader2(IterableWrapper(items).decode_image(8, input_col=input_col, on_error="skip")))


def test_a_tar_sample_without_its_image_is_skipped():
    samples = IterableWrapper([{"__key__": "a", ".txt": b""}, {".jpg": None}, {".jpg": JPEG}])
    assert len(list(samples.decode_image(8, input_col=".jpg", on_error="skip"))) == 1


def test_a_batch_is_decoded_sample_by_sample():
    pipe = IterableWrapper([JPEG, b"", JPEG]).batch(3).decode_image(8, "random_resized", on_error="skip")
    ((first, second),) = pipe
    assert first.shape == (3, 8, 8) and not torch.equal(first, second)


FILES = [saved(textured(40 + n, 50, n), "PNG" if n % 3 else "JPEG") for n in range(7)]


def from_paths(folder):
    for number, data in enumerate(FILES):
        (folder / f"{number}.JPEG").write_bytes(data)
    return lambda: IterableWrapper([(folder / f"{n}.JPEG", n) for n in range(len(FILES))]), 0, 1


def from_tar(folder):
    write_tar_shards(
        ({"png" if n % 3 else "jpg": data, "cls": n} for n, data in enumerate(FILES)),
        folder / "%d.tar",
        max_samples=3,
    )
    return lambda: TarSource(folder), [".jpg", ".png"], ".cls"


def from_parquet(folder):
    rows = [{"image": {"bytes": data, "path": None}, "label": n} for n, data in enumerate(FILES)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    return lambda: ParquetSource(folder), "image", "label"


@pytest.mark.parametrize(
    "write", [from_tar, *(pytest.param(each, marks=pytest.mark.full) for each in (from_paths, from_parquet))]
)
@pytest.mark.parametrize("services", SOME_OR_ALL)
def test_it_follows_each_source_on_every_service(write, services, tmp_path):
    source, input_col, label = write(tmp_path)
    image = input_col[0] if isinstance(input_col, list) else input_col

    def pipe(*crop):
        samples = source().shuffle().sharding_filter().decode_image(36, *crop, input_col=input_col)
        return samples.map(lambda sample: (sample[image], int(sample[label]))).batch(4).collate()

    first, second = check_promises(lambda: pipe("random_resized", True), services)
    assert not any(torch.equal(a, b) for a in first[0][0] for b in second[0][0])
    samples = [sample for batch in DataLoader2(pipe()) for sample in zip(*batch)]
    assert sorted(number for _, number in samples) == list(range(len(FILES)))
    assert all(levels_apart(tensor, resized(opened(FILES[n]), 36, 36)) < 0.2 for tensor, n in samples)


def test_streams_are_read_and_a_bad_file_is_skipped(tmp_path, caplog):
    from_paths(tmp_path)
    (tmp_path / "3.JPEG").write_bytes(FILES[3][:-200])
    pipe = (
        FileLister(tmp_path).sharding_filter().open_files("b").decode_image(8, input_col=1, on_error="skip")
    )
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2)) as loader:
        assert sorted(path[-6] for path, _ in loader) == list("012456")
    assert "truncated" in caplog.text and "3.JPEG" in caplog.text


@pytest.mark.parametrize("kind", ["4:2:0", "grey", "progressive", "restart markers"])
def test_a_jpeg_with_changed_bytes_is_refused_or_gives_what_pillow_gives(kind):
    rng, accepted = random.Random(0), 0
    for seed in range(120):
        data = bytearray(KINDS[kind])
        at = rng.randrange(2, data.index(b"\xff\xda") + 14 if seed % 3 else len(data))
        data[at : at + rng.randrange(2)] = rng.randbytes(rng.choice([1, 1, 3]))
        try:
            ours = decoded(data, 160, "random_resized", seed=seed, max_pixels=40_000)
        except (OSError, ValueError):
            continue
        accepted += 1
        assert torch.equal(ours, decoded(saved(opened(data), "BMP"), 160, "random_resized", seed=seed))
    assert 0 < accepted < 120  # both outcomes were seen


@pytest.mark.parametrize("services", SOME_OR_ALL)
def test_skipping_and_normalising_leave_the_batches_the_same_on_any_workers(services):
    def pipe():
        images = IterableWrapper([*FILES, b""]).shuffle().sharding_filter()
        images = images.decode_image(8, "random_resized", on_error="skip")
        return images.batch(3).collate().normalize_image()

    assert [list(map(len, epoch)) for epoch in check_promises(pipe, services)] == [[3, 3, 1]] * 2
