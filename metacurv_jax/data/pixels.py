"""Conversions of deep and transparent pixels to opaque 8-bit ones that preserve their content."""

import re
import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image

# The white levels of floating-point images, and of 8, 10, 12, 14 and 16-bit sensors.
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_MIN_RANGE_FRACTION = 1 / 16

# The luminances that each background would hide, in order of preference.
_HIDDEN_LUMINANCES = {"white": slice(224, 256), "black": slice(0, 32), "gray": slice(112, 144)}
_MAX_HIDDEN_FRACTION = 0.05

_DEEP_RAW_MODE = re.compile(r"RGB[AX]?;16[BLN]")
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def reduce_depth(values: np.ndarray) -> np.ndarray:
    """Scales integer or floating-point pixels to 8 bits.

    Files rarely record how many bits the sensor used, so white is the lowest common white level
    that no value exceeds. If there is none, or the values are negative or span a small part of that
    range, the minimum becomes black and the maximum white.

    Args:
        values: The pixels, of any shape. Those that are not finite become black.

    Returns:
        A uint8 array of the same shape.

    Raises:
        ValueError: If no value is finite.
    """
    is_finite = np.isfinite(values)
    if not is_finite.any():
        raise ValueError("all of its pixels are NaN or infinite")
    finite_values = values[is_finite]
    low, high = float(finite_values.min()), float(finite_values.max())
    black, white = 0.0, next((float(level) for level in _WHITE_LEVELS if high <= level), np.inf)
    if low < high and (low < 0 or high - low < _MIN_RANGE_FRACTION * white):
        black, white = low, high
    scaled = (np.where(is_finite, values, black) - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)


def reduce_deep_gray(image: Image.Image) -> Image.Image:
    """Applies `reduce_depth` to a grayscale image, and the TIFF tags that Pillow ignores for it."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", None)
    if tags and image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1:
        values = values.view(np.uint32)  # Pillow's 32-bit mode is signed.
    is_zero_white = tags and tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - reduce_depth(values) if is_zero_white else reduce_depth(values))


def divide_16_bit_range(values: np.ndarray) -> np.ndarray:
    """Returns revision 1's uint8 pixels, for which 65535 is white. It rejects floats."""
    if values.dtype.kind == "f":
        raise ValueError("floating-point pixels have no fixed range")
    return (values / 257).round().clip(0, 255).astype(np.uint8)


def choose_background(image: Image.Image) -> str:
    """Returns the color to put behind an RGBA image: white, unless that would hide its content."""
    alpha = image.getchannel("A")
    # Some programs save a drawing's background with an alpha just above 0.
    min_alpha = np.asarray(alpha).max() / 2
    is_visible = alpha.point([255 * (value >= min_alpha) for value in range(256)])
    histogram = image.convert("L").histogram(is_visible)
    tolerated_count = _MAX_HIDDEN_FRACTION * sum(histogram)
    return min(
        _HIDDEN_LUMINANCES,
        key=lambda color: max(sum(histogram[_HIDDEN_LUMINANCES[color]]), tolerated_count),
    )


def has_deep_color(image: Image.Image) -> bool:
    """Returns whether `image`, not yet loaded, has 16-bit color. Pillow keeps the high bytes.

    Raises:
        ValueError: For 16-bit color in separate planes, which Pillow would decode incorrectly.
    """
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if is_planar and max(tags.get(ExifTags.Base.BitsPerSample, (1,))) > 8:
        raise ValueError("16-bit color must be interleaved, not in separate planes")
    tiles: list[Any] = getattr(image, "tile", [])
    return bool(tiles) and bool(_DEEP_RAW_MODE.fullmatch(str(_get_arguments(tiles[0])[0])))


def select_low_bytes(image: Any) -> Image.Image:
    """Makes an `image` that `has_deep_color` load its low bytes, by reversing its byte order."""

    def reverse_byte_order(tile: Any) -> Any:
        raw_mode, *other_arguments = _get_arguments(tile)
        raw_mode = raw_mode[:-1] + _OPPOSITE_BYTE_ORDERS[raw_mode[-1]]
        return tile._replace(args=(raw_mode, *other_arguments) if other_arguments else raw_mode)

    image.tile = [reverse_byte_order(tile) for tile in image.tile]
    return image


def reduce_deep_color(high_bytes: Image.Image, low_bytes: Image.Image) -> Image.Image:
    """Combines the two halves of a 16-bit RGB or RGBA image, and applies `reduce_depth`."""
    channels = np.array(high_bytes)
    values = channels[..., :3].astype(np.uint16) << 8 | np.asarray(low_bytes)[..., :3]
    channels[..., :3] = reduce_depth(values)
    return Image.fromarray(channels if high_bytes.mode == "RGBA" else channels[..., :3])


def _get_arguments(tile: Any) -> tuple[Any, ...]:
    """Returns the decoder arguments of one of Pillow's tiles. The first is the raw mode."""
    arguments = tile[3]
    return arguments if isinstance(arguments, tuple) else (arguments,)
