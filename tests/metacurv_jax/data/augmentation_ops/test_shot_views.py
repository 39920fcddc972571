"""SHOT_p's views, against Pillow, `colorsys` and NumPy."""

import colorsys
import functools

import jax
import numpy as np
import pytest
from PIL import Image

from metacurv_jax.data.augmentation_ops import shot_views
from tests.helpers import KEY, assert_close, make_images

IMAGE = make_images(1, 1)[0, 0] / 255
LUMA_WEIGHTS = np.array([0.2989, 0.587, 0.114])


@pytest.fixture(autouse=True)
def rank_promotion():
    with jax.numpy_rank_promotion("allow"):  # dm-pix relies on it.
        yield


def test_resized_crop_matches_pillow():
    channel = IMAGE[:, :12, 0].astype(np.float32)
    expected = Image.fromarray(channel[2:9, 5:11]).resize((12, 16), Image.Resampling.BILINEAR)
    actual = jax.jit(shot_views.resize_crop)(channel[..., None], np.array([[2, 5], [7, 6]]))
    np.testing.assert_allclose(actual[..., 0], expected, atol=1e-5)


def test_crop_boxes_fit_and_span_the_ranges_of_area_and_aspect_ratio():
    sample_box = functools.partial(shot_views.sample_crop_box, height=840, width=840)
    boxes = np.asarray(jax.jit(jax.vmap(sample_box))(jax.random.split(KEY, 5000)))
    assert boxes.min() == 0 and boxes.sum(axis=1).max() == 840
    areas, ratios = boxes[:, 1].prod(axis=1) / 840**2, boxes[:, 1, 0] / boxes[:, 1, 1]
    assert (areas.min(), areas.max()) == pytest.approx((0.08, 1), rel=0.03)
    assert (ratios.min(), ratios.max()) == pytest.approx((3 / 4, 4 / 3), rel=0.01)


def test_color_adjustments_apply_in_the_given_order(float64):
    def shift_hue(pixel):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((hue - 0.15) % 1, saturation, value)

    expected = np.clip(1.7 * IMAGE - 0.7 * (IMAGE @ LUMA_WEIGHTS)[..., None], 0, 1)
    expected = np.apply_along_axis(shift_hue, -1, np.clip(1.3 * expected, 0, 1))
    expected = 0.4 * expected + 0.6 * (expected @ LUMA_WEIGHTS).mean()
    amounts, order = np.array([1.3, 0.4, 1.7, -0.15]), np.array([2, 0, 3, 1])
    assert_close(jax.jit(shot_views.adjust_color)(IMAGE, amounts, order), expected)


def test_view_is_shared_by_the_batch_and_standardized():
    images, keys = np.stack([IMAGE, IMAGE]).astype(np.float32), jax.random.split(KEY, 200)
    views = jax.jit(jax.vmap(shot_views.sample_shot_view, (0, None)))(keys, images)
    pixels = np.asarray(views) * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406]
    np.testing.assert_allclose(pixels[:, 0], pixels[:, 1], atol=1e-5)
    assert len(np.unique(pixels, axis=0)) == len(keys)
    assert (pixels.min(), pixels.max()) == pytest.approx((0, 1), abs=1e-5)
    is_gray = np.ptp(pixels, axis=-1).max(axis=(1, 2, 3)) < 1e-5
    assert is_gray.mean() == pytest.approx(0.2, abs=0.08)
    gray_views = jax.eval_shape(shot_views.sample_shot_view, KEY, images[..., :1])
    assert (gray_views.shape, gray_views.dtype) == ((2, 16, 16, 1), np.float32)
