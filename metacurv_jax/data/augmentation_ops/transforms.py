"""Random image augmentations, and their composition by name."""

import functools
from collections.abc import Callable

import dm_pix as pix
import jax
import jax.numpy as jnp

from metacurv_jax.data.augmentation_ops.autoaugment import (
    apply_autoaugment,
    blend_images,
    to_grayscale,
)

# Maps a PRNG key and an image, or a batch of images, to an array of the same shape.
Augmentation = Callable[[jax.Array, jax.Array], jax.Array]


def random_crop(key: jax.Array, image: jax.Array) -> jax.Array:
    """Translates an image by up to 10% of its height, and pads it with zeros.

    Args:
        key: A PRNG key.
        image: An image in [0, 1], `(height, width, channels)`.

    Returns:
        An image of the same shape.
    """
    margin = max(1, len(image) // 10)
    padded = jnp.pad(image, ((margin, margin), (margin, margin), (0, 0)))
    return pix.random_crop(key, padded, image.shape)


def random_resized_crop(key: jax.Array, image: jax.Array) -> jax.Array:
    """Crops 20% to 100% of the area, with an aspect ratio of 3/4 to 4/3, and resizes the crop.

    Args:
        key: A PRNG key.
        image: An image in [0, 1], `(height, width, channels)`.

    Returns:
        An image of the same shape.
    """
    area_sample, aspect_sample, *corner_samples = jax.random.uniform(key, (4,))
    aspect_scales = (4 / 3) ** (jnp.array([1, -1]) * (aspect_sample - 0.5))
    crop_fractions = jnp.minimum(jnp.sqrt(0.2 + 0.8 * area_sample) * aspect_scales, 1)
    offset = jnp.array(corner_samples) * (1 - crop_fractions) * jnp.array(image.shape[:2])
    return jax.image.scale_and_translate(
        image, image.shape, (0, 1), 1 / crop_fractions, -offset / crop_fractions, "linear"
    )


def random_affine(key: jax.Array, image: jax.Array) -> jax.Array:
    """Scales, shears and rotates by up to 15%, translates by up to 7%, and pads with zeros.

    Args:
        key: A PRNG key.
        image: An image in [0, 1], `(height, width, channels)`.

    Returns:
        An image of the same shape.
    """
    linear_key, translation_key = jax.random.split(key)
    spatial_shape = jnp.array(image.shape[:2], float)
    linear_map = jnp.eye(2) + jax.random.uniform(linear_key, (2, 2), float, -0.15, 0.15)
    translation = jax.random.uniform(translation_key, (2,), float, -0.07, 0.07) * spatial_shape
    center = (spatial_shape - 1) / 2
    matrix = jnp.eye(3).at[:2, :2].set(linear_map)
    offset = jnp.append(center + translation - linear_map @ center, 0)
    return pix.affine_transform(image, matrix, offset=offset, mode="constant")


def jitter_color(key: jax.Array, image: jax.Array) -> jax.Array:
    """Scales brightness, contrast and saturation by independent factors in [0.6, 1.4].

    Args:
        key: A PRNG key.
        image: An image in [0, 1], `(height, width, channels)`.

    Returns:
        An image of the same shape.
    """
    brightness_key, contrast_key, saturation_key = jax.random.split(key, 3)
    image *= jax.random.uniform(brightness_key, minval=0.6, maxval=1.4)
    image = pix.random_contrast(contrast_key, image, 0.6, 1.4)
    return blend_images(
        to_grayscale(image), image, jax.random.uniform(saturation_key, (), float, 0.6, 1.4)
    )


def random_blur(
    key: jax.Array, image: jax.Array, *, radius: int = 3, padding: str = "edge"
) -> jax.Array:
    """Applies a Gaussian blur with probability 0.5, with σ in [0.1, 2].

    Args:
        key: A PRNG key.
        image: An image in [0, 1], `(height, width, channels)`.
        radius: The kernel has `2 * radius + 1` taps on each axis.
        padding: A mode of `jnp.pad`.

    Returns:
        An image of the same shape.
    """
    apply_sample, sigma_sample = jax.random.uniform(key, (2,))
    height, width = image.shape[:2]
    padded = jnp.pad(image, ((radius, radius), (radius, radius), (0, 0)), padding)
    offsets = jnp.arange(-radius, radius + 1)
    # dm-pix uses a convolution, which becomes a slow grouped convolution with a σ for each image.
    kernel = jax.nn.softmax(-0.5 * (offsets / (0.1 + 1.9 * sigma_sample)) ** 2)
    vertical_blur = jnp.asarray(sum(tap * padded[i : i + height] for i, tap in enumerate(kernel)))
    blurred = sum(tap * vertical_blur[:, i : i + width] for i, tap in enumerate(kernel))
    return jnp.where(apply_sample < 0.5, blurred, image)


def random_grayscale(key: jax.Array, image: jax.Array) -> jax.Array:
    """Converts an image to grayscale with probability 0.2.

    Args:
        key: A PRNG key.
        image: An image in [0, 1], `(height, width, channels)`.

    Returns:
        An image of the same shape.
    """
    return jnp.where(jax.random.bernoulli(key, 0.2), to_grayscale(image), image)


def random_cutout(key: jax.Array, image: jax.Array) -> jax.Array:
    """Fills a randomly centered square of half the side with gray (DeVries and Taylor, 2017).

    Args:
        key: A PRNG key.
        image: An image in [0, 1], `(height, width, channels)`.

    Returns:
        An image of the same shape.
    """
    spatial_shape = image.shape[:2]
    centers = jax.random.randint(key, (2,), 0, jnp.array(spatial_shape))
    row_mask, column_mask = (
        abs(jnp.arange(size) + 0.5 - center) < size / 4
        for size, center in zip(spatial_shape, centers, strict=True)
    )
    return jnp.where(row_mask[:, None, None] & column_mask[None, :, None], 0.5, image)


# The keys are values of the config key `data.augment`, which work directories store.
AUGMENTATIONS: dict[str, Augmentation] = {
    "crop": random_crop,
    "resized_crop": random_resized_crop,
    "affine": random_affine,
    "flip": pix.random_flip_left_right,
    "colour": jitter_color,
    "blur": random_blur,
    "grey": random_grayscale,
    "cutout": random_cutout,
    "autoaugment": apply_autoaugment,
}
# The views of SHOT_p in release 0.1.0, which its stored runs keep.
SHOT_VIEW_AUGMENTATIONS = ("resized_crop", "flip", "colour", "blur", "grey")


@functools.cache
def augmentation(*names: str) -> Augmentation:
    """Composes augmentations by name.

    Args:
        *names: Any of `"crop"`, `"resized_crop"`, `"affine"`, `"flip"`, `"colour"`, `"blur"`,
            `"grey"`, `"cutout"` and `"autoaugment"`, in the order of application.

    Returns:
        A function `augment(key, images)`, which augments each image independently. `images` is in
        [0, 1] with shape `(batch, height, width, channels)`, and the result has the same shape.

    Raises:
        ValueError: If a name is unknown.
    """
    for name in names:
        if name not in AUGMENTATIONS:
            raise ValueError(
                f"Unknown augmentation {name!r}. Use any of: {', '.join(AUGMENTATIONS)}."
            )

    def augment_image(key: jax.Array, image: jax.Array) -> jax.Array:
        for index, name in enumerate(names):
            image = AUGMENTATIONS[name](jax.random.fold_in(key, index), image).astype(image.dtype)
        return image

    return lambda key, images: jax.vmap(augment_image)(jax.random.split(key, len(images)), images)
