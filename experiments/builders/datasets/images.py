"""The loaders of benchmarks, TensorFlow Datasets and image directories."""

import functools
from typing import Any

from ml_collections import ConfigDict
from tqdm import tqdm

from experiments.builders.datasets.base import Dataset
from experiments.builders.datasets.splitting import require_path, split_classes
from experiments.builders.input_spec import InputKind, InputSpec
from experiments.storage import schema
from metacurv_jax import data
from metacurv_jax.data.readers import benchmarks, tfds

_DEFAULT_IMAGE_SIZE = 84


def load_benchmark(config: ConfigDict, training_spec: InputSpec | None) -> Dataset:
    name, size = config.data.name, _get_image_size(config, training_spec)
    options = _get_format_options(config)
    image_format = benchmarks.get_image_format(name, size, **options)
    path = config.data.path if name == "omniglot" else require_path(config)
    splits = data.load_benchmark(
        name, path, size=size, crop_cars=config.data.crop_cars, cache=_make_cache(config), **options
    )
    kind: InputKind = "images" if image_format else "features"
    shape = splits.train.examples.shape[1:]
    input_spec = InputSpec(kind, shape, image_format, unit_length=not image_format)
    return Dataset(input_spec, splits, rotate=data.BENCHMARKS[name].rotate)


def load_tfds(config: ConfigDict, training_spec: InputSpec | None) -> Dataset:
    name, size = config.data.name.removeprefix("tfds:"), _get_image_size(config, training_spec)
    name, benchmark = ("cifar100", "fc100") if name == "fc100" else (name, None)
    benchmark = benchmark or tfds.FEW_SHOT_BENCHMARKS.get(name.partition(":")[0], (None,))[0]
    image_format = None
    if benchmark:
        image_format = benchmarks.get_image_format(benchmark, size, **_get_format_options(config))
    image_format = image_format or make_image_format(config, size)
    classes, split_by_class = data.read_tfds(
        name,
        config.data.path or None,
        image_format,
        benchmark=benchmark,
        crop_cars=config.data.crop_cars,
        cache=_make_cache(config),
    )
    splits = split_classes(config, training_spec, classes, split_by_class)
    input_spec = InputSpec("images", classes.examples.shape[1:], image_format)
    return Dataset(input_spec, splits, rotate=benchmark == "omniglot")


def load_image_directory(config: ConfigDict, training_spec: InputSpec | None) -> Dataset:
    image_format = training_spec.image_format if training_spec else None
    size = _get_image_size(config, training_spec)
    image_format = image_format or make_image_format(config, size)
    classes, split_by_class = data.read_folder(
        require_path(config), image_format, pool=config.data.resplit, cache=_make_cache(config)
    )
    splits = split_classes(config, training_spec, classes, split_by_class)
    return Dataset(InputSpec("images", classes.examples.shape[1:], image_format), splits)


def _make_cache(config: ConfigDict) -> data.Cache:
    progress_bar = functools.partial(
        tqdm, desc="Decoding", unit=" examples", disable=None, leave=False
    )
    return data.Cache(config.data.cache, progress_bar)


def _get_image_size(config: ConfigDict, training_spec: InputSpec | None) -> int | None:
    if training_spec and training_spec.has_images:
        return training_spec.shape[0]
    return config.data.size


def _get_revision(config: ConfigDict) -> int:
    return config.data.revision or schema.DATA_REVISION


def _get_format_options(config: ConfigDict) -> dict[str, Any]:
    return {"crop": config.data.crop, "revision": _get_revision(config)}


def make_image_format(config: ConfigDict, size: int | None) -> data.ImageFormat:
    """Returns the format of images that have no standard one. Revision 1 always cropped them.

    Args:
        config: The source of `data.crop` and `data.revision`.
        size: The height and width, or None for the default.
    """
    revision = _get_revision(config)
    zoom = 1 if config.data.crop or revision == 1 else None
    return data.ImageFormat(size or _DEFAULT_IMAGE_SIZE, zoom, revision=revision)
