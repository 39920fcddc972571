"""The reader for labeled images in TensorFlow Datasets, which no other module imports."""

import importlib
import io
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from PIL import Image

from metacurv_jax.data.cache import Cache, Example
from metacurv_jax.data.classes import Classes
from metacurv_jax.data.files import list_files
from metacurv_jax.data.images import Box, ImageFormat
from metacurv_jax.data.splits import get_published_split, get_split_by_index

logger = logging.getLogger(__name__)

# Maps a TFDS dataset to its few-shot benchmark, and to the TFDS splits that the benchmark merges.
FEW_SHOT_BENCHMARKS = {
    "omniglot": ("omniglot", ("train", "test")),
    "cifar100": ("cifar_fs", ("train", "test")),
    "caltech_birds2011": ("cub", ("train", "test")),
    "cars196": ("cars", ("train",)),
}


def read_tfds(
    name: str,
    data_dir: str | Path | None,
    image_format: ImageFormat,
    *,
    benchmark: str | None = None,
    crop_cars: bool = False,
    cache: Cache | None = None,
) -> tuple[Classes, dict[str, str]]:
    """Reads a TFDS dataset, and downloads and prepares it first if necessary.

    Args:
        name: The name of a TFDS dataset that has the features `image` and `label`.
        data_dir: The TFDS data directory, or None for TFDS's default.
        image_format: The image format to decode to.
        benchmark: The benchmark whose class split to use, such as `"fc100"` for `cifar100`. None
            selects the dataset's usual benchmark, if it has one: `"cifar_fs"` for `cifar100`.
        crop_cars: Whether to crop each image of Cars to its feature `bbox`.
        cache: The cache of decoded examples, or None for the default cache.

    Returns:
        The classes, and a mapping from class name to split, which is empty without a benchmark.

    Raises:
        ValueError: If TFDS is not installed, `name` is unknown, or a required feature is missing.
    """
    tfds = _import_tfds()
    builder = _prepare_builder(tfds, name, data_dir)
    default_benchmark, tfds_splits = FEW_SHOT_BENCHMARKS.get(
        builder.name, (None, tuple(builder.info.splits))
    )
    benchmark = benchmark or default_benchmark
    class_names = builder.info.features["label"].names
    if benchmark == "omniglot":
        class_names = [_convert_omniglot_name(class_name) for class_name in class_names]

    uses_boxes = crop_cars and benchmark == "cars" and "bbox" in set(builder.info.features)
    if uses_boxes:
        logger.info("The images of %s are cropped to their bounding boxes.", name)

    def get_split(label: int) -> str | None:
        if benchmark in ("cub", "cars"):
            return get_split_by_index(label)
        return get_published_split(benchmark, class_names[label]) if benchmark else None

    def read_examples() -> Iterator[Example]:
        for tfds_split in tfds_splits:
            for record in _read_encoded_records(tfds, builder, tfds_split):
                if (label := int(record["label"])) >= 0:  # Unlabeled test images have label -1.
                    content = bytes(record["image"])
                    box = _convert_box(record["bbox"], content) if uses_boxes else None
                    yield Example(class_names[label], get_split(label), content, box)

    source_key = "tfds", str(builder.data_path), benchmark, *(["boxes"] if uses_boxes else [])
    return (cache or Cache()).load(
        source_key, list_files(builder.data_dir), read_examples, image_format
    )


def _import_tfds() -> ModuleType:
    try:
        return importlib.import_module("tensorflow_datasets")
    except ModuleNotFoundError as error:
        raise ValueError("Reading TFDS requires the tfds extra: pip install '.[tfds]'.") from error


def _prepare_builder(tfds: ModuleType, name: str, data_dir: str | Path | None) -> Any:
    try:
        builder = tfds.builder(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError as error:
        raise ValueError(f"TFDS has no dataset {name!r}. Check its spelling.") from error
    if not {"image", "label"} <= set(builder.info.features):
        raise ValueError(
            f"TFDS dataset {name!r} has the features {list(builder.info.features)}. "
            "Use a dataset with the features 'image' and 'label'."
        )
    if not builder.is_prepared():
        builder.download_and_prepare(file_format="array_record")
    return builder


def _read_encoded_records(tfds: ModuleType, builder: Any, tfds_split: str) -> Iterable[Any]:
    """Skips TFDS's decoding, which maps a one-bit PNG to 0 and 1 instead of 0 and 255."""
    decoders = {key: tfds.decode.SkipDecoding() for key in builder.info.features}
    if builder.info.file_format == tfds.core.FileFormat.TFRECORD:
        return tfds.as_numpy(builder.as_dataset(tfds_split, decoders=decoders))
    return builder.as_data_source(tfds_split, decoders=decoders)


def _convert_box(fractions: Iterable[float], encoded_image: bytes) -> Box:
    """Converts TFDS's `(ymin, xmin, ymax, xmax)`, in fractions of the image's size, to pixels."""
    width, height = Image.open(io.BytesIO(encoded_image), formats=("JPEG", "PNG")).size
    top, left, bottom, right = map(float, fractions)
    return round(left * width), round(top * height), round(right * width), round(bottom * height)


def _convert_omniglot_name(tfds_name: str) -> str:
    """Converts a TFDS class name such as `Greek_0` to the original `Greek/character01`."""
    alphabet, _, character_index = tfds_name.rpartition("_")
    return f"{alphabet}/character{int(character_index) + 1:02}"
