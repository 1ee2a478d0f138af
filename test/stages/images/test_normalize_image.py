import pytest
import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper

IMAGES = torch.randint(0, 256, (6, 3, 5, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=torch.float64)[..., None, None]
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.filterwarnings("error:normalize_image")
def test_a_batch_is_normalised_on_its_device(device, dtype):
    pipe = IterableWrapper([(image, 1) for image in IMAGES]).sharding_filter().batch(3).collate()
    pipe = pipe.to_device(device).normalize_image(input_col=0, dtype=dtype)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2)) as loader:
        images, labels = map(torch.cat, zip(*loader))
        assert "normalize_image" in str(loader.explain()).partition("to_device")[2]
    torch.testing.assert_close(images, ((IMAGES.double() / 255 - MEAN) / STD).to(device, dtype))
    assert labels.tolist() == [1] * 6


def test_it_stays_on_a_device_that_cannot_be_read():
    (images,) = IterableWrapper([IMAGES.to("meta")]).normalize_image(0.5, 0.5)
    assert (images.device.type, images.dtype, images.shape) == ("meta", torch.float32, IMAGES.shape)


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (IMAGES / 255, {}, "needs uint8"),
        (IMAGES.permute(0, 2, 3, 1), {}, r"shape \(6, 5, 4, 3\)"),
        (IMAGES[:, :1], {}, r"shape \(6, 1, 5, 4\)"),
        ([IMAGES, 0], {}, "input_col="),
        (IMAGES, {"mean": [123.7, 116.3, 103.5]}, "up to 255"),
        (IMAGES, {"std": 0}, "above 0"),
        (IMAGES, {"mean": [0.5, 0.5]}, "each channel"),
        (IMAGES, {"dtype": torch.uint8}, "floating-point"),
    ],
)
def test_what_would_give_wrong_values_is_refused(batch, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(IterableWrapper([batch]).normalize_image(**options))
