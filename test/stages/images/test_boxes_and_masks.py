"""`crop_image`, and the boxes and masks that follow a crop."""

import itertools

import numpy as np
import pytest
import torch
from conformance import check_promises
from image_helpers import SOME_OR_ALL, decoded, saved, textured
from image_helpers import one_thread as one_thread
from PIL import Image, ImageOps

from datapipes.iter import IterableWrapper

pytestmark = pytest.mark.usefixtures("one_thread")
HEIGHT, WIDTH = 120, 170
PHOTO = textured(HEIGHT, WIDTH)
PNG = saved(PHOTO, "PNG")
BOXES = [[0, 0, 20, 15], [30, 20, 100, 90], [150, 100, 170, 120], [60, 5, 75, 115], [5, 70, 40, 110]]
CLASSES = np.random.default_rng(0).choice(np.uint8([0, 3, 7, 255]), (HEIGHT, WIDTH))
CROPS = [((48, 64), None), (64, "center"), ((56, 40), "random_resized"), (200, "random_resized")]


def instances():
    masks = np.zeros((len(BOXES), HEIGHT, WIDTH), bool)
    for mask, (left, top, right, bottom) in zip(masks, BOXES):
        mask[top:bottom, left:right] = True
    return masks


def sample(image=PNG):
    return {"image": image, "boxes": BOXES, "labels": list(range(5)), "masks": instances(), "seg": CLASSES}


def followed(item, size, crop, seed, **options):
    columns = {"boxes": "boxes", "masks": ["masks", "seg"], "labels": "labels"}
    return decoded(item, size, crop, True, "image", seed=seed, **columns | options)


def cropped(image, *arguments, seed=0, **options):
    (result,) = IterableWrapper([image]).crop_image(*arguments, **options).set_seed(seed)
    return result


def read_only():
    array = np.array(PHOTO)
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("size", "crop"), [*CROPS, (None, None), ((HEIGHT, WIDTH), None)])
def test_crop_image_gives_what_decode_image_gives_from_any_layout(size, crop):
    whole = decoded(PNG, None)
    for seed in range(3):
        wanted = decoded(PNG, size, crop, True, seed=seed)
        for image in (whole, whole.contiguous(), read_only(), PHOTO):
            result = cropped(image, size, crop, True, seed=seed)
            assert torch.equal(result, wanted)
            result.zero_()
    assert np.array_equal(whole.permute(1, 2, 0), PHOTO)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_crop_image_with_sides_of_one_pixel(channels):
    rng = np.random.default_rng(0)
    for height, width, *size in itertools.product((1, 2, 5), (1, 2, 5), (1, 3), (1, 3)):
        planes = rng.integers(0, 256, (channels, height, width), np.uint8)
        wanted = np.int16(
            [Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR) for plane in planes]
        )
        for image in (torch.from_numpy(planes), planes.transpose(1, 2, 0).copy()):
            assert np.abs(cropped(image, size).numpy() - wanted).max() <= 1


def test_crop_image_takes_grey_and_names_what_it_cannot_take():
    assert torch.equal(cropped(np.array(PHOTO)[..., 0], 32)[0], cropped(PHOTO, 32)[0])
    for wrong in (torch.zeros(3, 8, 8), torch.zeros(8, 8, 3, dtype=torch.uint8), PNG):
        with pytest.raises(TypeError, match=r"crop_image\(\) needs"):
            cropped(wrong, 4)


@pytest.mark.parametrize(("size", "crop"), CROPS)
def test_each_box_stays_around_its_object(size, crop):
    """The image shows which object is where, so the reference needs no arithmetic of crops."""
    dropped = 0
    for number, mask in enumerate(instances()):
        image = saved(Image.fromarray(mask), "PNG")
        for seed in range(6):
            result = followed(sample(image), size, crop, seed)
            shown = result["image"][0] > 127
            assert len(result["boxes"]) == len(result["labels"]) == len(result["masks"])
            assert set(result["seg"].unique().tolist()) <= {0, 3, 7, 255}
            if number not in result["labels"]:
                dropped += 1
                assert shown.sum() <= max(shown.shape)
            elif shown.any():
                rows, columns = shown.nonzero().T
                around = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                place = result["labels"].index(number)
                assert (result["boxes"][place] - around).abs().max() <= 1.5
                assert (result["masks"][place] != shown).sum() <= 2 * sum(shown.shape)
    assert bool(dropped) == (crop is not None)


