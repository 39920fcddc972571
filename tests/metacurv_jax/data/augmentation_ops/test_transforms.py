"""Tests of the named image augmentations."""

import jax
import numpy as np
import pytest

from metacurv_jax import data
from metacurv_jax.data.augmentation_ops.transforms import AUGMENTATIONS
from tests.helpers import KEY, make_images


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_is_random_and_preserves_shape_and_range(name):
    images = np.repeat(make_images(1, 1)[0], 24, axis=0) / np.float32(255)
    with jax.numpy_rank_promotion("allow"):  # dm-pix relies on rank promotion.
        augmented = np.asarray(jax.jit(data.augmentation(name))(KEY, images))
        assert jax.eval_shape(data.augmentation(name), KEY, images[..., :1]).shape[-1] == 1
    assert augmented.shape == images.shape
    assert 0 <= augmented.min() <= augmented.max() <= 1.00001
    assert len(np.unique(augmented, axis=0)) > 1
