"""Image decoding, to the resolution and channel count of a model's input."""

import io
from typing import IO, NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from metacurv_jax.data import pixels
from metacurv_jax.data.files import File

# The left, top, right and bottom edges, in pixels of the image as it is stored.
Box: TypeAlias = tuple[int, int, int, int]

MAX_IMAGE_SIZE = 4096
_MAX_PIXEL_COUNT = 89_000_000  # Just below Pillow's threshold for a decompression bomb.

# An allowlist, because some of Pillow's other decoders start external programs. TGA is last,
# because its files have no signature.
_SUFFIXES_BY_FORMAT = {
    "JPEG": ".jpg .jpeg .jfif .jpe .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "GIF": ".gif",
    "PPM": ".ppm .pgm .pbm .pnm .pfm",
    "JPEG2000": ".jp2 .j2k .j2c .jpc .jpf .jpx",
    "QOI": ".qoi",
    "PCX": ".pcx",
    "TGA": ".tga",
}
SUFFIXES = tuple(" ".join(_SUFFIXES_BY_FORMAT.values()).split())
_REVISION_1_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif"),
)
_UNSUPPORTED_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".jxr", ".wdp", ".exr", ".hdr", ".pam", ".dib", ".dds"),
    *(".psd", ".xcf", ".svg", ".svgz", ".eps", ".wmf", ".emf", ".ico", ".icns", ".xbm", ".xpm"),
    *(".sgi", ".ras", ".dcm", ".dicom", ".fits", ".fit", ".nii", ".nii.gz", ".czi", ".nd2"),
    # Camera raw files. Most are TIFF containers, of which Pillow would read only a thumbnail.
    *(".raw", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".orf"),
    *(".rw2", ".rwl", ".raf", ".pef", ".srw", ".x3f", ".3fr", ".iiq", ".mrw", ".erf", ".kdc"),
)
# A dataset can have one of these for each image, so opening them would slow down every start.
_ANNOTATION_SUFFIXES = (".txt", ".json", ".xml", ".xmp", ".csv", ".npy", ".mat")


# Work directories and exports store the field names and their order. Cache keys hash the repr,
# which also includes the class name.
class ImageFormat(NamedTuple):
    """The preprocessing that is applied to every image of a dataset.

    Attributes:
        size: The height and width of the output, in pixels. At most 4096.
        zoom: Resize the shorter side to `zoom * size` and crop the center. If None, resize the
            entire image to a square, without preserving its aspect ratio.
        grey: Whether the output has one grayscale channel instead of three RGB channels.
        invert: Whether to replace each value `v` with `255 - v`.
        revision: The rules for finding, labeling and decoding image files. 1 reproduces release
            0.1.0, whose stored runs depend on it.
    """

    size: int
    zoom: float | None = None
    grey: bool = False
    invert: bool = False
    revision: int = 2


def check_image_format(image_format: ImageFormat) -> None:
    """Raises ValueError if `image_format.size` is out of range."""
    if not 1 <= image_format.size <= MAX_IMAGE_SIZE:
        raise ValueError(
            f"The image size must be from 1 to {MAX_IMAGE_SIZE} pixels, got {image_format.size}."
        )


def is_image(file: File, revision: int = 2) -> bool:
    """Returns whether a file looks like an image, even one that `decode_image` rejects.

    Args:
        file: The file. If its suffix is unknown or missing, its content decides.
        revision: As for `ImageFormat`.
    """
    name = file.name.lower()
    if revision == 1:
        return name.endswith(_REVISION_1_SUFFIXES)
    if name.endswith(SUFFIXES + _UNSUPPORTED_SUFFIXES):
        return True
    if name.endswith(_ANNOTATION_SUFFIXES) or not file.size:
        return False
    try:
        with file.open() as stream:
            _open_image(stream)
    except Image.DecompressionBombError:
        return True
    except Exception:  # Decoders raise many exception types for other content.
        return False
    return True


def check_supported(file: File) -> None:
    """Raises ValueError if the suffix of `file` is that of an image format that is not read."""
    if file.name.lower().endswith(_UNSUPPORTED_SUFFIXES):
        raise ValueError(
            f"Cannot read {file.location}: its image format is not supported. Convert it to PNG, "
            "JPEG or TIFF, or move it out of the data directory."
        )