@pytest.mark.parametrize(("size", "crop"), CROPS)
def test_boxes_and_masks_are_those_of_torchvision(size, crop):
    v2 = pytest.importorskip("torchvision.transforms.v2", exc_type=(ImportError, RuntimeError))
    from torchvision import tv_tensors

    # Enlarged, this mask's values tell which box and flip were drawn.
    places = np.stack(np.mgrid[:HEIGHT, :WIDTH])
    for seed in range(25):
        ours = followed(sample(), size, crop, seed)
        rows, columns = decoded({"a": PNG, "b": places}, 400, crop, True, "a", seed=seed, masks="b")["b"]
        flipped = bool(columns[0, 0] > columns[0, -1])
        target = {
            "boxes": tv_tensors.BoundingBoxes(
                BOXES, format="XYXY", canvas_size=(HEIGHT, WIDTH), dtype=torch.float32
            ),
            "masks": tv_tensors.Mask(instances()),
            "seg": tv_tensors.Mask(CLASSES),
        }
        if crop == "random_resized":
            sides = [size] * 2 if isinstance(size, int) else size
            top, left = int(rows.min()), int(columns.min())
            height, width = int(rows.max()) + 1 - top, int(columns.max()) + 1 - left
            target = {
                k: v2.functional.resized_crop(v, top, left, height, width, sides) for k, v in target.items()
            }
        else:
            target = (v2.Compose([v2.Resize(73), v2.CenterCrop(64)]) if crop else v2.Resize(size))(target)
        target = v2.Compose([v2.RandomHorizontalFlip(flipped), v2.ClampBoundingBoxes()])(target)
        seg = target.pop("seg")
        target = v2.SanitizeBoundingBoxes()({**target, "labels": torch.arange(5)})
        assert ours["labels"] == target["labels"].tolist()
        assert torch.allclose(ours["boxes"], target["boxes"], atol=1e-3)
        assert torch.equal(ours["masks"], target["masks"]) and torch.equal(ours["seg"], seg)


@pytest.mark.parametrize("size", [(48, 64), (241, 333), (119, 171)])
def test_a_mask_is_resized_as_by_torchs_nearest(size):
    wanted = torch.nn.functional.interpolate(torch.from_numpy(CLASSES)[None, None], size)[0, 0]
    assert torch.equal(decoded(sample(), size, input_col="image", masks="seg")["seg"], wanted)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_and_masks_belong_to_the_upright_image(orientation):
    exif = Image.Exif()
    exif[274] = {6: 8, 8: 6}.get(orientation, orientation)

    def stored(image):
        image.info["exif"] = exif.tobytes()
        (tag := Image.Exif())[274] = orientation
        return saved(ImageOps.exif_transpose(image), "PNG", exif=tag)

    turned = sample(stored(PHOTO.copy())) | {"seg": stored(Image.fromarray(CLASSES))}
    for size, crop in CROPS:
        ours, wanted = followed(turned, size, crop, 1), followed(sample(), size, crop, 1)
        assert (ours.pop("image").int() - wanted.pop("image")).abs().max() <= 1
        assert all(np.array_equal(ours[key], wanted[key]) for key in wanted)


def test_targets_that_were_made_for_the_stored_pixels_are_refused():
    (exif := Image.Exif())[274] = 6
    item = sample(saved(PHOTO, exif=exif))
    for columns in ({"boxes": "boxes"}, {"masks": "seg"}):
        with pytest.raises(ValueError, match="apply_exif_orientation=False"):
            decoded(item, 32, input_col="image", **columns)
        assert decoded(item, 32, input_col="image", apply_exif_orientation=False, **columns)


def test_a_mask_file_keeps_its_class_numbers():
    palette = Image.fromarray(CLASSES)
    palette.putpalette(bytes(range(256))[::-1] * 3)
    deep = Image.fromarray(CLASSES.astype(np.uint16) * 200)
    item = {"__key__": "a", ".jpg": PNG, ".a.png": saved(palette, "PNG"), ".b.png": [saved(deep, "PNG")] * 2}
    result = decoded(item, None, input_col=".jpg", masks=[".a.png", ".b.png"])
    assert np.array_equal(result[".a.png"], CLASSES) and np.array_equal(result[".b.png"], [deep] * 2)


