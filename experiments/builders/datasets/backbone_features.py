"""Replaces a dataset's images by their encodings, which are computed once and cached."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from ml_collections import ConfigDict

from experiments.builders.datasets.base import Dataset
from experiments.builders.image_encoder import attach_backbone, get_encoder
from experiments.builders.input_spec import InputSpec
from experiments.utils.progress_bar import ProgressBar
from metacurv_jax import data
from metacurv_jax.data.cache import Example
from metacurv_jax.data.classes import compute_digest

_IMAGES_PER_CACHE_ENTRY = 2048  # An interrupted computation loses at most one entry.
_MAX_ENCODED_BYTES = 2**35


def encode_dataset(
    config: ConfigDict, dataset: Dataset, training_spec: InputSpec | None
) -> Dataset:
    """Applies `model.backbone` to the images of a dataset.

    The classes keep their images' digests, so splits, episodes and the checks for leaks do not
    depend on the backbone or on the device's rounding.

    Args:
        config: The source of the backbone and of the cache directory.
        dataset: A dataset of images.
        training_spec: As for `load_dataset`.

    Raises:
        ValueError: If the backbone does not fit the data, or the encodings are too large.
        OSError: If the backbone cannot be found, or the cache cannot be written.
    """
    input_spec = attach_backbone(config, dataset.input_spec)
    encoder = get_encoder(config.model.backbone, training_spec or input_spec)
    assert dataset.splits and input_spec.backbone
    images, digests = dataset.splits.train.examples, dataset.splits.train.digests
    if (byte_count := 4 * len(images) * math.prod(input_spec.shape)) > _MAX_ENCODED_BYTES:
        raise ValueError(
            f"The encodings of {len(images)} images would take {byte_count / 2**30:.0f} GiB, and "
            f"the limit is {_MAX_ENCODED_BYTES // 2**30} GiB. Lower data.size or model.lora_rank=0."
        )
    cache, source_key = (
        data.Cache(config.data.cache),
        (input_spec.backbone.digest, input_spec.image_format),
    )
    encodings = features = _map_cached(
        cache, (*source_key, encoder.block_count), encoder.iterate_outputs, images, digests
    )
    if encoder.block_count:
        features = _map_cached(
            cache, (*source_key, 0), encoder.iterate_features, encodings, digests
        )

    # Encodings cannot be rotated.
    dataset = dataset._replace(
        input_spec=input_spec, rotate=False, images=images, features=features
    )
    return dataset.with_examples(encodings)


def _map_cached(
    cache: data.Cache,
    source_key: tuple[object, ...],
    function: Callable[[np.ndarray], Iterator[np.ndarray]],
    inputs: np.ndarray,
    digests: np.ndarray,
) -> np.ndarray:
    """Returns the stacked results of `function(inputs)`, from the cache where it has them."""
    progress_bar: ProgressBar | None = None

    def compute_examples(start: int) -> Iterator[Example]:
        nonlocal progress_bar
        progress_bar = progress_bar or ProgressBar("Encoding", start, len(inputs), "image")
        results = function(inputs[start : start + _IMAGES_PER_CACHE_ENTRY])
        for index, result in enumerate(results, start + 1):
            progress_bar.update(index)
            yield Example("", None, result)

    def load_entry(start: int) -> np.ndarray:
        content_digest = compute_digest(digests[start : start + _IMAGES_PER_CACHE_ENTRY])
        entry_key = "backbone", *source_key, content_digest
        return cache.load(entry_key, [], lambda: compute_examples(start), None)[0].examples

    try:
        return np.concatenate(list(map(load_entry, range(0, len(inputs), _IMAGES_PER_CACHE_ENTRY))))
    finally:
        if progress_bar:
            progress_bar.close()
