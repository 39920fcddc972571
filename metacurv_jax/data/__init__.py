"""Datasets and episode samplers. Readers produce `Classes`, from which `episodes` samples."""

from metacurv_jax.data.augmentation_ops.transforms import augmentation
from metacurv_jax.data.cache import Cache
from metacurv_jax.data.classes import Classes, from_arrays
from metacurv_jax.data.copies import drop_copies
from metacurv_jax.data.images import ImageFormat
from metacurv_jax.data.readers.benchmarks import BENCHMARKS, load_benchmark
from metacurv_jax.data.readers.features import read_features
from metacurv_jax.data.readers.folders import read_folder
from metacurv_jax.data.readers.tfds import read_tfds
from metacurv_jax.data.sampling import episodes
from metacurv_jax.data.sinusoid import Sinusoids
from metacurv_jax.data.splits import Splits, split_by_seed

__all__ = [
    "BENCHMARKS",
    "Cache",
    "Classes",
    "ImageFormat",
    "Sinusoids",
    "Splits",
    "augmentation",
    "drop_copies",
    "episodes",
    "from_arrays",
    "load_benchmark",
    "read_features",
    "read_folder",
    "read_tfds",
    "split_by_seed",
]