def test_the_channels_of_a_mask_are_not_taken_for_its_objects():
    colours = Image.fromarray(np.dstack([CLASSES] * 3))
    for mask in (colours, saved(colours, "PNG")):
        item = {"image": PNG, "boxes": BOXES[:3], "labels": [0, 1, 2], "seg": mask}
        result = followed(item, 64, "center", 0, masks="seg")
        assert result["labels"] == [1] and result["seg"].shape == (3, 64, 64)


def test_without_labels_every_box_stays():
    result = followed(sample(), 64, "center", 0, labels=None)
    assert result["boxes"].shape == (5, 4) and len(result["masks"]) == len(result["labels"]) == 5
    assert result["boxes"][0, 0] == result["boxes"][0, 2]


def test_nested_columns_and_an_image_without_objects():
    objects = {"bbox": BOXES, "category": torch.arange(5), "name": np.array(list("abcde"))}
    columns = {"boxes": "1.bbox", "labels": ["1.category", "1.name"]}
    _, target = decoded((PNG, objects), 64, "center", input_col=0, **columns)
    assert target["category"].tolist() == [1, 3, 4] and "".join(target["name"]) == "bde"
    assert objects["bbox"] is BOXES
    item = {".png": PNG, ".json": {"boxes": [], "labels": [], "masks": []}}
    columns = {name: f".json.{name}" for name in item[".json"]}
    target = decoded(item, 8, input_col=".png", **columns)[".json"]
    assert (target["boxes"].shape, target["masks"].shape, target["labels"]) == ((0, 4), (0, 8, 8), [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[50, 50, 20, 20]] * 5}, "as COCO's do"),
        ({"boxes": [[1, 2, 3]]}, r"shape \(count, 4\)"),
        ({"boxes": np.divide(BOXES, [WIDTH, HEIGHT] * 2)}, "shares of its image"),
        ({"masks": instances()[:3]}, "masks='masks' must have an entry for each of 5 boxes"),
        ({"labels": [1, 2]}, "an entry for each of 5 boxes"),
        ({"seg": CLASSES[1:]}, "height and width"),
    ],
)
def test_wrong_targets_are_explained(change, message):
    with pytest.raises(ValueError, match=message):
        followed(sample() | change, 32, None, 0)


@pytest.mark.parametrize("services", SOME_OR_ALL)
def test_crops_with_targets_are_the_same_on_every_service(services):
    def pipe():
        samples = IterableWrapper([sample()] * 5).shuffle().sharding_filter()
        samples = samples.decode_image(None, input_col="image", max_side=85, boxes="boxes", masks="seg")
        return samples.crop_image(
            16, "random_resized", True, "image", boxes="boxes", masks="seg", labels="labels"
        )

    first, second = check_promises(pipe, services)
    assert not torch.equal(first[0]["seg"], second[0]["seg"])


@pytest.mark.parametrize("targets", [{"boxes": "boxes"}, {"masks": "seg"}])
@pytest.mark.parametrize("moved", [{"max_side": 85}, {"multiple_of": 16}, {"flip": True}])
def test_targets_that_an_earlier_stage_left_behind_are_refused(moved, targets):
    images = IterableWrapper([sample()]).decode_image(None, input_col="image", **moved).shuffle()
    with pytest.raises(ValueError, match="same boxes= and masks= to both"):
        images.crop_image(32, input_col="image", **targets)


def test_boxes_may_be_named_late_if_they_still_fit():
    samples = IterableWrapper([sample() | {"other": PNG}])
    whole = samples.decode_image(None, input_col="image").decode_image(8, input_col="other")
    halved = samples.decode_image(None, input_col="image", max_side=85).map(
        lambda b: np.divide(b, 2), "boxes"
    )
    for images in (whole, halved):
        (result,) = images.crop_image((HEIGHT, WIDTH), input_col="image", boxes="boxes")
        assert result["boxes"].tolist() == BOXES