def decode_image(
    content: File | bytes | np.ndarray,
    image_format: ImageFormat,
    location: str,
    box: Box | None = None,
) -> np.ndarray:
    """Decodes an image, applies its EXIF orientation and converts it to `image_format`.

    Args:
        content: An image file, an encoded image, or pixels of shape `(height, width[, channels])`.
        image_format: The output format.
        location: Identifies the image in error messages.
        box: The region of a file or an encoded image to keep, or None for all of it. With a box,
            the EXIF orientation is ignored.

    Returns:
        A uint8 array, `(size, size, channels)`.

    Raises:
        ValueError: If the image is corrupt, is too large, or has an unsupported format, or
            `image_format` is invalid.
    """
    check_image_format(image_format)
    if isinstance(content, File):
        check_supported(content)
    size = image_format.size
    try:
        if isinstance(content, np.ndarray):
            unchanged_format = ImageFormat(size, revision=image_format.revision)
            if content.shape == (size, size, 3) and image_format == unchanged_format:
                return content
            return _convert_image(Image.fromarray(content), image_format)
        with content.open() if isinstance(content, File) else io.BytesIO(content) as stream:
            return _convert_image(_load_image(stream, image_format, box), image_format)
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many exception types for corrupt files.
        is_unidentified = isinstance(error, Image.UnidentifiedImageError)
        cause = "unrecognized image format" if is_unidentified else error
        raise ValueError(f"Cannot read {location}: {cause}. Replace or remove it.") from error


def _open_image(stream: IO[bytes]) -> Image.Image:
    Image.init()
    # `Image.open` fails at the first format that this build lacks, such as AVIF before Pillow 11.3.
    return Image.open(stream, formats=[name for name in _SUFFIXES_BY_FORMAT if name in Image.OPEN])


def _load_image(stream: IO[bytes], image_format: ImageFormat, box: Box | None) -> Image.Image:
    image = _open_image(stream)
    if image.width * image.height > _MAX_PIXEL_COUNT:
        raise ValueError(f"{image.width}×{image.height} exceeds {_MAX_PIXEL_COUNT:,} pixels")
    if box:
        return _crop_to_box(image, box)
    # A large JPEG decodes faster at reduced scale.
    image.draft(None, (4 * image_format.size, 4 * image_format.size))
    has_deep_color = image_format.revision > 1 and pixels.has_deep_color(image)
    ImageOps.exif_transpose(image, in_place=True)
    if not has_deep_color:
        return image
    low_bytes = pixels.select_low_bytes(_open_image(stream))
    ImageOps.exif_transpose(low_bytes, in_place=True)
    return pixels.reduce_deep_color(image, low_bytes)


def _crop_to_box(image: Image.Image, box: Box) -> Image.Image:
    left, top, right, bottom = box
    # The devkit of Cars counts from 1, so a box may end one pixel past the edge.
    if not (0 <= left < right <= image.width + 1 and 0 <= top < bottom <= image.height + 1):
        raise ValueError(
            f"its bounding box {box} is not within its {image.width}×{image.height} pixels"
        )
    return image.crop(box)


def _convert_image(image: Image.Image, image_format: ImageFormat) -> np.ndarray:
    is_revision_1 = image_format.revision == 1
    if image.mode.startswith(("I", "F")):  # Pillow would clip these instead of rescaling them.
        if is_revision_1:
            image = Image.fromarray(pixels.divide_16_bit_range(np.asarray(image)))
        else:
            image = pixels.reduce_deep_gray(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = "white" if is_revision_1 else pixels.choose_background(image)
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    image = image.convert("L" if image_format.grey else "RGB")
    output_size = image_format.size, image_format.size
    if image.size != output_size:
        crop_box = _get_center_crop_box(image, image_format.zoom) if image_format.zoom else None
        image = image.resize(output_size, Image.Resampling.LANCZOS, crop_box)
    array = np.asarray(image).reshape(*output_size, -1)
    return 255 - array if image_format.invert else array


def _get_center_crop_box(image: Image.Image, zoom: float) -> tuple[float, float, float, float]:
    width, height = image.size
    side = min(width, height) / zoom
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
