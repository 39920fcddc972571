"""Custom images: a directory or zip archive with one subdirectory per class.

    python -m experiments.main --config=folder --config.data.path=DIR --workdir=runs/mine

It meta-learns a projection of DINOv2's features, starting from the whitened centroid classifier.
The variant `lora` also trains adapters in the last block, and `scratch` trains a small Conv4 with
no backbone, which suits large sets of drawings. Each model accepts any number of classes and shots;
docs/your-own-pictures.md shows how to predict with it.
"""

from ml_collections import ConfigDict

from experiments.recipes import PROJECTION_SETTINGS, Settings, configure

_SHARED_SETTINGS = {
    "data.name": "folder",
    "data.shots": 2,
    "data.queries": 3,
    "eval.val_episodes": 300,
    "eval.episodes": 1000,
}
_BACKBONE_SETTINGS = PROJECTION_SETTINGS | {
    "model.backbone": "facebook/dinov2-small",
    "data.size": 168,
}
_VARIANTS: dict[str, Settings] = {
    "": _BACKBONE_SETTINGS,
    "lora": _BACKBONE_SETTINGS
    | {"model.lora_rank": 8, "train.tasks": 2, "train.rate": 6e-4, "eval.every": 100},
    "scratch": {
        "data.size": 32,
        "data.augment": ("crop",),  # No flip, which would turn a "b" into a "d".
        "model.width": 32,
        "model.head": "prototypes",
        "inner.rate": 0.05,
        "train.steps": 2000,
        "train.schedule": "cosine",
        "train.rate": 3e-3,
        "train.rule_rate": 1e-2,
        "train.warmup": 50,
        "eval.every": 200,
    },
}


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config of `variant`, or the base config for `""`."""
    return configure(_SHARED_SETTINGS, variant, _VARIANTS)
