"""The random views of SHOT_p, with the distributions of its authors' torchvision transforms."""

import dm_pix as pix
import jax
import jax.numpy as jnp
import numpy as np

from metacurv_jax.data.augmentation_ops.autoaugment import blend_images, to_grayscale
from metacurv_jax.data.augmentation_ops.transforms import random_blur, random_grayscale

_CROP_ATTEMPT_COUNT = 10
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STDDEV = np.array([0.229, 0.224, 0.225])


def sample_shot_view(key: jax.Array, images: jax.Array, *, standardize: bool = True) -> jax.Array:
    """Applies a random resized crop, flip, color jitter, blur and grayscale conversion.

    All images receive the same transformation, as in the authors' code.

    Args:
        key: A PRNG key.
        images: Images in [0, 1], of shape `(batch, height, width, channels)`.
        standardize: Whether to standardize RGB images with ImageNet's channel statistics.

    Returns:
        Images of the same shape and dtype.
    """
    crop_key, flip_key, color_key, blur_key, gray_key = jax.random.split(key, 5)
    box = sample_crop_box(crop_key, *images.shape[1:3])

    def transform_image(image: jax.Array) -> jax.Array:
        image = pix.random_flip_left_right(flip_key, resize_crop(image, box))
        image = _apply_random_jitter(color_key, image)
        image = random_blur(blur_key, image, radius=1, padding="reflect")
        image = random_grayscale(gray_key, image)
        if standardize and image.shape[-1] == 3:
            image = (image - _IMAGENET_MEAN[None, None]) / _IMAGENET_STDDEV[None, None]
        return image.astype(images.dtype)

    return jax.vmap(transform_image)(images)


def sample_crop_box(key: jax.Array, height: int, width: int) -> jax.Array:
    """Samples a box with 8% to 100% of the area and an aspect ratio of 3/4 to 4/3.

    Args:
        key: A PRNG key.
        height: The height of the image.
        width: The width of the image.

    Returns:
        `[[top, left], [height, width]]` in whole pixels. It is the first of ten draws that fits
        in the image, or else the whole image.
    """
    size_key, corner_key = jax.random.split(key)
    image_size = jnp.array([height, width])
    area_samples, aspect_samples = jax.random.uniform(size_key, (2, _CROP_ATTEMPT_COUNT, 1))
    aspect_scales = (4 / 3) ** (jnp.array([[-1, 1]]) * (aspect_samples - 0.5))
    sizes = jnp.round(jnp.sqrt((0.08 + 0.92 * area_samples) * height * width) * aspect_scales)
    sizes = jnp.concatenate([sizes.astype(int), image_size[None]])
    size = sizes[jnp.argmax(((sizes >= 1) & (sizes <= image_size[None])).all(axis=1))]
    return jnp.stack([jax.random.randint(corner_key, (2,), 0, image_size - size + 1), size])


def resize_crop(image: jax.Array, box: jax.Array) -> jax.Array:
    """Enlarges `box`, from `sample_crop_box`, to the size of `image` by bilinear interpolation."""

    def make_weights(axis: int) -> jax.Array:
        indices, (start, length) = jnp.arange(image.shape[axis]), box[:, axis]
        # The clipping keeps the pixels outside the box out of the interpolation.
        positions = start + jnp.clip((indices + 0.5) * length / len(indices) - 0.5, 0, length - 1)
        return jax.nn.relu(1 - abs(positions[:, None] - indices[None])).astype(image.dtype)

    return jnp.einsum("hi,wj,ijc->hwc", make_weights(0), make_weights(1), image)


def adjust_color(image: jax.Array, amounts: jax.Array, order: jax.Array) -> jax.Array:
    """Adjusts the brightness, contrast, saturation and hue of an image.

    Args:
        image: An image in [0, 1], `(height, width, channels)`.
        amounts: The factors of the first three, and the shift of the hue in turns.
        order: The indices into `amounts`, in the order of application.

    Returns:
        An image of the same shape.
    """
    brightness, contrast, saturation, hue = amounts.astype(image.dtype)
    adjustments = [
        lambda x: blend_images(jnp.zeros_like(x), x, brightness),
        lambda x: blend_images(to_grayscale(x).mean(), x, contrast).astype(x.dtype),
        lambda x: blend_images(to_grayscale(x), x, saturation).astype(x.dtype),
        lambda x: pix.adjust_hue(x, hue).astype(x.dtype) if x.shape[-1] == 3 else x,
    ]
    return jax.lax.scan(lambda x, i: (jax.lax.switch(i, adjustments, x), None), image, order)[0]


def _apply_random_jitter(key: jax.Array, image: jax.Array) -> jax.Array:
    apply_key, amount_key, order_key = jax.random.split(key, 3)
    deviations = jax.random.uniform(amount_key, (4,), minval=-1, maxval=1)
    amounts = jnp.array([1, 1, 1, 0]) + jnp.array([0.8, 0.8, 0.8, 0.2]) * deviations
    adjusted = adjust_color(image, amounts, jax.random.permutation(order_key, 4))
    return jnp.where(jax.random.bernoulli(apply_key, 0.8), adjusted, image)
