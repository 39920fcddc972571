"""Builds configs, and holds the papers' settings that several config files share."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from experiments.configuration.defaults import make_default_config
from experiments.configuration.loading import override_config

Settings = Mapping[str, Any]


def configure(
    base: Settings, variant: str = "", variants: Mapping[str, Settings] | None = None
) -> ConfigDict:
    """Builds a config from the defaults, `base` and one variant, in increasing precedence.

    Args:
        base: Values by dotted key, such as `train.steps`.
        variant: A key of `variants`, or `""` for none.
        variants: The values of each variant, by dotted key.

    Returns:
        The validated config.

    Raises:
        ValueError: If `variant` or a key is unknown, or a value is invalid.
    """
    variants = {"": {}, **(variants or {})}
    if variant not in variants:
        raise ValueError(
            f"Unknown variant {variant!r}. Use one of: {', '.join(filter(None, variants))}."
        )
    return override_config(make_default_config(), {**base, **variants[variant]})


# SHOT's Conv4 on natural images, with MAML's inner rate, because SHOT's rate diverges early.
_IMAGE_SETTINGS = {
    "inner.steps": 3,
    "inner.rate": 0.01,
    "model.normalization": "transductive",
    "data.queries": 15,
    "train.steps": 30_000,
}
_SHOT_SETTINGS = {
    "method": "maml",
    "inner.rate": 0.5,
    "eval.every": 100,
    "eval.episodes": 10_000,
    "model.initializer": "pytorch",
    "data.crop_cars": True,  # Also for a test on Cars after training on another dataset.
}
_SHOT_BASELINES = {
    "maml": _SHOT_SETTINGS,
    "fomaml": _SHOT_SETTINGS | {"method": "fomaml", "inner.rate": 0.01, "train.rate": 1e-4},
    "anil": _SHOT_SETTINGS | {"method": "anil", "inner.steps": 1},
    "boil": _SHOT_SETTINGS | {"method": "boil", "inner.steps": 1},
    "resnet12": _SHOT_SETTINGS
    | {"model.name": "resnet12", "model.initializer": "kaiming"}
    | {"inner.rate": 0.01, "train.rate": 1e-5, "train.steps": 10_000},
}
# For experiments.pretrain, which trains a classifier over all training classes.
_BACKBONE_SETTINGS = {
    "train.schedule": "cosine",
    "train.weight_decay": 0.05,
    "eval.val_episodes": 100,
}
IMAGE_VARIANTS: dict[str, Settings] = {
    # Small enough to compare methods over several seeds on a CPU.
    "small": {
        "inner.rate": 0.05,
        "model.width": 32,
        "data.augment": ("crop", "flip"),
        "train.steps": 2000,
        "train.tasks": 2,
        "train.queries": 5,
        "train.rate": 3e-3,
        "train.schedule": "cosine",
        "eval.val_episodes": 200,
        "eval.episodes": 600,
        "eval.ensemble": False,
        "eval.diagnostics": True,
    },
    "meta_curvature": {
        "model.width": 128,
        "inner.steps": 5,
        "data.augment": ("autoaugment", "cutout"),
        "train.rate": 1e-4,
        "train.steps": 80_000,
    },
    **_SHOT_BASELINES,
    **{
        f"{name}_shot": settings
        | {"shot.weight": 1e-6 if settings.get("inner.steps") == 1 else 0.1}
        for name, settings in _SHOT_BASELINES.items()
    },
    "maml_shot_ce": _SHOT_SETTINGS | {"shot.weight": 0.1, "shot.distance": "cross_entropy"},
    "maml_shot_l2": _SHOT_SETTINGS | {"shot.weight": 0.1, "shot.distance": "parameter_l2"},
    "maml_shot_p": _SHOT_SETTINGS | {"shot.pretrain_steps": 3000},
    "backbone": _BACKBONE_SETTINGS
    | {"model.name": "wrn", "data.augment": ("crop", "flip", "colour")},
    "backbone_conv4": _BACKBONE_SETTINGS
    | {
        "data.augment": ("crop", "flip"),
        "train.steps": 10_000,
        "train.tasks": 2,
        "train.rate": 2e-3,
        "train.warmup": 100,
        "eval.every": 2000,
    },
}


def make_image_config(dataset_name: str, variant: str) -> ConfigDict:
    """Builds the config of a natural-image benchmark.

    Args:
        dataset_name: The value of `data.name`.
        variant: A key of `IMAGE_VARIANTS`, or `""` for none.

    Returns:
        The config.

    Raises:
        ValueError: If `variant` is unknown.
    """
    return configure(_IMAGE_SETTINGS | {"data.name": dataset_name}, variant, IMAGE_VARIANTS)


# A whitened projection with a prototype head. Its prototypes already fit a few shots, so inner
# steps add little; `inner.rate` is for a user who selects a method that takes them.
PROJECTION_SETTINGS = {
    "method": "cosine_protonet",
    "model.name": "projection",
    "model.head": "cosine_prototypes",
    "model.dropout": 0.2,
    "inner.rate": 0.1,
    "train.steps": 5000,
    "train.tasks": 4,
    "train.rate": 2e-4,
    "train.early_stopping": 5,
    "eval.every": 50,
    "execution.cpu_devices": 1,
}
_FEATURE_SETTINGS = {
    "inner.steps": 5,
    "inner.rate": 1.0,
    "model.name": "mlp",
    "model.width": 1024,
    "model.depth": 1,
    "data.queries": 15,
    "train.steps": 2000,
    "train.tasks": 16,
    "train.rate": 1e-4,
    "eval.every": 200,
    # Each additional device would repeat the outer optimizer's update of the large factors.
    "execution.cpu_devices": 1,
}
_LEO_SETTINGS = {
    "execution.cpu_devices": None,
    "method": "leo",
    "train.steps": 20_000,
    "train.tasks": 12,
    "train.clip_value": 0.1,
    "train.clip_norm": 0.1,
    "eval.every": 1000,
}
_FEATURE_VARIANTS: dict[str, Settings] = {
    "leo": _LEO_SETTINGS,
    "leo_shot": _LEO_SETTINGS | {"shot.weight": 1e-9, "shot.partner_scale": 0.1},
    "any_ways": PROJECTION_SETTINGS | dict.fromkeys(("inner.steps", "model.width", "model.depth")),
}


def make_feature_config(dataset_name: str, variant: str) -> ConfigDict:
    """Builds the config of a dataset of precomputed feature vectors.

    Args:
        dataset_name: The value of `data.name`.
        variant: `"leo"`, `"leo_shot"`, `"any_ways"`, or `""` for none.

    Returns:
        The config.

    Raises:
        ValueError: If `variant` is unknown.
    """
    return configure(_FEATURE_SETTINGS | {"data.name": dataset_name}, variant, _FEATURE_VARIANTS)


_RL_SETTINGS = {
    "model.name": "mlp",
    "data.shots": 20,
    "train.tasks": 20,
    "train.rate": 3e-3,
    "train.schedule": "cosine",
    "eval.every": 10,
    "eval.val_episodes": 100,
    "eval.episodes": 1000,
}


def make_rl_config(settings: Settings) -> ConfigDict:
    """Builds the config of a reinforcement learning environment.

    Args:
        settings: Values by dotted key, including `data.name`, that override the shared ones.

    Returns:
        The config.

    Raises:
        ValueError: If a key is unknown, or a value is invalid.
    """
    return configure({**_RL_SETTINGS, **settings})
