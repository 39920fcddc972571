"""Omniglot, 5-way 1-shot, in the Vinyals split.

    python -m experiments.main --config=omniglot:quick

On two CPU cores, `quick` takes a few minutes, and `long` and `long_20way` take under an hour;
docs/results.md has the results. `paper` and `paper_20way` have the Meta-Curvature authors'
settings. The base config keeps their network and step count, with a smaller initial head and inner
rate, which make it converge much earlier.
"""

from ml_collections import ConfigDict

from experiments.recipes import Settings, configure

_BASE = {
    "data.name": "omniglot",
    "model.name": "conv4_strided",
    "model.normalization": "transductive",
    "inner.rate": 0.4,
    "train.steps": 60_000,
    "train.tasks": 32,
    "eval.every": 250,
}
_QUICK = {
    "model.name": "conv4",
    "model.width": 32,
    "train.steps": 5000,
    "train.tasks": 8,
    "train.rate": 3e-3,
    "train.rule_rate": 1e-2,
    "train.schedule": "cosine",
    "train.warmup": 50,
    "eval.every": 1000,
    "eval.val_episodes": 1000,
}
_LONG = _QUICK | {"model.width": 64, "train.steps": 14_000, "eval.episodes": 10_000}
# One 100-way task per step trains better than the same number of images in 20-way tasks.
_LONG_20WAY = _QUICK | {
    "data.ways": 20,
    "data.augment": ("affine",),
    "model.width": 64,
    "model.head": "prototypes",
    "inner.rate": 0.05,
    "train.steps": 7000,
    "train.tasks": 1,
    "train.ways": 100,
    "train.rate": 6e-3,
    "eval.val_episodes": 400,
}


def _make_paper_settings(ways: int) -> Settings:
    return {
        "data.ways": ways,
        "inner.rate": 0.4 * ways,  # The authors sum the loss over the classes.
        "inner.adapts": "Conv_0,Conv_1,Conv_2,Conv_3,head",
        "model.norm": "batch_offset",
        "model.stddev": 1.0,
    }


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config of `variant`, or the base config for `""`."""
    variants = {
        "quick": _QUICK,
        "long": _LONG,
        "long_20way": _LONG_20WAY,
        "paper": _make_paper_settings(5),
        "paper_20way": _make_paper_settings(20),
    }
    return configure(_BASE, variant, variants)
