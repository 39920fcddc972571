"""Tests of AutoAugment's operations against Pillow."""

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from metacurv_jax.data.augmentation_ops.autoaugment import OPERATIONS
from tests.helpers import make_images

# The arguments correspond to magnitude 0.5 and sign +1.
PILLOW_OPERATIONS = {
    "invert": ImageOps.invert,
    "solarize": lambda image: ImageOps.solarize(image, 128),
    "posterize": lambda image: ImageOps.posterize(image, 6),
    "equalize": ImageOps.equalize,
    "autocontrast": ImageOps.autocontrast,
    "color": lambda image: ImageEnhance.Color(image).enhance(1.45),
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(1.45),
    "sharpness": lambda image: ImageEnhance.Sharpness(image).enhance(1.45),
}


@pytest.mark.parametrize("name", PILLOW_OPERATIONS)
def test_operation_matches_pillow(name):
    image = make_images(1, 1, size=32)[0, 0]
    with jax.numpy_rank_promotion("allow"):  # dm-pix relies on rank promotion.
        actual = jax.jit(OPERATIONS[name])(image / np.float32(255), 0.5, 1.0)
    expected = np.asarray(PILLOW_OPERATIONS[name](Image.fromarray(image)))
    np.testing.assert_allclose(actual * 255, expected, atol=1.5)  # Pillow truncates twice.
