"""CIFAR-FS, 5-way 1-shot.

    python -m experiments.main --config=cifar_fs --config.data.path=DIR

docs/data.md lists the expected files, and docs/configuration.md lists the variants.
"""

from ml_collections import ConfigDict

from experiments.recipes import make_image_config


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config of `variant`, or the base config for `""`."""
    return make_image_config("cifar_fs", variant)
