"""LEO's embeddings of miniImageNet or tieredImageNet, 5-way 1-shot.

    python -m experiments.main --config=leo_embeddings --config.data.path=DIR

docs/data.md lists the files that it reads, and docs/configuration.md its variants.
"""

from ml_collections import ConfigDict

from experiments.recipes import fixed_features


def get_config(variant: str = "") -> ConfigDict:
    return fixed_features("leo_embeddings", variant)
