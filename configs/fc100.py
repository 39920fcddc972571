"""FC100, 5-way 1-shot.

    python -m experiments.main --config=fc100 --config.data.path=DIR

docs/data.md lists the files that it reads, and docs/configuration.md its variants.
"""

from ml_collections import ConfigDict

from experiments.recipes import natural_images


def get_config(variant: str = "") -> ConfigDict:
    return natural_images("fc100", variant)
