"""AutoAugment's ImageNet policy (Cubuk et al., 2019), which no JAX library implements.

Each operation takes a `(height, width, channels)` image in [0, 1], a magnitude in [0, 1] and a
sign of ±1, and returns an image of the same shape.
"""

from collections.abc import Callable

import dm_pix as pix
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from metacurv_jax.core.backends import get_policy

# A sub-policy has two stages. Each stage is an operation, a probability and a magnitude in 0..9.
_SUB_POLICIES = """
    posterize .4 8 rotate .6 9    solarize .6 5 autocontrast .6 0   equalize .8 0 equalize .6 0
    posterize .6 7 posterize .6 6 equalize .4 0 solarize .2 4       equalize .4 0 rotate .8 8
    solarize .6 3 equalize .6 0   posterize .8 5 equalize 1 0       rotate .2 3 solarize .6 8
    equalize .6 0 posterize .4 6  rotate .8 8 color .4 0            rotate .4 9 equalize .6 0
    equalize 0 0 equalize .8 0    invert .6 0 equalize 1 0          color .6 4 contrast 1 8
    rotate .8 8 color 1 2         color .8 8 solarize .8 7          sharpness .4 7 invert .6 0
    shear .6 5 equalize 1 0       color .4 0 equalize .6 0          equalize .4 0 solarize .2 4
    solarize .6 5 autocontrast .6 0  invert .6 0 equalize 1 0       color .6 4 contrast 1 8
    equalize .8 0 equalize .6 0
"""
_STAGE_COUNT = 2
_MAX_MAGNITUDE = 9


def to_grayscale(image: jax.Array) -> jax.Array:
    """Replaces each channel of an RGB image with its Rec. 601 luma.

    Args:
        image: An image, `(height, width, channels)`.

    Returns:
        An image of the same shape, which is `image` itself unless `channels` is 3.
    """
    if image.shape[-1] != 3:
        return image
    return pix.rgb_to_grayscale(image, keep_dims=True, luma_standard="rec601")


def blend_images(baseline: jax.Array, image: jax.Array, factor: jax.Array) -> jax.Array:
    """Interpolates linearly between two images.

    Args:
        baseline: The result at `factor=0`. It must broadcast to the shape of `image`.
        image: The result at `factor=1`, `(height, width, channels)`.
        factor: A scalar. Values above 1 extrapolate.

    Returns:
        An image of the same shape as `image`, clipped to [0, 1].
    """
    return jnp.clip(baseline + factor * (image - baseline), 0, 1)


def _quantize_to_8_bits(image: jax.Array) -> jax.Array:
    return jnp.round(image * 255).astype(jnp.int32)


def _enhance_image(
    baseline: jax.Array, image: jax.Array, magnitude: jax.Array, sign: jax.Array
) -> jax.Array:
    return blend_images(baseline, image, 1 + 0.9 * sign * magnitude)


def _posterize_image(image: jax.Array, magnitude: jax.Array, _: jax.Array) -> jax.Array:
    dropped_bit_count = jnp.round(4 * magnitude).astype(jnp.int32)
    return (_quantize_to_8_bits(image) >> dropped_bit_count << dropped_bit_count) / 255


def _maximize_contrast(image: jax.Array, *_: jax.Array) -> jax.Array:
    minimum, maximum = image.min((0, 1), keepdims=True), image.max((0, 1), keepdims=True)
    return jnp.where(maximum > minimum, (image - minimum) / (maximum - minimum), image)


