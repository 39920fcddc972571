"""Feature vectors from any encoder, 5-way 1-shot, in an .npz file with the arrays x and y.

    python -m experiments.main --config=features --config.data.path=FILE.npz

docs/tables.md describes the file, and docs/configuration.md lists the variants.
"""

from ml_collections import ConfigDict

from experiments.recipes import make_feature_config


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config of `variant`, or the base config for `""`."""
    return make_feature_config("features", variant)
