"""CUB-200-2011, 5-way 1-shot, in the 100/50/50 split of Chen et al.

    python -m experiments.main --config=cub --config.data.path=DIR

docs/data.md lists the files that it reads, and docs/configuration.md its variants.
"""

from ml_collections import ConfigDict

from experiments.recipes import natural_images


def get_config(variant: str = "") -> ConfigDict:
    return natural_images("cub", variant)