def _equalize_histogram(image: jax.Array, *_: jax.Array) -> jax.Array:
    def equalize_channel(levels: jax.Array) -> jax.Array:
        histogram = jnp.bincount(levels.ravel(), length=256)
        step = (levels.size - histogram[levels.max()]) // 255
        lookup_table = (jnp.cumsum(histogram) - histogram + step // 2) // jnp.maximum(step, 1)
        return jnp.where(step > 0, jnp.minimum(lookup_table, 255)[levels], levels)

    return jax.vmap(equalize_channel, -1, -1)(_quantize_to_8_bits(image)) / 255


def _adjust_sharpness(image: jax.Array, magnitude: jax.Array, sign: jax.Array) -> jax.Array:
    window_sums = jax.lax.reduce_window(image, 0.0, jax.lax.add, (3, 3, 1), (1, 1, 1), "VALID")
    smoothed = image.at[1:-1, 1:-1].set((window_sums + 4 * image[1:-1, 1:-1]) / 13)
    return _enhance_image(smoothed, image, magnitude, sign)


def _rotate_image(image: jax.Array, magnitude: jax.Array, sign: jax.Array) -> jax.Array:
    angle = sign * magnitude * jnp.pi / 6
    cosine, sine = jnp.cos(angle), jnp.sin(angle)
    rows, columns = jnp.indices(image.shape[:2])
    row_center, column_center = ((size - 1) / 2 for size in image.shape[:2])
    y, x = rows - row_center, columns - column_center
    return _resample_image(
        image, row_center + cosine * y + sine * x, column_center + cosine * x - sine * y
    )


def _shear_image(image: jax.Array, magnitude: jax.Array, sign: jax.Array) -> jax.Array:
    rows, columns = jnp.indices(image.shape[:2], image.dtype)
    return _resample_image(image, rows, columns + 0.3 * sign * magnitude * rows)


def _resample_image(image: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Returns the nearest pixel to each coordinate, or gray outside the image."""

    def resample_channel(channel: jax.Array) -> jax.Array:
        return map_coordinates(channel, [rows, columns], order=0, mode="constant", cval=0.5)

    # dm-pix would compute each channel's coordinates by a matrix product, which a GPU cannot fuse.
    return jax.vmap(resample_channel, -1, -1)(image)


OPERATIONS: dict[str, Callable[[jax.Array, jax.Array, jax.Array], jax.Array]] = {
    "identity": lambda image, *_: image,
    "invert": lambda image, *_: 1 - image,
    "solarize": lambda image, magnitude, _: pix.solarize(image, 1 - magnitude),
    "color": lambda image, *args: _enhance_image(to_grayscale(image), image, *args),
    "contrast": lambda image, *args: _enhance_image(to_grayscale(image).mean(), image, *args),
    "posterize": _posterize_image,
    "autocontrast": _maximize_contrast,
    "equalize": _equalize_histogram,
    "sharpness": _adjust_sharpness,
    "rotate": _rotate_image,
    "shear": _shear_image,
}


def apply_autoaugment(key: jax.Array, image: jax.Array) -> jax.Array:
    """Applies one uniformly sampled sub-policy.

    Args:
        key: A PRNG key.
        image: An image in [0, 1], `(height, width, channels)`.

    Returns:
        An image of the same shape and dtype.
    """
    table = np.array(_SUB_POLICIES.split()).reshape(-1, _STAGE_COUNT, 3)
    probabilities, magnitudes = (jnp.array(table[..., i].astype(np.float32)) for i in (1, 2))
    policy_key, apply_key, sign_key = jax.random.split(key, 3)
    policy_index = jax.random.randint(policy_key, (), 0, len(table))
    is_applied = jax.random.bernoulli(apply_key, probabilities[policy_index])
    signs = jax.random.rademacher(sign_key, (_STAGE_COUNT,), jnp.float32)
    for stage in range(_STAGE_COUNT):
        # The switch has only the operations that occur in this stage. Branch 0 is the identity.
        names, name_indices = np.unique(table[:, stage, 0], return_inverse=True)
        branch_index = jnp.where(is_applied[stage], jnp.asarray(name_indices + 1)[policy_index], 0)
        magnitude = magnitudes[policy_index, stage] / _MAX_MAGNITUDE
        image = _make_switch(["identity", *names])(branch_index, image, magnitude, signs[stage])
    return image


def _make_switch(names: list[str]) -> Callable[..., jax.Array]:
    """Returns a function of `(index, image, magnitude, sign)` that applies `names[index]`."""

    def apply_operation(index: jax.Array, image: jax.Array, *args: jax.Array) -> jax.Array:
        branches = [
            lambda *operands, name=name: OPERATIONS[name](*operands).astype(image.dtype)
            for name in names
        ]
        return jax.lax.switch(index, branches, image, *args)

    if get_policy().is_launch_bound:
        # Under vmap, every branch runs for every image. That is faster than per-image launches.
        return apply_operation
    return jax.custom_batching.sequential_vmap(apply_operation)
