"""The loader of each value of `data.name`.

To add a data format, write a `DatasetLoader` and add it to `DATASET_LOADERS`.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
from ml_collections import ConfigDict

from experiments.builders.datasets import images, plugin, tabular
from experiments.builders.datasets.backbone_features import encode_dataset
from experiments.builders.datasets.base import Dataset
from experiments.builders.environments import ENVIRONMENTS, get_family
from experiments.builders.image_encoder import check_backbone
from experiments.builders.input_spec import InputSpec
from experiments.configuration.loading import override_config
from experiments.configuration.registry import IMPORT_PATH, resolve_name
from metacurv_jax import data

# Takes the arguments of `load_dataset`.
DatasetLoader: TypeAlias = Callable[[ConfigDict, InputSpec | None], Dataset]


def load_dataset(config: ConfigDict, training_spec: InputSpec | None = None) -> Dataset:
    """Reads and splits the dataset that `data.name` selects.

    Args:
        config: Its `data` keys describe the dataset.
        training_spec: The input spec of a trained run, if the dataset is test data for that run.
            The examples then get the run's preprocessing, and files that define no split are
            all used for testing.

    Raises:
        ValueError: If the name is unknown, or the files are invalid or too small for an episode.
        OSError: If the files cannot be read.
    """
    config_key = "eval.data.name" if training_spec else "data.name"
    if training_spec and config.eval.data.name:
        config = override_config(config, {"data.options": config.eval.data.options.to_dict()})
    load = resolve_name(config_key, config.data.name, DATASET_LOADERS)
    if not config.model.backbone:
        return load(config, training_spec)
    check_backbone(config)
    image_spec = training_spec and dataclasses.replace(
        training_spec, shape=training_spec.raw_shape, backbone=None
    )
    return encode_dataset(config, load(config, image_spec), training_spec)


def _load_sinusoids(config: ConfigDict, training_spec: InputSpec | None) -> Dataset:
    return Dataset(
        InputSpec("sinusoid", (1,)),
        make_generator=lambda _, size: data.Sinusoids(size.shots, size.queries),
    )


def _load_environments(config: ConfigDict, training_spec: InputSpec | None) -> Dataset:
    family = get_family(config.data.name, config.data.options)
    observation = jax.eval_shape(family.observe, jax.eval_shape(family, jax.random.key(0)))
    size = sum(leaf.size for leaf in jax.tree.leaves(observation))
    return Dataset(InputSpec("environment", (size,)), make_generator=lambda *_: family)


DATASET_LOADERS: dict[str, DatasetLoader] = {
    "sinusoid": _load_sinusoids,
    "folder": images.load_image_directory,
    "features": tabular.load_features,
    "table": tabular.load_table,
    **dict.fromkeys(data.BENCHMARKS, images.load_benchmark),
    "tfds:NAME": images.load_tfds,
    **dict.fromkeys(ENVIRONMENTS, _load_environments),
    IMPORT_PATH: plugin.load_plugin_dataset,
}
