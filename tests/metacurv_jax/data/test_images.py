"""Tests of image decoding across file formats and pixel modes."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from metacurv_jax.data.images import ImageFormat, decode_image
from tests.helpers import encode_png

GRADIENT = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOR_GRADIENT = np.dstack([GRADIENT, GRADIENT.T, 255 - GRADIENT])


def encode_image(image, file_format, **options):
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return stream.getvalue()


def test_all_formats_and_modes_decode_to_the_same_pixels():
    pixels = np.kron([[0, 80], [160, 255]], np.ones((8, 8))).astype(np.uint8)
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise for display.
    # The white quadrant is stored as transparent black.
    rgba_pixels = np.dstack([pixels % 255] * 3 + [(pixels < 255) * 255]).astype(np.uint8)
    encoded_images = {
        "bmp": encode_image(image.convert("RGB"), "bmp"),
        "webp": encode_image(image, "webp", lossless=True),
        "ppm": encode_image(image.convert("RGB"), "ppm"),
        "jpeg 2000": encode_image(image, "jpeg2000"),
        "tga": encode_image(image, "tga"),
        "palette": encode_image(image.convert("P"), "png"),
        "alpha": encode_png(rgba_pixels),
        "16-bit png": encode_png(pixels.astype(np.uint16) * 257),
        "16-bit tiff": encode_image(Image.fromarray(pixels.astype(np.uint16) * 257), "tiff"),
        "cmyk": encode_image(image.convert("CMYK"), "jpeg", quality=100),
        "exif orientation": encode_image(image.rotate(90), "jpeg", quality=100, exif=exif),
        "non-square": encode_png(np.pad(pixels, ((0, 0), (4, 4)), "edge")),
    }
    for name, content in encoded_images.items():
        actual = decode_image(content, ImageFormat(16, zoom=1), name)
        np.testing.assert_allclose(actual, np.dstack([pixels] * 3), atol=1, err_msg=name)


def encode_deep_color_png(values):
    """Pillow cannot write 16-bit color."""

    def encode_chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def decode_gray(content, **options):
    return decode_image(content, ImageFormat(16, grey=True, **options), "image")[..., 0]


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *((np.uint16, 0, 2**bit_count - 1) for bit_count in (8, 10, 12, 14, 16)),
        (np.uint16, 7000, 7510),
        (np.int32, -1000, 3000),
        (np.int32, 0, 2**24),
        (np.float32, 0, 1),
        (np.float32, 0, 255),
        (np.float32, -1, 1),
        (np.float32, 0, 1e-6),
    ],
)
def test_deep_tiff_decodes_to_the_8_bit_picture(dtype, black, white):
    values = (black + GRADIENT / 255 * (white - black)).astype(dtype)
    content = encode_image(Image.fromarray(values), "tiff")
    np.testing.assert_allclose(decode_gray(content), GRADIENT, atol=1)


def replace_tiff_tag(content, tag, old_value, new_value):
    old, new = (struct.pack("<HHIH", tag, 3, 1, value) for value in (old_value, new_value))
    assert old in content
    return content.replace(old, new, 1)


def test_unsigned_32_bit_tiff_keeps_its_upper_half():
    values = (GRADIENT / 255 * (2**32 - 1)).astype(np.uint32).view(np.int32)
    content = encode_image(Image.fromarray(values), "tiff")
    content = replace_tiff_tag(content, ExifTags.Base.SampleFormat, 2, 1)
    np.testing.assert_allclose(decode_gray(content), GRADIENT, atol=1)


def test_deep_tiff_whose_zero_is_white_is_not_inverted():
    content = encode_image(Image.fromarray((255 - GRADIENT).astype(np.uint16) * 257), "tiff")
    content = replace_tiff_tag(content, ExifTags.Base.PhotometricInterpretation, 1, 0)
    np.testing.assert_array_equal(decode_gray(content), GRADIENT)


def test_deep_image_within_its_range_keeps_its_brightness():
    expected = GRADIENT // 2 + 50
    content = encode_png((expected / 255 * 4095).astype(np.uint16))
    np.testing.assert_array_equal(decode_gray(content), expected)


def test_non_finite_pixels_become_black():
    values = np.where(GRADIENT == 7, np.nan, GRADIENT / 255).astype(np.float32)
    content = encode_image(Image.fromarray(values), "tiff")
    np.testing.assert_array_equal(decode_gray(content), np.where(GRADIENT == 7, 0, GRADIENT))


@pytest.mark.parametrize("white", [1023, 4095, 65535])
def test_deep_color_decodes_to_the_8_bit_picture(white):
    content = encode_deep_color_png((COLOR_GRADIENT / 255 * white).round())
    np.testing.assert_array_equal(decode_image(content, ImageFormat(16), "image"), COLOR_GRADIENT)


@pytest.mark.parametrize(
    ("stroke_colors", "background"), [((0, 0), 255), ((255, 255), 0), ((0, 255), 128)]
)
def test_drawing_on_transparency_contrasts_with_its_background(stroke_colors, background):
    luminance_and_alpha, expected = np.zeros((16, 16, 2), np.uint8), np.full((16, 16), background)
    for row, color in zip((4, 9), stroke_colors, strict=True):
        luminance_and_alpha[row], expected[row] = (color, 255), color
    np.testing.assert_array_equal(decode_gray(encode_png(luminance_and_alpha)), expected)


def test_revision_1_keeps_its_16_bit_range_and_its_white_background():
    assert decode_gray(encode_png(GRADIENT.astype(np.uint16) * 16), revision=1).max() == 16
    white_drawing = np.dstack([np.full_like(GRADIENT, 255), GRADIENT])
    assert decode_gray(encode_png(white_drawing), revision=1).min() == 255


def test_pillow_without_avif_decodes_the_other_formats(monkeypatch):
    Image.init()
    monkeypatch.delitem(Image.OPEN, "AVIF", raising=False)
    content = encode_image(Image.fromarray(GRADIENT), "bmp")
    np.testing.assert_array_equal(decode_gray(content), GRADIENT)


def test_excessive_size_is_reported_instead_of_the_file():
    with pytest.raises(ValueError, match=r"^The image size must be from 1 to 4096 .* 100000"):
        decode_image(encode_png(GRADIENT), ImageFormat(100_000), "image")


def test_planar_deep_color_is_refused():
    # Pillow cannot write such a file, so the test changes two tags of an ordinary one.
    planar_tag = struct.pack("<HHI", ExifTags.Base.PlanarConfiguration, 3, 1)
    content = encode_image(Image.fromarray(COLOR_GRADIENT), "tiff")
    content = content.replace(planar_tag + b"\1", planar_tag + b"\2", 1)
    content = content.replace(struct.pack("<3H", 8, 8, 8), struct.pack("<3H", 16, 16, 16), 1)
    with pytest.raises(ValueError, match="separate planes"):
        decode_gray(content)
